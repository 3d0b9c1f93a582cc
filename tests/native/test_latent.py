"""Latent attention against the keys and values that it never makes, and the same bits however it is cut up."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native.probes import error, feed, open_ops, outputs
from tests.support import reference
from tests.support.specs import RMS, rotary
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import FLOAT32, Precision
from unstall.ir.operands import Buffer
from unstall.ir.spec import Attention, LatentAttention
from unstall.passes.latent import latent_attention
from unstall.passes.weight_maker import WeightMaker

TOLERANCE = {"float32": 5e-6, "operand": 3e-3, "int8": 2e-2}

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.parametrize("cache", TOLERANCE)]


def uncompressed(x, spec, values):
    def weight(name):
        return values[f"layers.0.{name}"].astype(float)

    def rotated(ends):
        return reference.rotate(np.dstack([ends[..., ::2], ends[..., 1::2]]), positions, spec.position)

    positions = np.arange(len(x))
    latents, shared = np.split(x @ weight("latent").T, [spec.rank], 1)
    latents = latents / np.sqrt((latents**2).mean(1, keepdims=True) + RMS.epsilon) * weight("latent_norm")
    q, ends = np.split((x @ weight("q").T).reshape(len(x), spec.heads, -1), [spec.unrotated_size], 2)
    k = np.tensordot(latents, weight("key_up").reshape(spec.heads, spec.rank, -1), (1, 1))
    v = (latents @ weight("value_up").T).reshape(len(x), spec.heads, -1)
    q, k = np.dstack([q, rotated(ends)]), np.dstack([k, rotated(shared[:, None]).repeat(spec.heads, 1)])
    return reference.attend(q, positions, k, v, Attention(spec.heads, spec.heads, spec.query_size, spec.scale))


def ops_of(spec, cache, x):
    precision = replace(Precision(FLOAT32, FLOAT32, FLOAT32), cache=cache)
    return latent_attention(spec, 0, WeightMaker(precision, "mixer", 0), x, None)[0]


def check(spec, cache, chunks, other_chunks):
    rng, x = np.random.default_rng(spec.rank), Buffer("x", 24)
    ops = ops_of(spec, cache, x)
    values = {w.name: rng.standard_normal(w.shape, np.float32) / w.shape[-1] ** 0.5 for op in ops for w in op.weights}
    values["layers.0.latent_norm"] += 1
    values["embedding"] = rng.standard_normal((sum(chunks), x.width), np.float32)
    ops = [feed(x, range(sum(chunks))), *ops]
    got = outputs(open_ops(ops, values, threads=3), chunks)
    assert error(got, uncompressed(values["embedding"], spec, values)) < TOLERANCE[cache]
    np.testing.assert_array_equal(outputs(open_ops(ops, values, threads=1), other_chunks), got)


@pytest.mark.parametrize(
    ("heads", "rank", "unrotated", "rotated", "value"), [(2, 512, 128, 64, 128), (3, 7, 5, 2, 9), (29, 100, 33, 18, 20)]
)
def test_sizes(heads, rank, unrotated, rotated, value, cache):
    spec = LatentAttention(heads, rank, unrotated, value, 0.1, rotary(rotated), RMS)
    check(spec, cache, [1, 2, 3, 4, 5, 6, 29, 1], [51])


def test_across_segments(cache):
    spec = LatentAttention(5, 20, 8, 8, 0.3, rotary(4, 1.2), RMS)
    check(spec, cache, [128, 125, 1, 1, 1, 1, 7, 128, 117, 9, 1, 3], [100, 100, 100, 100, 100, 22])


@pytest.mark.parametrize(
    ("index", "change", "complaint"),
    [
        (2, lambda op: {"heads": 5}, "by head do not suit"),
        (2, lambda op: {"weight": replace(op.weight, rows=48)}, "by head do not suit"),
        (2, lambda op: {"weight": replace(op.weight, columns=13)}, "by head do not suit"),
        (3, lambda op: {"attention": replace(op.attention, heads=4)}, "buffers do not suit"),
        (3, lambda op: {"queries": op.source}, "buffers do not suit"),
        (3, lambda op: {"latents": op.queries}, "buffers do not suit"),
        (3, lambda op: {"store": replace(op.store, size=20)}, "store does not suit"),
    ],
)
def test_ops_of_the_wrong_size_are_refused(index, change, complaint, cache):
    x = Buffer("x", 24)
    ops = ops_of(LatentAttention(3, 20, 8, 8, 0.3, rotary(4), RMS), cache, x)
    ops[index] = replace(ops[index], **change(ops[index]))
    values = {weight.name: np.ones(weight.shape, np.float32) for op in ops for weight in op.weights}
    with pytest.raises(UnsupportedError, match=complaint):
        open_ops([feed(x, range(2)), *ops], {**values, "embedding": np.ones((2, x.width), np.float32)})
