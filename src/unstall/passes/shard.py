"""Tensor parallelism: each rank takes some of every layer's heads, neurons and experts, and of the head's rows.

The first rank also embeds the tokens and samples.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from unstall.core.frozen import frozen
from unstall.ir.encodings import Blocks, Encoding, Precision
from unstall.ir.operands import Buffer, Dimension, Matrix, Split, Vector
from unstall.ir.ops import Experts, Linear, Op
from unstall.ir.program import Collective, Program, layer_inputs_of, stream_of
from unstall.ir.spec import LayerSpec, Mixture, ModelSpec
from unstall.ir.views import Columns, Joined
from unstall.ir.weights import Source, Weights
from unstall.passes.lower import checkpoint_weights, lower_embedding, lower_head, lower_layers
from unstall.passes.shard_mixers import Held, mixer_obstacle, share_of

_TILE = 32  # neurons. Cutting between the kernels' tiles wastes no padding

Stored = Mapping[str, Encoding]  # as in `Precision.stored`


def obstacle(spec: ModelSpec, stored: Stored, ranks: int) -> str | None:
    """Why the model cannot be sharded over this many ranks."""
    if ranks > 1 and any(encoding.permuted for _, encoding in _cut_by_columns(spec, stored)):
        return "its columns are stored out of order (desc_act), so they cannot be cut between ranks"
    blocks = _block_columns(spec, stored)
    for index, layer in enumerate(spec.layers):
        if why := mixer_obstacle(layer.mixer, ranks):
            return why
        for dimension, held in share_of(layer.mixer, 0, ranks).held.items():
            if len(held.runs[0]) % blocks.get((index, dimension), 1):
                return f"its quantised blocks cannot be cut between {ranks} ranks' heads"
        if 0 < layer.neurons < ranks * blocks.get((index, "neurons"), 1):
            return f"its MLP is too narrow for {ranks} ranks"
        if isinstance(layer.mlp, Mixture) and layer.mlp.count < ranks:
            return f"its {layer.mlp.count} experts are too few for {ranks} ranks"
    return None


def head_rows(vocabulary: int, rank: int, ranks: int) -> range:
    """Every rank has as many, so the last may repeat a few of its neighbour's."""
    count = -(-vocabulary // ranks)
    first = min(rank * count, vocabulary - count)
    return range(first, first + count)


@frozen
class Shard:
    spec: ModelSpec
    stored: Stored
    rank: int
    ranks: int

    def program(self, precision: Precision) -> Program:
        spec = replace(self.spec, layers=tuple(map(self._layer, range(len(self.spec.layers)))))
        ops = lower_embedding(spec, precision) if self.rank == 0 else []
        embedded = (stream_of(spec), *(layer_inputs_of(spec.layers[0]) if spec.layers else ()))
        collectives = [Collective("broadcast", len(ops), buffer) for buffer in embedded]
        starts = []
        for layer in lower_layers(spec, precision):
            starts.append(len(ops))
            unsummed: Buffer | None = None  # of which each rank has a term so far
            for op in map(self._own_experts, layer):
                if unsummed and not _can_wait(unsummed, op):
                    collectives.append(Collective("sum", len(ops), unsummed))
                    unsummed = None
                ops.append(self._own_term(op, continues=unsummed is not None))
                unsummed = op.out if op.gives_partial_sum else unsummed
            if unsummed:
                collectives.append(Collective("sum", len(ops), unsummed))

        *picking, head = lower_head(spec, precision)
        assert isinstance(head, Linear)
        rows = len(head_rows(spec.vocabulary, self.rank, self.ranks))
        own_logits = Buffer("head", rows, "outputs", dtype="float32")
        weight = replace(head.weight, name="head", role="head", rows=rows)
        bias = replace(head.bias, size=rows) if head.bias else None
        ops += [*picking, replace(head, out=own_logits, weight=weight, bias=bias)]
        collectives.append(Collective("gather", len(ops), head.out if self.rank == 0 else None, own_logits))
        return Program(
            spec, tuple(ops), whole=False, collectives=tuple(collectives), layer_starts=tuple(enumerate(starts))
        )

    def cut(self, weights: Weights) -> Weights:
        """Views, so that a rank reads nothing but its shard."""
        shard = dict(weights)
        for weight in checkpoint_weights(self.spec):
            if weight.role == "expert" and weight.layer is not None:
                held, total = self._experts(weight.layer)
                each = weight.shape[0] // total
                shard[weight.name] = Joined([(weights[weight.name], range(held.start * each, held.stop * each))])
            elif weight.split and weight.layer is not None:
                shard[weight.name] = _cut(weights[weight.name], weight.split, self._held(weight.layer))
        rows = head_rows(self.spec.vocabulary, self.rank, self.ranks)
        shard["head"] = Joined([(weights["embedding" if self.spec.head.tied else "head"], rows)])
        if self.spec.head.bias:
            shard["head.bias"] = Joined([(weights["head.bias"], rows)])
        return shard

    def _own_term(self, op: Op, continues: bool) -> Op:
        """Of a sum over the ranks, only the first one's term has the bias and the residual."""
        if self.rank == 0 or not op.gives_partial_sum:
            return op
        changes: Any = {"accumulate": continues}
        if not isinstance(op, Experts):
            changes["bias"] = None
        elif op.down.role != "expert":  # a shared expert. Each of the others has a bias of its own
            changes["down_bias"] = None
        return replace(op, **changes)

    def _own_experts(self, op: Op) -> Op:
        if not isinstance(op, Experts) or op.up.role != "expert" or op.up.layer is None:
            return op
        held, total = self._experts(op.up.layer)
        changes: Any = {"first_expert": held.start}
        for name, weight in op.arguments().items():
            if isinstance(weight, Matrix):
                changes[name] = replace(weight, rows=weight.expert_rows * len(held), count=len(held))
            elif isinstance(weight, Vector):
                changes[name] = replace(weight, size=weight.size // total * len(held))
        return replace(op, **changes)

    def _experts(self, index: int) -> tuple[range, int]:
        """Those that this rank holds, whole, and how many there are. Every rank runs the router."""
        mixture = self.spec.layers[index].mlp
        assert isinstance(mixture, Mixture)
        first, stop = (mixture.count * rank // self.ranks for rank in (self.rank, self.rank + 1))
        return range(first, stop), mixture.count

    def _layer(self, index: int) -> LayerSpec:
        layer = self.spec.layers[index]
        mixer = share_of(layer.mixer, self.rank, self.ranks).mixer
        return replace(layer, mixer=mixer).with_neurons(len(self._neurons(index)))

    def _held(self, index: int) -> dict[Dimension, Held]:
        layer = self.spec.layers[index]
        neurons = Held([self._neurons(index)], layer.neurons)
        return {**share_of(layer.mixer, self.rank, self.ranks).held, "neurons": neurons}

    def _neurons(self, index: int) -> range:
        width = self.spec.layers[index].neurons
        unit = self._blocks.get((index, "neurons"), 1)
        if width >= _TILE * self.ranks:
            unit = max(unit, _TILE)
        units = width // unit
        first, stop = units * self.rank // self.ranks * unit, units * (self.rank + 1) // self.ranks * unit
        return range(first, width if self.rank == self.ranks - 1 else stop)

    @cached_property
    def _blocks(self) -> dict[tuple[int | None, Dimension], int]:
        return _block_columns(self.spec, self.stored)


def _can_wait(unsummed: Buffer, op: Op) -> bool:
    """Whether its all-reduce can follow this op. So one serves both of a parallel layer's branches, or all experts."""
    if unsummed.memory in (buffer.memory for buffer in op.inputs):
        return False
    if op.gives_partial_sum:
        return op.accumulate and op.out == unsummed
    return op.out.memory != unsummed.memory


def _cut(source: Source, split: Split, held: Mapping[Dimension, Held]) -> Source:
    runs, start = [], 0
    for dimension in split.dimensions:
        mine, total = held[dimension]
        runs += [range(start + run.start, start + run.stop) for run in mine]
        start += total
    if split.axis == "rows":
        return Joined([(source, rows) for rows in runs])
    return Columns(source, *runs)


def _block_columns(spec: ModelSpec, stored: Stored) -> dict[tuple[int | None, Dimension], int]:
    """By layer and dimension: the columns in one of the file's blocks, inside which a matrix cannot be cut."""
    return {place: encoding.span or encoding.group or 1 for place, encoding in _cut_by_columns(spec, stored)}


def _cut_by_columns(spec: ModelSpec, stored: Stored) -> Iterator[tuple[tuple[int | None, Dimension], Blocks]]:
    for weight in checkpoint_weights(spec):
        encoding = stored.get(weight.name)
        if weight.split and weight.split.axis == "columns" and isinstance(encoding, Blocks):
            yield (weight.layer, weight.split.dimensions[0]), encoding
