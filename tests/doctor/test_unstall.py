"""Faults planted in real models that unstall runs."""

import json
import sys
import time
from dataclasses import replace

import pytest
import torch

import unstall
from tests.doctor.cases import faults, finding, ids
from tests.support.checkpoints import random_model
from unstall.doctor import speed
from unstall.hf import AutoModelForCausalLM
from unstall.model import runtime_of
from unstall.placement.report import Part, Placement

pytestmark = [pytest.mark.usefixtures("machine"), pytest.mark.filterwarnings("ignore::unstall.UnstallWarning")]
ONE_THREAD = {"device": "cpu", "threads": 1}


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int4"}])
def test_a_healthy_model_gets_a_clean_bill_and_is_left_as_it_was(folder, machine, precision):
    machine(bandwidth=1e6)  # so slow that even a toy is held back by it
    with unstall.load(folder, **ONE_THREAD, **precision) as model:
        loop, expected = runtime_of(model).loop, model.generate("Hello", max_new_tokens=9).token_ids
        before = loop.backend, loop.speculation
        report = unstall.diagnose(model)
        assert model.generate("Hello", max_new_tokens=9).token_ids == expected
        assert (loop.backend, loop.speculation) == before
    assert ids(report) == ["at-memory-limit"]
    assert ('quantize="int4"' if "dtype" in precision else "generate_batch") in report.findings[0].fix
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert set(report.to_dict()["model"]["step_tokens"]) == {1}


@pytest.mark.parametrize(
    ("cores", "keywords", "name"),
    [(4, {"quantize": "int8"}, "thread-mismatch"), (1, {"dtype": "float32"}, "wide-weights")],
)
def test_a_fault_is_found_and_its_fix_cures_it(folder, machine, cores, keywords, name):
    machine(cores=cores, cpus=cores)
    with unstall.load(folder, **ONE_THREAD, **keywords) as model:
        report = unstall.diagnose(model, max_new_tokens=6)
    assert ids(report) == [name]
    scope = {"unstall": unstall}
    exec(report.findings[0].fix, scope)
    with scope["model"] as model:
        assert name not in ids(unstall.diagnose(model, max_new_tokens=6))


def test_a_long_prompts_cache_is_found_and_its_fix_cures_it(folder, monkeypatch):
    monkeypatch.setattr("unstall.doctor.findings._LEAST_CACHE_BYTES", 0)
    prompts = [[token] * 200 for token in range(3, 7)]
    with unstall.load(folder, **ONE_THREAD, quantize="int8") as model:
        assert "wide-cache" not in ids(unstall.diagnose(model, max_new_tokens=6))
        fix = finding(unstall.diagnose(model, prompts, max_new_tokens=6), "wide-cache").fix
    assert 'quantize="int8", kv_cache="int8"' in fix
    exec(fix, scope := {"unstall": unstall})
    with scope["model"] as model:
        assert "wide-cache" not in ids(unstall.diagnose(model, prompts, max_new_tokens=6))


@pytest.mark.parametrize(
    ("prompt", "sequences"),
    [("Hello", 1), ([{"role": "user", "content": "Hello"}], 1), (["Hello", "big"], 2), (torch.ones(3, 200).long(), 3)],
)
def test_any_prompt_that_generate_takes(model, prompt, sequences):
    measured = unstall.diagnose(model, prompt, temperature=0.7, stop="a", max_new_tokens=8).to_dict()["model"]
    assert measured["sequences"] == sequences and set(measured["step_tokens"]) == {sequences}


def test_python_between_the_drop_ins_steps_is_host_time(folder):
    def slow(input_ids, scores):
        time.sleep(0.003)
        return scores

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", **ONE_THREAD)
    before = torch.get_rng_state()
    assert faults(unstall.diagnose(model, do_sample=True)) == set()
    assert torch.get_rng_state().equal(before)
    assert ids(unstall.diagnose(model, logits_processor=[slow], max_new_tokens=6)) == ["host-bound"]


def test_without_its_kernels_the_torch_back_end_is_slowed_by_quantisation(tmp_path, monkeypatch):
    random_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "unstall.backends.torch.kernels", raising=False)
    with unstall.load(tmp_path, backend="torch", quantize="int4", **ONE_THREAD) as model:
        report = unstall.diagnose(model, max_new_tokens=6)
    assert 'pip install "triton' in finding(report, "toolchain-broken").fix
    assert "quantize=None" in finding(report, "slow-quantization").fix


def test_bad_input_is_refused_and_the_model_stays_usable(folder):
    with unstall.load(folder, **ONE_THREAD) as model:
        backend = runtime_of(model).backend
        for arguments, message in [
            ({"temprature": 1}, "Did you mean 'temperature'"),
            ({"input_ids": [5] * 253}, "room for 3 tokens"),
            ({"input_ids": []}, "empty"),
            ({"json_schema": {}}, "Leave it out"),
        ]:
            with pytest.raises(unstall.UnstallError, match=message):
                unstall.diagnose(model, **arguments)
        assert runtime_of(model).backend is backend
        assert len(model.generate([5], max_new_tokens=3, ignore_eos=True).token_ids) == 3
    with pytest.raises(unstall.UnstallError, match="closed"):
        unstall.diagnose(model)


def test_a_split_models_parts_are_all_counted(tmp_path):
    random_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=4).half().save_pretrained(tmp_path)
    with unstall.load(tmp_path, backend="torch", vram_budget="6MB", **ONE_THREAD) as model:
        assert model.placement.backend == "split"
        measured = unstall.diagnose(model, max_new_tokens=6).to_dict()["model"]
    assert sum(part["bytes"] for part in measured["weights"]) == model.placement.weight_bytes
    unread = sum(part["bytes"] - part["read_bytes"] for part in measured["weights"])
    assert unread == pytest.approx(320 * 256 * 2, rel=0.1)  # the embedding


def test_devices_with_whole_layers_take_turns_and_those_that_share_a_layer_do_not():
    parts = (Part("layers.0", "cpu", 40, "int4", "avx2"), Part("layers.1", "cuda:0", 300, "int4", "Triton"))
    shared = tuple(replace(part, detail="some neurons") for part in parts)
    floors = [
        speed.floor_seconds({"cpu": 40, "cuda:0": 300}, {"cpu": 20, "cuda:0": 100}, speed.side_by_side(placement))
        for placement in (Placement("split", parts, 0, 0), Placement("split", shared, 0, 0))
    ]
    assert floors == [5, 3]
