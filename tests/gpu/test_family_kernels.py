"""Whole checkpoints on the kernels, against transformers."""

from dataclasses import replace

import numpy as np
import pytest

import unstall
from tests.gpu.harness import DEVICE, NEEDS_KERNELS
from tests.support.checkpoints import (
    MIXTURES,
    assert_same_logits,
    checkpoint_of,
    oracle_logits,
    reference_logits,
    resized,
    some_ids,
)
from tests.support.matrix import FULL_MATRIX, cases
from tests.support.prequantised import FORMATS, written
from tests.support.quantised import divergence
from unstall.backends.torch import toolchain
from unstall.backends.torch.plain import PlainOps
from unstall.backends.traits.torch import TorchTraits

pytestmark = NEEDS_KERNELS

STEP_TOKENS = 16  # the interpreter would take minutes over a step of the usual size
DENSE = ("gemma4-unified", "muse-glimmer", "granite", "mistral3", "qwen3-vl", "smollm3", "olmo2", "olmo3")
HYBRIDS = ("lfm2-biased", "lfm3", "granite-hybrid-grouped", "nemotron-h")  # with few heads, which are slow here
SIZES = {"small": {}, "wider": {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}}


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    limits = TorchTraits.limits

    def shortened(*arguments, **keywords):
        return replace(limits(*arguments, **keywords), step_tokens=STEP_TOKENS, step_draws=STEP_TOKENS)

    monkeypatch.setattr(TorchTraits, "limits", shortened)
    monkeypatch.setattr(toolchain, "compile_kernels", lambda ops, stager: None)  # few of them are needed
    monkeypatch.delattr(PlainOps, "run")  # so that only the kernels can give the result


@pytest.mark.parametrize("size", SIZES if FULL_MATRIX else ["small"])
@pytest.mark.parametrize("variant", cases(["qwen3.5-multimodal", "gemma4"], [*DENSE, *HYBRIDS, *MIXTURES]))
def test_a_prompt_longer_than_a_step_and_a_window_matches_transformers(variant, size, tmp_path):
    model, ids = resized(variant, **SIZES[size]), some_ids(STEP_TOKENS + 2)
    model.save_pretrained(tmp_path)
    with unstall.load(tmp_path, dtype="float32", backend="torch", device=DEVICE) as loaded:
        assert_same_logits(loaded.logits(ids), oracle_logits(model, ids))


@pytest.mark.parametrize(
    ("variant", "name"),
    cases([("llama", "awq")], [*(("llama", name) for name in FORMATS), ("qwen3-moe", "gptq-desc-act")]),
)
def test_a_quantisers_checkpoint_runs_in_its_own_codes(variant, name, tmp_path):
    made, ids = written(tmp_path, name, variant), some_ids(8)
    with unstall.load(made.folder, dtype="float16", backend="torch", device=DEVICE, context=64) as loaded:
        assert FORMATS[name].label in str(loaded.placement)
        pairs = zip(reference_logits(checkpoint_of(made.twin), ids), loaded.logits(ids), strict=True)
    # The median, as rounding may change a token's experts.
    assert np.median([divergence(expected[None], found[None]) for expected, found in pairs]) < 2e-3
