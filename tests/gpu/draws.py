"""Draws that between them use every part of the sampler, and their comparison with the reference."""

from dataclasses import replace

import numpy as np
import torch

from tests.gpu.harness import assert_close, one_layer
from tests.support import reference
from tests.support.specs import SPECS, make_step
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.outputs import Pending
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias

VOCABULARY = 2100  # three chunks, the last one ragged
SPEC = replace(one_layer(SPECS["grouped-rotary"]), vocabulary=VOCABULARY)

_BIAS = Bias(np.int32([5, 2099, 1024]), np.float32([9, -np.inf, 8.5]))
_MASK = np.random.default_rng(0).integers(0, 2**32, -(-VOCABULARY // 32), np.uint32)
_PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.4, "presence_penalty": 0.3}

# Each list is one step, so its draws must not disturb each other.
BATCHES = {
    "greedy": [{"logprobs": 3}, {}],
    "adjusted": [
        {"bias": _BIAS},
        {"mask": _MASK, "logprobs": 0},
        {"mask": np.zeros_like(_MASK), "sampling": Sampling(1.0)},
        {"sampling": Sampling(**_PENALTIES), "prompt_length": 7},
        {"sampling": Sampling(0.5, min_p=0.05)},
    ],
    "filtered": [
        {"sampling": Sampling(0.8, top_k=40)},
        {"sampling": Sampling(1.3, top_p=0.9)},
        {"sampling": Sampling(0.6, 300, 0.8, 0.01, **_PENALTIES), "bias": _BIAS, "mask": _MASK},
        {"sampling": Sampling(0.0, top_k=3, top_p=0.2)},
    ],
    "extreme": [
        {"sampling": Sampling(1.0, top_p=0.0)},
        {"sampling": Sampling(2.0, top_k=VOCABULARY + 5, min_p=1.0)},
    ],
    "typical": [{"sampling": Sampling(1.0, min_p=0.001, typical_p=0.6)}, {"sampling": Sampling(1.0)}],
}


def compare_draws(backend, batch, seed=0):
    """The logits are set by hand, with ties and a NaN, so that the same tokens must come out."""
    rng, state = np.random.default_rng(seed), backend.state
    histories = [rng.integers(0, 12, 18) for _ in batch]
    step = make_step(*((tokens, 0, [2 * i + 1, 2 * i]) for i, tokens in enumerate(histories)), last_only=True)
    keys = rng.integers(0, 2**64, len(batch), np.uint64).tolist()
    draws = [d._replace(key=k, keep_scores=True, **more) for d, k, more in zip(step.draws, keys, batch, strict=True)]
    logits = (rng.standard_normal((len(batch), VOCABULARY)) * 24).round().astype(np.float32) / 8
    logits[:, [700, 1800]] = logits.max(1, keepdims=True)
    logits[[draw.logprobs is None for draw in draws], 33] = np.nan

    inputs = Stager(state).stage(step._replace(draws=tuple(draws)), backend.ops.static_lengths)
    state.logits[: len(batch)] = torch.from_numpy(logits)
    backend.ops.begin(inputs)
    backend.ops.sample(inputs)
    for drawn, row, draw, history in zip(Pending(state, draws).result(), logits, draws, histories, strict=True):
        expected = reference.sample(row, draw, history)
        assert_close(drawn.scores, expected.scores, 1e-6, str(draw.sampling))
        assert drawn.token == expected.token
        assert (drawn.logprobs is None) == (expected.logprobs is None)
        if expected.logprobs:
            ours, theirs = ([one.logprob, *one.top.values()] for one in (drawn.logprobs, expected.logprobs))
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
