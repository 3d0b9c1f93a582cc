"""The ops. They are coarse and already fused, as every back end wants the same fusions.

An op's fields are its declaration: each buffer but `out` is an input, each matrix and vector a weight, and each store
state that it keeps. Loading, planning, sharding, calibration and the doctor work from that and from its `kind`, and
name no op.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.operands import Buffer, Matrix, Vector, Weight, WeightedNorm
from unstall.ir.spec import Activation, Attention, LatentAttention, Recurrence, Router, share_chosen
from unstall.ir.stores import BaseStore, HeadStates, KeyValues, Latents, RecentInputs, Store

# lookup: reads one row of its matrix for each token.    matmul: multiplies norm(source) by each of its matrices.
# mixer: a token's result depends on earlier tokens.     rowwise: anything else.
Kind = Literal["lookup", "matmul", "mixer", "rowwise"]

_Self = TypeVar("_Self", bound="BaseOp")


@frozen
class BaseOp:
    kind: ClassVar[Kind]

    out: Buffer

    if TYPE_CHECKING:

        @property
        def accumulate(self) -> bool: ...

    else:
        accumulate = False  # an op that can add to `out` has a field of this name

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(value for name, value in self.arguments().items() if isinstance(value, Buffer) and name != "out")

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(_weights_in(tuple(self.arguments().values())))

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        found: Any = [value for value in self.arguments().values() if isinstance(value, BaseStore)]
        return tuple(found)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Matrix))

    @property
    def calibrated(self) -> tuple[Matrix, ...]:
        """The matrices whose columns meet those of norm(source), so that their codes can be chosen to suit it."""
        return self.matrices if self.kind == "matmul" else ()

    def share_read(self, tokens: int) -> float:
        """The share of its matrices that a step of so many tokens is expected to read, unless they are by neuron."""
        return 1.0

    def by_column(self, squares: np.ndarray) -> np.ndarray:
        """From a sum for each column of its source, one for each column of those matrices."""
        return squares

    @property
    def writes_stores(self) -> bool:
        """If not, no later token needs it to have run for this one."""
        return bool(self.stores)

    @property
    def gives_partial_sum(self) -> bool:
        """Whether devices that each hold some of its input must add their results up."""
        return not self.out.split and any(buffer.split for buffer in self.inputs)

    def with_buffers(self: _Self, change: Callable[[Buffer], Buffer]) -> _Self:
        changed: Any = {name: change(value) for name, value in self.arguments().items() if isinstance(value, Buffer)}
        return replace(self, **changed)

    def with_stores(self: _Self, change: Callable[[Any], Store]) -> _Self:
        changed: Any = {name: change(value) for name, value in self.arguments().items() if isinstance(value, BaseStore)}
        return replace(self, **changed)

    def __str__(self) -> str:
        operands = [operand.name for operand in self.inputs] + [weight.name for weight in self.weights]
        settings = [value for value in self.arguments().values() if isinstance(value, str)]
        assignment = "+=" if self.accumulate else "="
        return f"{self.out.name} {assignment} {type(self).__name__.lower()}({', '.join(operands + settings)})"


def _weights_in(value: object) -> Iterator[Weight]:
    if isinstance(value, Matrix | Vector):
        yield value
    elif isinstance(value, WeightedNorm):
        yield from _weights_in((value.weight, value.bias))
    elif isinstance(value, tuple):
        for item in value:
            yield from _weights_in(item)


@frozen
class Embed(BaseOp):
    """out (+)= scale x table[token], or the same with each token's position as the index."""

    kind = "lookup"

    table: Matrix
    index: Literal["token", "position"]
    scale: float = 1.0
    accumulate: bool = False


@frozen
class Normalize(BaseOp):
    """out (+)= norm(source). Without `accumulate`, `out` may be `source`, and the norm may cover only some columns."""

    kind = "rowwise"

    source: Buffer
    norm: WeightedNorm
    accumulate: bool = False
    first_column: int = 0
    scalar: Vector | None = None  # one number, which then multiplies all that was written

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.norm.weight.size)


@frozen
class Modulate(BaseOp):
    """out = scale x source x (looked_up + norm(projected)), with as many columns of those two, from `column` on."""

    kind = "rowwise"

    source: Buffer
    looked_up: Buffer
    projected: Buffer
    column: int
    norm: WeightedNorm
    scale: float

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.out.width)


@frozen
class Linear(BaseOp):
    """A matmul with all that fuses into it. `out` is never `source`.

    x = norm(source)
    y = x weight' + bias
    y = activation(y), or with a gate: y = activation(x gate' + gate_bias) * y
    y = scale x y
    y = soft_cap x tanh(y / soft_cap)
    out (+)= y, from `first_column` on
    """

    kind = "matmul"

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
    scale: float = 1.0


@frozen
class LinearByHead(BaseOp):
    """Each head's columns of `out` = its rows of `weight`, times as many of its columns of `source` as those have."""

    kind = "matmul"

    source: Buffer
    weight: Matrix
    heads: int

    def by_column(self, squares: np.ndarray) -> np.ndarray:
        return squares.reshape(self.heads, -1).mean(0)[: self.weight.columns]


@frozen
class SparseUp(BaseOp):
    """A matmul for the neurons that `selector` chooses for each token. The others give 0 and need not be read.

    y = norm(source) weight' + bias, then relu(y) with `relu`
    out = y where selector >= threshold, or with no threshold: out = selector x y
    """

    kind = "matmul"

    source: Buffer
    selector: Buffer
    weight: Matrix
    bias: Vector | None = None
    norm: WeightedNorm | None = None
    relu: bool = False
    threshold: float | None = None


@frozen
class SparseDown(BaseOp):
    """out (+)= source weight + bias. `weight` has a row for each input, which need not be read where that is 0."""

    kind = "matmul"

    source: Buffer
    weight: Matrix
    bias: Vector | None = None
    accumulate: bool = False

    @property
    def calibrated(self) -> tuple[Matrix, ...]:
        return ()  # a whole row meets one input, so no code in the row matters more than another


@frozen
class Route(BaseOp):
    """A row of `out` has the numbers of the token's chosen experts, the best first, and then their weights.

    The logits are source weight' + bias, in float32 throughout. The numbers are in range and distinct, even for NaN.
    """

    kind = "rowwise"

    source: Buffer
    weight: Matrix  # a row for each expert
    router: Router
    bias: Vector | None = None
    choice_bias: Vector | None = None
    expert_scales: Vector | None = None


@frozen
class Experts(BaseOp):
    """out (+)= scale x the sum of weight x expert(source), in the order of `routes`. `out` is never `source`.

    expert(x) = down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)), each with its bias.
    The matrices stack `up.count` experts, from `first_expert` on. A choice of any other adds nothing.
    """

    kind = "matmul"

    source: Buffer
    routes: Buffer  # as `Route` writes them
    up: Matrix
    down: Matrix
    activation: Activation
    total: int  # of the experts that the router chooses among
    gate: Matrix | None = None
    up_bias: Vector | None = None
    gate_bias: Vector | None = None
    down_bias: Vector | None = None
    first_expert: int = 0
    scale: float = 1.0
    accumulate: bool = False

    @property
    def chosen(self) -> int:
        return self.routes.width // 2

    @property
    def calibrated(self) -> tuple[Matrix, ...]:
        """`down` is fitted too, to the hidden rows that each expert makes."""
        return (self.up, self.gate) if self.gate else (self.up,)

    @property
    def gives_partial_sum(self) -> bool:
        return True

    def share_read(self, tokens: int) -> float:
        return share_chosen(self.chosen, self.total, tokens)


@frozen
class Attend(BaseOp):
    """Write the step's keys and values to `store`, unless they are another layer's, then attend over it.

    A row of `source` is `attention.parts`, each with all its heads. The op may overwrite it.
    """

    kind = "mixer"

    source: Buffer
    store: KeyValues
    attention: Attention
    query_norm: WeightedNorm | None = None
    key_norm: WeightedNorm | None = None
    sinks: Vector | None = None

    @property
    def writes_stores(self) -> bool:
        return self.attention.shares is None


@frozen
class AttendLatent(BaseOp):
    """Normalise and rotate the step's `latents` and write them to `store`, then attend over it.

    A head's query is its columns of `source`, which are in the latent's space, and then the rotated part of its
    columns of `queries`. Its result is a weighted sum of latents.
    """

    kind = "mixer"

    source: Buffer
    queries: Buffer
    latents: Buffer
    store: Latents
    attention: LatentAttention
    norm: WeightedNorm


@frozen
class Convolve(BaseOp):
    """Give each channel a weighted sum of its last inputs. Those from before the step are in `store`.

    x = as many columns of `source` as `out` has, from `source_column` on
    out = activation(convolve(x) + bias), or with `gated`: source = b, c, x and out = c x (convolve(b x x) + bias)
    """

    kind = "mixer"

    source: Buffer
    store: RecentInputs
    taps: Vector  # (taps, channels), flattened. The last tap meets the token's own input
    bias: Vector | None = None
    activation: Literal["silu"] | None = None
    gated: bool = False
    source_column: int = 0


@frozen
class Recur(BaseOp):
    """Carry each head's state in `store` through the step's tokens by `rule`, then gate and normalise the results.

    A row of `projection` has all of `rule.parts`. One of `source` has q, k and v after their convolution, in the same
    order as there. The op may overwrite `source`.
    """

    kind = "mixer"

    source: Buffer
    projection: Buffer
    store: HeadStates
    rule: Recurrence
    decay_rates: Vector
    step_bias: Vector
    norm: WeightedNorm
    skip: Vector | None = None  # Mamba-2's


@frozen
class Pick(BaseOp):
    """Gather the rows that need logits."""

    kind = "rowwise"

    source: Buffer


Matmul = Linear | LinearByHead | SparseUp | SparseDown  # those with one `weight` for all tokens
Op = Embed | Normalize | Modulate | Matmul | Route | Experts | Attend | AttendLatent | Convolve | Recur | Pick


def stores_of(ops: Iterable[Op]) -> tuple[Store, ...]:
    """In order of first use. One that several ops name comes once."""
    return tuple(dict.fromkeys(store for op in ops for store in op.stores))
