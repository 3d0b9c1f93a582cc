"""Tensors read straight from a memory-mapped file."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.files.recognise import USE_ORIGINAL, refuse_foreign

FLOATS = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F64": np.dtype("<f8"),
}
_FAULT_SPAN = 2**21  # the kernel may map this much around a page that was touched


class MappedFile:
    def __init__(self, path: Path, magics: Sequence[bytes] = ()) -> None:
        """A file that begins with one of `magics` is what the caller expects."""
        self.path = path
        try:
            with path.open("rb") as file:
                self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:
            raise self.damaged("it is empty") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
        if self.memory[:4] not in magics:
            refuse_foreign(path, self.memory[:256])

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged: {reason}. Delete it and download it again.")

    def release(self, start: int, stop: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims a mapping by itself when memory is short
            start = max(0, start - _FAULT_SPAN) // mmap.PAGESIZE * mmap.PAGESIZE
            self.memory.madvise(mmap.MADV_DONTNEED, start, min(stop + _FAULT_SPAN, len(self.memory)) - start)


class MappedTensor:
    """`kind` is a safetensors type name, and `strides` counts elements. The bounds are checked here, once."""

    def __init__(
        self,
        file: MappedFile,
        name: str,
        kind: str,
        shape: Sequence[int],
        span: tuple[int, int],
        strides: Sequence[int] | None = None,
    ) -> None:
        if len(shape) > 8 or not all(type(n) is int and n >= 0 for n in (*shape, *span, *(strides or ()))):
            raise file.damaged(f"the shape or offsets of {name!r} are not counts")
        if span[1] > len(file.memory):
            raise file.damaged(f"it has {len(file.memory):,} bytes, and {name!r} ends at byte {span[1]:,}")
        self.file, self.name, self.kind, self.shape, self._span = file, name, kind, tuple(shape), span
        self._array: np.ndarray | None = None
        if (dtype := FLOATS.get(kind)) is not None:
            if strides is None and math.prod(shape) * dtype.itemsize != span[1] - span[0]:
                raise file.damaged(f"the size of {name!r} does not match its shape")
            steps = None if strides is None else [stride * dtype.itemsize for stride in strides]
            try:
                window = np.frombuffer(file.memory, np.uint8, span[1] - span[0], span[0])
                self._array = np.ndarray(self.shape, dtype, window, strides=steps)
            except (ValueError, TypeError, OverflowError):
                raise file.damaged(f"{name!r} lies outside its storage") from None

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._array is None:
            what = "FP8" if self.kind.startswith("F8") else self.kind
            raise UnsupportedError(f"{self.name!r} in {self.file.path} is quantised ({what}). {USE_ORIGINAL}")
        rows = self._array[start:stop]
        return np.require(rows, np.float32 if self.kind == "F64" else None, ["C", "A"])

    def release(self) -> None:
        self.file.release(*self._span)
