# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""From `layouts/e2m1.py` to floats, in units of each row's factor.

A code is a small float already. Its sign goes to the top of a wider float, and its other bits to the boundary between
exponent and mantissa. That gives its value times a power of two, even for 0.5, which is subnormal in both.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.blocks import GROUP, fma_pairs, load_plane, spread, twice
from unstall.backends.torch.kernels.common import prefetch


@triton.jit
def load_e2m1(weight, n, stride, block, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr):
    """Rows `n` of one block of columns. A row of `weight.data` is `stride` words long."""
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    # Widths are written as multiples of 16 bytes, so that the compiler sees how rows are aligned.
    quads = spread(load_plane(weight.data, n, stride // 4 * 4, block * GROUPS * 4, GROUPS * 4), 4, 0)
    quads = tl.reshape(quads, (n.shape[0], GROUPS, GROUP // 4))
    step = _load_steps(weight.scales, n, _exponent_words(stride), block, GROUPS)[:, :, None]
    if PACKED:
        BFLOAT: tl.constexpr = DTYPE.is_bf16()
        step = twice(step * (2.0**126 if BFLOAT else 2.0**14), BFLOAT)
        pairs = tl.join(
            fma_pairs(_widen_pair(quads, BFLOAT), step, 0, BFLOAT),
            fma_pairs(_widen_pair(quads >> 8, BFLOAT), step, 0, BFLOAT),
        )
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        pairs = tl.join(_widen_pair(quads, False), _widen_pair(quads >> 8, False))
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        values = tl.reshape(halves, (n.shape[0], GROUPS, GROUP)).to(tl.float32) * (step * 2.0**14)
    return tl.reshape(values, (n.shape[0], BLOCK_K)).to(DTYPE)


@triton.jit
def prefetch_e2m1(weight, n, stride, first, columns, ahead):
    """Up to `columns` columns from `first` on, in runs of 16 groups, which keep the exponents' addresses aligned."""
    start = first // (16 * GROUP) * 16
    count = tl.minimum(tl.minimum(ahead // 16, columns // GROUP), stride // 4 - start)
    prefetch(weight.data + n.to(tl.int64) * stride + start * 4, count * 16)
    prefetch(weight.scales + n.to(tl.int64) * _exponent_words(stride) + start // 2, tl.cdiv(count, 16) * 16)


@triton.jit
def _exponent_words(stride):
    return tl.cdiv(stride, 64) * 8


@triton.jit
def _load_steps(scales, n, width, block, GROUPS: tl.constexpr):
    tl.static_assert(GROUPS >= 4, "MXFP4 is read at least 128 columns at a time")
    if GROUPS == 4:
        # One of these loads is past the row's end, and gives zeros. A shift that depended on the block would make the
        # compiler take the whole tile through shared memory.
        low = load_plane(scales, n, width, block // 2 * 4 + block % 2 * width, 4).to(tl.int32)
        high = load_plane(scales, n, width, block // 2 * 4 + (1 - block % 2) * width, 4).to(tl.int32)
        exponents = low | high >> 8
    else:
        words = load_plane(scales, n, width, block * (GROUPS // 2), GROUPS // 2).to(tl.int32)
        words = tl.reshape(words, (n.shape[0], GROUPS // 8, 4))
        exponents = tl.reshape(tl.permute(tl.join(words, words >> 8), (0, 1, 3, 2)), (n.shape[0], GROUPS))
    return ((exponents & 255) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _widen_pair(codes, BFLOAT: tl.constexpr):
    """The low four bits of each half of a word, as 2 ** -126 times their value in bfloat16, or 2 ** -14 in float16."""
    return (codes & 0x00080008) << 12 | (codes & 0x00070007) << (6 if BFLOAT else 9)
