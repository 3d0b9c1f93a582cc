"""Quantised rows, unpacked: the one form that every importer and quantiser yields, and every back end packs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.encodings import E4M3, Blocks
from unstall.ir.weights import Array, CodedRows

_ARRAYS = ("codes", "factors", "scales", "minimum_factors", "minimums", "zeros")


@frozen
class Codes:
    """The terms of the formula in `Blocks`. An encoding with no `span` has one, which is the whole row."""

    encoding: Blocks
    codes: Array  # uint8 (rows, columns)
    factors: Array  # (rows, spans): float16 where `Blocks` says so, and otherwise float32
    scales: Array | None = None  # (rows, groups): uint8 with a minimum or as E4M3, and otherwise int8
    minimum_factors: Array | None = None  # as `factors`
    minimums: Array | None = None  # int8 (rows, groups)
    zeros: Array | None = None  # uint8 (rows, spans)
    # If permuted, int32 (columns,): the input that each column here meets. It stays on the host.
    order: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def unpack(self, move: Callable[[np.ndarray], Array] = np.asarray, arrays: ModuleType = np) -> "Codes":
        return self._changed(lambda name, values: move(values))

    def pick(self, rows: np.ndarray) -> "Codes":
        return self._changed(lambda name, values: values[rows])

    def cut(self, columns: range) -> "Codes":
        if self.order is not None and len(columns) < self.shape[1]:
            raise ValueError("Permuted columns cannot be cut.")

        def within(name: str, values: np.ndarray) -> np.ndarray:
            run = self._run(name)
            return values if run is None else values[:, columns.start // run : -(-columns.stop // run)]

        return self._changed(within)

    def followed_by(self, later: Sequence[CodedRows]) -> "Codes":
        parts = [self, *(rows.unpack() for rows in later)]
        if len({None if part.order is None else part.order.tobytes() for part in parts}) > 1:
            raise ValueError("Rows whose columns are in different orders cannot be joined.")
        return self._changed(lambda name, values: np.concatenate([getattr(part, name) for part in parts]))

    def beside(self, later: Sequence[CodedRows]) -> "Codes":
        """With later cuts of the same rows to its right."""
        parts = [self, *(rows.unpack() for rows in later)]

        def joined(name: str, values: np.ndarray) -> np.ndarray:
            return np.hstack([getattr(part, name) for part in parts]) if self._run(name) else values

        return self._changed(joined)

    def widened(self, encoding: Blocks) -> "Codes":
        """The same values in an encoding that differs only in having more bits."""
        if encoding.minimum:
            return replace(self, encoding=encoding)
        middles_apart = 2 ** (encoding.bits - 1) - 2 ** (self.encoding.bits - 1)
        return replace(self, encoding=encoding, codes=self.codes + np.uint8(middles_apart))

    def decode(self) -> np.ndarray:
        """The float32 values that these rows stand for, with the columns in the inputs' order."""
        values = self._values()
        return values if self.order is None else values[:, np.argsort(self.order)]

    def _values(self) -> np.ndarray:
        step = self.spread("factors").astype(np.float32)
        if self.scales is not None:
            scales = self.spread("scales")
            step = step * (np.array(E4M3, np.float32)[scales] if self.encoding.e4m3_scales else scales)
        if self.encoding.table:
            return step * np.array(self.encoding.table, np.float32)[self.codes]
        if not self.encoding.minimum:
            zeros = 2 ** (self.encoding.bits - 1) if self.zeros is None else self.spread("zeros")
            return step * (self.codes.astype(np.float32) - zeros)
        minimums = 1 if self.minimums is None else self.spread("minimums")
        return step * self.codes + self.spread("minimum_factors").astype(np.float32) * minimums

    def spread(self, name: str, every: int = 1) -> np.ndarray:
        """One of the arrays, repeated so that it has a value for each run of `every` columns."""
        starts = np.arange(0, self.shape[1], every)
        return getattr(self, name).take(starts // (self._run(name) or self.shape[1]), axis=1)

    def _run(self, name: str) -> int | None:
        """The columns that share one of an array's values. None for all of them."""
        if name == "codes":
            return 1
        return self.encoding.group if name in ("scales", "minimums") else self.encoding.span

    def _changed(self, change: Callable[[str, Any], Any]) -> "Codes":
        present = {name: values for name in _ARRAYS if (values := getattr(self, name)) is not None}
        return replace(self, **{name: change(name, values) for name, values in present.items()})


def powers_of_two(exponents: Array, arrays: ModuleType) -> Array:
    """2 ** (byte - 127) in float32. A byte of 0, whose power would be subnormal, gives 0, and one of 255 infinity."""
    return (arrays.asarray(exponents, dtype=arrays.int32) << 23).view(arrays.float32)
