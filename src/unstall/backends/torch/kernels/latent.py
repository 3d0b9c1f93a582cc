# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Latent attention, and the matmuls on either side of it.

The attention is that of attention.py with one KV head. A latent is loaded once, and serves as key and as value.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.attention import FLOOR, LEAST_SCALE, LOG2_E, _join, _load_rope, _locate
from unstall.backends.torch.kernels.common import dot, wait_for_inputs
from unstall.backends.torch.kernels.kv_codes import load_rows, load_scales, scale_weights, spread, store_rows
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
    latents, cache, scales, slots, positions, rope_table, gain,
    RANK: tl.constexpr, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr, EPSILON: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = RANK + 2 * PAIRS
    row, d, r = tl.program_id(0), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    source, slot = latents + row * SIZE, tl.load(slots + row).to(tl.int64)
    cos, sin = _load_rope(rope_table, tl.load(positions + row), r, PAIRS)
    wait_for_inputs(OVERLAP)
    x = tl.load(source + d, d < RANK, 0.0).to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / RANK + EPSILON) * tl.load(gain + d, d < RANK, 0.0)
    store_rows(cache + slot * SIZE, spread(x, scales, RANK), RANK, scales, slot, 0, True)
    key = _load_rotated(source + RANK, r, r < 2 * PAIRS, cos, sin, PAIRS, NEIGHBOURS)
    store_rows(cache + slot * SIZE + RANK, spread(key, scales, 2 * PAIRS), 2 * PAIRS, scales, slot, 1, True)


@triton.jit(do_not_specialize=["row_blocks", "least_keys"])
def attend_latents(
    out, absorbed, queries, cache, scales, tiles, tables, rope_table, partials, counters, row_blocks, least_keys,
    HEADS: tl.constexpr, RANK: tl.constexpr, QUERY_SIZE: tl.constexpr, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr,
    SCALE: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = cache.dtype.element_ty if scales is None else out.dtype.element_ty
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
    q = tl.load(absorbed + query * RANK + d, wanted & (d < RANK), 0.0)
    q = (q if scales is None else spread(q.to(tl.float32), scales, RANK)).to(DTYPE)
    head_end = queries + (query + 1) * QUERY_SIZE
    turned = _load_rotated(head_end - 2 * PAIRS, r, wanted & (r < 2 * PAIRS), cos, sin, PAIRS, NEIGHBOURS)
    turned = spread(turned, scales, 2 * PAIRS).to(DTYPE)

    peak = tl.full((BLOCK_M,), FLOOR, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    unit = 1.0 if scales is None else tl.full((), LEAST_SCALE, tl.float32)
    for start in range(split * share, end, BLOCK_N):
        seen = start + tl.arange(0, BLOCK_N)
        slots = _locate(tables + table, seen, end, 0, 1)
        rows, stored = cache + slots[:, None] * (RANK + 2 * PAIRS), (seen < end)[:, None]
        latent_scale, key_scale = load_scales(scales, slots, seen < end)
        latents = load_rows(rows + d, stored & (d < RANK), DTYPE)
        scores = dot(q, tl.trans(latents), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        rotated = tl.trans(load_rows(rows + RANK + r, stored & (r < 2 * PAIRS), DTYPE))
        if scales is None:
            scores = dot(turned, rotated, scores)
        else:
            scores = scores * latent_scale[None, :] + dot(turned, rotated, tl.zeros_like(scores)) * key_scale[None, :]
        scores = tl.where(seen[None, :] <= position[:, None], scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        weights, fade, unit = scale_weights(weights, fade, unit, latent_scale, scales)
        total = dot(weights.to(DTYPE), latents, total * fade[:, None])
    total = spread(total * unit, scales, RANK)  # back, as the values were stored as keys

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
