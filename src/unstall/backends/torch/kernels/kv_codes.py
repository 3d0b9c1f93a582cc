# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The KV cache's encodings, for both kinds of attention. ir/stores.py defines the 8-bit one.

`scales` is None for a cache of floats. Otherwise it has two for each slot and head, and `row` counts those pairs.
"""

import triton
import triton.language as tl


@triton.jit
def spread(x, scales, SIZE: tl.constexpr):
    """Rows of queries or keys, which have zeros after SIZE, as the cache needs them. It is its own inverse."""
    if scales is not None:
        ROWS: tl.constexpr = x.shape[0]
        BLOCK: tl.constexpr = x.shape[1]
        d = tl.arange(0, BLOCK)[None, :]
        for stage in tl.static_range(10):
            if 2 << stage <= SIZE:
                pairs = tl.reshape(x, (ROWS, BLOCK >> stage + 1, 2, 1 << stage))
                sums = tl.reshape(tl.broadcast_to(tl.sum(pairs, 2, keep_dims=True), pairs.shape), (ROWS, BLOCK))
                mixed = tl.where(d & (1 << stage) == 0, sums, sums - 2 * x) * 0.5**0.5
                x = mixed if SIZE == BLOCK else tl.where(d | (2 << stage) - 1 < SIZE, mixed, x)
    return x


@triton.jit
def store_rows(starts, x, SIZE: tl.constexpr, scales, row, PART: tl.constexpr, wanted):
    """Returns the values that the cache now has. `starts`, `row` and `wanted` each have a value for each row of x."""
    d = tl.arange(0, x.shape[1])[None, :]
    if scales is None:
        x = x.to(starts.dtype.element_ty)
        tl.store(starts + d, x, wanted & (d < SIZE))
        return x.to(tl.float32)
    else:
        scale = tl.minimum(tl.max(tl.abs(x), 1, keep_dims=True) * (1.001 / 127) + 2.0**-24, 65504.0)
        scale = (scale + tl.sum(x * 0, 1, keep_dims=True)).to(tl.float16)  # a maximum would lose a NaN
        codes = tl.minimum(tl.maximum(tl.floor(x / scale.to(tl.float32) + 0.5), -127.0), 127.0)
        tl.store(starts + d, codes.to(tl.int8), wanted & (d < SIZE))
        tl.store(scales + 2 * row + PART + tl.zeros(scale.shape, tl.int32), scale, wanted)
        return codes * scale.to(tl.float32)


@triton.jit
def load_scales(scales, row, wanted):
    """Both of each row's, in one load of the 32 bits that a pipelined load needs."""
    if scales is None:
        return 1.0, 1.0
    else:
        pair = tl.load(scales.to(tl.pointer_type(tl.int32)) + row, wanted, 0)
        return _as_half(pair).to(tl.float32), _as_half(pair >> 16).to(tl.float32)


@triton.jit
def load_rows(pointers, wanted, DTYPE: tl.constexpr):
    """Codes become floats, without their scales."""
    x = tl.load(pointers, wanted, 0)
    if x.dtype == tl.int8 and tl.float16 == DTYPE:
        return _as_half(x.to(tl.int16) + 0x6480) - 1152.0  # that float's bits: a true conversion is four times slower
    elif x.dtype == tl.int8 and tl.bfloat16 == DTYPE:
        return ((x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23).to(DTYPE)  # the same
    else:
        return x.to(DTYPE)


@triton.jit
def scale_weights(weights, fade, unit, scale, scales):
    """Gives the weights their values' scales. They and their sums count in `unit`s: the largest scale so far.

    A small weight times a small scale would be lost in float16.
    """
    if scales is not None:
        larger = tl.maximum(unit, tl.max(scale, 0))
        weights, fade, unit = weights * (scale / larger)[None, :], fade * (unit / larger), larger
    return weights, fade, unit


@triton.jit
def _as_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
