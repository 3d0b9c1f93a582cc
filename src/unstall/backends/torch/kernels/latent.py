# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Latent attention, and the matmuls on either side of it.

The attention is that of attention.py with one KV head. A latent is loaded once, and serves as key and as value.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.attention import FLOOR, LOG2_E, _join, _load_rope, _locate
from unstall.backends.torch.kernels.common import dot, wait_for_inputs
from unstall.backends.torch.kernels.matmul import add_block
from unstall.backends.torch.kernels.tiles import per_row


@triton.jit(do_not_specialize=["rows"])
def matmul_by_head(
    out, x, rows, weight, stride,
    OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_WIDTH: tl.constexpr, HEADS: tl.constexpr,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out (rows, HEADS, OUTPUTS) from the first COLUMNS of x (rows, HEADS, HEAD_WIDTH)."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n, head = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(2)
    read_n = head * OUTPUTS + tl.minimum(n, OUTPUTS - 1)
    factor = per_row(weight.factors, read_n, 1.0)
    wait_for_inputs(OVERLAP)
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(tl.cdiv(COLUMNS, BLOCK_K)):
        k = (tl.arange(0, BLOCK_K) + block * BLOCK_K)[None, :]
        inputs = tl.load(x + (m[:, None] * HEADS + head) * HEAD_WIDTH + k, (m[:, None] < rows) & (k < COLUMNS), 0.0)
        y = add_block(y, inputs, weight, read_n, block, stride, LAYOUT, BITS, PACKED)
    at = (m[None, :] * HEADS + head) * OUTPUTS + n[:, None]
    tl.store(out + at, y * factor, (m[None, :] < rows) & (n[:, None] < OUTPUTS))


@triton.jit
def store_latents(
    latents, cache, slots, positions, rope_table, gain,
    RANK: tl.constexpr, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr, EPSILON: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = RANK + 2 * PAIRS
    row, d, r = tl.program_id(0), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_R)
    source, target = latents + row * SIZE, cache + tl.load(slots + row).to(tl.int64) * SIZE
    cos, sin = _load_rope(rope_table, tl.load(positions + row), r, PAIRS)
    wait_for_inputs(OVERLAP)
    x = tl.load(source + d, d < RANK, 0.0).to(tl.float32)
    tl.store(target + d, x * tl.rsqrt(tl.sum(x * x) / RANK + EPSILON) * tl.load(gain + d, d < RANK, 0.0), d < RANK)
    key = _load_rotated(source + RANK, r, r < 2 * PAIRS, cos, sin, PAIRS, NEIGHBOURS)
    tl.store(target + RANK + r, key, r < 2 * PAIRS)


@triton.jit(do_not_specialize=["row_blocks", "least_keys"])
def attend_latents(
    out, absorbed, queries, cache, tiles, tables, rope_table, partials, counters, row_blocks, least_keys,
    HEADS: tl.constexpr, RANK: tl.constexpr, QUERY_SIZE: tl.constexpr, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr,
    SCALE: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = cache.dtype.element_ty
    # Late tiles have the most keys, so they go first.
    block, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    tile, first_pair = tiles + block // row_blocks * 4, block % row_blocks * BLOCK_M
    first_row, count, table, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    keys = first_position + tl.minimum(count, tl.cdiv(first_pair + BLOCK_M, HEADS))
    share = tl.maximum(least_keys, tl.cdiv(keys, tl.num_programs(1) * BLOCK_N) * BLOCK_N)
    splits = tl.cdiv(keys, share)
    if (first_pair >= count * HEADS) | (split >= splits):
        return
    end = tl.minimum(keys, (split + 1) * share)

    pair, d, r = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    position = first_position + tl.minimum(pair // HEADS, count - 1)
    query, wanted = (first_row * HEADS + pair)[:, None], (pair < count * HEADS)[:, None]
    cos, sin = _load_rope(rope_table, position[:, None], r, PAIRS)
    scale = SCALE * LOG2_E
    if GROWTH is not None:
        scale *= (1 + GROWTH * tl.log((1 + position // PERIOD).to(tl.float32)))[:, None]
    wait_for_inputs(OVERLAP)
    q = tl.load(absorbed + query * RANK + d, wanted & (d < RANK), 0.0).to(DTYPE)
    head_end = queries + (query + 1) * QUERY_SIZE
    turned = _load_rotated(head_end - 2 * PAIRS, r, wanted & (r < 2 * PAIRS), cos, sin, PAIRS, NEIGHBOURS).to(DTYPE)

    peak = tl.full((BLOCK_M,), FLOOR, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(split * share, end, BLOCK_N):
        seen = start + tl.arange(0, BLOCK_N)
        rows, stored = (
            cache + _locate(tables + table, seen, end, 0, 1, RANK + 2 * PAIRS)[:, None],
            (seen < end)[:, None],
        )
        latents = tl.load(rows + d, stored & (d < RANK), 0.0)
        scores = dot(q, tl.trans(latents), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        scores = dot(turned, tl.trans(tl.load(rows + RANK + r, stored & (r < 2 * PAIRS), 0.0)), scores)
        scores = tl.where(seen[None, :] <= position[:, None], scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = dot(weights.to(DTYPE), latents, total * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)

    target, inside = out + query * RANK + d, wanted & (d < RANK)
    if splits == 1:
        tl.store(target, total / mass[:, None], inside)
    elif partials is not None:
        shared = partials + block * tl.num_programs(1) * (BLOCK_M * (BLOCK_D + 16))
        _join(target, shared, counters + block, total, peak, mass, inside, split, splits)


@triton.jit
def _load_rotated(starts, r, inside, cos, sin, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr):
    """The first of each pair and then the second, however they lie at `starts`."""
    if NEIGHBOURS:
        own = r % PAIRS * 2 + r // PAIRS
        partner = own ^ 1
    else:
        own, partner = r, (r + PAIRS) % (2 * PAIRS)
    x, y = tl.load(starts + own, inside, 0.0).to(tl.float32), tl.load(starts + partner, inside, 0.0).to(tl.float32)
    return x * cos + y * sin
