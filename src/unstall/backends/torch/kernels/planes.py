# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""From the planes of `layouts/planes.py` to floats, in units of each row's factor.

Any kind of code goes with any kind of scale. Steps, zero points and minimums are worked out here in float32, once a
group, and `codes.py` applies them. Widths are written as multiples of 16 bytes, so that the compiler sees how rows are
aligned.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.codes import half_of, scale_pairs, scale_singly
from unstall.backends.torch.kernels.common import prefetch
from unstall.backends.traits import torch_matrices

GROUP = tl.constexpr(torch_matrices.GROUP)


@triton.constexpr_function
def is_planes(layout):
    return layout.startswith("planes")


@triton.constexpr_function
def _field(layout, name):
    """Of `Planes`. Triton lets this function and the next call no plain one."""
    _, codes, scales, span = layout.split("_")
    return {"codes": codes, "scales": scales, "span": int(span)}[name]


@triton.constexpr_function
def _low_bits(bits):
    return 1 << bits.bit_length() - 1


@triton.jit
def load_planes(
    weight, n, stride, block,
    BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Rows `n` of one block of columns. A row of `weight.data` is `stride` words long."""
    CODES: tl.constexpr = _field(LAYOUT, "codes")
    LOW: tl.constexpr = _low_bits(BITS)
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    groups = stride // LOW
    words = _load_plane(weight.data, n, stride // 4 * 4, block, GROUPS * LOW)
    quads = _spread(words, LOW, 0) if weight.table is None else words
    if CODES == "integers" and BITS < 8:
        quads &= (2**LOW - 1) * 0x01010101
    if weight.high is not None:
        HIGH: tl.constexpr = BITS - LOW
        upper = _spread(_load_plane(weight.high, n, tl.cdiv(groups * HIGH, 4) * 4, block, GROUPS * HIGH), HIGH, LOW)
        quads |= upper & (2**BITS - 2**LOW) * 0x01010101

    SCALES: tl.constexpr = _field(LAYOUT, "scales")
    small, span = None, None
    if SCALES == "exponent":
        small = _load_exponents(weight.scales, n, tl.cdiv(groups, 16) * 8, block, GROUPS)
    elif weight.scales is not None:
        small = _load_plane(weight.scales, n, tl.cdiv(groups, 8) * 8, block, GROUPS).to(tl.int32)
    if weight.spans is not None:
        span = _load_spans(weight.spans, n, groups, block, GROUPS, _field(LAYOUT, "span") // GROUP)
    step, zero, minimum = _steps(small, span, SCALES)[:, :, None], None, None
    if SCALES == "zeroed":
        zero = _byte_as_float(span)[:, :, None]
    elif SCALES == "halves" or SCALES == "minimum" or SCALES == "nibbles":
        minimum = _minimums(small, span, SCALES)[:, :, None]

    quads = tl.reshape(quads, (n.shape[0], step.shape[1], quads.shape[1] // step.shape[1]))
    if PACKED:
        values = scale_pairs(quads, step, zero, minimum, CODES, BITS, DTYPE)
    else:
        values = scale_singly(quads, step, zero, minimum, weight.table, CODES, BITS)
    return tl.reshape(values, (n.shape[0], BLOCK_K)).to(DTYPE)


@triton.jit
def _steps(small, span, SCALES: tl.constexpr):
    """One for each group, or for each half of one. `Planes` describes each kind."""
    if SCALES == "half":
        step = half_of(small, 0)
    elif SCALES == "exponent":
        step = ((small & 255) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3":
        step = tl.interleave(half_of((small & 127) << 7, 0), half_of(small >> 8 << 7, 0))
    elif SCALES == "single":
        step = span.to(tl.float32, bitcast=True)
    elif SCALES == "zeroed":
        step = (span & -256).to(tl.float32, bitcast=True)
    elif SCALES == "halves":
        step = half_of(span, 0)
    elif SCALES == "nibbles":
        step = _nibbles_times(half_of(span, 0), small)
    else:
        step = half_of(span, 0) * (small << 24 >> 24).to(tl.float32)
        if SCALES == "two":
            step = tl.interleave(step, half_of(span, 0) * (small >> 8).to(tl.float32))
        else:
            tl.static_assert(SCALES == "one" or SCALES == "minimum", "_steps has no branch for this kind of scale")
    return step


@triton.jit
def _minimums(small, span, SCALES: tl.constexpr):
    """To be subtracted."""
    if SCALES == "halves":
        minimum = half_of(span, 16)
    elif SCALES == "nibbles":
        minimum = _nibbles_times(-half_of(span, 16), small >> 4)
    else:
        minimum = half_of(span, 16) * (small >> 8).to(tl.float32)
    return minimum


@triton.jit
def _nibbles_times(factor, small):
    return tl.interleave(factor * _byte_as_float(small & 15), factor * _byte_as_float(small >> 8 & 15))


@triton.jit
def _byte_as_float(words):
    return (words & 255 | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23


@triton.jit
def prefetch_planes(weight, n, stride, first, columns, ahead, LAYOUT: tl.constexpr, BITS: tl.constexpr):
    """Up to `columns` columns from `first` on, in runs of eight groups, which keep the planes' addresses aligned."""
    LOW: tl.constexpr = _low_bits(BITS)
    groups, start, n = stride // LOW, first // (8 * GROUP) * 8, n.to(tl.int64)
    count = tl.minimum(tl.minimum(ahead // (4 * LOW), columns // GROUP), groups - start) // 8 * 8
    prefetch(weight.data + n * stride + start * LOW, count * 4 * LOW)
    if _field(LAYOUT, "scales") == "exponent":
        prefetch(weight.scales + (n * tl.cdiv(groups, 16) + start // 16) * 8, tl.cdiv(count, 16) * 16)
    elif weight.scales is not None:
        prefetch(weight.scales + n * tl.cdiv(groups, 8) * 8 + start, count * 2)
    if weight.high is not None:
        HIGH: tl.constexpr = BITS - LOW
        prefetch(weight.high + n * tl.cdiv(groups * HIGH, 4) * 4 + start * HIGH, count * 4 * HIGH)


@triton.jit
def deal_groups(tile):
    """Reorder the columns of a tensor-core operand so that each thread holds whole groups. Both operands need it.

    Four threads take turns at a row, four columns each. Left so, all four would work out every group's step.
    """
    quarters = tl.reshape(tile, (tile.shape[0], tile.shape[1] // (4 * GROUP), 4, GROUP // 4, 4))
    return tl.reshape(tl.permute(quarters, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def _load_plane(plane, n, width, block, COUNT: tl.constexpr):
    across = (tl.arange(0, COUNT) + block * COUNT)[None, :]
    return tl.load(plane + n.to(tl.int64)[:, None] * width + across, across < width, 0)


@triton.jit
def _load_spans(spans, n, groups, block, GROUPS: tl.constexpr, EACH: tl.constexpr):
    """Repeated for `EACH` groups."""
    SPANS: tl.constexpr = (GROUPS + EACH - 1) // EACH
    words = _load_plane(spans, n, tl.cdiv(groups, EACH), block // (EACH * SPANS // GROUPS), SPANS)[:, :, None]
    return tl.reshape(tl.broadcast_to(words, (n.shape[0], SPANS, GROUPS // SPANS)), (n.shape[0], GROUPS))


@triton.jit
def _load_exponents(scales, n, width, block, GROUPS: tl.constexpr):
    tl.static_assert(GROUPS >= 4, "MXFP4 is read at least 128 columns at a time")
    if GROUPS == 4:
        # One of these loads is past the row's end, and gives zeros. A shift that depended on the block would make the
        # compiler take the whole tile through shared memory.
        low = _load_plane(scales, n, width, block // 2 + block % 2 * width, 4).to(tl.int32)
        high = _load_plane(scales, n, width, block // 2 + (1 - block % 2) * width, 4).to(tl.int32)
        exponents = low | high >> 8
    else:
        words = _load_plane(scales, n, width, block, GROUPS // 2).to(tl.int32)
        words = tl.reshape(words, (n.shape[0], GROUPS // 8, 4))
        exponents = tl.reshape(tl.permute(tl.join(words, words >> 8), (0, 1, 3, 2)), (n.shape[0], GROUPS))
    return exponents


@triton.jit
def _spread(words, BITS: tl.constexpr, TO: tl.constexpr):
    """A word for each run of four columns, with their fields at bit `TO` of its bytes. Other bits are left over."""
    words = words.to(tl.uint32)
    fields = words if TO == 0 else _turn(words, 32 - TO, True)
    if BITS < 8:
        fields = tl.join(fields, _turn(fields, 4, TO > 0))
    if BITS < 4:
        fields = tl.join(fields, _turn(fields, 2, True))
    if BITS < 2:
        fields = tl.join(fields, _turn(fields, 1, True))
    return tl.reshape(fields, (words.shape[0], words.shape[1] * 8 // BITS))


@triton.jit
def _turn(words, BY: tl.constexpr, WRAP: tl.constexpr):
    return words >> BY | words << 32 - BY if WRAP else words >> BY
