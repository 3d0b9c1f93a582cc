# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Kernels that work on one row at a time."""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.common import wait_for_inputs
from unstall.backends.torch.kernels.routing import expert_of
from unstall.backends.torch.kernels.tiles import load_weights
from unstall.backends.torch.kernels.unpack import RUN


@triton.jit(do_not_specialize=["rows"])
def resolve_tokens(tokens, slots, drawn, history, rows, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    token = tl.load(tokens + row, inside, 0)
    token = tl.where(token < 0, tl.maximum(tl.load(drawn + (-1 - token), token < 0, 0), 0), token)
    tl.store(tokens + row, token, inside)
    tl.store(history + tl.load(slots + row, inside, 0), token, inside)


@triton.jit
def embed(
    out, index, table, width, stride, scale,
    LAYOUT: tl.constexpr, BITS: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    wait_for_inputs(OVERLAP)
    entry = tl.load(index + tl.program_id(0)).to(tl.int64)
    if LAYOUT == "floats":
        values = tl.load(table.data + entry * stride + column, inside, 0.0).to(tl.float32)
    elif LAYOUT != "words" or BITS == 4:
        n = entry + tl.zeros((1,), tl.int64)
        block = tl.program_id(1)
        tile = load_weights(table, n, stride, block, BLOCK, LAYOUT, BITS, tl.float32, False)
        values = tl.reshape(tile, (BLOCK,)) * tl.load(table.factors + entry)
    else:
        row = table.data + entry * stride
        words = tl.load(row + column // (2 * RUN) * RUN + column % RUN, inside, 0).to(tl.int32)
        codes = (words << (24 - column // RUN % 2 * 8)) >> 24  # the low byte or the high one, with its sign
        values = codes.to(tl.float32) * tl.load(table.factors + entry)
    values *= scale
    target = out + tl.program_id(0) * width + column
    if ACCUMULATE:
        values += tl.load(target, inside, 0.0)
    tl.store(target, values, inside)


@triton.jit
def normalize(
    out, source, index, weight, bias, scalar, width, pitch, epsilon,
    CENTRE: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out[i] (+)= norm(source[index[i]]). With no `weight` it only copies; with no `index`, rows stay in place."""
    column = tl.arange(0, BLOCK)
    inside = column < width
    row = tl.program_id(0) if index is None else tl.load(index + tl.program_id(0))
    gain = 1.0 if weight is None else tl.load(weight + column, inside, 0.0)
    offset = 0.0 if bias is None else tl.load(bias + column, inside, 0.0)
    wait_for_inputs(OVERLAP)
    x = tl.load(source + row * pitch + column, inside, 0.0).to(tl.float32)
    if weight is not None:
        x = _normalized(x, inside, gain, offset, width, epsilon, CENTRE)
    target = out + tl.program_id(0) * pitch + column
    if ACCUMULATE:
        x += tl.load(target, inside, 0.0)
    if scalar is not None:
        x *= tl.load(scalar)
    tl.store(target, x, inside)


@triton.jit(do_not_specialize=["first_expert", "count"])
def permute_inputs(
    out, gate_out, x, order, gate_order, width, routes, first_expert, count,
    CHOSEN: tl.constexpr, SHARE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """out[i, j] = x[i / SHARE, order[j]], and so for a gate. With `routes`, choice i takes its expert's order."""
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source, expert = column < width, x + row // SHARE * width, 0
    wait_for_inputs(OVERLAP)
    if routes is not None:  # the row of an expert that is not held is never read
        expert = tl.minimum(tl.maximum(expert_of(routes, row, True, first_expert, CHOSEN), 0), count - 1)
    at = expert * width + column
    tl.store(out + row * width + column, tl.load(source + tl.load(order + at, inside, 0)), inside)
    if gate_out is not None:
        tl.store(gate_out + row * width + column, tl.load(source + tl.load(gate_order + at, inside, 0)), inside)


@triton.jit(do_not_specialize=["first_column"])
def modulate(
    out, source, looked_up, projected, weight, bias, first_column, width, pitch, epsilon, scale,
    CENTRE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, at = column < width, row * pitch + first_column + column
    gain = tl.load(weight + column, inside, 0.0)
    offset = 0.0 if bias is None else tl.load(bias + column, inside, 0.0)
    wait_for_inputs(OVERLAP)
    x = _normalized(tl.load(projected + at, inside, 0.0), inside, gain, offset, width, epsilon, CENTRE)
    x = scale * (x + tl.load(looked_up + at, inside, 0.0))
    tl.store(out + row * width + column, x * tl.load(source + row * width + column, inside, 0.0), inside)


@triton.jit
def _normalized(x, inside, gain, offset, width, epsilon, CENTRE: tl.constexpr):
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * gain + offset
