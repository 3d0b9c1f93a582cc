"""The encodings of quantised safetensors files, multiplied, against their values in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native.probes import error, feed, open_ops, outputs
from tests.native.test_experts import experts_op, run_every_way, uneven_routes
from tests.native.test_gguf_blocks import product, survives_pairing
from tests.native.test_matrices import normal
from tests.support import reference
from tests.support.quantised import CodesSource, random_codes
from unstall.backends.traits import NATIVE
from unstall.ir.encodings import INT8_ROWS, NF4, NVFP4, fp8, integers, nf4
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.views import Joined

PERMUTED = integers(4, 64, zero_point=True, permuted=True)
# Each format, and each span in some.
ENCODINGS = [integers(4, 32), integers(4, 128, True), integers(8, 128), integers(8, 32, True), PERMUTED]
ENCODINGS += [fp8(), fp8(32), nf4(), NVFP4, INT8_ROWS]
pytestmark = pytest.mark.usefixtures("kernels")
each = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)


def multiplied_values(codes):
    """NF4's table is rounded for a dot product of bytes."""
    if codes.encoding.table != NF4:
        return codes.decode()
    return replace(codes, encoding=replace(codes.encoding, table=tuple(np.round(np.array(NF4) * 112) / 112))).decode()


@each
def test_product(encoding):
    codes, chunks = random_codes(encoding, 83, 600), [1, 2, 3, 4, 5, 11, 14, 17]
    inputs = survives_pairing(sum(chunks), 600)
    if encoding.permuted:
        inputs = inputs[:, np.argsort(codes.order)]
    wanted = inputs.astype(float) @ multiplied_values(codes).T
    exact_inputs = encoding.bits == 4 or encoding.table
    assert error(product(inputs, CodesSource(codes), chunks), wanted) < (3e-6 if exact_inputs else 1e-4)


@each
def test_gated_product_has_the_same_bits_in_any_step(encoding):
    weight, gate = (CodesSource(random_codes(encoding, 70, 400, seed)) for seed in (1, 2))
    inputs = normal(27, 400) * np.exp(normal(27, 1))
    got = product(inputs, weight, [27], gate)
    wanted = inputs @ weight.read(0, 70).T * np.maximum(inputs @ gate.read(0, 70).T, 0)
    assert max(map(error, got, wanted)) < 0.03
    np.testing.assert_array_equal(product(inputs, weight, [1, 2, 3, 4, 5, 12], gate), got)


@each
def test_extreme_codes_do_not_saturate(encoding):
    codes, top = random_codes(encoding, 8, 256), 2**encoding.bits - 1
    codes.codes[:] = np.uint8([0, top, top // 2, top // 2 + 1] * 2)[:, None]
    if encoding.zero_point:
        codes.zeros[:4], codes.zeros[4:] = 0, top
    inputs = np.float32([np.resize(signs, 256) for signs in ([1], [-1], [1, 1, -1, -1], [1, -1], [-1] + [1] * 31)] * 4)
    wanted = inputs.astype(float) @ multiplied_values(codes).T
    assert error(product(inputs, CodesSource(codes), [1, 1, 4, 14]), wanted) < 2e-6


@each
def test_damage_is_neither_hidden_nor_spread(encoding):
    codes, inputs = random_codes(encoding, 4, 512), normal(17, 512)
    codes.factors[1, -1], codes.factors[2, 0] = np.nan, np.inf
    inputs[[2, 9], 300] = np.nan
    wanted = np.outer(np.isfinite(inputs).all(1), [True, False, False, True])
    np.testing.assert_array_equal(np.isfinite(product(inputs, CodesSource(codes), [1, 3, 13])), wanted)


@pytest.mark.parametrize("encoding", [NVFP4, fp8()], ids=["scales", "codes"])
def test_every_8_bit_float_is_exact(encoding):
    codes = random_codes(encoding, 16, 256)
    codes.factors[:] = 0.5
    held = codes.scales if encoding == NVFP4 else codes.codes
    held[:] = np.resize(np.arange(127 if encoding == NVFP4 else 256), held.shape)
    backend = open_ops([feed(Buffer("rows", 256), range(16), encoding)], {"embedding": CodesSource(codes)})
    np.testing.assert_array_equal(outputs(backend, [16]), codes.decode())


@pytest.mark.parametrize("encoding", [PERMUTED, fp8(), NVFP4], ids=lambda encoding: encoding.name)
def test_experts(encoding):
    """Each has its own order of columns, and its gate another."""
    op, values = experts_op(encoding)
    decoded = dict(values)
    for seed, matrix in enumerate(op.matrices):
        members = [random_codes(encoding, matrix.expert_rows, matrix.columns, (seed, e)) for e in range(matrix.count)]
        values[matrix.name] = Joined([(CodesSource(codes), range(matrix.expert_rows)) for codes in members])
        decoded[matrix.name] = np.vstack([codes.decode() for codes in members])
    rows, routes = normal(128, 300), uneven_routes(128)
    assert error(run_every_way(op, values, rows, routes), reference.experts(rows, routes, op, decoded)) < 0.02


@pytest.mark.any_set
@pytest.mark.parametrize("column", [-1, 64])
def test_an_order_that_is_out_of_range_is_refused(column):
    codes = random_codes(PERMUTED, 16, 64)
    codes.order[5] = column
    with pytest.raises(ValueError, match="an order has a column that is out of range"):
        product(normal(1, 64), CodesSource(codes), [1])


@pytest.mark.any_set
@pytest.mark.parametrize(
    ("encoding", "file_bits"),
    [
        (integers(4, 32), 4 + 16 / 32),
        (integers(4, 32, True, permuted=True), 4 + 20 / 32),
        (integers(4, 128, True), 4),
        (integers(8, 32), 8 + 16 / 32),
        (fp8(), 8),
        (nf4(), 4 + 8 / 64),
        (NVFP4, 4.5),
    ],
)
def test_takes_little_more_memory_than_the_file(encoding, file_bits):
    assert 1 <= 8 * NATIVE.weight_bytes(Matrix("weight", 1024, 1024, encoding)) / (file_bits * 2**20) < 1.15
