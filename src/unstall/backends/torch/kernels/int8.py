# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The kernels of `int8_prefill.py`: two that round, and one that multiplies what they have written."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch import int8_prefill
from unstall.backends.torch.kernels.common import wait_for_inputs
from unstall.backends.torch.kernels.matmul import epilogue
from unstall.backends.torch.kernels.planes import deal_groups, is_planes
from unstall.backends.torch.kernels.tiles import load_weights, per_row
from unstall.backends.traits.torch_tensors import ROTATED_COLUMNS

RUN = tl.constexpr(ROTATED_COLUMNS)
LARGEST_CODE = tl.constexpr(int8_prefill.LARGEST_CODE)
_LEAST_PEAK = tl.constexpr(0x0D800000)  # the bits of 2 ** -100, by which a row of zeros can be divided
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a small number added to this is rounded, and is then the sum's lowest bits


@triton.jit
def round_inputs(codes, scales, x, rotation, columns, RUNS: tl.constexpr, OVERLAP: tl.constexpr):
    """Rotate one row and write it as bytes, in whole runs. The first pass finds its peak."""
    row, width, signs = tl.program_id(0), tl.cdiv(columns, RUN) * RUN, _load_signs(rotation, False)
    within = tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    wait_for_inputs(OVERLAP)
    peaks = tl.full((RUNS,), _LEAST_PEAK, tl.int32)
    for start in range(0, columns, RUNS * RUN):
        runs = tl.dot(tl.load(x + row * columns + start + within, start + within < columns, 0.0), signs)
        # Compared as integers, among which a NaN is the largest, so that it shows in the row's scale.
        peaks = tl.maximum(peaks, tl.max(runs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    scale = tl.max(peaks).to(tl.float32, bitcast=True) / LARGEST_CODE
    tl.store(scales + row, scale)
    for start in range(0, columns, RUNS * RUN):
        runs = tl.dot(tl.load(x + row * columns + start + within, start + within < columns, 0.0), signs)
        tl.store(codes + row * width + start + within, _as_bytes(runs * (1 / scale)), start + within < width)


@triton.jit(do_not_specialize=["rows"])
def round_weights(
    codes, scales, weight, rotation, rows, columns, stride,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The same for rows of a `MatrixParts`, whose scales are known. The grid's second axis shares out the runs."""
    DEALT: tl.constexpr = PACKED and is_planes(LAYOUT)
    n, within = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, RUN)[None, :]
    read_n, runs, signs = tl.minimum(n, rows - 1), tl.cdiv(columns, RUN), _load_signs(rotation, DEALT)
    inverse = per_row(weight.factors, read_n, 1.0) / per_row(scales, read_n, 1.0)
    each = tl.cdiv(runs, tl.num_programs(1))
    wait_for_inputs(OVERLAP)
    for run in range(tl.program_id(1) * each, tl.minimum((tl.program_id(1) + 1) * each, runs)):
        tile = load_weights(weight, read_n, stride, run, RUN, LAYOUT, BITS, signs.dtype, PACKED)
        if RAGGED:  # what pads a row need not stand for zero
            tile = tl.where(within + run * RUN < columns, tile, tl.zeros_like(tile))
        if DEALT:
            tile = deal_groups(tile)
        at = (n[:, None] * runs + run) * RUN + within
        tl.store(codes + at, _as_bytes(tl.dot(tile, signs) * inverse), n[:, None] < rows)


@triton.jit
def _load_signs(rotation, DEALT: tl.constexpr):
    across = tl.arange(0, RUN)[None, :]
    return tl.load(rotation + tl.trans(deal_groups(across) if DEALT else across) * RUN + across)


@triton.jit
def _as_bytes(values):
    return (values + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["rows"])
def matmul_int8(
    out, rows, outputs, width, pitch,
    x, x_scales, gate_x, gate_x_scales, weight, weight_scales, bias, gate, gate_scales, gate_bias,
    ACTIVATION: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`matmul` on bytes. Its sums are exact, up to a `width` of 2 ** 17."""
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
