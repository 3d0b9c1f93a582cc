"""A file of tensors, held open so that every read comes from the version of it that was opened.

It is read and never mapped: touching a mapping of a file that has been truncated kills the process.
"""

import copy
import math
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np

from unstall.core.errors import CheckpointError
from unstall.files.recognise import refuse_foreign, refuse_quantised

FLOATS = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F64": np.dtype("<f8"),
}
# What quantised modules are made of. An 8-bit float is read as its byte.
_CODES = {"I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "U8": "u1", "F8_E4M3": "u1", "F8_E8M0": "u1"}
_TYPES = {**FLOATS, **{kind: np.dtype(name) for kind, name in _CODES.items()}}
_MAX_DIMENSIONS = 8


class FileChanged(CheckpointError):
    """Another program wrote to a file that was being loaded."""


def file_changed(subject: object) -> FileChanged:
    return FileChanged(f"{subject} was changed after it was opened. Load the model again once it is fully written.")


class TensorFile:
    def __init__(self, path: Path, magics: Sequence[bytes] = ()) -> None:
        """A file that begins with one of `magics` is what the caller expects."""
        self.path = path
        try:
            self.stream = path.open("rb", buffering=0)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, self.stream.close)
        self._seeking = threading.Lock()
        self._opened = opened = os.fstat(self.stream.fileno())
        self.size = opened.st_size
        # Differs for each version of the file. In the hub's cache, the real path is itself a digest of the content.
        self.version = (os.path.realpath(path), self.size, opened.st_mtime_ns, opened.st_ctime_ns, opened.st_ino)
        if not self.size:
            raise self.damaged("it is empty")
        head = self.read_bytes(0, 256)
        if head[:4] not in magics:
            refuse_foreign(path, head)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The bytes between two offsets, as far as the file went when it was opened."""
        return self.read_runs([start], max(0, min(stop, self.size) - start))[0]

    def read_runs(self, starts: Sequence[int], length: int) -> np.ndarray:
        """A row of bytes from each offset."""
        content = np.empty((len(starts), length), np.uint8)
        try:
            is_whole = all(self._fill(run.data, start) for run, start in zip(content, starts, strict=True))
            # A write marks the file before it changes a byte, so no mark after the read means that none came before.
            changed = not is_whole or self._was_written()
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error
        if changed:
            raise file_changed(self.path)
        return content

    def read_bytes(self, start: int, stop: int) -> bytes:
        return self.read(start, stop).tobytes()

    def damaged(self, reason: str) -> CheckpointError:
        if self._was_written():
            return file_changed(self.path)
        return CheckpointError(f"{self.path} is truncated or damaged: {reason}. Delete it and download it again.")

    def _fill(self, buffer: memoryview, offset: int) -> bool:
        filled = 0
        while filled < len(buffer) and (count := self._read_into(buffer[filled:], offset + filled)):
            filled += count
        return filled == len(buffer)

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # it leaves alone the file's position, which a forked process shares
            return os.preadv(self.stream.fileno(), [buffer], offset)
        with self._seeking:
            self.stream.seek(offset)
            return self.stream.readinto(buffer) or 0

    def _was_written(self) -> bool:
        now, then = os.fstat(self.stream.fileno()), self._opened
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        # A copy can put the old mtime back, but not the ctime. That also moves for harmless reasons: a new link,
        # owner or mode, or the file being renamed, replaced or deleted.
        if now.st_ctime_ns == then.st_ctime_ns or _attributes(now) != _attributes(then):
            return False
        with suppress(OSError):
            return os.path.samestat(now, self.path.stat())
        return False


def _attributes(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_nlink, stat.st_mode, stat.st_uid, stat.st_gid


class StoredTensor:
    """A `Source`. `kind` is a safetensors type name, and `strides` counts elements. The bounds are checked here."""

    def __init__(
        self,
        file: TensorFile,
        name: str,
        kind: str,
        shape: Sequence[int],
        span: tuple[int, int],
        strides: Sequence[int] | None = None,
    ) -> None:
        numbers = (*shape, *span, *(strides or ()))
        if len(shape) > _MAX_DIMENSIONS or not all(type(n) is int and 0 <= n < 2**48 for n in numbers):
            raise file.damaged(f"the shape or offsets of {name!r} are not counts")
        start, stop = span
        if stop > file.size:
            raise file.damaged(f"it has {file.size:,} bytes, and {name!r} ends at byte {stop:,}")
        self.file, self.name, self.kind, self.shape, self._start = file, name, kind, tuple(shape), start
        self._strides = tuple(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        self.holds_bytes = kind == "U8" and strides is None  # in order, for `read_bytes`
        if kind in _TYPES and self.nbytes != stop - start:
            raise file.damaged(f"the size of {name!r} does not match its shape")

    @property
    def nbytes(self) -> int:
        return elements_spanned(self.shape, self._strides) * _TYPES[self.kind].itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.kind not in FLOATS:
            refuse_quantised(f"{self.name!r} in {self.file.path}", f"the type {self.kind:.20}")
        return np.require(self.rows(start, stop), np.float32 if self.kind == "F64" else None, ["C", "A"])

    def rows(self, start: int, stop: int) -> np.ndarray:
        """In the file's own type, which need not be a float."""
        count, strides = len(range(self.shape[0])[start:stop]), self._strides
        first = start * strides[0]
        saved_transposed = len(strides) == 2 and strides[0] < strides[1]
        if saved_transposed and 0 < count < self.shape[0]:  # these rows are spread over the whole storage
            columns = [self._view(first + column * strides[1], (count,)) for column in range(self.shape[1])]
            return np.stack(columns, axis=1)
        return self._view(first, (count, *self.shape[1:]))

    def columns(self, start: int, stop: int) -> np.ndarray:
        """Of a matrix, in the file's own type."""
        (height, width), (down, across), dtype = self.shape, self._strides, _TYPES[self.kind]
        if across != 1 or stop - start == width:
            return self.whole()[:, start:stop]
        starts = [self._start + (row * down + start) * dtype.itemsize for row in range(height)]
        return self.file.read_runs(starts, (stop - start) * dtype.itemsize).view(dtype)

    def whole(self) -> np.ndarray:
        return self._view(0, self.shape)

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        """Counted from the tensor's first."""
        return self.file.read(self._start + start, self._start + stop)

    def member(self, index: int) -> "StoredTensor":
        one = copy.copy(self)
        one.shape, one._strides = self.shape[1:], self._strides[1:]
        one._start += index * self._strides[0] * _TYPES[self.kind].itemsize
        return one

    def release(self) -> None:
        """Nothing is held between reads."""

    def _view(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        dtype, strides = _TYPES[self.kind], self._strides[: len(shape)]
        if 0 in shape:
            return np.empty(shape, dtype)
        start = self._start + first * dtype.itemsize
        content = self.file.read(start, start + elements_spanned(shape, strides) * dtype.itemsize)
        return np.ndarray(shape, dtype, content, strides=[stride * dtype.itemsize for stride in strides])


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """From a tensor's first element to its last, in its storage."""
    if 0 in shape:
        return 0
    return 1 + sum((int(size) - 1) * int(stride) for size, stride in zip(shape, strides, strict=True))
