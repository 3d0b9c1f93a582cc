# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""From the planes of `layouts/planes.py` to floats, in units of each row's factor.

Each value is a step times a code, counted from the middle code or less a minimum. Steps and minimums are worked out in
float32, once a group. With `PACKED`, an int32 stands for a pair of 16-bit floats, and codes become floats by being
placed in a mantissa, as in `unpack.py`. A step has too many digits for bfloat16, so there it is the sum of two numbers.
"""

import triton
import triton.language as tl

from unstall.backends.traits import torch_matrices

GROUP = tl.constexpr(torch_matrices.GROUP)
SPAN = tl.constexpr(torch_matrices.SPAN)
CHOICES = tl.constexpr((0x0504, 0x0706))  # for prmt: a word's first two bytes or its last two, each under an exponent


@triton.jit
def load_planes(
    weight, n, stride, block,
    BLOCK_K: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Rows `n` of one block of columns. A row of `weight.data` is `stride` words long."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    # Each plane's width is written as a multiple of this, so that the compiler sees how its rows are aligned.
    width, first = stride // (8 * LOW), block * GROUPS
    quads = spread(load_plane(weight.data, n, stride, first * LOW, GROUPS * LOW), LOW, 0)
    if BITS < 8:
        quads &= 0x0F0F0F0F
    if weight.high is not None:
        HIGH: tl.constexpr = BITS - LOW
        upper = spread(load_plane(weight.high, n, width * (8 * HIGH), first * HIGH, GROUPS * HIGH), HIGH, LOW)
        quads |= upper & ((2**HIGH - 1) * 0x10101010)

    small = load_plane(weight.scales, n, width * 8, first, GROUPS)
    minimum = None
    if weight.spans is None:
        step = small.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        SPANS: tl.constexpr = (BLOCK_K + SPAN - 1) // SPAN
        floats = load_plane(weight.spans, n, width, block * BLOCK_K // SPAN, SPANS)[:, :, None]
        floats = tl.reshape(tl.broadcast_to(floats, (n.shape[0], SPANS, GROUPS // SPANS)), small.shape)
        factor, second = _half_of(floats, 0), (small.to(tl.int32) >> 8).to(tl.float32)
        step = factor * (small.to(tl.int32) << 24 >> 24).to(tl.float32)
        if BITS == 6:
            step = tl.interleave(step, factor * second)
        else:
            minimum = (_half_of(floats, 16) * second)[:, :, None]
    quads = tl.reshape(quads, (n.shape[0], step.shape[1], quads.shape[1] // step.shape[1]))
    if PACKED:
        values = _scale_pairs(quads, step[:, :, None], minimum, BITS, DTYPE)
    else:
        values = _scale_singly(quads, step[:, :, None], minimum, BITS)
    return tl.reshape(values, (n.shape[0], BLOCK_K)).to(DTYPE)


@triton.jit
def deal_groups(tile):
    """Reorder the columns of a tensor-core operand so that each thread holds whole groups. Both operands need it.

    Four threads take turns at a row, four columns each. Left so, all four would work out every group's step.
    """
    quarters = tl.reshape(tile, (tile.shape[0], tile.shape[1] // (4 * GROUP), 4, GROUP // 4, 4))
    return tl.reshape(tl.permute(quarters, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def load_plane(plane, n, width, first, COUNT: tl.constexpr):
    across = (tl.arange(0, COUNT) + first)[None, :]
    return tl.load(plane + n.to(tl.int64)[:, None] * width + across, across < width, 0)


@triton.jit
def spread(words, BITS: tl.constexpr, TO: tl.constexpr):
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


@triton.jit
def _half_of(words, SHIFT: tl.constexpr):
    return (words >> SHIFT).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scale_singly(quads, step, minimum, BITS: tl.constexpr):
    codes = tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24))
    codes = tl.reshape(codes, (quads.shape[0], quads.shape[1], quads.shape[2] * 4))
    raised = (codes & 255 | 0x4B000000).to(tl.float32, bitcast=True)  # 2 ** 23 + code
    return (raised - (2.0**23 + 2 ** (BITS - 1))) * step if minimum is None else (raised - 2.0**23) * step - minimum


@triton.jit
def _scale_pairs(quads, step, minimum, BITS: tl.constexpr, DTYPE: tl.constexpr):
    BFLOAT: tl.constexpr = DTYPE.is_bf16()
    BASE: tl.constexpr = 128.0 if BFLOAT else 1024.0
    if minimum is None:
        # Not a plain constant, which ptxas would build anew for every pair.
        offset, rest = twice(step * 0 - (BASE + 2 ** (BITS - 1)), BFLOAT), 0
    else:
        # Count codes from the one nearest to zero, so that no two large terms cancel. From `BASE` to twice that, a
        # 16-bit float is a whole number.
        offset = twice(-BASE - tl.minimum(tl.abs(minimum) * tl.rsqrt(step * step + 1e-30), 127.0), BFLOAT)
        rest = twice((-BASE - _first_of(offset, BFLOAT)) * step - minimum, BFLOAT)
    rounded = twice(step, BFLOAT)
    left = twice(step - _first_of(rounded, BFLOAT), BFLOAT) if BFLOAT else None
    # Joined last: were a group's numbers spread over two shapes, the tile might have to pass through shared memory.
    pairs = tl.join(
        _scale_pair(quads, offset, rounded, left, rest, CHOICES[0], BITS, BFLOAT),
        _scale_pair(quads, offset, rounded, left, rest, CHOICES[1], BITS, BFLOAT),
    )
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.constexpr_function
def centring_code(choice, bits, bfloat):
    """PTX that makes floats of two bytes of $1, each 128 (bfloat16) or 1024 too large, and adds the pair $2."""
    exponent, one, kind = (0x43, 0x3F803F80, "bf16x2") if bfloat else (0x64, 0x3C003C00, "f16x2")
    offset = "$2"
    # With the constant second, ptxas loads the choice into a register again for every pair.
    lines = [f"prmt.b32 w, {exponent}, $1, {choice};", f"mov.b32 m, {one};"]
    if bfloat and bits == 8:  # the top bit has fallen into the exponent: it chooses between subtracting 128 and 256
        lines += ["lop3.b32 c, w, 0xff80ff80, 0x80808080, 0x6a;", "and.b32 w, w, 0xff7fff7f;"]
        offset = "c"
    return "{ .reg .b32 w, m, c; " + " ".join(lines) + f" fma.rn.{kind} $0, w, m, {offset}; }}"


@triton.jit
def _scale_pair(quads, offset, step, left, rest, CHOICE: tl.constexpr, BITS: tl.constexpr, BFLOAT: tl.constexpr):
    """(code + offset) x (step + left) + rest, with the small terms first."""
    codes = tl.inline_asm_elementwise(centring_code(CHOICE, BITS, BFLOAT), "=r,r,r", [quads, offset], tl.int32, True, 1)
    if left is not None:
        rest = fma_pairs(codes, left, rest, BFLOAT)
    return fma_pairs(codes, step, rest, BFLOAT)


@triton.jit
def _first_of(pair, BFLOAT: tl.constexpr):
    return (pair << 16).to(tl.float32, bitcast=True) if BFLOAT else _half_of(pair, 0)


@triton.jit
def twice(x, BFLOAT: tl.constexpr):
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if BFLOAT else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.int32, True, 1)


@triton.jit
def fma_pairs(a, b, c, BFLOAT: tl.constexpr):
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if BFLOAT else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
