"""Each family of mixtures gives transformers' logits with its experts in RAM, and over two ranks."""

from contextlib import closing

import numpy as np
import pytest

import unstall
from tests.gpu.test_ranks import Threads
from tests.gpu.test_split import pytestmark
from tests.support.checkpoints import MIXTURES, assert_same_logits, checkpoint_of, oracle_logits, some_ids, tiny
from tests.support.matrix import cases
from tests.support.specs import make_step, with_slots
from unstall.backends.torch.streaming import Streamed
from unstall.ir.step import NO_SLOT
from unstall.placement.streaming import InRam

__all__ = ["pytestmark"]

USUAL = ["deepseek-v3", "gemma4-moe", "gpt-oss", "nemotron-h-latent", "qwen3-next"]
OTHERS = [variant for variant in MIXTURES if variant not in USUAL]
NORMALISED_ACROSS_HEADS = {"granite-hybrid-moe", "minimax-m2", "olmoe"}  # ranks refuse them
IDS = some_ids(16)


@pytest.mark.filterwarnings("ignore:The experts of")
@pytest.mark.parametrize("variant", cases(USUAL, OTHERS))
def test_experts_in_ram(variant, monkeypatch):
    fetched, fetch = [], Streamed.fetch
    monkeypatch.setattr(Streamed, "fetch", lambda matrix: fetched.append(fetch(matrix)))
    monkeypatch.setattr(InRam, "saved_seconds", lambda layer, tokens: tokens - 10)
    folder, theirs = tiny(variant)
    expected = oracle_logits(theirs, IDS)
    with unstall.load(folder, backend="torch", device="cpu", dtype="float32", threads=1, cpu_moe=True) as model:
        assert any(part.detail == "experts" for part in model.placement.parts)
        for length in (8, 16):
            assert_same_logits(model.logits(IDS[:length]), expected[:length])
            assert bool(fetched) == (length > 10)


@pytest.mark.parametrize("variant", cases(USUAL, [one for one in OTHERS if one not in NORMALISED_ACROSS_HEADS]))
@pytest.mark.parametrize("kernels", ["torch", "native"])
def test_two_ranks(variant, kernels):
    checkpoint, step = checkpoint_of(tiny(variant).folder), with_slots(make_step((IDS, 0, [0])), (NO_SLOT, 0))
    with closing(Threads(checkpoint.spec, kernels, 2, weights=checkpoint.open_weights())) as backend:
        logits = np.array([drawn.logits.tolist() for drawn in backend.submit(step).result()])
    assert_same_logits(logits, oracle_logits(tiny(variant).model, IDS))
