import pytest

import unstall
from tests.doctor.cases import faults
from tests.support.checkpoints import random_model, tiny

pytestmark = pytest.mark.gpu


def test_a_small_transformers_model_leaves_the_gpu_unused_and_then_idle():
    model = random_model("llama").half()
    assert "gpu-unused" in faults(unstall.diagnose(model))
    report = unstall.diagnose(model.to("cuda"))
    assert faults(report) == {"host-bound"}
    assert report.to_dict()["machine"]["triton_launched_on"] == "cuda:0"
    assert report.to_dict()["model"]["profile"]["calls"] > 20


def test_our_own_steps_have_no_fault():
    with unstall.load(tiny("llama").folder, device="cuda", quantize="int4") as model:
        assert faults(unstall.diagnose(model)) == set()
