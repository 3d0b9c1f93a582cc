"""What ops read and write: buffers of activations, and weights. Each says all that other layers need to know of it."""

from dataclasses import KW_ONLY
from typing import Literal, NamedTuple

from unstall.core.frozen import frozen
from unstall.ir.encodings import Blocks, Encoding, Floats, Role
from unstall.ir.spec import Norm

# The things of which devices can each hold some: ranks divide all, and a GPU and the CPU divide neurons.
# A recurrence has columns for its heads' "keys" and "values", and one for each of its "value_heads".
# Attention that is gated by head has one column for each of its "head_gates". Its sinks are divided as those are.
# Latent attention's heads have "query_heads", then "latent_heads" in the latent's space, and then "values".
Dimension = Literal[
    "query_heads",
    "kv_heads",
    "head_gates",
    "latent_heads",
    "neurons",
    "experts",
    "channels",
    "keys",
    "values",
    "value_heads",
]


@frozen
class Buffer:
    """Activations, with a row for each token of the step or for each of its outputs."""

    name: str
    width: int
    rows: Literal["tokens", "outputs"] = "tokens"
    _: KW_ONLY
    # What only passes between two matmuls is an "operand", which a back end may hold in 16 bits.
    dtype: Literal["float32", "operand"] = "operand"
    split: tuple[Dimension, ...] = ()  # what its columns are, from left to right. Empty: every device has them all

    @property
    def memory(self) -> tuple[str, str]:
        """Buffers of one name and kind of rows are never live together, so they share memory whatever their widths."""
        return self.name, self.rows


class Split(NamedTuple):
    """How a weight is divided among devices."""

    axis: Literal["rows", "columns"]
    dimensions: tuple[Dimension, ...]  # as in `Buffer.split`


@frozen
class _Weight:
    name: str  # by which a checkpoint supplies it
    _: KW_ONLY
    role: Role = "mlp"
    layer: int | None = None
    split: Split | None = None

    @property
    def part(self) -> str:
        """What it is reported under. A tied head's matrix counts as the embedding."""
        if self.layer is not None:
            return f"layers.{self.layer}"
        return "head" if self.role == "head" else "embedding"


@frozen
class Matrix(_Weight):
    """A weight of shape (rows, columns); in a matmul, (outputs, inputs)."""

    rows: int
    columns: int
    encoding: Encoding
    by_neuron: bool = False  # it belongs to a sparse op, which reads single rows
    on_demand: bool = False  # a table that is not loaded: each step reads its tokens' rows from the checkpoint
    count: int = 1  # of the experts whose rows it stacks, one after another
    streamed: bool = False  # it stays in RAM, and is copied to its device by each step that runs its op
    borrowed: bool = False  # a draft head's that is not loaded: its model has it already, on the same device

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns)

    @property
    def expert_rows(self) -> int:
        return self.rows // self.count

    @property
    def permuted(self) -> bool:
        return isinstance(self.encoding, Blocks) and self.encoding.permuted

    @property
    def may_compress(self) -> bool:
        """Rows that are read singly stay in 16 bits."""
        return isinstance(self.encoding, Floats) and self.encoding.lossless and not (self.by_neuron or self.on_demand)


@frozen
class Vector(_Weight):
    """A float32 weight of one dimension."""

    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def nbytes(self) -> int:
        return 4 * self.size


Weight = Matrix | Vector


@frozen
class WeightedNorm:
    norm: Norm
    weight: Vector
    bias: Vector | None
