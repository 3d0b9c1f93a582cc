"""Layers with a sliding window give their pages back, and no result changes."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import unstall
from tests.engine.test_scheduler import EagerSpeculation
from tests.hf import pairs
from tests.support.checkpoints import assert_same_logits, oracle_logits, some_ids, tiny
from unstall.ir.step import NO_PAGE
from unstall.model import runtime_of

WINDOW = 5  # of the tiny models
SMALL = {"device": "cpu", "threads": 1, "cache_tokens": 768}
SAMPLED = {"max_new_tokens": 70, "temperature": 0.8, "frequency_penalty": 0.1, "seed": 7, "logprobs": 2}


@contextmanager
def giving_pages_back(model):
    """Fails unless some step within the block goes without its sequence's first page."""
    backend = runtime_of(model).loop.backend
    with patch.object(backend, "submit", wraps=backend.submit) as submit:
        yield
    assert any(call.args[0].windows[WINDOW].tables[0, 0] == NO_PAGE for call in submit.call_args_list)


def prompts(count):
    rng, shared = random.Random(0), some_ids(150)
    return [shared[: rng.choice([0, 64, 97, 150])] + [rng.randrange(3, 9)] * rng.randint(1, 20) for _ in range(count)]


@pytest.mark.filterwarnings("ignore:The draft model's KV cache is full")
@pytest.mark.parametrize("variant", ["gemma3", "mistral"])
@pytest.mark.parametrize("draft", [None, "lookup", "itself"])
def test_native_gives_the_bits_that_it_gives_when_it_keeps_every_position(variant, draft, monkeypatch):
    folder = tiny(variant).folder
    with (
        patch("unstall.ir.step.window_tokens", return_value={}),
        unstall.load(folder, backend="native", prefix_cache=False, draft=None, **SMALL) as plain,
    ):
        assert not runtime_of(plain).loop.backend.limits.windows
        wanted = [plain.generate(prompt, **SAMPLED) for prompt in prompts(12)]
        logits = plain.logits(some_ids(250))
    monkeypatch.setattr("unstall.api.loading.Speculation", EagerSpeculation)
    model = unstall.load(folder, backend="native", draft=folder if draft == "itself" else draft, **SMALL)
    with model, giving_pages_back(model):
        with ThreadPoolExecutor(12) as callers:  # more than the cache holds, so some are preempted
            got = list(callers.map(partial(model.generate, **SAMPLED), prompts(12)))
        assert np.array_equal(model.logits(some_ids(250)), logits)
    assert [(one.token_ids, one.logprobs) for one in got] == [(one.token_ids, one.logprobs) for one in wanted]
    assert any(one.timings.cached_tokens >= 128 for one in got)
    assert any(one.timings.drafted_tokens for one in got) == (draft is not None)


@pytest.mark.filterwarnings("ignore::unstall.UnstallWarning")
@pytest.mark.parametrize("layout", ["torch", "split", "ranks"])
def test_other_layouts_match_transformers(layout):
    folder, theirs = tiny("gemma3")
    keywords = {"backend": "torch", "dtype": "float32", **SMALL}
    if layout == "split":
        with unstall.load(folder, **keywords) as whole:
            keywords["vram_budget"] = f"{whole.placement.devices[0].total * 6 // 10}B"
    elif layout == "ranks":
        keywords |= {"backend": "native", "tensor_parallel": 2}
    with unstall.load(folder, **keywords) as model, giving_pages_back(model):
        assert model.placement.backend == layout
        assert_same_logits(model.logits(some_ids(250)), oracle_logits(theirs, some_ids(250)))
        batch = [*prompts(5), prompts(1)[0]]
        for prompt, completion in zip(batch, model.generate_batch(batch, max_new_tokens=40), strict=True):
            logits = oracle_logits(theirs, [*prompt, *completion.token_ids[:-1]])
            assert logits[len(prompt) - 1 :].argmax(1).tolist() == completion.token_ids


@pytest.mark.parametrize("backend", pairs.BACKENDS)
def test_beams_match_transformers(backend):
    ours, theirs = pairs.load("gemma3", backend=backend, cache_tokens=768), tiny("gemma3").model
    ids, options = torch.tensor([some_ids(90)]), {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 45}
    with giving_pages_back(ours.unstall_model):
        assert ours.generate(ids, **options).tolist() == theirs.generate(ids, **options).tolist()
