"""Whole programs: against the reference back end, and the same bits whatever the threads, batch and chunking."""

import numpy as np
import pytest

from tests.native.probes import as_packed, error, logits, open_model
from tests.support.reference import ReferenceBackend
from tests.support.specs import SPECS, make_step, random_weights
from unstall.core.errors import ArgumentError
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias, Draw, Limits

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore:Running on the portable")]
TOKENS = np.random.default_rng(0).integers(0, 203, 300)
SPEC = SPECS["grouped-rotary"]


@pytest.mark.parametrize("name", SPECS)
def test_matches_the_reference(name):
    spec, weights = SPECS[name], random_weights(SPECS[name])

    def run(backend):
        backend.submit(make_step((TOKENS[:20], 0, [3]))._replace(draws=()))
        mixed = logits(backend, (TOKENS[20:35], 20, [3, 1]), (TOKENS[50:53], 0, [2]), last_only=True)
        return np.concatenate([mixed, logits(backend, (TOKENS[35:36], 35, [3, 1]), (TOKENS[53:56], 3, [2]))])

    wanted = run(ReferenceBackend(spec, weights, Limits(32, 8, 64, 64)))
    for precision, limit in {"float32": 2e-6, "float16": 2e-3, "bfloat16": 0.015, "int8": 0.04}.items():
        assert error(run(open_model(spec, weights, precision)), wanted) < limit, precision
    # Against the values that int4 holds, only the rounding of activations is left.
    wanted = run(ReferenceBackend(spec, as_packed(spec, weights, "int4"), Limits(32, 8, 64, 64)))
    assert error(run(open_model(spec, weights, "int4")), wanted) < 0.02


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8", "int4"])
@pytest.mark.parametrize("name", ["grouped-rotary", "parallel-partial-rotary", "latent"])
def test_same_bits(name, precision):
    spec, weights, how = SPECS[name], random_weights(SPECS[name]), Sampling(1.5, top_p=0.9, repetition_penalty=1.2)

    def run(threads, chunks, neighbours):
        backend, drawn = open_model(spec, weights, precision, threads), []
        for start, count in zip(np.cumsum([0, *chunks]), chunks, strict=False):
            others = [(TOKENS[-n:], 0, [10 + i]) for i, n in enumerate(neighbours)]
            step = make_step(*others, (TOKENS[start : start + count], start, [2, 0]), sampling=how, key=7)
            drawn += backend.submit(step).result()[-count:]
        return [(d.token, d.logits.tobytes()) for d in drawn]

    alone = run(1, [40], [])
    assert run(2, [1, 1, 2, 3, 5, 12, 16], []) == alone
    assert run(3, [33, 1, 6], [1, 17, 3]) == alone
    assert run(5, [38, 1, 1], [1, 1]) == alone


@pytest.mark.any_set
def test_copies_run_in_order_and_carry_the_history():
    backend, how = open_model(SPEC, random_weights(SPEC), "int8"), Sampling(frequency_penalty=1.0)
    logits(backend, (TOKENS[:40], 0, [0, 1]), (TOKENS[100:130], 0, [5]))

    def scores(pages, copies=()):
        step = make_step((TOKENS[40:41], 40, pages), copies=copies, sampling=how, keep_scores=True)
        return backend.submit(step).result()[0].scores

    copied = scores([0, 6], [(1, 5), (5, 6), (6, 6)])
    np.testing.assert_array_equal(copied, scores([0, 1]))
    assert (copied != scores([0, 7])).any()


def test_what_a_page_held_before_does_not_show():
    weights = random_weights(SPEC)
    weights["embedding"].array[202] = np.nan
    backend = open_model(SPEC, weights, "bfloat16")
    assert np.isnan(logits(backend, ([202] * 32, 0, [0]))).all()
    np.testing.assert_array_equal(logits(backend, ([1, 2, 3], 0, [0])), logits(backend, ([1, 2, 3], 0, [1])))


@pytest.mark.any_set
def test_bad_steps_are_refused_and_change_nothing():
    backend = open_model(SPEC, random_weights(SPEC), cache_tokens=128)
    logits(backend, (TOKENS[:5], 0, [0]))
    good = make_step((TOKENS[5:8], 5, [0]))
    wanted = backend.submit(good).result()[-1].logits

    def arrays(**changes):
        return good._replace(**{name: np.array(value, np.int32) for name, value in changes.items()})

    def draw(row=0, sequence=0, how=None, **wanted):
        return good._replace(draws=(Draw(row, sequence, how or Sampling(), **wanted),))

    bad = [
        *(arrays(tokens=tokens) for tokens in ([], [1, 2], [1, 2, 203], [1, -1, 2])),
        *(arrays(positions=p) for p in ([0, 1], [-1, 0, 1], [0, 2, 3], [30, 31, 32], [2**31 - 1] * 3)),
        *(arrays(starts=starts) for starts in ([0], [1, 3], [0, 4], [0, 2], [0, 1, 3])),
        *(arrays(page_tables=tables) for tables in ([[4]], [[-1]], [[]], [0], [[0], [1]])),
        arrays(starts=[0, 5, 3], page_tables=[[0], [1]]),
        arrays(starts=[0, 0, 3], page_tables=[[0], [1]]),
        arrays(positions=[511, 512, 513], page_tables=[[0] * 17]),
        make_step((TOKENS[:257], 0, [0] * 9), last_only=True),
        make_step((TOKENS[:129], 0, [0] * 9)),
        *(good._replace(copies=((1, 0), copy)) for copy in ((0, 4), (-1, 0), (0,), (0, 2**40))),
        *(draw(row=row) for row in (-1, 3, 2**40)),
        draw(sequence=1),
        draw(key=-1),
        draw(logprobs=-2),
        draw(how=Sampling(float("nan"))),
        draw(how=Sampling(1.0, top_p=-0.5)),
        draw(mask=np.ones(6, np.uint32)),
        *(draw(bias=Bias(np.int32(ids), np.float32([1]))) for ids in ([203], [-1], [1, 2])),
    ]
    for step in bad:
        with pytest.raises(ArgumentError, match="This step cannot run"):
            backend.submit(step)
    np.testing.assert_array_equal(backend.submit(good).result()[-1].logits, wanted)
