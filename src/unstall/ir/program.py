"""`Program`: what to compute. A straight list of ops over preallocated buffers."""

from functools import cached_property
from typing import Literal

from unstall.core.frozen import frozen
from unstall.ir.operands import Buffer, Matrix, Weight
from unstall.ir.ops import Op, stores_of
from unstall.ir.spec import LayerSpec, ModelSpec
from unstall.ir.stores import History, Store


def stream_of(spec: ModelSpec) -> Buffer:
    """The residual stream: the only buffer that one branch leaves for another."""
    return Buffer("stream", spec.width, dtype="float32")


def layer_inputs_of(layer: LayerSpec) -> tuple[Buffer, ...]:
    """What it reads beside the stream: the looked-up and the projected terms of all layers' embeddings.

    They are written once, before the first layer.
    """
    if layer.embedding is None:
        return ()
    width = layer.embedding.layers * layer.embedding.width
    return Buffer("layer_rows", width, dtype="float32"), Buffer("layer_projections", width, dtype="float32")


def logits_of(spec: ModelSpec) -> Buffer:
    return Buffer("logits", spec.vocabulary, "outputs", dtype="float32")


@frozen
class Collective:
    """What every rank of a group does together, once `after` of its ops have run.

    broadcast: out = the first rank's out
    sum:       out = the sum of every rank's out
    gather:    out = every rank's source, side by side. Only the first rank has an `out`
    """

    kind: Literal["broadcast", "sum", "gather"]
    after: int
    out: Buffer | None
    source: Buffer | None = None


@frozen
class Program:
    spec: ModelSpec
    ops: tuple[Op, ...]
    whole: bool = True  # not so for one device's partition of a model, whose buffers are read and written between ops
    collectives: tuple[Collective, ...] = ()
    layer_starts: tuple[tuple[int, int], ...] = ()  # each layer whose input it has, and the op before which it does

    @property
    def logits(self) -> Buffer:
        return logits_of(self.spec)

    @property
    def samples(self) -> bool:
        """False for a partition of a model that leaves the draws to another."""
        return self.logits in (self.ops[-1].out, *(collective.out for collective in self.collectives))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = [buffer for op in self.ops for buffer in (*op.inputs, op.out)]
        return tuple(dict.fromkeys([*used, *(each.out for each in self.collectives if each.out)]))

    @property
    def widest_buffers(self) -> tuple[Buffer, ...]:
        """One for each `Buffer.memory`."""
        by_width = sorted(self.buffers, key=lambda buffer: buffer.width)
        return tuple({buffer.memory: buffer for buffer in by_width}.values())

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """In order of first use. A tied embedding comes once."""
        return tuple(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Matrix))

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return History(), *stores_of(self.ops)

    def __str__(self) -> str:
        return "\n".join(map(str, self.ops))
