"""Describes a `Program` to the executor, in the named numbers that csrc/program.cpp and op_reader.cpp read.

An op goes field by field, so a new op or field needs nothing here. C++ refuses one that it does not know.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from unstall.backends.native.packing import panels_and_orders, saved_bytes
from unstall.backends.traits.native import packed_rows, row_stride, step_rows
from unstall.core.errors import UnsupportedError
from unstall.ir.operands import Buffer, Matrix, Vector, Weight, WeightedNorm
from unstall.ir.ops import Embed, Experts, Kind, Modulate, Op
from unstall.ir.program import Program, stream_of
from unstall.ir.spec import Alibi, Attention, DeltaNet, LatentAttention, Mamba2, QueryGrowth, Recurrence, Rotary, Router
from unstall.ir.step import Limits
from unstall.ir.stores import BaseStore, SlotStore, Store
from unstall.passes.last_hidden import last_hidden_op
from unstall.passes.pick_early import narrowed_ops, pick_early

Fields = dict[str, float]


class OpLabel(NamedTuple):
    """What a trace says of one of the executor's ops."""

    name: str  # its matrix's without the layer, such as "qkv", or else the op's
    kind: Kind | None  # None for the sampler
    layer: int | None = None
    is_head: bool = False


class SerializedProgram:
    def __init__(self, program: Program, packed: Mapping[str, np.ndarray], limits: Limits) -> None:
        self.buffers: list[Fields] = []
        self.weights: list[tuple[str, int, int, np.ndarray]] = []
        self.ops: list[tuple[str, Fields]] = []
        self.labels: list[OpLabel] = []
        self._packed, self._program, self._limits = packed, program, limits
        self._indices: dict[Buffer | Rotary | Weight, int] = {}
        self._memories: dict[tuple[str, str], int] = {}  # the first buffer of each name; the rest share its memory
        self._layer: int | None = None
        self.pools = [self._all_fields({"pages": pages, "window": pool}) for pool, pages in limits.pools.items()]
        self.stores = [(type(store).__name__, self._store(store, limits)) for store in program.stores]
        self._store_indices: dict[BaseStore, int] = {store: index for index, store in enumerate(program.stores)}
        places = [self._add(op) for op in (pick_early(program.ops) if program.whole else program.ops)]
        count = len(self.ops)

        # A step with taps needs every row of the ops that were narrowed, and of the last hidden states.
        narrowed, last = narrowed_ops(program.ops) if program.whole else range(0), last_hidden_op(program)
        self.for_taps = [*program.ops[narrowed.start : narrowed.stop], *([last] if last else ())]
        added = [self._add(op) for op in self.for_taps]
        # They go first, as the executor samples after its last op.
        self.ops, self.labels = self.ops[count:] + self.ops[:count], self.labels[:count]
        self.usual = range(len(self.ops) - count, len(self.ops))  # the others, which alone have labels
        places, added = _shifted(places, self.usual.start), _shifted(added, -count)
        self.last_hidden = added.pop() if last else range(0)
        places[narrowed.start : len(places) - len(program.ops) + narrowed.stop] = added
        self.places = places  # of each op of the program, as it stands there

        self.last_hidden_out = last.out if last else stream_of(program.spec)
        shared = (program.logits, stream_of(program.spec)) if program.whole else program.buffers
        shared += (last.out,) if last else ()
        self.indices = {buffer: self._buffer(buffer) for buffer in shared}  # of those that are used from outside

    def _add(self, op: Op) -> range:
        """Returns its place among `ops`, with any that must come before it."""
        start = len(self.ops)
        if op.weights:
            self._layer = self._layer if isinstance(op, Modulate) else op.weights[0].layer  # its norm is no layer's
        fields = {}
        if isinstance(op, Embed) and op.table.on_demand:
            by_row: Any = {"table": step_rows(op.table, self._limits.step_tokens), "index": "row"}
            op = replace(op, **by_row)
        for name, value in op.arguments().items():
            fields.update(self._fields(name, value))
        if isinstance(op, Experts):
            fields.update(count=op.up.count, width=op.up.expert_rows)
        self.ops.append((type(op).__name__, fields))
        self.labels.append(self._label(op, is_head=op.out == self._program.logits))
        return range(start, len(self.ops))

    def _label(self, op: Op, is_head: bool) -> OpLabel:
        name = type(op).__name__.lower()
        if op.kind == "matmul":
            matrix = op.matrices[0]
            name = "head" if is_head else matrix.name.removeprefix(f"{matrix.part}.")  # a tied head is the embedding
        return OpLabel(name, op.kind, self._layer, is_head)

    def _fields(self, name: str, value: Any) -> Fields:
        """What is None is left out, and a choice among words becomes a field of its own, as in `activation=silu`."""
        match value:
            case None:
                return {}
            case bool() | int() | float():
                return {name: float(value)}
            case str():
                return {f"{name}={value}": 1}
            case Buffer():
                return {name: self._buffer(value)}
            case Matrix(permuted=True):
                index = self._weight(value)
                return {name: index, f"{name}.order": index + 1}
            case Matrix() | Vector():
                return {name: self._weight(value)}
            case BaseStore():
                return {name: self._store_indices[value]}
            case WeightedNorm():
                parts = {
                    "": value.weight,
                    ".bias": value.bias,
                    ".kind": value.norm.kind,
                    ".epsilon": value.norm.epsilon,
                }
                return self._all_fields({name + suffix: part for suffix, part in parts.items()})
            case tuple():
                return self._all_fields({f"{name}.{index}": item for index, item in enumerate(value)})
            case Attention():
                return self._all_fields(self._attention(value))
            case Router():
                lowered = ("bias", "choice_bias", "expert_scales")  # these have become weights
                return self._all_fields({key: each for key, each in vars(value).items() if key not in lowered})
            case LatentAttention():
                return self._all_fields(self._latent_attention(value))
            case DeltaNet() | Mamba2():
                return self._all_fields({name: type(value).__name__, **_recurrence(value)})
        raise UnsupportedError(f"The native back end cannot be given an op's {name}, a {type(value).__name__}.")

    def _all_fields(self, values: Mapping[str, Any]) -> Fields:
        return {key: number for name, value in values.items() for key, number in self._fields(name, value).items()}

    def _store(self, store: Store, limits: Limits) -> Fields:
        values = dict(vars(store))
        values.pop("layer", None)  # it only tells stores apart, as their indices do here
        if not isinstance(store, SlotStore):
            values["pool"] = list(limits.pools).index(limits.pool_of(values.pop("window", None)))
        return self._all_fields(values)

    def _attention(self, attention: Attention) -> dict[str, Any]:
        values = dict(vars(attention))
        for lowered in ("qkv_bias", "out_bias", "head_norm", "wide_norm", "sinks"):  # these have become weights
            del values[lowered]
        values |= _growth(values.pop("query_growth"))
        del values["shares"], values["keys_are_values"]
        values["kv_parts"] = attention.kv_parts
        values["window"] = attention.window and min(attention.window, 2**24)
        match values.pop("position"):
            case Alibi(slopes):
                values["slopes"] = self._constants(slopes)
            case Rotary(frequencies) as rotary if frequencies:
                values["rotation"] = self._rotation(rotary)
        return values

    def _latent_attention(self, attention: LatentAttention) -> dict[str, Any]:
        values = {name: getattr(attention, name) for name in ("heads", "rank", "query_size", "neighbours", "scale")}
        return {**values, **_growth(attention.query_growth), "rotation": self._rotation(attention.position)}

    def _rotation(self, rotary: Rotary) -> int:
        """The sines and cosines are worked out once a step, for all the layers that share them."""
        if rotary not in self._indices:
            table = Buffer(f"angles {len(self.buffers)}", 2 * len(rotary.frequencies))
            out = self._indices[rotary] = self._buffer(table)
            frequencies = self._constants(rotary.frequencies)
            self.ops.append(("Angles", {"out": out, "frequencies": frequencies, "scale": rotary.scale}))
            self.labels.append(OpLabel("angles", "rowwise", self._layer))
        return self._indices[rotary]

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._indices:
            index = self._indices[buffer] = len(self.buffers)
            fields: Fields = {"width": buffer.width, "stride": row_stride(buffer), f"rows={buffer.rows}": 1}
            self.buffers.append({**fields, "memory": self._memories.setdefault(buffer.memory, index)})
        return self._indices[buffer]

    def _weight(self, weight: Weight) -> int:
        if weight not in self._indices:
            self._indices[weight] = len(self.weights)
            if isinstance(weight, Vector):
                self.weights.append(("vector", 1, weight.size, self._packed[weight.name]))
            else:
                panels, orders = panels_and_orders(weight, self._packed[weight.name])
                encoding = "lossless" if saved_bytes(weight, panels) else weight.encoding.name
                self.weights.append((encoding, packed_rows(weight), weight.columns, panels))
                if weight.permuted:
                    self.weights.append(("order", weight.count, weight.columns, orders))
        return self._indices[weight]

    def _constants(self, values: tuple[float, ...]) -> int:
        self.weights.append(("vector", 1, len(values), np.array(values, np.float32).view(np.uint8)))
        return len(self.weights) - 1


def _shifted(places: list[range], by: int) -> list[range]:
    return [range(place.start + by, place.stop + by) for place in places]


def _growth(growth: QueryGrowth | None) -> dict[str, Any]:
    return {"growth_rate": growth.rate, "growth_period": min(growth.period, 2**24)} if growth else {}


def _recurrence(rule: Recurrence) -> dict[str, Any]:
    """What its store and its weights do not say, and the column at which each part starts in the buffer that has it."""

    def starts(widths: Mapping[str, int]) -> dict[str, int]:
        return dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))

    convolved = {part: width for part, width in rule.parts.items() if part in "qkv"}
    own = {"tiled": rule.tiled} if isinstance(rule, DeltaNet) else {"norm_groups": rule.norm_groups}
    return {"key_heads": rule.key_heads, **own, **starts(rule.parts), **starts(convolved)}
