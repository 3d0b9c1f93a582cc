"""Whole checkpoints on the kernels, against transformers."""

import pytest

import unstall
from tests.gpu.harness import DEVICE, NEEDS_KERNELS
from tests.support.checkpoints import assert_same_logits, oracle_logits, some_ids, tiny
from unstall.backends.torch.plain import PlainOps

pytestmark = NEEDS_KERNELS

HYBRIDS = ("qwen3.5-multimodal", "lfm2-biased", "lfm3", "granite-hybrid-grouped")  # with few heads, which are slow here


@pytest.mark.parametrize("variant", ["muse-glimmer", "granite", "mistral3", "qwen3-vl", "smollm3", "olmo3", *HYBRIDS])
def test_logits_match_transformers(variant, monkeypatch):
    monkeypatch.delattr(PlainOps, "run")  # so that only the kernels can give the result
    (folder, model), ids = tiny(variant), some_ids(18)
    with unstall.load(folder, dtype="float32", backend="torch", device=DEVICE) as loaded:
        assert_same_logits(loaded.logits(ids), oracle_logits(model, ids))
