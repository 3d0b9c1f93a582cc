"""The sampler against the reference, on rows of logits that the test chooses."""

import numpy as np
import pytest

from tests.native.probes import feed, open_ops
from tests.support import reference
from tests.support.specs import make_step
from unstall.ir.operands import Buffer
from unstall.ir.sampling import NO_TOKEN, Sampling, derive_key
from unstall.ir.step import Bias

pytestmark = pytest.mark.usefixtures("kernels")
SETTINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.7, frequency_penalty=0.3, presence_penalty=-0.4),
    Sampling(1.0),
    Sampling(0.05),
    *(Sampling(0.8, top_k=k) for k in (1, 40, 3000)),
    *(Sampling(1.3, top_p=p) for p in (0.0, 0.31, 0.953)),
    *(Sampling(0.7, min_p=p) for p in (0.02, 1.0)),
    *(Sampling(1.0, typical_p=p) for p in (0.0, 0.61)),
    Sampling(1.0, top_p=0.93, min_p=0.1),
    Sampling(2.0, 300, 0.93, 0.01, 0.87, 1.3, 0.1, 0.2),
]


def opened(rows):
    return open_ops([feed(Buffer("rows", rows.shape[1]), rows)], {"embedding": rows})


def compare(backend, rows, history, how, **wanted):
    step = make_step((history, 0, [4]), sampling=how, prompt_length=2, **wanted)
    step = step._replace(draws=tuple(draw._replace(key=derive_key(1, draw.row)) for draw in step.draws))
    bare = step._replace(draws=tuple(draw._replace(keep_logits=False, logprobs=None) for draw in step.draws))
    full = step._replace(draws=tuple(draw._replace(keep_scores=True) for draw in step.draws))
    for draw, got, quick in zip(full.draws, backend.submit(full).result(), backend.submit(bare).result(), strict=True):
        expected = reference.sample(rows[draw.row], draw, history[: draw.row + 1])
        assert got.token == quick.token == expected.token, how
        np.testing.assert_array_equal(got.logits, rows[draw.row])
        np.testing.assert_allclose(got.scores, expected.scores, rtol=1e-6, atol=1e-6, err_msg=str(how))
        if draw.logprobs is not None:
            assert list(got.logprobs.top) == list(expected.logprobs.top)
            assert got.logprobs.top == pytest.approx(expected.logprobs.top, abs=1e-5)
            assert got.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=1e-5)


@pytest.mark.parametrize("vocabulary", [1, 7, 203, 5003])
def test_matches_the_reference(vocabulary):
    rng = np.random.default_rng(vocabulary)
    rows = rng.standard_normal((6, vocabulary), np.float32) * np.float32([[0.1], [1], [3], [10], [2], [0]])
    rows[4] = rows[4].round()  # ties
    backend, history = opened(rows), rng.integers(0, min(3, vocabulary), 6)
    bias = Bias(np.int32([vocabulary - 1]), np.float32([2.5]))
    mask = rng.integers(0, 2**32, -(-vocabulary // 32), np.uint32)
    mask[0], mask[1:2], mask[2:3] = mask[0] | 1, 0, 2**32 - 1
    for how in SETTINGS:
        compare(backend, rows, history, how, logprobs=5)
        compare(backend, rows, history, how, bias=bias, mask=mask)


def test_a_large_vocabulary():
    rows = np.random.default_rng(0).standard_normal((2, 150_001), np.float32) * np.float32([[2], [5]])
    backend = opened(rows)
    for how in (Sampling(1.0, top_p=0.9), Sampling(1.0, top_k=50)):
        compare(backend, rows, np.array([0, 1]), how, logprobs=20)


def test_nan_and_infinities():
    rows = np.zeros((4, 40), np.float32)
    rows[0], rows[1, 1:], rows[2, 33], rows[3] = np.nan, np.nan, np.inf, -np.inf
    rows[3, 20] = -3e38
    backend = opened(rows)
    for how in (Sampling(), Sampling(0.5), Sampling(1.0, 3, 0.5, 0.1, 0.5), Sampling(1.0, top_p=0.5)):
        drawn = backend.submit(make_step(([0] * 4, 0, [0]), sampling=how, logprobs=3)).result()
        assert [d.token for d in drawn] == [NO_TOKEN, 0, 33, 20]
