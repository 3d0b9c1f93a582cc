"""`Convolve` and `Recur` in plain PyTorch.

To leave out a write would take a value on the host. So `NO_SLOT`, as an index, writes the spare slot at a store's end.
"""

import torch
import torch.nn.functional as F

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.slot_inputs import RUN_TOKENS, SlotInputs
from unstall.backends.torch.state import State
from unstall.ir.ops import Convolve, Recur
from unstall.ir.spec import DeltaNet
from unstall.ir.step import NO_SLOT

_STATE_VALUES = 2**22  # bounds the states that are advanced at once


def convolve(state: State, op: Convolve, inputs: Inputs) -> torch.Tensor:
    slots, store, channels = inputs.recurrent, state.slots[op.store], op.out.width
    source = state.buffers[op.source][: inputs.shape.tokens]
    if op.gated:
        b, c, x = source.float().chunk(3, 1)
        x = b * x
    else:
        x = source[:, op.source_column : op.source_column + channels].float()
    taps = state.vectors[op.taps.name].view(-1, channels)
    last_rows, writes = _ends(slots.runs, slots)
    y = x * taps[-1]
    for back in range(1, len(taps)):
        # A sequence's first row takes the older input from its slot, and every other from the row above.
        store[writes, -back] = x[last_rows]
        stored = store[slots.reads, -back].where(slots.reads[:, None] != NO_SLOT, 0)
        x = x.roll(1, 0).where(slots.earlier[:, None] > 0, stored)
        y.addcmul_(x, taps[-1 - back])
    if op.bias is not None:
        y += state.vectors[op.bias.name]
    y = F.silu(y) if op.activation else y
    return c * y if op.gated else y


def recur(state: State, op: Recur, inputs: Inputs) -> torch.Tensor:
    rule, shape, slots, store = op.rule, inputs.shape, inputs.recurrent, state.slots[op.store]
    parts = _cut(state.buffers[op.projection][: shape.tokens], rule.parts)
    parts |= _cut(state.buffers[op.source][: shape.tokens], convolved_parts(op))
    q, k = (parts[part].float().unflatten(1, (-1, rule.key_size)) for part in "qk")
    v, z = (parts[part].float().unflatten(1, (-1, rule.value_size)) for part in "vz")
    step = F.softplus(parts["a"].float() + state.vectors[op.step_bias.name])
    log_decay = state.vectors[op.decay_rates.name] * step
    is_delta, heads = isinstance(rule, DeltaNet), torch.arange(rule.value_heads, device=state.device)
    key_heads = heads // (rule.value_heads // rule.key_heads)
    if isinstance(rule, DeltaNet):
        q, k = _unit(q) * rule.key_size**-0.5, _unit(k)
        key_heads = heads % rule.key_heads if rule.tiled else key_heads
    rate = parts["b"].float().sigmoid() if is_delta else step

    y = state.zeros(shape.tokens + 1, *v.shape[1:])  # padding lands in the last row
    longest = 1 if shape.tile_tokens == 1 else 2 * shape.tile_tokens  # a short sequence may take two small tiles
    within = torch.arange(min(longest, shape.tokens, RUN_TOKENS), device=state.device)
    # In a decode step, no run goes on from the one before it.
    at_once = max(1, _STATE_VALUES // store[0].numel()) if shape.tile_tokens == 1 else 1
    states = None
    for runs in slots.runs.split(at_once):
        first_rows, counts = runs.T
        last_rows, writes = _ends(runs, slots)
        # Padding repeats a run's last token, and neither learns nor forgets.
        rows, real = (first_rows[:, None] + within).minimum(last_rows[:, None]), within < counts[:, None]
        reads = slots.reads[first_rows]
        before = store[reads].where((reads != NO_SLOT).view(-1, 1, 1, 1), 0)
        if states is not None and shape.tile_tokens > 1:
            before = states.where(slots.earlier[first_rows].view(-1, 1, 1, 1) > 0, before)
        vectors = (q[rows][:, :, key_heads], k[rows][:, :, key_heads], v[rows])
        scalars = (x[rows].where(real[..., None], 0)[..., None] for x in (log_decay, rate))
        results, states = _advance(before, *(x.transpose(1, 2) for x in (*vectors, *scalars)), is_delta=is_delta)
        y[rows.where(real, shape.tokens)] = results.transpose(1, 2)
        store[writes] = states

    y, gain, epsilon = y[:-1], state.vectors[op.norm.weight.name], op.norm.norm.epsilon
    if isinstance(rule, DeltaNet):
        return (F.rms_norm(y, y.shape[-1:], gain, epsilon) * F.silu(z)).flatten(1)
    assert op.skip is not None
    y = ((y + state.vectors[op.skip.name][:, None] * v) * F.silu(z)).reshape(shape.tokens, rule.norm_groups, -1)
    return F.rms_norm(y, y.shape[-1:], eps=epsilon).flatten(1) * gain


def convolved_parts(op: Recur) -> dict[str, int]:
    """The widths of what is in `op.source`, in order."""
    return {part: width for part, width in op.rule.parts.items() if part in "qkv"}


def _advance(
    states: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor,
    log_decay: torch.Tensor, rate: torch.Tensor, *, is_delta: bool,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Each token's S'q, and the last token's S, by matmuls. All but `states` are (runs, heads, tokens, size or 1).

    Token j adds k_j u_j' to S, of which kept[t, j] is left at token t.
    """
    tokens = q.shape[2]
    # Summed for each pair, as the difference of two running sums would lose a slow decay that follows a fast one.
    kept = log_decay.expand(-1, -1, -1, tokens).tril(-1).cumsum(2).exp().tril()
    kept_of_states = log_decay.cumsum(2).exp()
    u = rate * (v - kept_of_states * (k @ states) if is_delta else v)
    if is_delta and tokens > 1:  # a token also takes away what the run's earlier ones have stored under its key
        u = torch.linalg.solve_triangular(rate * kept * (k @ k.mT), u, upper=False, unitriangular=True)
    results = kept_of_states * (q @ states) + (kept * (q @ k.mT)) @ u
    return results, ((k.mT * kept[:, :, -1:]) @ u).addcmul_(kept_of_states[:, :, -1:], states)


def _ends(runs: torch.Tensor, slots: SlotInputs) -> tuple[torch.Tensor, torch.Tensor]:
    """Each run's last row, and the slot that it writes."""
    first_rows, counts = runs.T
    last_rows = first_rows + (counts - 1).clamp(min=0)
    return last_rows, slots.writes[last_rows].where(counts > 0, NO_SLOT)


def _cut(rows: torch.Tensor, widths: dict[str, int]) -> dict[str, torch.Tensor]:
    return dict(zip(widths, rows.split(list(widths.values()), 1), strict=True))


def _unit(heads: torch.Tensor) -> torch.Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
