"""Where norms are folded and where long steps are rounded to int8, and how to say otherwise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.gpu.harness import conversation, open_tiny
from tests.support.opening import whole_partition
from tests.support.specs import SPECS
from unstall.backends.torch.config import config_for
from unstall.backends.torch.int8_prefill import MOST_UNROUNDED_ROWS, rotation
from unstall.backends.traits.torch import gpu
from unstall.core.errors import ArgumentError, UnstallWarning
from unstall.placement.settings import BackendSettings

SPEC = replace(SPECS["grouped-rotary"], context=512)


def logits(tokens, quantize):
    backend = open_tiny(SPEC, "float16", quantize, device="cpu")
    return np.asarray(backend.submit(next(conversation(SPEC, (tokens,)))).result()[-1].logits)


@pytest.mark.parametrize(
    ("tokens", "quantize", "rounds"),
    [(MOST_UNROUNDED_ROWS + 1, "int8", True), (MOST_UNROUNDED_ROWS, "int8", False), (300, None, False)],
)
def test_int8_prefill_is_only_when_asked_and_for_long_steps_of_codes(tokens, quantize, rounds, monkeypatch):
    usual = logits(tokens, quantize)
    monkeypatch.setenv("UNSTALL_INT8_PREFILL", " On ")
    error = np.linalg.norm(logits(tokens, quantize) - usual) / np.linalg.norm(usual)
    assert 0 < error < 0.05 if rounds else error == 0


def test_int8_prefill_says_when_it_cannot_be_had(monkeypatch):
    monkeypatch.setenv("UNSTALL_INT8_PREFILL", "1")
    partition = whole_partition("torch", SPEC, BackendSettings("float16", 64, cache_tokens=64))
    assert config_for(replace(partition, device=gpu(0, "A100", 2**35, 1e12, (8, 0)))).int8_prefill
    with pytest.warns(UnstallWarning, match="compute capability 8.0 or more"):
        assert not config_for(replace(partition, device=gpu(0, "T4", 2**34, 3e11, (7, 5)))).int8_prefill


def test_a_switch_is_on_or_off(monkeypatch):
    monkeypatch.setenv("UNSTALL_FOLD_NORMS", "maybe")
    with pytest.raises(ArgumentError, match="UNSTALL_FOLD_NORMS is 'maybe'"):
        open_tiny(SPEC, device="cpu")


def test_the_rotation_keeps_products_and_spreads_a_constant():
    signs = rotation(torch.device("cpu"))
    assert torch.equal(signs @ signs.T, 128 * torch.eye(128))
    assert signs.sum(0).abs().max() == 16


@pytest.mark.parametrize("name", SPECS)
def test_norms_are_folded_only_where_the_stream_is_safe(name):
    pytest.importorskip("triton")
    from unstall.backends.torch.kernels.operands import FoldedNorms

    config = open_tiny(SPECS[name], "bfloat16", device="cpu").state.config
    assert all(norm.norm.kind == "rms" and not norm.bias for norm in FoldedNorms(config, set()).begun.values())
    for unsafe in ({"arithmetic": "float16"}, {"program": replace(config.program, whole=False)}):
        assert not FoldedNorms(replace(config, **unsafe), set()).begun
