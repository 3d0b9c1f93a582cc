# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""From codes to their values times a step. `quads` has a word for each four columns, or with a table, eight.

With `PACKED`, an int32 stands for a pair of 16-bit floats, and no code is converted by arithmetic:

    integers  are placed in a mantissa, as in `unpack.py`.
    floats    have their sign put at the top of a wider float, and their other bits at the boundary between exponent and
              mantissa. That gives their value times a power of two, even where they are subnormal.
    tables    lie in registers, from which `prmt` picks four bytes at a time.

A step has too many digits for bfloat16, so there it is the sum of two numbers.
"""

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from unstall.backends.traits.torch_matrices import TABLES

CHOICES = tl.constexpr((0x0504, 0x0706))  # for prmt: a word's first two bytes or its last two, each under an exponent
# Each table in 16-bit floats: its low bytes in four words, and then its high bytes.
_TABLE_WORDS = {
    (name, bfloat): np.array(table).astype(dtype).view(np.uint8).reshape(16, 2).T.copy().view(np.int32).tolist()
    for name, table in TABLES.items()
    for bfloat, dtype in enumerate((np.float16, ml_dtypes.bfloat16))
}


@triton.jit
def scale_singly(quads, step, zero, minimum, table, CODES: tl.constexpr, BITS: tl.constexpr):
    """In float32."""
    if table is not None:
        quads = _fours(quads)
    SHAPE: tl.constexpr = (quads.shape[0], quads.shape[1], quads.shape[2] * 4)
    if CODES == "integers":
        codes = tl.reshape(tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24)), SHAPE)
        raised = (codes & 255 | 0x4B000000).to(tl.float32, bitcast=True)  # 2 ** 23 + code
        if minimum is not None:
            values = (raised - 2.0**23) * step - minimum
        else:
            values = (raised - (2.0**23 + (2 ** (BITS - 1) if zero is None else zero))) * step
    elif table is not None:
        codes = tl.reshape(tl.join(tl.join(quads, quads >> 8), tl.join(quads >> 4, quads >> 12)), SHAPE)
        values = tl.load(table + (codes & 15)) * step
    else:
        halves = _as_floats(tl.join(_widen_pair(quads, BITS, False), _widen_pair(quads >> 8, BITS, False)), tl.float16)
        values = tl.reshape(halves, SHAPE).to(tl.float32) * (step * _widening_loss(BITS, False))
    return values


@triton.jit
def scale_pairs(quads, step, zero, minimum, CODES: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    BFLOAT: tl.constexpr = DTYPE.is_bf16()
    rest = 0
    if CODES == "integers":
        first, second, rest = _centred_pairs(quads, step, zero, minimum, BITS, BFLOAT)
    elif CODES == "e2m1" or CODES == "e4m3":
        first, second = _widen_pair(quads, BITS, BFLOAT), _widen_pair(quads >> 8, BITS, BFLOAT)
        step *= _widening_loss(BITS, BFLOAT)
    else:
        first, second = _looked_up_pairs(quads, step, CODES, BFLOAT)
    rounded = _twice(step, BFLOAT)
    left = None
    if BFLOAT and CODES != "e2m1":  # whose steps are exact
        left = _twice(step - _first_of(rounded, BFLOAT), BFLOAT)
    # Joined last: were a group's numbers spread over two shapes, the tile might have to pass through shared memory.
    pairs = tl.join(_scale_pair(first, rounded, left, rest, BFLOAT), _scale_pair(second, rounded, left, rest, BFLOAT))
    return _as_floats(pairs, DTYPE)


@triton.jit
def _scale_pair(codes, step, left, rest, BFLOAT: tl.constexpr):
    """codes x (step + left) + rest, with the small terms first."""
    if left is not None:
        rest = _fma_pairs(codes, left, rest, BFLOAT)
    return _fma_pairs(codes, step, rest, BFLOAT)


@triton.jit
def _centred_pairs(quads, step, zero, minimum, BITS: tl.constexpr, BFLOAT: tl.constexpr):
    """Two pairs of codes, counted from about the one whose value is zero, and the value of that one."""
    BASE: tl.constexpr = 128.0 if BFLOAT else 1024.0
    rest = 0
    if minimum is not None:
        # So no two large terms cancel. From `BASE` to twice that, a 16-bit float is a whole number.
        offset = _twice(-BASE - tl.minimum(tl.abs(minimum) * tl.rsqrt(step * step + 1e-30), 127.0), BFLOAT)
        rest = _twice((-BASE - _first_of(offset, BFLOAT)) * step - minimum, BFLOAT)
    elif zero is not None:
        offset = _twice(-BASE - zero, BFLOAT)
    else:  # not a plain constant, which ptxas would build anew for every pair
        offset = _twice(step * 0 - (BASE + 2 ** (BITS - 1)), BFLOAT)
    first = _word_from(centring_code(CHOICES[0], BITS, BFLOAT), quads, offset)
    second = _word_from(centring_code(CHOICES[1], BITS, BFLOAT), quads, offset)
    if zero is not None and BFLOAT and BITS == 8:  # these are always counted from the middle
        offset = _twice(128 - zero, True)
        first, second = _fma_pairs(first, 0x3F803F80, offset, True), _fma_pairs(second, 0x3F803F80, offset, True)
    return first, second, rest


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
def _widen_pair(codes, BITS: tl.constexpr, BFLOAT: tl.constexpr):
    """The E2M1 or E4M3 in the low bits of each half of a word, divided by `_widening_loss`."""
    SIGN: tl.constexpr = 2 ** (BITS - 1)
    SHIFT: tl.constexpr = (7 if BFLOAT else 10) - (1 if BITS == 4 else 3)  # between the lengths of the mantissas
    return (codes & SIGN * 0x10001) << 16 - BITS | (codes & (SIGN - 1) * 0x10001) << SHIFT


@triton.constexpr_function
def _widening_loss(bits, bfloat):
    """From the difference between the exponents' biases."""
    return 2.0 ** ((127 if bfloat else 15) - (1 if bits == 4 else 7))


@triton.jit
def _looked_up_pairs(words, step, CODES: tl.constexpr, BFLOAT: tl.constexpr):
    within, halves = _fours(words & 0x77777777), _fours(words >> 1 & 0x44444444 | 0x32103210)
    zero = (step * 0 + 1).to(tl.int32, bitcast=True) ^ 0x3F800000  # ptxas would load a plain constant for every use
    low, high = _look_up(within, halves, zero, CODES, 0, BFLOAT), _look_up(within, halves, zero, CODES, 1, BFLOAT)
    return _pick_bytes(low, high, 0x5140), _pick_bytes(low, high, 0x7362)


@triton.jit
def _fours(words):
    """A word for each four nibbles, which are its lowest."""
    return tl.interleave(words, words >> 16)


@triton.jit
def _look_up(within, halves, zero, CODES: tl.constexpr, BYTE: tl.constexpr, BFLOAT: tl.constexpr):
    """One byte of each of four values. `within` picks them from each half of the table, and `halves` between those."""
    lower = _pick_bytes(zero ^ _table_word(CODES, BYTE, 0, BFLOAT), _table_word(CODES, BYTE, 1, BFLOAT), within)
    upper = _pick_bytes(zero ^ _table_word(CODES, BYTE, 2, BFLOAT), _table_word(CODES, BYTE, 3, BFLOAT), within)
    return _pick_bytes(lower, upper, halves)


@triton.constexpr_function
def _table_word(name, byte, index, bfloat):
    return _TABLE_WORDS[name, bfloat][byte][index]


@triton.jit
def _pick_bytes(a, b, choices):
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, choices], tl.int32, True, 1)


@triton.jit
def half_of(words, SHIFT: tl.constexpr):
    return (words >> SHIFT).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _first_of(pair, BFLOAT: tl.constexpr):
    return (pair << 16).to(tl.float32, bitcast=True) if BFLOAT else half_of(pair, 0)


@triton.jit
def _as_floats(pairs, DTYPE: tl.constexpr):
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def _word_from(CODE: tl.constexpr, a, b):
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _twice(x, BFLOAT: tl.constexpr):
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if BFLOAT else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.int32, True, 1)


@triton.jit
def _fma_pairs(a, b, c, BFLOAT: tl.constexpr):
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if BFLOAT else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
