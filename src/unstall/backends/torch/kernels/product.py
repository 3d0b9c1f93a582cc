# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The matrix product, for floats and codes alike, with everything that follows it in `Linear`.

The weights are the left operand of the tensor-core instruction, which is at least 16 rows tall, and the step's rows
are the right one, which can be as narrow as 8. So a few rows cost what one does.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch.kernels.common import arrives_last, dot, prefetch, soft_cap, wait_for_inputs
from unstall.backends.torch.kernels.unpack import GROUP, unpack

MOST_SPLITS = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows", "turns", "ahead"])
def product(
    out, x, rows, outputs, columns,
    weight, factors, scales, bias,
    gate, gate_factors, gate_scales, gate_bias,
    stride, turns, ahead, partials, counters,
    BITS: tl.constexpr, ACTIVATION: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
    PACKED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out (rows, outputs) from x (rows, columns). A row of `weight` or `gate` is `stride` words or floats long.

    The columns are shared out twice, so that a small matrix still fills the card: among programs, `turns` blocks
    each, which meet in `partials`; and within a block among `SLICES` warps.
    """
    WIDTH: tl.constexpr = BLOCK_K * BITS // 16
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) // row_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    read_n = tl.minimum(n, outputs - 1)
    first = tl.program_id(1) * turns

    if OVERLAP:
        starts = read_n.to(tl.int64) * stride + first * WIDTH
        size = tl.minimum(ahead, 2 * tl.minimum(turns * WIDTH, stride - first * WIDTH))
        prefetch(weight + starts, size)
        if gate is not None:
            prefetch(gate + starts, size)
        if BITS == 4:
            prefetch(scales + starts // 64 * 8, size // 128 * 16)
            if gate is not None:
                prefetch(gate_scales + starts // 64 * 8, size // 128 * 16)
    factor, offset = _per_output(factors, read_n, 1.0), _per_output(bias, read_n, 0.0)
    gate_factor, gate_offset = _per_output(gate_factors, read_n, 1.0), _per_output(gate_bias, read_n, 0.0)
    if OVERLAP:
        gdc_wait()

    y = tl.zeros((BLOCK_N, BLOCK_M) if SLICES == 1 else (SLICES, BLOCK_N, BLOCK_M), tl.float32)
    g = tl.zeros_like(y)
    for block in range(first, tl.minimum(first + turns, tl.cdiv(columns, BLOCK_K))):
        k = tl.arange(0, BLOCK_K) + block * BLOCK_K
        inputs = tl.load(x + m[:, None] * columns + k[None, :], (m[:, None] < rows) & (k[None, :] < columns), 0.0)
        y = _add_product(y, inputs, weight, scales, read_n, block, stride, BITS, PACKED)
        if gate is not None:
            g = _add_product(g, inputs, gate, gate_scales, read_n, block, stride, BITS, PACKED)
    if OVERLAP:
        gdc_launch_dependents()  # any sooner, and waiting programs crowd out this kernel's own
    if SLICES > 1:
        y, g = tl.sum(y, 0), tl.sum(g, 0)

    at, inside = m[None, :] * outputs + n[:, None], (m[None, :] < rows) & (n[:, None] < outputs)
    complete = True
    if partials is not None:
        area, splits = rows * outputs, tl.num_programs(1)
        tl.store(partials + tl.program_id(1) * area + at, y, inside)
        if gate is not None:
            tl.store(partials + (splits + tl.program_id(1)) * area + at, g, inside)
        complete = arrives_last(counters + tl.program_id(0), splits)
        if complete:
            y = _sum_splits(partials + at, area, inside)
            if gate is not None:
                g = _sum_splits(partials + splits * area + at, area, inside)
    if complete:
        y, g = y * factor + offset, g * gate_factor + gate_offset
        _finish(out + at, inside, y, g, gate is not None, ACTIVATION, CAP, ACCUMULATE)


@triton.jit
def finish_product(
    out, y, g, bias, gate_bias, outputs,
    ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The rest of `Linear`, after cuBLAS has made the bare products `y` and `g`."""
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = (tl.program_id(0) * outputs + n)[:, None], (n < outputs)[:, None]
    read_n = tl.minimum(n, outputs - 1)
    wait_for_inputs(OVERLAP)
    value = tl.load(y + at, inside, 0.0).to(tl.float32) + _per_output(bias, read_n, 0.0)
    gate = value if g is None else tl.load(g + at, inside, 0.0).to(tl.float32) + _per_output(gate_bias, read_n, 0.0)
    _finish(out + at, inside, value, gate, g is not None, ACTIVATION, None, ACCUMULATE)


@triton.jit
def decode_rows(
    out, weight, factors, scales, outputs, columns, stride,
    BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PACKED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Write codes out as floats, for cuBLAS."""
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    read_n = tl.minimum(n, outputs - 1)
    tile = _load_weights(weight, scales, read_n, stride, tl.program_id(0), BLOCK_K, BITS, out.dtype.element_ty, PACKED)
    values = tile.to(tl.float32) * _per_output(factors, read_n, 1.0)
    wait_for_inputs(OVERLAP)
    tl.store(out + n[:, None] * columns + k[None, :], values, (n[:, None] < outputs) & (k[None, :] < columns))


@triton.jit
def _add_product(total, inputs, weight, scales, n, block, stride, BITS: tl.constexpr, PACKED: tl.constexpr):
    BLOCK_M: tl.constexpr = inputs.shape[0]
    BLOCK_K: tl.constexpr = inputs.shape[1]
    tile = _load_weights(weight, scales, n, stride, block, BLOCK_K, BITS, inputs.dtype, PACKED)
    if len(total.shape) == 2:
        total = dot(tile, tl.trans(inputs), total)
        if PACKED and BITS < 16:
            # On sm_90, Triton 3.6 lets a product run on while the next tile is unpacked, and one tiling then gave
            # wrong sums on an H100. Using the sum here makes it wait.
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)
        return total
    else:
        SLICES: tl.constexpr = total.shape[0]
        tile = tl.permute(tl.reshape(tile, (tile.shape[0], SLICES, BLOCK_K // SLICES)), (1, 0, 2))
        return dot(tile, tl.permute(tl.reshape(inputs, (BLOCK_M, SLICES, BLOCK_K // SLICES)), (1, 2, 0)), total)


@triton.jit
def _load_weights(
    weight, scales, n, stride, block,
    BLOCK_K: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    tile = _load_block(weight, n, stride, block, BLOCK_K * BITS // 16)
    if BITS == 4:
        # A group is eight words. Written so, the compiler sees that a row of scales is a multiple of 16 bytes.
        groups = _load_block(scales, n, stride // 64 * 8, block, BLOCK_K // GROUP)
        tile = unpack(tile, groups, BITS, DTYPE, PACKED)
    elif BITS == 8:
        tile = unpack(tile, None, BITS, DTYPE, PACKED)
    return tile


@triton.jit
def _load_block(matrix, n, stride, block, WIDTH: tl.constexpr):
    across = (tl.arange(0, WIDTH) + block * WIDTH)[None, :]
    return tl.load(matrix + n.to(tl.int64)[:, None] * stride + across, across < stride, 0.0)


@triton.jit
def _per_output(vector, n, ABSENT: tl.constexpr):
    if vector is None:
        return ABSENT
    else:
        return tl.load(vector + n)[:, None]


@triton.jit
def _sum_splits(pointers, area, inside):
    total = tl.load(pointers, inside, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, MOST_SPLITS):
        total += tl.load(pointers + split * area, inside & (split < tl.num_programs(1)), 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _finish(
    out, inside, y, g, GATED: tl.constexpr, ACTIVATION: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr
):
    y = _activate(g, ACTIVATION) * y if GATED else _activate(y, ACTIVATION)
    y = soft_cap(y, CAP)
    if ACCUMULATE:
        y += tl.load(out, inside, 0.0)
    tl.store(out, y, inside)


@triton.jit
def _activate(x, KIND: tl.constexpr):
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x
