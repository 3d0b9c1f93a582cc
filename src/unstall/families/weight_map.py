"""Weight maps: how the program's weights are made from a checkpoint's modules.

A map's keys are the names in `passes.lower`, without `.bias`, with `layers.N.` shortened to `N.`. Its values name
modules, without `.weight` or `.bias` and without wrappers such as `model.`; there `N` stands for the layer's number.
A bias follows its weight's entry, and an entry that the spec does not need is ignored. Where layers differ, a key with
the layer's number, such as `3.qkv`, comes before the one with `N`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import NoReturn, Protocol

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.spec import Attention, ModelSpec
from unstall.ir.views import Joined, Recomputed, Rescaled, Transposed
from unstall.ir.weights import ArraySource, Source

Shape = tuple[int, ...]

# For `Architecture.renamed`: a recurrence's parameters that are no module's weight, named as if they were.
BARE_PARAMETERS = {name: f"{name}.weight" for name in ("A_log", "dt_bias", "D")}


class Find(Protocol):
    def __call__(self, module: str, shape: Shape, transposed: bool = False) -> Source:
        """The module's weight or bias, which must have this shape (after transposing, if asked)."""

    def shape_of(self, module: str) -> Shape | None:
        """That of the module's weight, even while its bias is being built. None if the checkpoint has none."""

    def refuse(self, module: str, fault: str) -> NoReturn:
        """Raises a `CheckpointError` that names the checkpoint and the module."""


class Recipe(Protocol):
    def build(self, find: Find, shape: Shape) -> Source: ...


@frozen
class Stacked:
    """Several modules, one under another."""

    heights: Mapping[str, int]

    def build(self, find: Find, shape: Shape) -> Source:
        return Joined([(find(module, (rows, *shape[1:])), range(rows)) for module, rows in self.heights.items()])


@frozen
class Rows:
    """Runs of the rows of a module that has `height` in all."""

    module: str
    height: int
    runs: Sequence[range]

    def build(self, find: Find, shape: Shape) -> Source:
        stored = find(self.module, (self.height, *shape[1:]))
        return Joined([(stored, run) for run in self.runs])


@frozen
class Interleaved:
    """The parts of several modules, one under another. A module holds a share of each of its parts for each group."""

    heights: Mapping[str, Sequence[int]]  # of each module's parts, in all groups together
    groups: int

    def build(self, find: Find, shape: Shape) -> Source:
        runs = []
        for module, parts in self.heights.items():
            stored, shares = find(module, (sum(parts), *shape[1:])), [rows // self.groups for rows in parts]
            for index, rows in enumerate(shares):
                starts = range(sum(shares[:index]), sum(parts), sum(shares))
                runs += [(stored, range(start, start + rows)) for start in starts]
        return Joined(runs)


@frozen
class Either:
    """The first of these modules that the checkpoint has."""

    modules: Sequence[str]

    def build(self, find: Find, shape: Shape) -> Source:
        return find(next(filter(find.shape_of, self.modules), self.modules[0]), shape)


@frozen
class TransposedRuns(Rows):
    """The same, with each run transposed by itself."""

    def build(self, find: Find, shape: Shape) -> Source:
        columns = shape[0] // len(self.runs)
        stored = find(self.module, (self.height, columns))
        return Joined([(Transposed(Joined([(stored, run)])), range(columns)) for run in self.runs])


@frozen
class Conv1D:
    """A matrix stored as (inputs, outputs)."""

    module: str

    def build(self, find: Find, shape: Shape) -> Source:
        return find(self.module, shape, transposed=len(shape) == 2)


@frozen
class Adjusted:
    """scale x value + offset"""

    module: str
    scale: float = 1.0
    offset: float = 0.0

    def build(self, find: Find, shape: Shape) -> Source:
        return Rescaled(find(self.module, shape), self.scale, self.offset)


@frozen
class Ones:
    """The weight of a norm that has none."""

    def build(self, find: Find, shape: Shape) -> Source:
        return ArraySource(np.ones(shape, np.float32))


@frozen
class GatedQueries:
    """A `qkvg` whose `q_proj` holds, for each head in turn, its query and its gate."""

    prefix: str
    heads: int
    kv_heads: int
    head_size: int

    def build(self, find: Find, shape: Shape) -> Source:
        size, height, kv_rows = self.head_size, 2 * self.heads * self.head_size, self.kv_heads * self.head_size
        both = find(f"{self.prefix}.q_proj", (height, *shape[1:]))
        halves = [(both, range(start, start + size)) for start in range(0, height, size)]
        kv = [(find(f"{self.prefix}.{part}_proj", (kv_rows, *shape[1:])), range(kv_rows)) for part in "kv"]
        return Joined([*halves[::2], *kv, *halves[1::2]])


@frozen
class Taps:
    """A convolution of each channel by itself, stored as (channels, 1, taps)."""

    module: str
    channels: int

    def build(self, find: Find, shape: Shape) -> Source:
        if shape == (self.channels,):  # the bias
            return find(self.module, shape)
        return Recomputed(find(self.module, (self.channels, 1, shape[0] // self.channels)), np.transpose)


@frozen
class DecayRates:
    """Stored as the logarithms of their magnitudes."""

    module: str

    def build(self, find: Find, shape: Shape) -> Source:
        return Recomputed(find(self.module, shape), lambda logarithms: -np.exp(logarithms))


Entry = str | Recipe


@frozen
class Architecture:
    """What a family makes of a config."""

    spec: ModelSpec
    weights: Mapping[str, Entry]
    renamed: Mapping[str, str] = field(default_factory=dict)  # old to new, for any one part of a dotted name
    towers: tuple[str, ...] = ()  # as in `Family`, and the layers of a draft head, such as `layers.46`
    longest_context: int = 0  # what `context=` may ask for, where RoPE scaling reaches past the spec's
    unused: frozenset[str] = frozenset()  # modules that a checkpoint may have, though the model never reads them
    moved: tuple[str, str] = ("", "")  # a draft head's modules that begin with the first are stored under the second

    def module(self, name: str, layer: str) -> str:
        """What a checkpoint calls a module of the map, in this layer."""
        name, (old, new) = name.replace(".N.", f".{layer}."), self.moved
        return new + name.removeprefix(old) if name.startswith(old) else name


def separate_qkv(prefix: str, attention: Attention, gate: str = "gate_proj") -> Stacked:
    modules = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "g": gate}
    return Stacked({f"{prefix}.{modules[part]}": rows for part, rows in attention.parts.items()})


def grouped_qkv(module: str, attention: Attention) -> Rows:
    """For a matrix that holds, for each KV head in turn, its query heads, its key and its value."""
    size, queries = attention.head_size, attention.query_width // attention.kv_heads
    height = attention.query_width + 2 * attention.kv_width
    groups = range(0, height, queries + 2 * size)
    parts = ((0, queries), (queries, size), (queries + size, size))
    return Rows(module, height, [range(g + start, g + start + rows) for start, rows in parts for g in groups])
