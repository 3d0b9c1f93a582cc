"""Each op in plain PyTorch: its readable definition, and the fallback when the kernels cannot run.

With `in_graph`, nothing here reads a value on the host, so a step made of these can be captured in a graph too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from unstall.backends.torch import plain_cache, plain_experts, plain_recurrent, plain_sampler
from unstall.backends.torch.activations import activate
from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.int8_prefill import int8_product, rounds_to_int8
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.core.errors import UnsupportedError
from unstall.ir.operands import Buffer, Matrix, Vector, WeightedNorm
from unstall.ir.ops import (
    Attend,
    AttendLatent,
    Convolve,
    Embed,
    Experts,
    Linear,
    LinearByHead,
    Modulate,
    Normalize,
    Op,
    Pick,
    Recur,
    Route,
    SparseDown,
    SparseUp,
)
from unstall.ir.spec import Alibi, Attention, Rotary

_TEMPORARY_VALUES = 2**24  # bounds decoded weights and gathered keys


class PlainOps:
    """A step is `begin`, then `run` for each op of the program or of a part of it, then `sample`."""

    name = "plain PyTorch"
    static_lengths = True  # shapes depend on `Shape.pages`
    in_graph = False  # the step is, or may later be, captured

    def __init__(self, state: State) -> None:
        self.state = state
        for op in state.config.program.ops:
            if type(op) not in self.RUNNERS:
                raise UnsupportedError(f"The torch back end has no {self.name} form of the op {type(op).__name__}.")

    def begin(self, inputs: Inputs) -> None:
        """Replace references to the last step's draws by their tokens, and note each token in its slot."""
        earlier = self.state.drawn[(~inputs.tokens).clamp(min=0)].clamp(min=0)
        inputs.tokens.copy_(inputs.tokens.where(inputs.tokens >= 0, earlier))
        self.state.history[inputs.slots] = inputs.tokens

    def run(self, op: Op, inputs: Inputs) -> None:
        result = self.RUNNERS[type(op)](self, op, inputs)
        out = self.target(op, inputs)
        if op.accumulate:
            out.add_(result)
        else:
            out.copy_(result)
        if isinstance(op, Normalize) and op.scalar:
            out.mul_(self.state.vectors[op.scalar.name])

    def sample(self, inputs: Inputs) -> None:
        plain_sampler.sample(self.state, inputs)

    def recover(self) -> None:
        """Called after a step that was cut short, such as by Ctrl-C."""

    def rows(self, buffer: Buffer, inputs: Inputs) -> torch.Tensor:
        return self.state.buffers[buffer][: inputs.shape.tokens if buffer.rows == "tokens" else inputs.shape.draws]

    def target(self, op: Op, inputs: Inputs) -> torch.Tensor:
        """The part of its buffer that an op writes."""
        out = self.rows(op.out, inputs)
        if isinstance(op, Normalize):
            return out[:, op.columns]
        return out[:, op.first_column : op.first_column + op.weight.rows] if isinstance(op, Linear) else out

    def normalize(self, x: torch.Tensor, weighted: WeightedNorm | None) -> torch.Tensor:
        if weighted is None:
            return x
        weight, bias = self.state.vector(weighted.weight), self.state.vector(weighted.bias)
        if weighted.norm.kind == "layer":
            return F.layer_norm(x.float(), x.shape[-1:], weight, bias, weighted.norm.epsilon)
        x = F.rms_norm(x.float(), x.shape[-1:], weight, weighted.norm.epsilon)
        return x if bias is None else x + bias

    def last_hidden(self, op: Linear | Normalize, stream: torch.Tensor) -> torch.Tensor:
        """`last_hidden_op` on some rows. It runs outside any graph, and needs no buffer."""
        x = self.normalize(stream, op.norm)
        return self._matmul(x.to(self.state.config.dtype), op.weight, op.bias) if isinstance(op, Linear) else x

    def _embed(self, op: Embed, inputs: Inputs) -> torch.Tensor:
        index = inputs.tokens if op.index == "token" else inputs.positions
        return self.state.matrices[op.table.name].decode(index, torch.float32) * op.scale

    def _normalize(self, op: Normalize, inputs: Inputs) -> torch.Tensor:
        return self.normalize(self.rows(op.source, inputs)[:, op.columns], op.norm)

    def _modulate(self, op: Modulate, inputs: Inputs) -> torch.Tensor:
        looked_up, projected = (self.rows(term, inputs)[:, op.columns] for term in (op.looked_up, op.projected))
        return op.scale * self.rows(op.source, inputs).float() * (looked_up + self.normalize(projected, op.norm))

    def _pick(self, op: Pick, inputs: Inputs) -> torch.Tensor:
        return self.rows(op.source, inputs)[inputs.rows]

    def _linear(self, op: Linear, inputs: Inputs) -> torch.Tensor:
        x = self.normalize(self.rows(op.source, inputs), op.norm).to(self.state.config.dtype)
        product = int8_product if rounds_to_int8(self.state.config, op, len(x)) else F.linear
        gate = self._matmul(x, op.gate, op.gate_bias, product) if op.gate else None
        y = activate(op.activation, self._matmul(x, op.weight, op.bias, product), gate)
        return _soft_cap(y if op.scale == 1 else y * op.scale, op.soft_cap)

    def _linear_by_head(self, op: LinearByHead, inputs: Inputs) -> torch.Tensor:
        x = self.rows(op.source, inputs).to(self.state.config.dtype).unflatten(1, (op.heads, -1))
        weights = self.state.matrices[op.weight.name].decode(slice(None), x.dtype).unflatten(0, (op.heads, -1))
        return torch.einsum("thc,hoc->tho", x[..., : op.weight.columns], weights).flatten(1)

    def _sparse_up(self, op: SparseUp, inputs: Inputs) -> torch.Tensor:
        x, selector = self.rows(op.source, inputs), self.rows(op.selector, inputs).float()
        y = self._matmul(self.normalize(x, op.norm).to(self.state.config.dtype), op.weight, op.bias)
        y = F.relu(y) if op.relu else y
        return (selector * y).where(selector != 0, 0) if op.threshold is None else y.where(selector >= op.threshold, 0)

    def _sparse_down(self, op: SparseDown, inputs: Inputs) -> torch.Tensor:
        x = self.rows(op.source, inputs).to(self.state.config.dtype)
        y = self.state.zeros(len(x), op.out.width)
        for part, floats in self._decoded_runs(op.weight, x.dtype):
            y += x[:, part] @ floats
        return y if op.bias is None else y + self.state.vectors[op.bias.name]

    def _route(self, op: Route, inputs: Inputs) -> torch.Tensor:
        x = self.rows(op.source, inputs)
        return plain_experts.route(self.state, op, x, inputs.slots[: len(x)] == self.state.padding_slot)

    def _experts(self, op: Experts, inputs: Inputs) -> torch.Tensor:
        x, routes = self.rows(op.source, inputs), self.rows(op.routes, inputs)
        return plain_experts.experts(self.state, op, x, routes, self.in_graph)

    def _matmul(
        self, x: torch.Tensor, matrix: Matrix, bias: Vector | None, product: Callable[..., torch.Tensor] = F.linear
    ) -> torch.Tensor:
        parts = [product(x, floats) for _, floats in self._decoded_runs(matrix, x.dtype)]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return y.float() if bias is None else y + self.state.vectors[bias.name]

    def _decoded_runs(self, matrix: Matrix, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
        stored = self.state.matrices[matrix.name]
        chunk = max(1, _TEMPORARY_VALUES // matrix.columns) if stored.bits else matrix.rows
        for start in range(0, matrix.rows, chunk):
            part = slice(start, start + chunk)
            yield part, stored.decode(part, dtype)

    def _turned(self, heads: torch.Tensor, spec: Attention, inputs: Inputs) -> torch.Tensor:
        if not isinstance(spec.position, Rotary):
            return heads
        return _rotate(heads, self.state.position_tables[spec.position][inputs.positions][:, None])

    def _attend(self, op: Attend, inputs: Inputs) -> torch.Tensor:
        spec = op.attention
        qkv, gates = (
            self.rows(op.source, inputs).float().tensor_split([spec.query_width + spec.kv_parts * spec.kv_width], 1)
        )
        heads = qkv.unflatten(1, (-1, spec.head_size))
        if spec.clip is not None:
            heads = heads.clamp(-spec.clip, spec.clip)
        q, *kv = heads.split([spec.heads, *[spec.kv_heads] * spec.kv_parts], 1)
        q = plain_cache.spread(self._turned(self.normalize(q, op.query_norm), spec, inputs), op.store)
        if kv:
            k, v = self._turned(self.normalize(kv[0], op.key_norm), spec, inputs), kv[-1]
            if spec.value_epsilon is not None:
                v = F.rms_norm(v, v.shape[-1:], None, spec.value_epsilon)
            plain_cache.write(self.state, op.store, inputs.places(op.store).slots, plain_cache.spread(k, op.store), v)
        out = self._attend_stored(op, spec, q, inputs, self.state.vector(op.sinks))
        if spec.gate:
            out.unflatten(1, (spec.heads, -1)).mul_(gates.sigmoid().unflatten(1, (spec.heads, -1)))
        return out

    def _attend_latent(self, op: AttendLatent, inputs: Inputs) -> torch.Tensor:
        spec, spread = op.attention, partial(plain_cache.spread, store=op.store)
        rope_table = self.state.position_tables[spec.position][inputs.positions][:, None]

        def by_head(buffer: Buffer, heads: int) -> torch.Tensor:
            return self.rows(buffer, inputs).float().unflatten(1, (heads, -1))

        def rotated_end(heads: torch.Tensor) -> torch.Tensor:
            end = heads[..., -spec.rotated_size :]
            paired = torch.cat([end[..., ::2], end[..., 1::2]], -1) if spec.neighbours else end
            return spread(_rotate(paired, rope_table))

        latents = by_head(op.latents, 1)
        normalized = spread(self.normalize(latents[..., : spec.rank], op.norm))
        plain_cache.write(self.state, op.store, inputs.places(op.store).slots, normalized, rotated_end(latents))
        q = torch.cat([spread(by_head(op.source, spec.heads)), rotated_end(by_head(op.queries, spec.heads))], -1)
        mixed = self._attend_stored(op, spec.absorbed, q, inputs)
        return spread(mixed.unflatten(1, (spec.heads, -1))).flatten(1)  # back, as the values were stored as keys

    def _attend_stored(
        self,
        op: Attend | AttendLatent,
        spec: Attention,
        q: torch.Tensor,
        inputs: Inputs,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`q` is (tokens, heads, head size), normalised and rotated. The step's own keys are in the store."""
        shape, device, places = inputs.shape, self.state.device, inputs.places(op.store)
        if growth := spec.query_growth:
            q = q * (1 + growth.rate * (inputs.positions // growth.period).float().log1p())[:, None, None]
        out = self.state.zeros(shape.tokens + 1, op.out.width)  # padding lands in the last row
        within = torch.arange(min(shape.tile_tokens, shape.tokens), device=device)
        longest = shape.pages * PAGE_SIZE
        window = min(spec.window or longest, longest)
        # A tile reads from its first query's window on. Earlier pages may have been given back.
        seen = torch.arange(min(longest, window - 1 + len(within)), device=device)
        tile_values = len(seen) * (spec.kv_width + len(within) * spec.heads)
        for tiles in places.tiles.split(max(1, _TEMPORARY_VALUES // tile_values)):
            first_row, count, table, first_position = tiles.T[..., None]  # each (tiles, 1)
            keys_at = (first_position + 1 - window).clamp(min=0) + seen
            # Padding repeats a tile's last query and key, so that no slot is read before it has been written.
            last = (count - 1).clamp(min=0)
            offset, stored_at = within.minimum(last), keys_at.minimum(first_position + last)
            slots = inputs.tables[table + stored_at // PAGE_SIZE] * PAGE_SIZE + stored_at % PAGE_SIZE
            keys, values = plain_cache.read(self.state, op.store, slots, op.out.width // spec.heads)
            queries = q[first_row + offset].unflatten(2, (spec.kv_heads, -1))
            scores = _soft_cap(torch.einsum("tqhgd,tkhd->thgqk", queries, keys) * spec.scale, spec.soft_cap)
            distance = ((first_position + offset)[..., None] - keys_at[:, None])[:, None, None]
            if isinstance(spec.position, Alibi):
                scores = scores - self.state.position_tables[spec.position].view(spec.kv_heads, -1, 1, 1) * distance
            hidden = (distance < 0) | (distance >= window)
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if sinks is not None:  # the keys keep only a share
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(spec.kv_heads, -1, 1, 1)).sigmoid()
            rows = (first_row + within).masked_fill(within >= count, shape.tokens)
            out[rows] = torch.einsum("thgqk,tkhd->tqhgd", weights, values).flatten(2)
        return out[:-1]

    def _convolve(self, op: Convolve, inputs: Inputs) -> torch.Tensor:
        return plain_recurrent.convolve(self.state, op, inputs)

    def _recur(self, op: Recur, inputs: Inputs) -> torch.Tensor:
        return plain_recurrent.recur(self.state, op, inputs)

    # Each gives its op's result, which `run` stores or adds.
    RUNNERS: ClassVar[dict[type[Op], Callable[..., Any]]] = {
        Embed: _embed,
        Normalize: _normalize,
        Modulate: _modulate,
        Linear: _linear,
        LinearByHead: _linear_by_head,
        SparseUp: _sparse_up,
        SparseDown: _sparse_down,
        Route: _route,
        Experts: _experts,
        Attend: _attend,
        AttendLatent: _attend_latent,
        Convolve: _convolve,
        Recur: _recur,
        Pick: _pick,
    }


def _rotate(heads: torch.Tensor, rope_table: torch.Tensor) -> torch.Tensor:
    cos, sin = rope_table.chunk(2, -1)
    pairs = cos.shape[-1]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _soft_cap(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
