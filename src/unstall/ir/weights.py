"""Where a back end gets a weight's values from."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.encodings import Blocks

Array = Any  # of NumPy, or of torch


class Source(Protocol):
    """One weight in the program's layout, read a few rows at a time so that no whole copy is ever resident."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` as float32, float16 or bfloat16: C-contiguous, aligned, and perhaps read-only."""

    def release(self) -> None:
        """Give back the memory that reading has touched. Later reads still work."""


class CodedRows(Protocol):
    """Quantised rows from an importer: `quant.codes.Codes`, or a file's own bytes that `unpack` to that."""

    @property
    def encoding(self) -> Blocks: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def unpack(self, move: Callable[[np.ndarray], Array] = ..., arrays: ModuleType = ...) -> Any:
        """As `Codes`. For a device's, `move` takes an array there, and `arrays` is the module that works on it."""

    def pick(self, rows: np.ndarray) -> "CodedRows": ...

    def cut(self, columns: range) -> "CodedRows":
        """The columns begin and end between the encoding's groups and spans."""

    def followed_by(self, later: Sequence["CodedRows"]) -> "CodedRows": ...


@runtime_checkable
class CodedSource(Protocol):
    """What a `Source` also has if its file may hold it quantised. Its `read` then decodes."""

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        """Rows `start` to `stop` in `encoding`, with no value changed. None if that encoding cannot hold them."""


@runtime_checkable
class Stack(Protocol):
    """What a `Source` also has if it may hold a matrix or a vector for each expert, along its first axis."""

    def member(self, index: int) -> Source:
        """One of them, which can then be read a few rows at a time."""


def read_codes(source: Source, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
    return source.read_codes(encoding, start, stop) if isinstance(source, CodedSource) else None


# Keyed by the names in `Program.weights`, and already checked against their shapes.
Weights = Mapping[str, Source]


@frozen
class ArraySource:
    """A weight that is already in memory."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.array[start:stop])

    def member(self, index: int) -> Source:
        return ArraySource(self.array[index])

    def release(self) -> None:
        """The array's owner decides when it goes."""
