# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Reading a tile of a matrix, whatever its encoding."""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.planes import is_planes, load_planes
from unstall.backends.torch.kernels.unpack import GROUP, unpack


@triton.jit
def load_weights(
    weight, n, stride, block,
    BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Rows `n` of one block of columns, in units of each row's factor.

    `weight` is a `MatrixParts`, and a row of its `data` is `stride` items long.
    """
    if is_planes(LAYOUT):
        tile = load_planes(weight, n, stride, block, BLOCK_K, LAYOUT, BITS, DTYPE, PACKED)
    elif LAYOUT == "floats":
        tile = _load_block(weight.data, n, stride, block, BLOCK_K)
    else:
        tl.static_assert(LAYOUT == "words", "load_weights has no branch for this layout")
        tile = _load_block(weight.data, n, stride, block, BLOCK_K * BITS // 16)
        if BITS == 4:
            # A group is eight words. Written so, the compiler sees that a row of scales is a multiple of 16 bytes.
            groups = _load_block(weight.scales, n, stride // 64 * 8, block, BLOCK_K // GROUP)
            tile = unpack(tile, groups, BITS, DTYPE, PACKED)
        else:
            tile = unpack(tile, None, BITS, DTYPE, PACKED)
    return tile


@triton.jit
def per_row(vector, n, ABSENT: tl.constexpr):
    """A column with the value for each of rows `n`, or `ABSENT` if there is no such vector."""
    if vector is None:
        return ABSENT
    else:
        return tl.load(vector + n)[:, None]


@triton.jit
def _load_block(matrix, n, stride, block, WIDTH: tl.constexpr):
    across = (tl.arange(0, WIDTH) + block * WIDTH)[None, :]
    return tl.load(matrix + n.to(tl.int64)[:, None] * stride + across, across < stride, 0.0)
