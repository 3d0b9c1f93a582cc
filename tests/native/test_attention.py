"""Attention against NumPy, with pages out of order, and the same bits however it is cut up."""

import numpy as np
import pytest

from tests.native.probes import error, feed, open_ops, outputs
from tests.support import reference
from tests.support.specs import LAYER, RMS, rotary
from unstall.ir.operands import Buffer, Vector, WeightedNorm
from unstall.ir.ops import Attend
from unstall.ir.spec import Alibi, Attention
from unstall.ir.stores import KeyValues

TOLERANCE = {"float32": 3e-6, "operand": 2e-3, "int8": 3e-2}

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.parametrize("cache", TOLERANCE)]


def prepare(spec, tokens, cache):
    rng = np.random.default_rng(spec.head_size)
    qkv = Buffer("qkv", spec.query_width + 2 * spec.kv_width)
    values = {name: rng.standard_normal(spec.head_size, np.float32) for name in ("query", "key", "bias")}
    values["embedding"] = rng.standard_normal((tokens, qkv.width), np.float32)
    norms = [
        spec.head_norm and WeightedNorm(spec.head_norm, Vector(name, spec.head_size), Vector("bias", spec.head_size))
        for name in ("query", "key")
    ]
    store = KeyValues(0, spec.kv_heads, spec.head_size, cache, spec.window)
    sinks = Vector("sinks", spec.heads) if spec.sinks else None
    if sinks:
        values["sinks"] = np.float32([-200, 2, 6, 200])  # exp() of the outer two is beyond a float
    attend = Attend(Buffer("out", spec.query_width), qkv, store, spec, *norms, sinks)
    return [feed(qkv, range(tokens)), attend], values


def check(spec, cache, chunks, other_chunks):
    ops, values = prepare(spec, sum(chunks), cache)
    positions = np.arange(sum(chunks))
    q, k, v = reference.split_heads(values["embedding"].astype(float), positions, ops[1], values)
    got = outputs(open_ops(ops, values, threads=3), chunks)
    assert error(got, reference.attend(q, positions, k, v, spec, values.get("sinks"))) < TOLERANCE[cache]
    if cache == "int8":  # a code near a tie may differ
        rounded = reference.in_eight_bits(k, spread=True), reference.in_eight_bits(v)
        assert np.abs(got - reference.attend(q, positions, *rounded, spec, values.get("sinks"))).mean() < 1e-4
    np.testing.assert_array_equal(outputs(open_ops(ops, values, threads=1), other_chunks), got)


@pytest.mark.parametrize("size", [2, 6, 16, 30, 48, 64, 80, 112, 128, 254, 256, 512])
def test_head_sizes(size, cache):
    check(Attention(2, 2, size, size**-0.5, rotary(size)), cache, [1, 2, 3, 4, 5, 6, 19, 1], [41])


@pytest.mark.parametrize(
    "spec",
    [
        Attention(6, 2, 8, 0.9, rotary(4, 1.2), head_norm=RMS),
        Attention(3, 3, 10, 0.3, Alibi((0.5, 0.01, 0.001)), clip=1.0),
        Attention(2, 1, 18, 0.2, rotary(18), window=37, soft_cap=1.5, head_norm=LAYER),
        Attention(1, 1, 4, 1.0, window=1),
        Attention(1, 1, 4, 1.0, window=258),
        Attention(4, 2, 8, 0.5, sinks=True),
    ],
    ids=["grouped", "alibi", "capped", "own-key", "long-window", "sinks"],
)
def test_across_segments(spec, cache):
    check(spec, cache, [128, 125, 1, 1, 1, 1, 7, 128, 117, 9, 1, 3], [100, 100, 100, 100, 100, 22])


@pytest.mark.parametrize(("size", "window"), [(64, None), (144, None), (72, 90), (16, 300)])
def test_a_prompt_has_the_bits_of_a_few_tokens_at_a_time(size, window, cache):
    spec = Attention(2, 1, size, size**-0.5, rotary(size), window=window)
    check(spec, cache, [5] * 112, [128, 101, 128, 64, 128, 11])


def test_one_kv_head_under_many_queries(cache):
    check(Attention(29, 1, 4, 0.5, rotary(4)), cache, [128, 127, 1, 1, 2], [120, 120, 19])


def test_huge_keys_and_values_stay_finite(cache):
    ops, values = prepare(Attention(2, 1, 8, 1.0), 20, cache)
    values["embedding"] *= 1e6
    assert np.isfinite(outputs(open_ops(ops, values), [19, 1])).all()


def test_a_large_element_of_every_key_leaves_the_rest_their_precision(cache):
    spec = Attention(1, 1, 64, 0.125)
    ops, values = prepare(spec, 60, cache)
    values["embedding"][:, [0, 64]] = 0, 60  # in the queries and in the keys
    q, k, v = reference.split_heads(values["embedding"].astype(float), np.arange(60), ops[1], values)
    wanted, unrotated = (reference.attend(q, np.arange(60), x, v, spec) for x in (k, reference.in_eight_bits(k)))
    assert np.abs(outputs(open_ops(ops, values), [60]) - wanted).mean() < np.abs(unrotated - wanted).mean() / 3


def test_what_an_earlier_sequence_left_in_a_page_is_not_read(cache):
    ops, values = prepare(Attention(2, 1, 8, 0.5), 32, cache)
    values["embedding"][21:] = np.nan
    backend = open_ops(ops, values)
    first = outputs(backend, [21, 11])
    assert np.isfinite(first[:21]).all() and np.isnan(first[21:]).all()
    np.testing.assert_array_equal(outputs(backend, [19, 1, 1]), first[:21])
