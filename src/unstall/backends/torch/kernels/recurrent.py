# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Short convolutions, gated DeltaNet and Mamba-2, for every kind of step.

A step writes no slot that it reads. So programs need no order, and may load states before `wait_for_inputs`.
"""

import triton
import triton.language as tl

from unstall.backends.torch.kernels.common import wait_for_inputs


@triton.jit
def convolve(
    out, source, store, taps, bias, reads, writes, earlier,
    PITCH: tl.constexpr, FIRST: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, GATED: tl.constexpr,
    SILU: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Every token gathers its own inputs, from the rows above or from its sequence's slot."""
    row, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    read, write, above = tl.load(reads + row), tl.load(writes + row), tl.load(earlier + row)
    # Each points past its slot's newest input.
    old = store + (read.to(tl.int64) + 1) * ((TAPS - 1) * CHANNELS) + channel
    new = store + (write.to(tl.int64) + 1) * ((TAPS - 1) * CHANNELS) + channel
    y = 0.0 if bias is None else tl.load(bias + channel, inside, 0.0)
    wait_for_inputs(OVERLAP)

    own = source + row * PITCH + FIRST + channel
    inputs = ()  # all are loaded before any is stored, or each load would wait for the store before it
    for back in tl.static_range(TAPS):
        in_step = inside & (back <= above)
        x = tl.load(own - back * PITCH, in_step, 0.0).to(tl.float32)
        if GATED:
            x *= tl.load(own - back * PITCH + 2 * CHANNELS, in_step, 0.0).to(tl.float32)
        if back > 0:
            x += tl.load(old - (back - above) * CHANNELS, inside & (back > above) & (read >= 0), 0.0)
        y += x * tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, inside, 0.0)
        inputs += (x,)  # type: ignore[assignment]
    if SILU:
        y *= tl.sigmoid(y)
    if GATED:
        y *= tl.load(own + CHANNELS, inside, 0.0).to(tl.float32)
    tl.store(out + row * CHANNELS + channel, y, inside)
    for back in tl.static_range(TAPS - 1):
        tl.store(new - (back + 1) * CHANNELS, inputs[back], inside & (write >= 0))


@triton.jit
def recur(
    results, source, projection, store, decay_rates, step_bias, skip, sequences, reads, writes,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, A: tl.constexpr, B: tl.constexpr, PITCH: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, TILED: tl.constexpr,
    SINGLE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """No column of a head's matrix depends on another, so a program takes a few through a sequence, in registers.

    Q, K and V are first columns in `source`, and A and B in `projection`. Mamba-2 has no B. With `SINGLE`, each
    sequence has one new token.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    SLOT: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    head, sequence = tl.program_id(1), sequences + 2 * tl.program_id(2)
    first_row, count = tl.load(sequence), tl.load(sequence + 1)
    if count == 0:
        return
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    key, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    has_key, has_column = key < KEY_SIZE, column < VALUE_SIZE
    tile = store + (head * KEY_SIZE + key[:, None]) * VALUE_SIZE + column[None, :]
    inside = has_key[:, None] & has_column[None, :]
    read = tl.load(reads + first_row)
    state = tl.load(tile + read.to(tl.int64) * SLOT, inside & (read >= 0), 0.0)
    decay_rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    skipped = 0.0 if skip is None else tl.load(skip + head)
    wait_for_inputs(OVERLAP)

    at_keys, at_values = key_head * KEY_SIZE + key, head * VALUE_SIZE + column
    places = (source + Q + at_keys, source + K + at_keys, source + V + at_values, projection + head, writes)
    coming = _load_token(places, first_row, has_key, has_column, CHANNELS, PITCH, A, B)
    for index in range(1 if SINGLE else count):
        row = first_row + index
        q, k, v, a, b, write = coming
        if not SINGLE:  # a token ahead, as there are too few programs to hide the latency
            following = first_row + tl.minimum(index + 1, count - 1)
            coming = _load_token(places, following, has_key, has_column, CHANNELS, PITCH, A, B)
        q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
        step = _softplus(a.to(tl.float32) + bias)
        decay = tl.exp(decay_rate * step)
        if B is None:
            state = state * decay + k[:, None] * (step * v)[None, :]
            result = tl.sum(state * q[:, None], 0) + skipped * v
        else:
            # The lengths of q and k are divided out of a few columns' sums, which is less work than out of q and k.
            key_factor = tl.rsqrt(tl.sum(k * k) + 1e-6)
            recalled = tl.sum(state * k[:, None], 0) * (decay * key_factor)
            change = (v - recalled) * (tl.sigmoid(b.to(tl.float32)) * key_factor)
            state = state * decay + k[:, None] * change[None, :]
            result = tl.sum(state * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        tl.store(results + row * (HEADS * VALUE_SIZE) + at_values, result, has_column)
        if write >= 0:
            tl.store(tile + write.to(tl.int64) * SLOT, state, inside)


@triton.jit
def normalize_gated(
    out, results, projection, gain, epsilon,
    Z: tl.constexpr, PITCH: tl.constexpr, SIZE: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One group of one row. Mamba-2 gates before the norm, and has a gain for every column. DeltaNet's heads share."""
    row, within = tl.program_id(0), tl.arange(0, BLOCK)
    column, inside = tl.program_id(1) * SIZE + within, within < SIZE
    weight = tl.load(gain + (column if GATE_FIRST else within), inside, 0.0)
    wait_for_inputs(OVERLAP)
    at = row * tl.num_programs(1) * SIZE + column
    x = tl.load(results + at, inside, 0.0)
    z = tl.load(projection + row * PITCH + Z + column, inside, 0.0).to(tl.float32)
    gated = x * z * tl.sigmoid(z)
    measured = gated if GATE_FIRST else x
    tl.store(out + at, gated * tl.rsqrt(tl.sum(measured * measured) / SIZE + epsilon) * weight, inside)


@triton.jit
def _load_token(
    places, row, has_key, has_column, CHANNELS: tl.constexpr, PITCH: tl.constexpr, A: tl.constexpr, B: tl.constexpr
):
    queries, keys, values, rates, writes = places
    q, k = tl.load(queries + row * CHANNELS, has_key, 0.0), tl.load(keys + row * CHANNELS, has_key, 0.0)
    a = tl.load(rates + row * PITCH + A)
    b = a if B is None else tl.load(rates + row * PITCH + B)
    return q, k, tl.load(values + row * CHANNELS, has_column, 0.0), a, b, tl.load(writes + row)


@triton.jit
def _softplus(x):
    # Heads that remember for long have tiny steps, whose digits 1 + e would lose.
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.02, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))
