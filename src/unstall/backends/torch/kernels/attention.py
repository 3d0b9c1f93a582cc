# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Paged flash attention, for every kind of step.

A program takes one KV head and a block of a tile's (token, query head) pairs, so that heads which share keys share
their loads. When that makes too few programs, the keys are split among several, and the last to finish joins them.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.common import arrives_last, dot, prefetch, soft_cap, wait_for_inputs
from unstall.backends.torch.kernels.kv_codes import load_rows, load_scales, scale_weights, spread, store_rows
from unstall.backends.traits.torch_tensors import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # a running maximum that is finite, so that a block with no visible key adds nothing
LEAST_SCALE = tl.constexpr(2.0**-24)


@triton.jit
def store_keys(
    qkv, keys, values, scales, slots, positions, rope_table, key_gain, key_bias,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, CLIP: tl.constexpr,
    EPSILON: tl.constexpr, CENTRE: tl.constexpr, PITCH: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    KV_PARTS: tl.constexpr, VALUE_EPSILON: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Needed when a sequence has several new tokens, since other programs of `attend` then read their keys."""
    row, d = tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    inside = (head < KV_HEADS) & (d < SIZE)
    at = tl.load(slots + row).to(tl.int64) * KV_HEADS + head
    cos, sin = _load_rope(rope_table, tl.load(positions + row), d, PAIRS)
    wait_for_inputs(OVERLAP)
    source = qkv + row * PITCH + (HEADS + head) * SIZE
    key = _load_heads(source, d, inside, cos, sin, key_gain, key_bias, SIZE, PAIRS, CLIP, EPSILON, CENTRE)
    store_rows(keys + at * SIZE, spread(key, scales, SIZE), SIZE, scales, at, 0, head < KV_HEADS)
    value = _load_values(source + (KV_PARTS - 1) * KV_HEADS * SIZE + d, inside, SIZE, CLIP, VALUE_EPSILON)
    store_rows(values + at * SIZE, value, SIZE, scales, at, 1, head < KV_HEADS)


@triton.jit(do_not_specialize=["row_blocks", "least_keys"])
def attend(
    out, qkv, keys, values, scales, tiles, tables, slots, rope_table, slopes, query_gain, query_bias, key_gain,
    key_bias, sinks, partials, counters, row_blocks, least_keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, CLIP: tl.constexpr,
    EPSILON: tl.constexpr, CENTRE: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr,
    PITCH: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr, GATE: tl.constexpr,
    KV_PARTS: tl.constexpr, VALUE_EPSILON: tl.constexpr,
    SINGLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """With `SINGLE`, each sequence has one new token, whose key and value are stored here and used from registers."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    DTYPE: tl.constexpr = keys.dtype.element_ty if scales is None else out.dtype.element_ty
    # Late tiles have the most keys, so they go first.
    block, kv_head, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tile, first_pair = tiles + block // row_blocks * 4, block % row_blocks * BLOCK_M
    first_row, count, table, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)

    begin = 0 if WINDOW is None else tl.maximum(first_position + first_pair // GROUP - WINDOW + 1, 0)
    end = first_position if SINGLE else first_position + tl.minimum(count, tl.cdiv(first_pair + BLOCK_M, GROUP))
    share = tl.maximum(least_keys, tl.cdiv(end - begin, tl.num_programs(2) * BLOCK_N) * BLOCK_N)
    splits = tl.maximum(tl.cdiv(end - begin, share), 1)
    if (first_pair >= count * GROUP) | (split >= splits):
        return
    begin += split * share
    end = tl.minimum(end, begin + share)

    pair, d = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = tl.minimum(pair // GROUP, count - 1), kv_head * GROUP + pair % GROUP
    position = first_position + token
    inside = (pair < count * GROUP)[:, None] & (d < SIZE)
    cos, sin = _load_rope(rope_table, first_position if SINGLE else position[:, None], d, PAIRS)
    slope = None if slopes is None else tl.load(slopes + head)[:, None]
    if SINGLE:
        new_at = tl.load(slots + first_row).to(tl.int64) * KV_HEADS + kv_head
        BYTES: tl.constexpr = 2 * SIZE if scales is None else SIZE
        if OVERLAP and BYTES % 16 == 0:
            early = begin + tl.arange(0, 128)
            early_at = _locate(tables + table, early, end, kv_head, KV_HEADS) * SIZE
            prefetch(keys + early_at, tl.where(early < end, BYTES, 0))
            prefetch(values + early_at, tl.where(early < end, BYTES, 0))
    wait_for_inputs(OVERLAP)

    source = qkv + ((first_row + token) * PITCH + head * SIZE)[:, None]
    q = _load_heads(source, d, inside, cos, sin, query_gain, query_bias, SIZE, PAIRS, CLIP, EPSILON, CENTRE)
    if GROWTH is not None:
        q *= (1 + GROWTH * tl.log((1 + position // PERIOD).to(tl.float32)))[:, None]
    q = spread(q, scales, SIZE).to(DTYPE)
    peak = tl.full((BLOCK_M,), FLOOR, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if SINGLE:
        new = qkv + first_row * PITCH + (HEADS + kv_head) * SIZE
        key = _load_heads(new, d, d < SIZE, cos, sin, key_gain, key_bias, SIZE, PAIRS, CLIP, EPSILON, CENTRE)
        value = _load_values(new + (KV_PARTS - 1) * KV_HEADS * SIZE + d, d < SIZE, SIZE, CLIP, VALUE_EPSILON)
        if split == 0:
            key = store_rows(keys + new_at * SIZE, spread(key, scales, SIZE), SIZE, scales, new_at, 0, first_pair == 0)
            peak = soft_cap(tl.sum(q.to(tl.float32) * key, 1) * SCALE, CAP) * LOG2_E
            mass += 1.0
            total += store_rows(values + new_at * SIZE, value, SIZE, scales, new_at, 1, first_pair == 0)

    unit = 1.0
    if scales is not None:
        total, unit = total / LEAST_SCALE, tl.full((), LEAST_SCALE, tl.float32)
    for start in range(begin, end, BLOCK_N):
        seen = start + tl.arange(0, BLOCK_N)
        rows = _locate(tables + table, seen, end, kv_head, KV_HEADS)
        at, stored = rows[:, None] * SIZE + d, (seen < end)[:, None] & (d < SIZE)
        key_scale, value_scale = load_scales(scales, rows, seen < end)
        scores = dot(q, tl.trans(load_rows(keys + at, stored, DTYPE)), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        if scales is not None:
            scores *= key_scale[None, :]
        scores = soft_cap(scores * SCALE, CAP)
        distance = position[:, None] - seen[None, :]
        if slopes is not None:
            scores -= slope * distance
        visible = (seen < end)[None, :] if SINGLE else distance >= 0
        if WINDOW is not None:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        weights, fade, unit = scale_weights(weights, fade, unit, value_scale, scales)
        total = dot(weights.to(DTYPE), load_rows(values + at, stored, DTYPE), total * fade[:, None])
    total *= unit

    if sinks is not None:  # only the first split takes them, so that they count once
        sink = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, float("-inf"))
        higher = tl.maximum(peak, sink)
        fade = tl.exp2(peak - higher)
        peak, mass, total = higher, mass * fade + tl.exp2(sink - higher), total * fade[:, None]
    if GATE is not None:  # the same for every split, so each can apply it to its own result
        gates = qkv + (first_row + token)[:, None] * PITCH + (HEADS + KV_PARTS * KV_HEADS) * SIZE
        if GATE == "head":
            gate = tl.load(gates + head[:, None])
        else:
            gate = tl.load(gates + head[:, None] * SIZE + d, inside, 0.0)
        total *= tl.sigmoid(gate.to(tl.float32))
    target = out + ((first_row + token) * HEADS + head)[:, None] * SIZE + d
    if splits == 1:
        tl.store(target, total / mass[:, None], inside)
    elif partials is not None:
        program = block * KV_HEADS + kv_head
        shared = partials + program * tl.num_programs(2) * (BLOCK_M * (BLOCK_D + 16))
        _join(target, shared, counters + program, total, peak, mass, inside, split, splits)


@triton.jit
def _join(target, shared, counter, total, peak, mass, inside, split, splits):
    """Leave this split's result and the logarithm of its mass in `shared`. The last to do so averages them all."""
    BLOCK_M: tl.constexpr = total.shape[0]
    BLOCK_D: tl.constexpr = total.shape[1]
    row = tl.arange(0, BLOCK_M)[:, None]
    results = shared + row * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    logs = shared + splits * BLOCK_M * BLOCK_D + row
    mass = tl.maximum(mass, 1e-30)[:, None]
    tl.store(results + split * BLOCK_M * BLOCK_D, total / mass, inside)
    tl.store(logs + split * BLOCK_M, peak[:, None] + tl.log2(mass))
    if arrives_last(counter, splits):
        highest = tl.full((BLOCK_M, 1), FLOOR, tl.float32)
        weight = tl.zeros((BLOCK_M, 1), tl.float32)
        joined = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for four in range(0, splits, 4):
            for i in tl.static_range(4):  # their loads overlap
                present = four + i < splits
                log = tl.load(logs + (four + i) * BLOCK_M, present, float("-inf"), cache_modifier=".cg")
                result = tl.load(results + (four + i) * BLOCK_M * BLOCK_D, inside & present, 0.0, cache_modifier=".cg")
                higher = tl.maximum(highest, log)
                fade, share = tl.exp2(highest - higher), tl.exp2(log - higher)
                highest, weight, joined = higher, weight * fade + share, joined * fade + result * share
        tl.store(target, joined / weight, inside)


@triton.jit
def _locate(table, positions, end, kv_head, KV_HEADS: tl.constexpr):
    """Their rows in the cache, which has one for each slot and KV head."""
    pages = tl.load(table + positions // PAGE, positions < end, 0)
    return (pages * PAGE + positions % PAGE).to(tl.int64) * KV_HEADS + kv_head


@triton.jit
def _load_rope(rope_table, position, d, PAIRS: tl.constexpr):
    """The factors of each element and of its partner in the rotation."""
    if rope_table is None:
        return 1.0, 0.0
    else:
        at = rope_table + position * (2 * PAIRS) + d % PAIRS
        sin = tl.load(at + PAIRS, d < 2 * PAIRS, 0.0)
        return tl.load(at, d < 2 * PAIRS, 1.0), tl.where(d < PAIRS, -sin, sin)


@triton.jit
def _load_clipped(pointers, inside, CLIP: tl.constexpr):
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    if CLIP is not None:
        x = tl.minimum(tl.maximum(x, -CLIP), CLIP)
    return x


@triton.jit
def _load_values(pointers, inside, SIZE: tl.constexpr, CLIP: tl.constexpr, EPSILON: tl.constexpr):
    x = _load_clipped(pointers, inside, CLIP)
    if EPSILON is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
    return x


@triton.jit
def _load_heads(
    starts, d, inside, cos, sin, gain, bias,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, CLIP: tl.constexpr, EPSILON: tl.constexpr, CENTRE: tl.constexpr,
):  # fmt: skip
    """Query or key heads, clipped, normalised and rotated. Loading each partner again is cheaper than a shuffle."""
    x = _load_clipped(starts + d, inside, CLIP)
    mean, factor = 0.0, 1.0
    if gain is not None:
        if CENTRE:
            mean = tl.sum(x, 1, keep_dims=True) / SIZE
        x = tl.where(inside, x - mean, 0.0)
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
        x = _weigh(x * factor, gain, bias, d, SIZE)
    if PAIRS > 0:
        across = (d + PAIRS) % (2 * PAIRS)
        partner = _load_clipped(starts + across, inside, CLIP)
        if gain is not None:
            partner = _weigh((partner - mean) * factor, gain, bias, across, SIZE)
        x = x * cos + partner * sin
    return x


@triton.jit
def _weigh(x, gain, bias, d, SIZE: tl.constexpr):
    x *= tl.load(gain + d, d < SIZE, 0.0)
    if bias is not None:
        x += tl.load(bias + d, d < SIZE, 0.0)
    return x
