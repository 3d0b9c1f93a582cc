# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""From packed words to 16-bit floats, two at a time and with no integer-to-float conversion.

A small whole number placed in the mantissa of 128.0 (bfloat16) or 1024.0 (float16) is that constant plus the number,
so one logic instruction and one subtraction convert a pair. With `PACKED` off, the same values come from plain code.
"""

import triton
import triton.language as tl

from unstall.backends.torch.layouts import words as word_layout
from unstall.backends.traits import torch_matrices

RUN = tl.constexpr(word_layout.RUN)
GROUP = tl.constexpr(torch_matrices.GROUP)
MINIMUM_RATIO = tl.constexpr(word_layout.MINIMUM_RATIO)


@triton.constexpr_function
def field_code(shift, width, signed, times, bfloat):
    """PTX for `times` x the field of each 16-bit half of $1."""

    def both(bits):
        return hex(bits * 0x10001)

    def constant(value):
        mantissa, bias = (7, 127) if bfloat else (10, 15)
        exponent = abs(value).bit_length() - 1
        return both((value < 0) << 15 | (exponent + bias - 1 << mantissa) + (abs(value) << mantissa >> exponent))

    base, kind = (128, "bf16x2") if bfloat else (1024, "f16x2")
    mask, flip, offset = (1 << width) - 1, 0, 0
    if not bfloat and shift + width <= 10:  # already inside the mantissa: choose the exponent to suit
        base, mask, shift = base >> shift, mask << shift, 0
    lines = [f"shr.u32 w, $1, {shift};", f"mov.b32 m, {constant(times)};"]
    if signed and bfloat:
        # Seven bits fit the mantissa. The sign bit, as the exponent's lowest, makes the subtrahend 256 and not 128.
        mask = 0x7F
        lines.append(f"lop3.b32 c, w, {both(0x80)}, {constant(-base)}, 0xea;")
    else:
        if signed:
            flip, offset = 0x80, 0x80
        lines.append(f"mov.b32 c, {constant(-(base + offset) * times)};")
    lines.append(f"lop3.b32 w, w, {both(mask)}, {hex(int(constant(base), 16) | flip * 0x10001)}, 0x6a;")
    return "{ .reg .b32 w, m, c; " + " ".join(lines) + f" fma.rn.{kind} $0, w, m, c; }}"


@triton.constexpr_function
def _fma_code(bfloat):
    return f"fma.rn.{'bf16x2' if bfloat else 'f16x2'} $0, $1, $2, $3;"


@triton.jit
def _field(
    words, SHIFT: tl.constexpr, WIDTH: tl.constexpr, TIMES: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr
):
    """TIMES x bits SHIFT to SHIFT + WIDTH of each word. Whole bytes are signed."""
    if PACKED:
        code: tl.constexpr = field_code(SHIFT, WIDTH, WIDTH == 8, TIMES, DTYPE.is_bf16())
        return tl.inline_asm_elementwise(code, "=r,r", [words], DTYPE.scalar, is_pure=True, pack=2)
    elif WIDTH == 8:
        return ((words.to(tl.int32) << (24 - SHIFT)) >> 24).to(tl.float32)
    else:
        return (((words.to(tl.int32) >> SHIFT) & ((1 << WIDTH) - 1)) * TIMES).to(tl.float32)


@triton.jit
def unpack(words, scales, BITS: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr):
    """A tile of (rows, words) as (rows, columns), in units of each row's factor."""
    ROWS: tl.constexpr = words.shape[0]
    COLUMNS: tl.constexpr = words.shape[1] * 16 // BITS
    runs = tl.reshape(words, (ROWS, words.shape[1] // RUN, RUN))
    if BITS == 8:
        codes = tl.join(_field(runs, 0, 8, 1, DTYPE, PACKED), _field(runs, 8, 8, 1, DTYPE, PACKED))
        values = tl.permute(codes, (0, 1, 3, 2))
    else:
        even = tl.join(_field(runs, 0, 4, 1, DTYPE, PACKED), _field(runs, 8, 4, 1, DTYPE, PACKED))
        odd = tl.join(_field(runs, 4, 4, 1, DTYPE, PACKED), _field(runs, 12, 4, 1, DTYPE, PACKED))
        codes = tl.reshape(tl.permute(tl.join(even, odd), (0, 1, 3, 4, 2)), (ROWS, COLUMNS // GROUP, GROUP))
        spread = tl.broadcast_to(scales[:, :, None], codes.shape)
        step, lowest = _field(spread, 0, 7, 1, DTYPE, PACKED), _field(spread, 8, 7, MINIMUM_RATIO, DTYPE, PACKED)
        if PACKED:
            code: tl.constexpr = _fma_code(DTYPE.is_bf16())
            values = tl.inline_asm_elementwise(
                code, "=r,r,r,r", [codes, step, lowest], DTYPE.scalar, is_pure=True, pack=2
            )
        else:
            values = codes * step + lowest
    return tl.reshape(values, (ROWS, COLUMNS)).to(DTYPE)
