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

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.parametrize("wide", [True, False], ids=["32", "16"])]


def prepare(spec, tokens, wide):
    rng = np.random.default_rng(spec.head_size)
    qkv = Buffer("qkv", spec.query_width + 2 * spec.kv_width)
    values = {name: rng.standard_normal(spec.head_size, np.float32) for name in ("query", "key", "bias")}
    values["embedding"] = rng.standard_normal((tokens, qkv.width), np.float32)
    norms = [
        spec.head_norm and WeightedNorm(spec.head_norm, Vector(name, spec.head_size), Vector("bias", spec.head_size))
        for name in ("query", "key")
    ]
    store = KeyValues(0, spec.kv_heads, spec.head_size, "float32" if wide else "operand", spec.window)
    sinks = Vector("sinks", spec.heads) if spec.sinks else None
    if sinks:
        values["sinks"] = np.float32([-200, 2, 6, 200])  # exp() of the outer two is beyond a float
    attend = Attend(Buffer("out", spec.query_width), qkv, store, spec, *norms, sinks)
    return [feed(qkv, range(tokens)), attend], values


def check(spec, wide, chunks, other_chunks):
    ops, values = prepare(spec, sum(chunks), wide)
    positions = np.arange(sum(chunks))
    q, k, v = reference.split_heads(values["embedding"].astype(float), positions, ops[1], values)
    got = outputs(open_ops(ops, values, threads=3), chunks)
    assert error(got, reference.attend(q, positions, k, v, spec, values.get("sinks"))) < (3e-6 if wide else 2e-3)
    np.testing.assert_array_equal(outputs(open_ops(ops, values, threads=1), other_chunks), got)


@pytest.mark.parametrize("size", [2, 6, 16, 30, 48, 64, 80, 112, 128, 254, 256])
def test_head_sizes(size, wide):
    check(Attention(2, 2, size, size**-0.5, rotary(size)), wide, [1, 2, 3, 4, 5, 6, 19, 1], [41])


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
def test_across_segments(spec, wide):
    check(spec, wide, [128, 125, 1, 1, 1, 1, 7, 128, 117, 9, 1, 3], [100, 100, 100, 100, 100, 22])


def test_one_kv_head_under_many_queries(wide):
    check(Attention(29, 1, 4, 0.5, rotary(4)), wide, [128, 127, 1, 1, 2], [120, 120, 19])


def test_huge_keys_and_values_stay_finite(wide):
    ops, values = prepare(Attention(2, 1, 8, 1.0), 20, wide)
    values["embedding"] *= 1e6
    assert np.isfinite(outputs(open_ops(ops, values), [19, 1])).all()
