# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The experts' matmuls, and the weighted sum of their results. routing.py defines choices and their tiles.

Each choice has a row of its own in the experts' hidden values and in their results, wherever sorting has put it. A
token's results are then added in the order of its choices, so no sum depends on timing or on the other tokens.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unstall.backends.torch.kernels.common import arrives_last, wait_for_inputs
from unstall.backends.torch.kernels.matmul import activate, add_block, empty_sums, joined_sums
from unstall.backends.torch.kernels.routing import expert_of
from unstall.backends.torch.kernels.tiles import per_row

NEIGHBOURS = tl.constexpr(8)  # tiles that go through their weights together, so that they share them in L2


@triton.jit(do_not_specialize=["first_expert", "count"])
def multiply_experts(
    out, x, gate_x, outputs, columns, weight, bias, gate, gate_bias, stride,
    routes, first_expert, count, order, tiles, total, scale, counters,
    CHOSEN: tl.constexpr, SHARE: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, PACKED: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, BANDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """out (choices, outputs) from x (choices / SHARE, columns). A program makes BLOCK_N outputs for one tile.

    gate_x         as for `matmul`
    weight, gate   as for `matmul`, with `outputs` rows for each of `count` experts
    order, tiles   from `group_choices`. With None, each choice is a tile
    total          only without `tiles`: a token's last program to finish puts the weighted sum here. May be None
    """
    if OVERLAP:
        gdc_wait()
    blocks = tl.cdiv(outputs, BLOCK_N)
    tile, block_n = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    steps = tl.cdiv(columns, BLOCK_K)
    if tiles is None:
        choice = tile + tl.arange(0, BLOCK_M)
        expert = expert_of(routes, tile, True, first_expert, CHOSEN)
        held = (expert >= 0) & (expert < count)
        expert, steps, present = tl.where(held, expert, 0), tl.where(held, steps, 0), held & (choice == tile)
    else:
        tile_count = tl.load(tiles)
        if tile >= tile_count:
            return
        tile, block_n = tl.swizzle2d(tile, block_n, tile_count, blocks, NEIGHBOURS)
        expert, place = tl.load(tiles + 1 + 3 * tile), tl.load(tiles + 2 + 3 * tile) + tl.arange(0, BLOCK_M)
        present = place < tl.load(tiles + 3 + 3 * tile)
        choice = tl.load(order + place, present, 0)  # the rows that are absent read the first, which needs no mask

    n = block_n * BLOCK_N + tl.arange(0, BLOCK_N)
    read_n = expert * outputs + tl.minimum(n, outputs - 1)  # the loaders widen it to 64 bits
    y = empty_sums(BLOCK_N, BLOCK_M, SLICES, BANDS)
    g = tl.zeros_like(y)
    m = choice // SHARE
    for block in range(steps):
        k = tl.arange(0, BLOCK_K) + block * BLOCK_K
        inputs = tl.load(x + (m[:, None] * columns + k[None, :]), k[None, :] < columns, 0.0)
        y = add_block(y, inputs, weight, read_n, block, stride, LAYOUT, BITS, PACKED)
        if gate_x is not None:
            inputs = tl.load(gate_x + (m[:, None] * columns + k[None, :]), k[None, :] < columns, 0.0)
        if GATED:
            g = add_block(g, inputs, gate, read_n, block, stride, LAYOUT, BITS, PACKED)
    if OVERLAP:
        gdc_launch_dependents()

    y = joined_sums(y, BLOCK_N, SLICES, BANDS) * per_row(weight.factors, read_n, 1.0) + per_row(bias, read_n, 0.0)
    if GATED:
        g = joined_sums(g, BLOCK_N, SLICES, BANDS) * per_row(gate.factors, read_n, 1.0) + per_row(
            gate_bias, read_n, 0.0
        )
    y = activate(y, g, GATED, ACTIVATION)
    tl.store(out + choice[None, :] * outputs + n[:, None], y, present[None, :] & (n[:, None] < outputs))
    if total is not None:  # noqa: SIM102, as the first test is made while compiling
        if arrives_last(counters + tile // CHOSEN * blocks + block_n, CHOSEN):
            _add_up(total, out, routes, tile // CHOSEN, n, outputs, first_expert, count, scale, CHOSEN, ACCUMULATE)


@triton.jit(do_not_specialize=["first_expert", "count"])
def sum_choices(
    total, results, routes, width, first_expert, count, scale,
    CHOSEN: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _add_up(total, results, routes, tl.program_id(0), n, width, first_expert, count, scale, CHOSEN, ACCUMULATE)


@triton.jit
def _add_up(
    total, results, routes, token, n, width, first_expert, count, scale, CHOSEN: tl.constexpr, ACCUMULATE: tl.constexpr
):
    y = tl.zeros(n.shape, tl.float32)
    for place in tl.static_range(CHOSEN):
        choice = token * CHOSEN + place
        expert = expert_of(routes, choice, True, first_expert, CHOSEN)
        held = (expert >= 0) & (expert < count)  # the others' rows were never written
        result = tl.load(results + choice * width + n, held & (n < width), 0.0, cache_modifier=".cg")
        y += tl.load(routes + (2 * token + 1) * CHOSEN + place, held, 0.0) * result.to(tl.float32)
    y *= scale
    if ACCUMULATE:
        y += tl.load(total + token * width + n, n < width, 0.0).to(tl.float32)
    tl.store(total + token * width + n, y, n < width)
