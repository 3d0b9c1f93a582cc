"""Where a back end gets a weight's values from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Source(Protocol):
    """One weight in the program's layout, read a few rows at a time so that no whole copy is ever resident."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` as float32, float16 or bfloat16: C-contiguous, aligned, and perhaps read-only."""

    def release(self) -> None:
        """Give back the memory that reading has touched. Later reads still work."""


class BlockSource(Source, Protocol):
    """A matrix that its file holds in one of GGUF's encodings. `read` decodes it."""

    def read_blocks(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` in GGUF's own byte layout: uint8 of shape (rows, bytes), and C-contiguous."""


# Keyed by the names in `Program.weights`, and already checked against their shapes.
Weights = Mapping[str, Source]


@dataclass(frozen=True)
class ArraySource:
    """A weight that is already in memory."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.array[start:stop])

    def release(self) -> None:
        """The array's owner decides when it goes."""
