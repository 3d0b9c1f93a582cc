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
        content = np.empty(max(0, min(stop, self.size) - start), np.uint8)
        filled = 0
        try:
            while filled < content.size and (count := self._read_into(content[filled:].data, start + filled)):
                filled += count
            # A write marks the file before it changes a byte, so no mark after the read means that none came before.
            changed = filled < content.size or self._was_written()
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
        if kind in FLOATS or self.holds_bytes:
            needed = elements_spanned(self.shape, self._strides) * (1 if self.holds_bytes else FLOATS[kind].itemsize)
            if needed != stop - start:
                raise file.damaged(f"the size of {name!r} does not match its shape")

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.kind not in FLOATS:
            refuse_quantised(f"{self.name!r} in {self.file.path}", "FP8" if self.kind.startswith("F8") else self.kind)
        count, strides = len(range(self.shape[0])[start:stop]), self._strides
        first = start * strides[0]
        saved_transposed = len(strides) == 2 and strides[0] < strides[1]
        if saved_transposed and 0 < count < self.shape[0]:  # these rows are spread over the whole storage
            columns = [self._view(first + column * strides[1], (count,)) for column in range(self.shape[1])]
            rows = np.stack(columns, axis=1)
        else:
            rows = self._view(first, (count, *self.shape[1:]))
        return np.require(rows, np.float32 if self.kind == "F64" else None, ["C", "A"])

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        """Counted from the tensor's first."""
        return self.file.read(self._start + start, self._start + stop)

    def member(self, index: int) -> "StoredTensor":
        one = copy.copy(self)
        one.shape, one._strides = self.shape[1:], self._strides[1:]
        one._start += index * self._strides[0] * FLOATS[self.kind].itemsize
        return one

    def release(self) -> None:
        """Nothing is held between reads."""

    def _view(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        dtype, strides = FLOATS[self.kind], self._strides[: len(shape)]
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
