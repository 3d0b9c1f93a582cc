# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The kernels that only the sparse ops need. `SparseUp` is `matmul` with a selector.

For a few rows, `list_neurons` first lists the neurons that any of them needs. The matmuls' grids stay fixed, as a
graph needs, but they read and unpack only the listed rows of weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch.kernels.common import arrives_last, dot, is_chosen, settled, wait_for_inputs
from unstall.backends.torch.kernels.tiles import load_weights, per_row


@triton.jit
def list_neurons(
    listed, selector, zeroed, gathered, neurons, pitch,
    ROWS: tl.constexpr, THRESHOLD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`listed` gets a count and then that many neurons, in order. One program does it all.

    `zeroed` is shaped like `selector`. `gathered` gets the listed columns of `selector`, in rows `pitch` apart.
    """
    wait_for_inputs(OVERLAP)
    count = 0
    for start in range(0, neurons, BLOCK):
        n = start + tl.arange(0, BLOCK)
        inside, wanted = n < neurons, n < 0
        for row in tl.static_range(ROWS):
            wanted |= inside & is_chosen(tl.load(selector + row * neurons + n, inside, 0.0), THRESHOLD)
        place = count + tl.cumsum(wanted.to(tl.int32), 0)
        tl.store(listed + place, n, wanted)
        for row in tl.static_range(ROWS):
            if zeroed is not None:
                tl.store(zeroed + row * neurons + n, 0.0, inside)
            if gathered is not None:
                tl.store(gathered + row * pitch + place - 1, tl.load(selector + row * neurons + n, inside, 0.0), wanted)
        count += tl.sum(wanted.to(tl.int32))
    if gathered is not None:  # zeros up to a multiple of 16, so that the matmul can read whole vectors
        after = count + tl.arange(0, 16)
        for row in tl.static_range(ROWS):
            tl.store(gathered + row * pitch + after, 0.0, after < pitch)
    tl.store(listed, count)


@triton.jit(do_not_specialize=["rows"])
def matmul_down(
    out, x, rows, neurons, columns, pitch, listed,
    weight, bias, stride, partials, counters,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PACKED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out (rows, columns) from x, whose rows are `pitch` apart and have a value for each neuron, or each listed one.

    The neurons are shared out evenly among the programs of the grid's second axis, which meet in `partials`.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    row_blocks, splits = tl.cdiv(rows, BLOCK_M), tl.num_programs(1)
    m, block = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(0) // row_blocks
    k = block * BLOCK_K + tl.arange(0, BLOCK_K)
    if OVERLAP:
        gdc_wait()
    count = neurons if listed is None else tl.load(listed)
    filled = neurons if listed is None else tl.cdiv(count, 16) * 16

    y = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for batch in range(tl.program_id(1), tl.cdiv(count, BLOCK_N), splits):
        place = tl.arange(0, BLOCK_N) + batch * BLOCK_N
        n = tl.minimum(place, count - 1)
        if listed is not None:
            n = tl.load(listed + 1 + n)
        inputs = tl.load(x + m[:, None] * pitch + place[None, :], (m[:, None] < rows) & (place[None, :] < filled), 0.0)
        tile = load_weights(weight, n, stride, block, BLOCK_K, LAYOUT, BITS, DTYPE, PACKED)
        if weight.factors is not None:
            if DTYPE.is_bf16():  # cheaper, but float16 has too little range for it
                inputs = (inputs.to(tl.float32) * tl.load(weight.factors + n)[None, :]).to(DTYPE)
            else:
                tile = (tile.to(tl.float32) * per_row(weight.factors, n, 1.0)).to(DTYPE)
        y = dot(inputs, tile, y)
        if PACKED and BITS < 16:
            y = settled(y)
    if OVERLAP:
        gdc_launch_dependents()

    at, inside = m[:, None] * columns + k[None, :], (m[:, None] < rows) & (k[None, :] < columns)
    complete = True
    if partials is not None:
        tl.store(partials + tl.program_id(1) * rows * columns + at, y, inside)
        complete = arrives_last(counters + tl.program_id(0), splits)
        if complete:
            y = tl.zeros_like(y)
            AT_ONCE: tl.constexpr = 8 if BLOCK_M <= 4 else 2  # as many loads as the registers have room for
            for first in range(0, splits, AT_ONCE):
                for split in tl.static_range(AT_ONCE):
                    part = partials + at + (first + split) * rows * columns
                    y += tl.load(part, inside & (first + split < splits), 0.0, cache_modifier=".cg")
    if complete:
        if bias is not None:
            y += tl.load(bias + k, k < columns, 0.0)[None, :]
        if ACCUMULATE:
            y += tl.load(out + at, inside, 0.0)
        tl.store(out + at, y, inside)
