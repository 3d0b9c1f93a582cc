# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Choosing each token's experts, and sorting a step's choices by expert.

A choice is one token's use of one expert. Choice c belongs to token c // CHOSEN.
"""

import triton
import triton.language as tl

from unstall.backends.torch import plain_experts
from unstall.backends.torch.kernels.common import arrives_last, wait_for_inputs

NO_EXPERT = tl.constexpr(plain_experts.NO_EXPERT)
# Ranks below any real one. Both are above those already chosen, so the choices are always distinct and in range.
LOWEST, OUT_OF_ITS_GROUP = tl.constexpr(-1e38), tl.constexpr(-2e38)
HIGHEST = tl.constexpr(1e38)  # a NaN's rank, as in torch, so that a damaged router shows in the logits


@triton.jit(do_not_specialize=["padding_slot"])
def route(
    routes, logits, x, operand, weight, width, counters,
    bias, choice_bias, expert_scales, epsilon, scale, slots, padding_slot,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program makes BLOCK_N of one token's logits, and the token's last program to finish chooses.

    weight    the router, in float32. None if a matmul has already made `logits`
    operand   receives `x`, rounded for the experts. May be None
    """
    token = tl.program_id(0)
    logits += token * EXPERTS
    complete = True
    if weight is None:
        wait_for_inputs(OVERLAP)
    else:
        n, k = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        rows = tl.load(weight + n[:, None] * width + k[None, :], (n[:, None] < EXPERTS) & (k[None, :] < width), 0.0)
        wait_for_inputs(OVERLAP)
        inputs = tl.load(x + token * width + k, k < width, 0.0)
        if operand is not None:
            tl.store(operand + token * width + k, inputs, (k < width) & (tl.program_id(1) == 0))
        tl.store(logits + n, tl.sum(rows * inputs[None, :], 1), n < EXPERTS)
        complete = arrives_last(counters + token, tl.num_programs(1))
    if complete:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        lane = tl.arange(0, BLOCK_G * BLOCK_E)  # each group begins at a multiple of BLOCK_E
        expert = lane // BLOCK_E * SIZE + lane % BLOCK_E
        inside = (lane % BLOCK_E < SIZE) & (expert < EXPERTS)
        scores = _scores(logits, bias, expert, inside, SOFTMAX)
        ranks = scores if choice_bias is None else scores + tl.load(choice_bias + expert, inside, 0.0)
        ranks = tl.where(ranks < HIGHEST, tl.maximum(ranks, LOWEST), HIGHEST)
        if GROUPS > 1:
            grouped = tl.reshape(tl.where(inside, ranks, -float("inf")), (BLOCK_G, BLOCK_E))
            competes = _places(_group_ranks(grouped, GROUP_BEST), CHOSEN_GROUPS) >= 0
            ranks = tl.reshape(tl.where(competes[:, None], grouped, OUT_OF_ITS_GROUP), ranks.shape)
        place = _places(tl.where(inside, ranks, -float("inf")), CHOSEN)
        chosen = place >= 0

        weights = tl.where(chosen, scores, 0.0)
        if epsilon is not None:
            weights /= tl.sum(weights) + epsilon
        if expert_scales is not None:
            weights *= tl.load(expert_scales + expert, chosen, 0.0)
        at = routes + token * 2 * CHOSEN + place
        tl.store(at, tl.where(tl.load(slots + token) == padding_slot, NO_EXPERT, expert).to(tl.float32), chosen)
        tl.store(at + CHOSEN, weights * scale, chosen)


@triton.jit
def _scores(logits, bias, expert, inside, SOFTMAX: tl.constexpr):
    x = tl.load(logits + expert, inside, -float("inf"), cache_modifier=".cg")
    if bias is not None:
        x += tl.load(bias + expert, inside, 0.0)
    if SOFTMAX:
        x = tl.exp(x - tl.max(x))
        return x / tl.sum(x)
    else:
        return tl.sigmoid(x)


@triton.jit
def _group_ranks(ranks, BEST: tl.constexpr):
    total = tl.max(ranks, 1)
    if BEST > 1:
        is_best = tl.arange(0, ranks.shape[1])[None, :] == tl.argmax(ranks, 1)[:, None]
        total += tl.max(tl.where(is_best, -float("inf"), ranks), 1)
    return total


@triton.jit
def _places(ranks, COUNT: tl.constexpr):
    """0 for the highest rank, 1 for the next, and -1 past the first COUNT. A tie goes to the first."""
    lane, places = tl.arange(0, ranks.shape[0]), tl.full(ranks.shape, -1, tl.int32)
    for place in range(COUNT):
        is_best = lane == tl.argmax(ranks, 0)
        places, ranks = tl.where(is_best, place, places), tl.where(is_best, -float("inf"), ranks)
    return places


@triton.jit
def expert_of(routes, choice, inside, first_expert, CHOSEN: tl.constexpr):
    """Counted from the first that the op holds."""
    return (
        tl.load(routes + choice // CHOSEN * 2 * CHOSEN + choice % CHOSEN, inside, NO_EXPERT).to(tl.int32) - first_expert
    )


@triton.jit(do_not_specialize=["choices", "first_expert", "tile_rows"])
def group_choices(
    order, tiles, runs, routes, choices, first_expert, tile_rows, counter,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, BLOCK_E: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A stable counting sort, with a program for each expert that the op holds.

    order   the choices of those experts, by expert
    runs    for each expert, where its choices start and stop in `order`
    tiles   a count, then for each tile its expert, start and stop. A tile is up to `tile_rows` of one expert's choices
    """
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, choices, BLOCK):
        expert = expert_of(routes, first + lane, first + lane < choices, first_expert, CHOSEN)
        earlier += ((expert >= 0) & (expert < own)).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, choices, BLOCK):
        is_own = expert_of(routes, first + lane, first + lane < choices, first_expert, CHOSEN) == own
        tl.store(order + stop + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lane, is_own)
        stop += tl.sum(is_own.to(tl.int32))
    tl.store(runs + 2 * own, start)
    tl.store(runs + 2 * own + 1, stop)
    if arrives_last(counter, tl.num_programs(0)):
        _cut_into_tiles(tiles, runs, tile_rows, BLOCK_E)


@triton.jit
def _cut_into_tiles(tiles, runs, tile_rows, BLOCK_E: tl.constexpr):
    expert = tl.arange(0, BLOCK_E)
    start = tl.load(runs + 2 * expert, expert < tl.num_programs(0), 0, cache_modifier=".cg")
    stop = tl.load(runs + 2 * expert + 1, expert < tl.num_programs(0), 0, cache_modifier=".cg")
    counts = tl.cdiv(stop - start, tile_rows)
    tl.store(tiles, tl.sum(counts))
    firsts = tiles + 1 + 3 * (tl.cumsum(counts, 0) - counts)
    for tile in range(tl.max(counts)):
        at, exists = firsts + 3 * tile, tile < counts
        tl.store(at, expert, exists)
        tl.store(at + 1, start + tile * tile_rows, exists)
        tl.store(at + 2, stop, exists)
