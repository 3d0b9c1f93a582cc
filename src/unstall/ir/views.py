"""Sources made of other sources. Each does its work a block of rows at a time, as the rows are read."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from unstall.ir.encodings import Blocks
from unstall.ir.weights import CodedRows, Source, read_codes


class Joined:
    """Runs of rows from one or more sources, end to end."""

    def __init__(self, runs: Sequence[tuple[Source, range]]) -> None:
        self._runs = runs
        self._starts = [0, *accumulate(len(rows) for _, rows in runs)]
        self.shape = (self._starts[-1], *runs[0][0].shape[1:])

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks = [source.read(rows.start, rows.stop) for source, rows in self._within(start, stop)]
        if len({block.dtype for block in blocks}) > 1:
            return np.concatenate([block.astype(np.float32) for block in blocks])
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        parts = []
        for source, rows in self._within(start, stop):
            if (part := read_codes(source, encoding, rows.start, rows.stop)) is None:
                return None
            parts.append(part)
        return parts[0] if len(parts) == 1 else parts[0].followed_by(parts[1:])

    def release(self) -> None:
        for source in {id(source): source for source, _ in self._runs}.values():
            source.release()

    def _within(self, start: int, stop: int) -> Iterator[tuple[Source, range]]:
        for index in range(min(bisect_right(self._starts, start), len(self._runs)) - 1, len(self._runs)):
            source, rows = self._runs[index]
            yield source, rows[max(0, start - self._starts[index]) : stop - self._starts[index]]
            if self._starts[index + 1] >= stop:
                break


class Repeated:
    """`count` sources of one shape, end to end. Each is made as it is read, so a great many cost nothing to hold."""

    def __init__(self, count: int, make: Callable[[int], Source]) -> None:
        self._count, self._make = count, make
        self._rows, *rest = make(0).shape
        self.shape = (count * self._rows, *rest)

    def read(self, start: int, stop: int) -> np.ndarray:
        joined, first = self._around(start, stop)
        return joined.read(start - first, stop - first)

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        joined, first = self._around(start, stop)
        return joined.read_codes(encoding, start - first, stop - first)

    def release(self) -> None:
        """Nothing is held between reads."""

    def _around(self, start: int, stop: int) -> tuple[Joined, int]:
        """Those that hold the wanted rows, and the row that they begin at."""
        first = min(start // self._rows, self._count - 1)
        last = max(first, min((stop - 1) // self._rows, self._count - 1))
        return Joined([(self._make(index), range(self._rows)) for index in range(first, last + 1)]), first * self._rows


class Picked:
    """Some rows of a source, given in ascending order."""

    def __init__(self, stored: Source, rows: np.ndarray) -> None:
        self._stored, self._rows = stored, rows
        self.shape = (len(rows), *stored.shape[1:])

    def read(self, start: int, stop: int) -> np.ndarray:
        first, end, within = self._around(start, stop)
        return self._stored.read(first, end)[within]

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        first, end, within = self._around(start, stop)
        rows = read_codes(self._stored, encoding, first, end)
        return None if rows is None else rows.pick(within)

    def release(self) -> None:
        self._stored.release()

    def _around(self, start: int, stop: int) -> tuple[int, int, np.ndarray]:
        """The run of stored rows that holds the wanted ones, and their places in it."""
        rows = self._rows[start:stop]
        return (int(rows[0]), int(rows[-1]) + 1, rows - rows[0]) if len(rows) else (0, 0, rows)


class Columns:
    """Runs of a matrix's columns, side by side. `read_codes` needs each to begin and end between groups and spans."""

    def __init__(self, stored: Source, *runs: range) -> None:
        self._stored, self._runs = stored, runs
        self.shape = (stored.shape[0], sum(map(len, runs)))

    def read(self, start: int, stop: int) -> np.ndarray:
        rows, (first, *later) = self._stored.read(start, stop), self._runs
        cut = rows[:, np.concatenate(self._runs)] if later else rows[:, first.start : first.stop]
        return np.ascontiguousarray(cut) if isinstance(cut, np.ndarray) else cut

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        rows = read_codes(self._stored, encoding, start, stop)
        if rows is None:
            return None
        first, *later = (rows.cut(run) for run in self._runs)
        return first.unpack().beside(later) if later else first

    def release(self) -> None:
        self._stored.release()


class Transposed:
    """Every block of rows touches every page of the stored matrix.

    Dropping those pages after each block would fault them all in again for the next, so the pages stay until a whole
    matrix's worth of rows has been read.
    """

    def __init__(self, stored: Source) -> None:
        self._stored = stored
        self.shape = stored.shape[::-1]
        self._whole: np.ndarray | None = None
        self._rows_read = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:  # a question about the type, which must not make the whole matrix resident
            return self._stored.read(0, 0).reshape(0, self.shape[1])
        whole = self._whole
        if whole is None:
            whole = self._whole = self._stored.read(0, self.shape[1])
        columns = whole[:, start:stop]
        rows = np.empty(columns.shape[::-1], columns.dtype)
        for first in range(0, len(columns), 64):  # in strips that stay in the processor's cache
            rows[:, first : first + 64] = columns[first : first + 64].T
        self._rows_read += len(rows)
        return rows

    def release(self) -> None:
        if self._rows_read >= self.shape[0]:
            self._whole, self._rows_read = None, 0
            self._stored.release()


class Rescaled:
    """scale x value + offset, in float32."""

    def __init__(self, stored: Source, scale: float, offset: float) -> None:
        self._stored, self._scale, self._offset = stored, np.float32(scale), np.float32(offset)
        self.shape = stored.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._stored.read(start, stop).astype(np.float32) * self._scale + self._offset

    def release(self) -> None:
        self._stored.release()


class Recomputed:
    """A vector that is a function of the whole of a small tensor, in float32."""

    def __init__(self, stored: Source, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._stored, self._function = stored, function
        self.shape = (math.prod(stored.shape),)

    def read(self, start: int, stop: int) -> np.ndarray:
        whole = self._stored.read(0, self._stored.shape[0]).astype(np.float32)
        return self._function(whole).ravel()[start:stop]

    def release(self) -> None:
        self._stored.release()


def turned(source: Source) -> Source:
    """Transposed. A source whose scales serve square blocks can do that itself, and keep its codes."""
    return source.transposed() if hasattr(source, "transposed") else Transposed(source)


def origins(source: Source, rows: range) -> Iterator[Source]:
    """The sources that these rows come from unchanged. Of those that are repeated, the first speaks for all."""
    if isinstance(source, Joined):
        for run, within in source._within(rows.start, rows.stop):
            yield from origins(run, within)
    elif isinstance(source, Repeated | Picked):
        inner = source._make(0) if isinstance(source, Repeated) else source._stored
        yield from origins(inner, range(inner.shape[0]))
    else:
        yield source


def same_values(first: Source, second: Source) -> bool:
    if first is second:
        return True
    for start in range(0, first.shape[0], 1024):
        one, other = (source.read(start, min(start + 1024, first.shape[0])) for source in (first, second))
        if one.dtype != other.dtype:
            one, other = one.astype(np.float32), other.astype(np.float32)
        equal = np.array_equal(one.view(np.uint16), other.view(np.uint16))
        first.release()
        second.release()
        if not equal:
            return False
    return True
