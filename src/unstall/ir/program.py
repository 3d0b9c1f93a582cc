"""`Program`: what to compute. A straight list of coarse ops over preallocated buffers.

Between layers the only live buffer is the residual stream, so a program can be cut at any layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from unstall.ir.encodings import Encoding
from unstall.ir.spec import Activation, Attention, ModelSpec, Norm


@dataclass(frozen=True)
class Buffer:
    """Activations, with a row for each token of the step or for each of its outputs."""

    name: str
    width: int
    rows: Literal["tokens", "outputs"] = "tokens"


@dataclass(frozen=True)
class Matrix:
    """A weight of shape (rows, columns); in a product, (outputs, inputs)."""

    name: str
    rows: int
    columns: int
    encoding: Encoding
    by_neuron: bool = False  # it belongs to a sparse op, which reads single rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.encoding.row_bytes(self.columns)


@dataclass(frozen=True)
class Vector:
    """A float32 weight of one dimension."""

    name: str
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def nbytes(self) -> int:
        return 4 * self.size


@dataclass(frozen=True)
class WeightedNorm:
    norm: Norm
    weight: Vector
    bias: Vector | None


@dataclass(frozen=True)
class Embed:
    """out (+)= scale x table[token], or the same with each token's position as the index."""

    out: Buffer
    table: Matrix
    index: Literal["token", "position"]
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True)
class Normalize:
    """out (+)= norm(source). Without `accumulate`, `out` may be `source`."""

    out: Buffer
    source: Buffer
    norm: WeightedNorm
    accumulate: bool = False


@dataclass(frozen=True)
class Linear:
    """A matrix product with all that fuses into it. `out` is never `source`.

    x = norm(source)
    y = x weight' + bias
    y = activation(y), or with a gate: y = activation(x gate' + gate_bias) * y
    y = soft_cap x tanh(y / soft_cap)
    out (+)= y, from `first_column` on
    """

    out: Buffer
    source: Buffer
    weight: Matrix
    bias: Vector | None = None
    norm: WeightedNorm | None = None
    gate: Matrix | None = None
    gate_bias: Vector | None = None
    activation: Activation | None = None
    soft_cap: float | None = None
    accumulate: bool = False
    first_column: int = 0  # the ops that share a buffer in this way come in the order of their columns


@dataclass(frozen=True)
class SparseUp:
    """A product for the neurons that `selector` chooses for each token. The others give 0 and need not be read.

    y = norm(source) weight' + bias, then relu(y) with `relu`
    out = y where selector >= threshold, or with no threshold: out = selector x y
    """

    out: Buffer
    source: Buffer
    selector: Buffer
    weight: Matrix
    bias: Vector | None = None
    norm: WeightedNorm | None = None
    relu: bool = False
    threshold: float | None = None


@dataclass(frozen=True)
class SparseDown:
    """out (+)= source weight + bias. `weight` has a row for each input, which need not be read where that is 0."""

    out: Buffer
    source: Buffer
    weight: Matrix
    bias: Vector | None = None
    accumulate: bool = False


@dataclass(frozen=True)
class Attend:
    """Store the step's keys and values in `layer`'s pages, then attend over those pages.

    A row of `source` is all query heads, all key heads, all value heads. The op may overwrite it.
    """

    out: Buffer
    source: Buffer
    layer: int
    attention: Attention
    query_norm: WeightedNorm | None = None
    key_norm: WeightedNorm | None = None


@dataclass(frozen=True)
class Pick:
    """Gather the rows that need logits."""

    out: Buffer
    source: Buffer


Matmul = Linear | SparseUp | SparseDown
Op = Embed | Normalize | Matmul | Attend | Pick
Weight = Matrix | Vector


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Program:
    """Buffers of one name and kind of rows are never live together, so those of different widths may share memory."""

    spec: ModelSpec
    ops: tuple[Op, ...]
    whole: bool = True  # not so for one device's share of a model, whose buffers are read and written between ops
    collectives: tuple[Collective, ...] = ()

    @property
    def logits(self) -> Buffer:
        return Buffer("logits", self.spec.vocabulary, "outputs")

    @property
    def samples(self) -> bool:
        """False for a share of a model that leaves the draws to another."""
        return self.logits in (self.ops[-1].out, *(collective.out for collective in self.collectives))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        used = [buffer for op in self.ops for buffer in (*inputs_of(op), op.out)]
        return tuple(dict.fromkeys([*used, *(each.out for each in self.collectives if each.out)]))

    @property
    def weights(self) -> tuple[Weight, ...]:
        """In order of first use. A tied embedding comes once."""
        return tuple(dict.fromkeys(weight for op in self.ops for weight in weights_of(op)))

    def __str__(self) -> str:
        return "\n".join(_describe(op) for op in self.ops)


def inputs_of(op: Op) -> tuple[Buffer, ...]:
    if isinstance(op, Embed):
        return ()
    return (op.source, op.selector) if isinstance(op, SparseUp) else (op.source,)


def weights_of(op: Op | WeightedNorm) -> Iterator[Weight]:
    for value in vars(op).values():
        if isinstance(value, (Matrix, Vector)):  # several times quicker than a union, for the planner
            yield value
        elif isinstance(value, WeightedNorm):
            yield from weights_of(value)


def _describe(op: Op) -> str:
    inputs = [op.index] if isinstance(op, Embed) else [buffer.name for buffer in inputs_of(op)]
    operands = [*inputs, *(weight.name for weight in weights_of(op))]
    if isinstance(op, Linear) and op.activation:
        operands.append(op.activation)
    assignment = "+=" if getattr(op, "accumulate", False) else "="
    return f"{op.out.name} {assignment} {type(op).__name__.lower()}({', '.join(operands)})"
