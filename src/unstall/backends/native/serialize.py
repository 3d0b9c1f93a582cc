"""Describes a `Program` to the executor, in the named numbers that csrc/program.cpp reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from unstall.backends.native.packing import layout_of
from unstall.ir.program import (
    Attend,
    Buffer,
    Embed,
    Linear,
    Matmul,
    Matrix,
    Normalize,
    Op,
    Pick,
    Program,
    SparseUp,
    Weight,
    WeightedNorm,
    weights_of,
)
from unstall.ir.spec import Alibi, Rotary
from unstall.placement.report import part_of

Fields = dict[str, float]
_ACTIVATIONS = (None, "silu", "relu", "gelu", "gelu_tanh")


def pick_early(ops: Sequence[Op]) -> list[Op]:
    """Run what follows the last attention only on the rows that need logits, which in a prompt is hardly any."""
    pick = next((index for index, op in enumerate(ops) if isinstance(op, Pick)), 0)
    start = max((index + 1 for index, op in enumerate(ops[:pick]) if isinstance(op, Attend)), default=0)
    if start in (0, pick) or not all(isinstance(op, Matmul | Normalize) for op in ops[start:pick]):
        return list(ops)
    moved: list[Op] = []
    filled: set[Buffer] = set()

    def narrowed(buffer: Buffer, read: bool) -> Buffer:
        narrow = ops[pick].out if Pick(ops[pick].out, buffer) == ops[pick] else replace(buffer, rows="outputs")
        if read and buffer not in filled:
            moved.append(Pick(narrow, buffer))
        filled.add(buffer)
        return narrow

    for op in ops[start:pick]:
        assert isinstance(op, Matmul | Normalize)
        source = narrowed(op.source, True)
        if isinstance(op, SparseUp):
            moved.append(replace(op, source=source, selector=narrowed(op.selector, True), out=narrowed(op.out, False)))
        else:
            moved.append(replace(op, source=source, out=narrowed(op.out, op.accumulate)))
    return [*ops[:start], *moved, *ops[pick + 1 :]]


class SerializedProgram:
    def __init__(self, program: Program, packed: Mapping[str, np.ndarray]) -> None:
        self.buffers: list[Fields] = []
        self.weights: list[tuple[str, int, int, np.ndarray]] = []
        self.ops: list[tuple[str, Fields]] = []
        self.labels: list[str] = []  # for each op, without its layer
        self.parts: list[str] = []  # for each op: "embedding", "layers.N" or "head"
        self.starts: list[int] = []  # where each op of a share begins among `ops`, and where the last one ends
        self._packed = packed
        self._indices: dict[Buffer | Rotary | Weight, int] = {}
        self._memories: dict[tuple[str, str], int] = {}  # the first buffer of each name; the rest share its memory
        part = "embedding"
        for op in pick_early(program.ops) if program.whole else program.ops:
            self.starts.append(len(self.ops))
            kind = type(op).__name__.lower()
            self.ops.append((kind, self._fields(op)))
            self.labels.append(op.weight.name.rpartition(".")[2] if isinstance(op, Matmul) else kind)
            part = next((part_of(weight.name) for weight in weights_of(op)), part)
            self.parts += [part] * (len(self.ops) - len(self.parts))
        self.starts.append(len(self.ops))
        if program.samples:  # a tied head is the embedding's matrix
            self.labels[-1] = self.parts[-1] = "head"
        shared = (program.logits,) if program.whole else program.buffers
        self.indices = {buffer: self._buffer(buffer) for buffer in shared}  # of those that are used from outside

    def _fields(self, op: Op) -> Fields:
        fields: Fields = {"out": self._buffer(op.out), "accumulate": float(getattr(op, "accumulate", False))}
        if isinstance(op, Embed):
            by_position = float(op.index == "position")
            return {**fields, **self._weights(weight=op.table), "scale": op.scale, "by_position": by_position}
        fields["source"] = self._buffer(op.source)
        if isinstance(op, Normalize | Linear | SparseUp):
            fields |= self._norm("norm", op.norm)
        if isinstance(op, Matmul):
            fields |= self._weights(weight=op.weight, bias=op.bias)
        if isinstance(op, SparseUp):
            fields |= {"selector": self._buffer(op.selector), "relu": float(op.relu)}
            if op.threshold is not None:
                fields["threshold"] = op.threshold
        if isinstance(op, Linear):
            fields |= self._weights(gate=op.gate, gate_bias=op.gate_bias)
            fields |= {"activation": _ACTIVATIONS.index(op.activation), "soft_cap": op.soft_cap or 0}
            fields["first_column"] = op.first_column
        if isinstance(op, Attend):
            fields |= self._attention(op)
        return fields

    def _attention(self, op: Attend) -> Fields:
        spec = op.attention
        fields: Fields = {
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_size": spec.head_size,
            "scale": spec.scale,
            "window": min(spec.window or 0, 2**24),
            "soft_cap": spec.soft_cap or 0,
            "clip": spec.clip or 0,
        }
        if isinstance(spec.position, Alibi):
            fields["slopes"] = self._constants(spec.position.slopes)
        elif spec.position is not None and spec.position.frequencies:
            fields["rotation"] = self._rotation(spec.position)
        return fields | self._norm("query_norm", op.query_norm) | self._norm("key_norm", op.key_norm)

    def _rotation(self, rotary: Rotary) -> int:
        """The sines and cosines are worked out once a step, for all the layers that share them."""
        if rotary not in self._indices:
            out = self._indices[rotary] = len(self.buffers)
            self.buffers.append({"width": 2 * len(rotary.frequencies)})
            frequencies = self._constants(rotary.frequencies)
            self.ops.append(("angles", {"out": out, "frequencies": frequencies, "scale": rotary.scale}))
            self.labels.append("angles")
        return self._indices[rotary]

    def _norm(self, name: str, weighted: WeightedNorm | None) -> Fields:
        if weighted is None:
            return {}
        return {
            **self._weights(**{name: weighted.weight, f"{name}.bias": weighted.bias}),
            f"{name}.centred": float(weighted.norm.kind == "layer"),
            f"{name}.epsilon": weighted.norm.epsilon,
        }

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._indices:
            self._indices[buffer] = len(self.buffers)
            memory = self._memories.setdefault((buffer.name, buffer.rows), len(self.buffers))
            self.buffers.append({"width": buffer.width, "outputs": float(buffer.rows == "outputs"), "memory": memory})
        return self._indices[buffer]

    def _weights(self, **named: Weight | None) -> Fields:
        for weight in named.values():
            if weight is not None and weight not in self._indices:
                self._indices[weight] = len(self.weights)
                encoding, rows = (layout_of(weight), weight.rows) if isinstance(weight, Matrix) else ("vector", 1)
                self.weights.append((encoding, rows, weight.shape[-1], self._packed[weight.name]))
        return {name: self._indices[weight] for name, weight in named.items() if weight is not None}

    def _constants(self, values: tuple[float, ...]) -> int:
        self.weights.append(("vector", 1, len(values), np.array(values, np.float32).view(np.uint8)))
        return len(self.weights) - 1
