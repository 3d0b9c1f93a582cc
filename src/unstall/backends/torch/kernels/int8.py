# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The kernels of `int8_prefill.py`: one rounds inputs and weights alike, and one multiplies them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch.kernels.common import wait_for_inputs
from unstall.backends.torch.kernels.matmul import epilogue
from unstall.backends.torch.kernels.tiles import load_weights, per_row
from unstall.backends.traits.torch_tensors import ROTATED_COLUMNS

RUN = tl.constexpr(ROTATED_COLUMNS)
_LEAST_PEAK = tl.constexpr(0x0D800000)  # the bits of 2 ** -100, which a row of zeros is divided by
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a small number added to this is rounded, and is then the sum's lowest bits


@triton.jit(do_not_specialize=["rows"])
def round_rows(
    codes, scales, matrix, rotation, rows, columns, stride,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Rotate the rows of a `MatrixParts` and write them as bytes, in whole runs, with a scale for each row.

    The first pass finds each row's peak. The second finds its rows in L2.
    """
    RUNS: tl.constexpr = BLOCK_K // RUN
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    read_n, width = tl.minimum(n, rows - 1), tl.cdiv(columns, RUN) * RUN
    within = tl.arange(0, RUN)
    signs = tl.load(rotation + within[:, None] * RUN + within[None, :])
    wait_for_inputs(OVERLAP)

    peaks = tl.full((BLOCK_N * RUNS,), _LEAST_PEAK, tl.int32)
    for block in range(tl.cdiv(columns, BLOCK_K)):
        runs = _rotated(matrix, read_n, stride, block, signs, BLOCK_K, LAYOUT, BITS, PACKED)
        # Compared as integers, among which a NaN is the largest, so that it shows in the row's scale.
        peaks = tl.maximum(peaks, tl.max(runs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    scale = tl.max(tl.reshape(peaks, (BLOCK_N, RUNS)), 1).to(tl.float32, bitcast=True)[:, None] / 127
    tl.store(scales + n[:, None], scale * per_row(matrix.factors, read_n, 1.0), n[:, None] < rows)

    inverse = tl.reshape(tl.broadcast_to(1 / scale, (BLOCK_N, RUNS)), (BLOCK_N * RUNS, 1))
    for block in range(tl.cdiv(columns, BLOCK_K)):
        runs = _rotated(matrix, read_n, stride, block, signs, BLOCK_K, LAYOUT, BITS, PACKED)
        rounded = tl.reshape((runs * inverse + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8), (BLOCK_N, BLOCK_K))
        k = (tl.arange(0, BLOCK_K) + block * BLOCK_K)[None, :]
        tl.store(codes + n[:, None] * width + k, rounded, (n[:, None] < rows) & (k < width))


@triton.jit
def _rotated(
    matrix, n, stride, block, signs,
    BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """With a row for each run. What pads the weights is finite, and meets zeros in the inputs."""
    tile = load_weights(matrix, n, stride, block, BLOCK_K, LAYOUT, BITS, signs.dtype, PACKED)
    return tl.dot(tl.reshape(tile, (n.shape[0] * BLOCK_K // RUN, RUN)), signs)


@triton.jit(do_not_specialize=["rows"])
def matmul_int8(
    out, rows, outputs, width, pitch,
    x, x_scales, gate_x, gate_x_scales, weight, weight_scales, bias, gate, gate_scales, gate_bias,
    ACTIVATION: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`matmul`, on what `round_rows` has written. Its sums are exact, up to a `width` of 2 ** 17."""
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) // row_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    read_m, read_n = tl.minimum(m, rows - 1), tl.minimum(n, outputs - 1)
    if OVERLAP:
        gdc_wait()
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    gate_sums = tl.zeros_like(sums)
    for block in range(width // BLOCK_K):
        k = tl.arange(0, BLOCK_K) + block * BLOCK_K
        x_at, at = read_m[:, None] * width + k[None, :], read_n[None, :] * width + k[:, None]
        inputs = tl.load(x + x_at)
        sums = tl.dot(inputs, tl.load(weight + at), sums, out_dtype=tl.int32)
        if gate_x is not None:
            inputs = tl.load(gate_x + x_at)
        if gate is not None:
            gate_sums = tl.dot(inputs, tl.load(gate + at), gate_sums, out_dtype=tl.int32)
    if OVERLAP:
        gdc_launch_dependents()

    x_scale = tl.load(x_scales + read_m)[:, None] / RUN  # each rotation made its rows sqrt(RUN) times as long
    y = _scaled(sums, x_scale, weight_scales, bias, read_n)
    if gate_x is not None:
        x_scale = tl.load(gate_x_scales + read_m)[:, None] / RUN
    g = y if gate is None else _scaled(gate_sums, x_scale, gate_scales, gate_bias, read_n)
    at, inside = m[:, None] * pitch + n[None, :], (m[:, None] < rows) & (n[None, :] < outputs)
    epilogue(out, None, at, inside, y, g, gate is not None, ACTIVATION, SCALE, CAP, ACCUMULATE, None)


@triton.jit
def _scaled(sums, x_scale, scales, bias, n):
    y = sums.to(tl.float32) * x_scale * tl.load(scales + n)[None, :]
    if bias is not None:
        y += tl.load(bias + n)[None, :]
    return y
