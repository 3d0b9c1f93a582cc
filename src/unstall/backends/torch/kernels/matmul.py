# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The matmul, for floats and codes alike, with its epilogue: all that follows it in `Linear` or `SparseUp`.

The weights are the left operand of the tensor-core instruction, which is at least 16 rows tall, and the step's rows
are the right one, which can be as narrow as 8. So a few rows cost what one does.

A program makes a tile of BLOCK_N outputs for BLOCK_M rows, and `n`, `m` and `k` index outputs, rows and columns.
A small matrix has too few tiles to fill a GPU, so the work is shared out further:

    block   BLOCK_K columns: what the loop takes at a time.
    split   A run of blocks that has a program of its own. A tile's splits leave their sums in `partials`, and the
            last to finish adds them in a fixed order, so that a result never depends on timing.
    slice   One warp's share of a block's columns.
    band    One warp's share of a tile's outputs. Bands take the place of slices where unpacking is costly.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch.kernels.common import (
    arrives_last,
    dot,
    is_chosen,
    prefetch,
    settled,
    soft_cap,
    wait_for_inputs,
)
from unstall.backends.torch.kernels.planes import deal_groups, is_planes, prefetch_planes
from unstall.backends.torch.kernels.tiles import load_weights, per_row
from unstall.backends.traits import torch_tensors

MOST_SPLITS = tl.constexpr(8)
SQUARES_RUN = tl.constexpr(torch_tensors.SQUARES_RUN)


@triton.jit(do_not_specialize=["rows", "blocks_each", "ahead"])
def matmul(
    out, x, gate_x, rows, outputs, columns,
    weight, bias, gate, gate_bias, stride,
    blocks_each, ahead, partials, counters,
    pitch, selector, listed, next_x, next_gain, squares,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr, THRESHOLD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, BANDS: tl.constexpr,
    SCALE: tl.constexpr, EPSILON: tl.constexpr, BLOCK_S: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out (rows, outputs) from x (rows, columns).

    gate_x         the gate's own x, if its columns are permuted
    weight, gate   `MatrixParts` in one layout, with rows of `stride` items. `gate` may be None
    GATED          whether it is not. Triton 3.6 cannot compare a tuple with None if the tuple holds one
    blocks_each    the blocks in a split. With only one split, `partials` is None
    ahead          the bytes of each row of weights to prefetch while the kernel before still runs
    pitch          the distance between the rows of `out`, if they are wider than `outputs`
    selector       for `SparseUp`: what is held against THRESHOLD to choose each output
    listed         a count, then the only outputs that are to be made. None for all
    next_x         to begin a folded norm (operands.py): gets `out` x `next_gain`, and `squares` gets its sums
    EPSILON        to finish one: x is yet to be divided by the root of the mean of `squares`, plus this
    PACKED         codes become 16-bit floats two at a time, by inline PTX
    """
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) // row_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    read_n = tl.minimum(n, outputs - 1)  # past the end, the last row is read again, so that loads need no mask
    first = tl.program_id(1) * blocks_each

    if listed is not None:
        if OVERLAP:
            gdc_wait()
        count = tl.load(listed)
        if tl.program_id(0) // row_blocks * BLOCK_N >= count:
            return
        read_n = tl.load(listed + 1 + tl.minimum(n, count - 1))
        n = tl.where(n < count, read_n, outputs)
    elif OVERLAP:
        _prefetch_split(weight, read_n, stride, first, blocks_each, ahead, LAYOUT, BITS, BLOCK_K)
        if GATED:
            _prefetch_split(gate, read_n, stride, first, blocks_each, ahead, LAYOUT, BITS, BLOCK_K)
    factor, offset = per_row(weight.factors, read_n, 1.0), per_row(bias, read_n, 0.0)
    gate_factor = per_row(gate.factors, read_n, 1.0) if GATED else 1.0
    gate_offset = per_row(gate_bias, read_n, 0.0)
    gain = per_row(next_gain, read_n, 1.0)
    if OVERLAP and listed is None:
        gdc_wait()
    if EPSILON is not None:
        shrink = _inverse_roots(squares, m, rows, columns, EPSILON, BLOCK_S)

    y = empty_sums(BLOCK_N, BLOCK_M, SLICES, BANDS)
    g = tl.zeros_like(y)
    for block in range(first, tl.minimum(first + blocks_each, tl.cdiv(columns, BLOCK_K))):
        k = tl.arange(0, BLOCK_K) + block * BLOCK_K
        x_at, x_inside = m[:, None] * columns + k[None, :], (m[:, None] < rows) & (k[None, :] < columns)
        inputs = tl.load(x + x_at, x_inside, 0.0)
        y = add_block(y, inputs, weight, read_n, block, stride, LAYOUT, BITS, PACKED)
        if gate_x is not None:
            inputs = tl.load(gate_x + x_at, x_inside, 0.0)
        if GATED:
            g = add_block(g, inputs, gate, read_n, block, stride, LAYOUT, BITS, PACKED)
    if OVERLAP:
        gdc_launch_dependents()  # any sooner, and waiting programs crowd out this kernel's own
    y, g = joined_sums(y, BLOCK_N, SLICES, BANDS), joined_sums(g, BLOCK_N, SLICES, BANDS)

    at, inside = m[None, :] * outputs + n[:, None], (m[None, :] < rows) & (n[:, None] < outputs)
    complete = True
    if partials is not None:
        area, splits = rows * outputs, tl.num_programs(1)
        tl.store(partials + tl.program_id(1) * area + at, y, inside)
        if GATED:
            tl.store(partials + (splits + tl.program_id(1)) * area + at, g, inside)
        complete = arrives_last(counters + tl.program_id(0), splits)
        if complete:
            y = _sum_splits(partials + at, area, inside)
            if GATED:
                g = _sum_splits(partials + splits * area + at, area, inside)
    if complete:
        if EPSILON is not None:
            y, g = y * shrink, g * shrink
        y, g = y * factor + offset, g * gate_factor + gate_offset
        if pitch is not None:
            at = m[None, :] * pitch + n[:, None]
        y = epilogue(out, selector, at, inside, y, g, GATED, ACTIVATION, SCALE, CAP, ACCUMULATE, THRESHOLD)
        if next_x is not None:
            tl.store(next_x + at, y * gain, inside)
            _store_squares(squares, y, m, tl.program_id(0) // row_blocks, rows, outputs)


@triton.jit
def _store_squares(squares, y, m, tile, rows, outputs):
    """A sum for each `SQUARES_RUN` outputs, so that whoever reads them need not know this kernel's tiles."""
    RUNS: tl.constexpr = y.shape[0] // SQUARES_RUN
    sums = tl.sum(tl.reshape(y * y, (RUNS, SQUARES_RUN, y.shape[1])), 1)
    run, runs = (tile * RUNS + tl.arange(0, RUNS))[:, None], outputs // SQUARES_RUN
    tl.store(squares + m[None, :] * runs + run, sums, (m[None, :] < rows) & (run < runs))


@triton.jit
def _inverse_roots(squares, m, rows, columns, EPSILON: tl.constexpr, BLOCK_S: tl.constexpr):
    run, runs = tl.arange(0, BLOCK_S)[None, :], columns // SQUARES_RUN
    sums = tl.load(squares + m[:, None] * runs + run, (m[:, None] < rows) & (run < runs), 0.0)
    return tl.rsqrt(tl.sum(sums, 1) / columns + EPSILON)[None, :]


@triton.jit
def finish_matmul(
    out, y, g, bias, gate_bias, outputs, pitch, selector,
    ACTIVATION: tl.constexpr, SCALE: tl.constexpr, ACCUMULATE: tl.constexpr, THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The epilogue alone, after cuBLAS has made the sums `y` and `g`."""
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = (tl.program_id(0) * outputs + n)[:, None], (n < outputs)[:, None]
    read_n = tl.minimum(n, outputs - 1)
    wait_for_inputs(OVERLAP)
    value = tl.load(y + at, inside, 0.0).to(tl.float32) + per_row(bias, read_n, 0.0)
    gate = value if g is None else tl.load(g + at, inside, 0.0).to(tl.float32) + per_row(gate_bias, read_n, 0.0)
    if pitch is not None:
        at = (tl.program_id(0) * pitch + n)[:, None]
    epilogue(out, selector, at, inside, value, gate, g is not None, ACTIVATION, SCALE, None, ACCUMULATE, THRESHOLD)


@triton.jit
def decode_rows(
    out, weight, outputs, columns, stride,
    LAYOUT: tl.constexpr, BITS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PACKED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Write codes out as floats, for cuBLAS."""
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    read_n = tl.minimum(n, outputs - 1)
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile = load_weights(weight, read_n, stride, tl.program_id(0), BLOCK_K, LAYOUT, BITS, DTYPE, PACKED)
    values = tile.to(tl.float32) * per_row(weight.factors, read_n, 1.0)
    wait_for_inputs(OVERLAP)
    tl.store(out + n[:, None] * columns + k[None, :], values, (n[:, None] < outputs) & (k[None, :] < columns))


@triton.jit
def _prefetch_split(
    weight, n, stride, first, blocks, ahead, LAYOUT: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Up to `ahead` bytes of each of rows `n`, from block `first` on, and the scales that go with them."""
    if is_planes(LAYOUT):
        prefetch_planes(weight, n, stride, first * BLOCK_K, blocks * BLOCK_K, ahead, LAYOUT, BITS)
    else:
        WIDTH: tl.constexpr = BLOCK_K * BITS // 16  # a block's 16-bit words
        starts = n.to(tl.int64) * stride + first * WIDTH
        size = tl.minimum(ahead, 2 * tl.minimum(blocks * WIDTH, stride - first * WIDTH))
        prefetch(weight.data + starts, size)
        if BITS == 4:  # scales take an eighth of the codes' bytes, here rounded down to multiples of 16
            prefetch(weight.scales + starts // 64 * 8, size // 128 * 16)


@triton.jit
def empty_sums(BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, SLICES: tl.constexpr, BANDS: tl.constexpr):
    if BANDS > 1:
        return tl.zeros((BANDS, BLOCK_N // BANDS, BLOCK_M), tl.float32)
    else:
        return tl.zeros((BLOCK_N, BLOCK_M) if SLICES == 1 else (SLICES, BLOCK_N, BLOCK_M), tl.float32)


@triton.jit
def joined_sums(sums, BLOCK_N: tl.constexpr, SLICES: tl.constexpr, BANDS: tl.constexpr):
    """As (outputs, rows)."""
    if SLICES > 1:
        sums = tl.sum(sums, 0)
    elif BANDS > 1:
        sums = tl.reshape(sums, (BLOCK_N, sums.shape[2]))
    return sums


@triton.jit
def add_block(total, inputs, weight, n, block, stride, LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr):
    """`total` is (outputs, rows), or has a first axis before those for its bands or slices."""
    BLOCK_M: tl.constexpr = inputs.shape[0]
    BLOCK_K: tl.constexpr = inputs.shape[1]
    PLANES: tl.constexpr = is_planes(LAYOUT)
    BY_HAND: tl.constexpr = BLOCK_M == 1 and not PACKED and PLANES and len(total.shape) == 2
    DTYPE: tl.constexpr = tl.float32 if BY_HAND else inputs.dtype
    tile = load_weights(weight, n, stride, block, BLOCK_K, LAYOUT, BITS, DTYPE, PACKED)
    if PACKED and PLANES:
        tile, inputs = deal_groups(tile), deal_groups(inputs)
    if BY_HAND:  # with no tensor cores, `dot` would take every weight through shared memory
        return total + tl.sum(tile * inputs.to(tl.float32), 1)[:, None]
    elif len(total.shape) == 2:
        total = dot(tile, tl.trans(inputs), total)
        if PACKED and BITS < 16:
            total = settled(total)
        return total
    elif total.shape[1] < tile.shape[0]:
        BANDS: tl.constexpr = total.shape[0]
        shared = tl.broadcast_to(tl.trans(inputs)[None, :, :], (BANDS, BLOCK_K, BLOCK_M))
        return dot(tl.reshape(tile, (BANDS, total.shape[1], BLOCK_K)), shared, total)
    else:
        SLICES: tl.constexpr = total.shape[0]
        tile = tl.permute(tl.reshape(tile, (tile.shape[0], SLICES, BLOCK_K // SLICES)), (1, 0, 2))
        return dot(tile, tl.permute(tl.reshape(inputs, (BLOCK_M, SLICES, BLOCK_K // SLICES)), (1, 2, 0)), total)


@triton.jit
def _sum_splits(pointers, area, inside):
    total = tl.load(pointers, inside, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, MOST_SPLITS):
        total += tl.load(pointers + split * area, inside & (split < tl.num_programs(1)), 0.0, cache_modifier=".cg")
    return total


@triton.jit
def epilogue(
    out, selector, at, inside, y, g, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr, THRESHOLD: tl.constexpr,
):  # fmt: skip
    out += at
    y = activate(y, g, GATED, ACTIVATION)
    if SCALE != 1.0:
        y *= SCALE
    y = soft_cap(y, CAP)
    if selector is not None:
        chooser = tl.load(selector + at, inside, 0.0).to(tl.float32)
        y = tl.where(is_chosen(chooser, THRESHOLD), y * chooser if THRESHOLD is None else y, 0.0)
    if ACCUMULATE:
        y += tl.load(out, inside, 0.0)
    tl.store(out, y, inside)
    return y


@triton.jit
def activate(y, g, GATED: tl.constexpr, KIND: tl.constexpr):
    if KIND == "clamped_swiglu":
        g = tl.minimum(g, 7.0, tl.PropagateNan.ALL)
        return g * tl.sigmoid(1.702 * g) * (tl.clamp(y, -7.0, 7.0, tl.PropagateNan.ALL) + 1)
    else:
        return _activate(g, KIND) * y if GATED else _activate(y, KIND)


@triton.jit
def _activate(x, KIND: tl.constexpr):
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "relu2":
        x = x * tl.maximum(x, 0.0)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x
