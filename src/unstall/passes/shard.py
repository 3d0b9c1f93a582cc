"""Tensor parallelism: each rank takes some of every layer's heads and neurons, and some of the head's rows.

The first rank also embeds the tokens and samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unstall.ir.encodings import Blocks, Precision
from unstall.ir.program import Buffer, Collective, Linear, Op, Program, SparseDown
from unstall.ir.spec import Alibi, Attention, LayerSpec, ModelSpec, Wiring
from unstall.ir.views import Columns, Joined
from unstall.ir.weights import Source, Weights
from unstall.passes.lower import lower_embedding, lower_head, lower_layer, stream_of
from unstall.placement.neurons import BY_NEURON
from unstall.placement.settings import BackendSettings


def obstacle(spec: ModelSpec, settings: BackendSettings, ranks: int) -> str | None:
    """Why the model cannot be sharded over this many ranks."""
    for index, layer in enumerate(spec.layers):
        heads, kv_heads = layer.attention.heads, layer.attention.kv_heads
        if heads % ranks:
            return f"its {heads} attention heads do not divide among {ranks} ranks"
        if kv_heads % ranks and ranks % kv_heads:
            return f"its {kv_heads} KV heads do not divide among {ranks} ranks"
        if layer.attention.query_width // ranks % _span(settings, f"layers.{index}.out"):
            return f"its quantised blocks cannot be cut between {ranks} ranks' heads"
        if layer.mlp.width < ranks * _span(settings, f"layers.{index}.down"):
            return f"its MLP is too narrow for {ranks} ranks"
    return None


def head_rows(vocabulary: int, rank: int, ranks: int) -> range:
    """Every rank has as many, so the last may repeat a few of its neighbour's."""
    count = -(-vocabulary // ranks)
    first = min(rank * count, vocabulary - count)
    return range(first, first + count)


@dataclass(frozen=True)
class Shard:
    spec: ModelSpec
    settings: BackendSettings
    rank: int
    ranks: int

    def program(self, precision: Precision) -> Program:
        spec = replace(self.spec, layers=tuple(map(self._layer, range(len(self.spec.layers)))))
        ops = lower_embedding(spec, precision) if self.rank == 0 else []
        collectives = [Collective("broadcast", len(ops), stream_of(spec))]
        for index in range(len(spec.layers)):
            for op, summed in self._layer_ops(spec, index, precision):
                ops.append(op)
                collectives += [Collective("sum", len(ops), op.out)] * summed
        *picking, head = lower_head(spec, precision)
        assert isinstance(head, Linear)
        rows = len(head_rows(spec.vocabulary, self.rank, self.ranks))
        weight, bias = replace(head.weight, name="head", rows=rows), head.bias and replace(head.bias, size=rows)
        ops += [*picking, replace(head, out=Buffer("head", rows, "outputs"), weight=weight, bias=bias)]
        collectives.append(Collective("gather", len(ops), head.out if self.rank == 0 else None, ops[-1].out))
        return Program(spec, tuple(ops), whole=False, collectives=tuple(collectives))

    def cut(self, weights: Weights) -> Weights:
        """Views, so that a rank reads nothing but its shard."""
        shard = dict(weights)

        def take_rows(name: str, *runs: range) -> None:
            if name in shard:
                shard[name] = Joined([(shard[name], rows) for rows in runs])

        for index, layer in enumerate(self.spec.layers):
            prefix, attention, neurons = f"layers.{index}.", layer.attention, self._neurons(index)
            queries, keys = (_scaled(heads, attention.head_size) for heads in self._heads(attention))
            starts = (attention.query_width, attention.query_width + attention.kv_width)
            for name in ("qkv", "qkv.bias"):
                take_rows(prefix + name, queries, *(range(at + keys.start, at + keys.stop) for at in starts))
            for name in BY_NEURON:
                take_rows(prefix + name, neurons)
            for name, columns in ((prefix + "out", queries), (prefix + "down", neurons)):
                if name in shard:
                    shard[name] = Columns(shard[name], columns)
        head: Source = weights["embedding" if self.spec.head.tied else "head"]
        shard["head"] = head
        for name in ("head", "head.bias"):
            take_rows(name, head_rows(self.spec.vocabulary, self.rank, self.ranks))
        return shard

    def _layer_ops(self, spec: ModelSpec, index: int, precision: Precision) -> Iterator[tuple[Op, bool]]:
        """Each op, and whether the ranks then sum its result. Only the first rank adds the bias and the residual."""
        parallel = spec.layers[index].wiring is Wiring.PARALLEL
        for op in lower_layer(spec, index, precision):
            kind = op.weight.name.rpartition(".")[2] if isinstance(op, Linear | SparseDown) else None
            if kind in ("out", "down", "down_t") and self.rank:
                assert isinstance(op, Linear | SparseDown)
                op = replace(op, bias=None, accumulate=parallel and kind != "out")
            yield op, kind in ("down", "down_t") or (kind == "out" and not parallel)

    def _layer(self, index: int) -> LayerSpec:
        layer = self.spec.layers[index]
        heads, kv_heads = self._heads(layer.attention)
        position = layer.attention.position
        if isinstance(position, Alibi):
            position = Alibi(position.slopes[heads.start : heads.stop])
        attention = replace(layer.attention, heads=len(heads), kv_heads=len(kv_heads), position=position)
        return replace(layer, attention=attention, mlp=replace(layer.mlp, width=len(self._neurons(index))))

    def _heads(self, attention: Attention) -> tuple[range, range]:
        """Where there are fewer KV heads than ranks, several ranks hold the same one."""
        count, first_kv = attention.heads // self.ranks, self.rank * attention.kv_heads // self.ranks
        kv_heads = range(first_kv, first_kv + max(1, attention.kv_heads // self.ranks))
        return range(self.rank * count, (self.rank + 1) * count), kv_heads

    def _neurons(self, index: int) -> range:
        """Cut between the blocks of `down`, and where it can be, between the kernels' tiles."""
        width, span = self.spec.layers[index].mlp.width, _span(self.settings, f"layers.{index}.down")
        unit = max(span, 32 if width >= 32 * self.ranks else 1)
        first, stop = (width // unit * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return range(first, width if self.rank == self.ranks - 1 else stop)


def _span(settings: BackendSettings, name: str) -> int:
    encoding = settings.stored.get(name)
    return (encoding.span or 1) if isinstance(encoding, Blocks) else 1


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
