"""Packing, products and what is fused into them, against NumPy."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from tests.native.probes import error, feed, open_ops, outputs, stored
from tests.support import reference
from tests.support.specs import LAYER, RMS, SPECS
from unstall.backends.traits import NATIVE
from unstall.ir.encodings import BFLOAT16, FLOAT16, FLOAT32, INT4, INT6, INT8, ROTATED8, Floats
from unstall.ir.operands import Buffer, Matrix, Vector, WeightedNorm
from unstall.ir.ops import Linear, Normalize
from unstall.passes.lower import lower
from unstall.placement.settings import BackendSettings

DTYPES = {FLOAT32: np.float32, BFLOAT16: ml_dtypes.bfloat16, FLOAT16: np.float16}
each_encoding = pytest.mark.parametrize(
    "encoding", [*DTYPES, INT8, ROTATED8, INT6, INT4], ids=lambda encoding: encoding.name
)
pytestmark = pytest.mark.usefixtures("kernels")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def product(inputs, weight, encoding, chunks):
    source, out = Buffer("source", weight.shape[1]), Buffer("out", len(weight))
    ops = [feed(source, inputs), Linear(out, source, Matrix("weight", *weight.shape, encoding))]
    return outputs(open_ops(ops, {"embedding": inputs, "weight": weight}), chunks)


def survives_rounding(rows, columns, group=32):
    """Inputs that bfloat16 and int8 hold exactly, with another scale for each row and group."""
    rng = np.random.default_rng(columns)
    codes = rng.integers(-127, 128, (rows, columns))
    codes[:, ::group] = 127
    return (codes * 2.0 ** rng.integers(-7, -4, (rows, columns)).repeat(group, 1)[:, :columns]).astype(np.float32)


def test_floats_round_as_numpy_does():
    values = normal(19, 45) * np.float32(10.0) ** np.linspace(-9, 4, 45, dtype=np.float32)
    for source in DTYPES.values():
        for encoding, target in DTYPES.items():
            wanted = values.astype(source).astype(np.float32).astype(target).astype(np.float32)
            np.testing.assert_array_equal(stored(values.astype(source), encoding), wanted)


@pytest.mark.parametrize(
    ("encoding", "limit"),
    [(INT8, 0.0075), (ROTATED8, 0.0065), (INT6, 0.0205), (INT4, 0.074)],
    ids=["8", "rotated", "6", "4"],
)
def test_codes_are_close_whatever_the_scale_of_a_row(encoding, limit):
    """Rounding 32 normal values to 4 bits from their range alone leaves 0.078."""
    scales = np.float32(10.0) ** np.linspace(-8, 6, 37, dtype=np.float32)[:, None]
    values = normal(37, 333)
    assert np.sqrt(np.mean((stored(values * scales, encoding) / scales - values) ** 2)) < limit


@each_encoding
def test_flat_rows_keep_their_value(encoding):
    values = np.float32([[0], [1.5], [-3], [2**-10]]).repeat(70, 1)
    np.testing.assert_allclose(stored(values, encoding), values, rtol=0.01)


@pytest.mark.parametrize("encoding", [INT6, INT4], ids=["6", "4"])
def test_important_columns_get_less_error(encoding):
    values, importance = normal(32, 256), np.exp(3 * normal(256))
    plain, weighted = (((stored(values, encoding, i) - values) ** 2 @ importance).sum() for i in (None, importance))
    assert weighted < 0.7 * plain


@each_encoding
@pytest.mark.parametrize(
    ("rows", "columns", "chunks"),
    [(1, 1, [1, 13]), (17, 31, [*range(1, 25)]), (83, 290, [1, 2, 5, 12, 13, 97]), (33, 777, [1, 4, 19])],
)
def test_product(encoding, rows, columns, chunks):
    inputs, weight = survives_rounding(sum(chunks), columns), normal(rows, columns)
    wanted = inputs.astype(float) @ stored(weight, encoding).T
    assert error(product(inputs, weight, encoding, chunks), wanted) < {INT8: 1e-4, ROTATED8: 0.01}.get(encoding, 3e-6)


@each_encoding
def test_rounding_of_inputs_is_small_and_the_same_in_any_step(encoding, kernels):
    inputs, weight = normal(40, 300) * np.exp(4 * normal(40, 1)), normal(50, 300)
    got, wanted = product(inputs, weight, encoding, [40]), inputs.astype(float) @ stored(weight, encoding).T
    exact = isinstance(encoding, Floats) and (encoding, kernels) != (BFLOAT16, "avx512bf16")
    assert max(map(error, got, wanted)) < (2e-6 if exact else 0.01)
    np.testing.assert_array_equal(product(inputs, weight, encoding, [1, 2, 3, 4, 7, 9, 14]), got)


@pytest.mark.parametrize("encoding", [INT8, INT6, INT4], ids=["8", "6", "4"])
def test_extreme_codes_do_not_saturate(encoding):
    signs = np.float32(
        [np.ones(1024), -np.ones(1024), np.resize([1, 1, -1, -1], 1024), np.resize([-1] + [1] * 31, 1024)]
    )
    inputs = np.tile(signs, (5, 1))
    wanted = inputs @ stored(signs, encoding).T
    np.testing.assert_allclose(product(inputs, signs, encoding, [1, 1, 4, 14]), wanted, atol=0.01)


def test_rotated_codes_do_not_saturate():
    """A row times itself or its opposite reaches the bound on a sum. These have from 1 to 32 values once rotated."""
    hadamard = reduce(np.kron, [np.float32([[1, 1], [1, -1]])] * 5)
    leading = np.tri(32, dtype=np.float32)
    one_sum = leading * (np.arange(32) % 4 < 2)
    rows = np.concatenate([leading, one_sum, leading * normal(32, 32), one_sum * normal(32, 32)]) @ hadamard
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    weight = np.concatenate([rows, -rows])
    np.testing.assert_allclose(product(rows, weight, ROTATED8, [1, 1, 4, 122]), rows @ weight.T, atol=0.02)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e15])
def test_rotated_inputs_lose_little_at_any_size_and_beside_an_outlier(size):
    inputs, weight = normal(14, 96) * np.float32(size), normal(40, 96)
    inputs[0], inputs[7:, 5], weight[:, 5] = 0, 30 * size, 0
    got, wanted = product(inputs, weight, ROTATED8, [14]), inputs.astype(float) @ stored(weight, ROTATED8).T
    assert not got[0].any() and np.std(got - wanted) < 0.022 * np.std(wanted)


@pytest.mark.any_set
def test_only_the_layers_matmuls_are_rotated():
    program = lower(SPECS["grouped-rotary"], NATIVE.precision(None, BackendSettings("float16", 512, "int8")))
    assert {(matrix.layer is None, matrix.encoding) for matrix in program.matrices} == {(True, INT8), (False, ROTATED8)}


@each_encoding
def test_nan_is_neither_hidden_nor_spread(encoding):
    inputs = normal(3, 70)
    inputs[1, 40] = np.nan
    got = product(inputs, normal(5, 70), encoding, [3])
    assert np.isnan(got[1]).all() and np.isfinite(got[[0, 2]]).all()
    got = product(normal(5, 70), inputs, encoding, [5]).T
    assert np.isnan(got[1]).all() and np.isfinite(got[[0, 2]]).all()


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activation_over_its_whole_range(activation):
    inputs = np.float32([*np.linspace(-12, 12, 120), -1e4, -200, -88, 0, 1e-6, 88, 200, 1e4])[:, None]
    source, out = Buffer("source", 1), Buffer("out", 1)
    op = Linear(out, source, Matrix("weight", 1, 1, FLOAT32), activation=activation)
    backend = open_ops([feed(source, inputs), op], {"embedding": inputs, "weight": np.ones((1, 1), np.float32)})
    wanted = reference.ACTIVATIONS[activation](inputs.astype(float))
    np.testing.assert_allclose(outputs(backend, [128]), wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("encoding", [FLOAT32, INT4], ids=["32", "4"])
@pytest.mark.parametrize("norm", [RMS, LAYER], ids=["rms", "layer"])
def test_everything_fused(encoding, norm):
    source, out = Buffer("source", 75), Buffer("out", 53)
    weighted = WeightedNorm(norm, Vector("norm", 75), Vector("shift", 75) if norm.bias else None)
    weight, gate = (Matrix(name, 53, 75, encoding) for name in ("weight", "gate"))
    first = Linear(out, source, weight, Vector("bias", 53), weighted, gate, Vector("gate_bias", 53), "silu", 30.0)
    second = Linear(out, source, gate, norm=weighted, accumulate=True)
    values = {w.name: normal(*w.shape, seed=i) / 2 for i, w in enumerate((weight, gate, first.bias, first.gate_bias))}
    values |= {"norm": normal(75), "shift": normal(75, seed=1), "embedding": normal(36, 75) + 3}
    got = outputs(open_ops([feed(source, values["embedding"]), first, second], values), [1, 5, 30])
    values |= {name: stored(values[name], encoding) for name in ("weight", "gate")}
    wanted = sum(reference.linear(values["embedding"].astype(float), op, values) for op in (first, second))
    assert error(got, wanted) < (2e-6 if encoding == FLOAT32 else 0.015)


@pytest.mark.parametrize("width", [1, 15, 33, 1000])
def test_normalize_in_place_and_adding(width):
    source = Buffer("source", width)
    norms = [WeightedNorm(norm, Vector("weight", width), Vector("bias", width)) for norm in (LAYER, RMS)]
    values = {"embedding": normal(5, width) + 10, "weight": normal(width), "bias": normal(width, seed=1)}
    ops = [feed(source, range(5)), Normalize(source, source, norms[0]), Normalize(source, source, norms[1], True)]
    wanted = reference.normalize(values["embedding"].astype(float), norms[0], values)
    assert error(outputs(open_ops(ops, values), [5]), wanted + reference.normalize(wanted, norms[1], values)) < 1e-5
