"""Weights that a back end has packed, kept on disk so that the next load has only to map them.

An entry is one file: the packed bytes, then a label of fixed size. A file never changes once it has its name, so it
may be replaced or deleted while it is mapped, and it is read-only so that no other program changes it either.
Whatever goes wrong here costs a load only time and a warning.
"""

import hashlib
import json
import mmap
import os
import re
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from pathlib import Path

import numpy as np

from unstall.core.errors import warn
from unstall.core.frozen import frozen
from unstall.core.progress import progress
from unstall.core.sizes import format_bytes, parse_bytes

FORMAT = 1
DEFAULT_LIMIT = 32 * 2**30

_LABEL_BYTES = 4096  # at the end, so that the weights start on a huge page
_OURS = re.compile(r"[0-9a-f]{32}\.unstall(\.[0-9a-f]{16}\.partial)?")
_ABANDONED_SECONDS = 600  # since a partial file last grew
_SUMMED_BYTES = 2**16
_PIECE_BYTES = 2**25  # written or summed at a time


@frozen
class CacheEntry:
    path: Path
    size: int
    used: float  # when it was last loaded or written

    @property
    def partial(self) -> bool:
        return self.path.suffix == ".partial"

    def title(self) -> str:
        """What it holds, for a person."""
        if self.partial:
            return "(being written, or abandoned)"
        try:
            with self.path.open("rb") as file:
                file.seek(-_LABEL_BYTES, os.SEEK_END)
                return str(_parse_label(file.read())["title"])
        except (OSError, ValueError, KeyError):
            return "(unreadable)"


def folder() -> Path:
    if chosen := os.environ.get("UNSTALL_CACHE", "").strip():
        return Path(os.path.expanduser(chosen))
    from platformdirs import user_cache_path

    return user_cache_path("unstall", appauthor=False)


def limit() -> int:
    text = os.environ.get("UNSTALL_CACHE_LIMIT", "").strip()
    return parse_bytes("UNSTALL_CACHE_LIMIT", text) if text else DEFAULT_LIMIT


def entries() -> list[CacheEntry]:
    """Our own files and no others, the latest used first."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder()) as listing:
        for item in listing:
            with suppress(FileNotFoundError):  # another process has just removed it
                if _OURS.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    found.append(CacheEntry(Path(item.path), item.stat().st_size, item.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def cached(key: object, title: str, size: int | None, threads: int, build: Callable[[], np.ndarray]) -> np.ndarray:
    """The bytes that `build` gives, perhaps read-only. The `repr` of `key` must change whenever they would.

    `size` is None where only `build` can tell it.
    """
    if not (bound := limit()):
        return build()
    path = folder() / f"{hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:32]}.unstall"
    trouble = None
    try:
        return _read(path, size, threads)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        trouble = f"The cached weights in {path} could not be used ({_reason(error)}), so they were packed again."
    content = build()
    try:
        _write(path, content, {"title": title[-300:], "check": _checksum(path, content, threads)}, bound)
    except OSError as error:
        trouble = (
            f"Packed weights cannot be cached in {path.parent} ({_reason(error)}), so the next load will be as slow "
            "as this one. Set UNSTALL_CACHE to another folder, or UNSTALL_CACHE_LIMIT to another size (0: no cache)."
        )
    if trouble:
        warn(trouble)
    return content


def _read(path: Path, size: int | None, threads: int) -> np.ndarray:
    # The size is checked first, as touching a mapping past the end of its file would kill the process.
    with path.open("rb") as file:
        found = os.fstat(file.fileno()).st_size
        size = max(found - _LABEL_BYTES, 1) if size is None else size
        if found != size + _LABEL_BYTES:
            raise ValueError(f"it has {found:,} bytes, not {size + _LABEL_BYTES:,}")
        memory = mmap.mmap(file.fileno(), size + _LABEL_BYTES, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    content = np.frombuffer(memory, np.uint8, size)
    if _parse_label(memory[size:]).get("check") != _checksum(path, content, threads):
        raise ValueError("its checksum is wrong")
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
        _make_room(None)
    return content


def _write(path: Path, content: np.ndarray, label: dict[str, str], bound: int) -> None:
    """Not flushed to the disk: after a power cut, the checksum finds whatever was lost."""
    import shutil

    if (size := content.size + _LABEL_BYTES) > bound:
        raise OSError(f"they take {format_bytes(size)}, and the cache's limit is {format_bytes(bound)}")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):
        path.unlink()  # a damaged one
    _make_room(bound - size)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(f"they take {format_bytes(size)}, and the disk has {format_bytes(free)} free")
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file, progress("Caching weights", content.size) as advance:
            for start in range(0, content.size, _PIECE_BYTES):
                advance(file.write(content[start : start + _PIECE_BYTES].data))
            file.write(json.dumps(label).encode().ljust(_LABEL_BYTES))
        # It is gone if the cache was cleared meanwhile, and Windows keeps an entry that another process has mapped.
        harmless = (FileNotFoundError, PermissionError) if os.name == "nt" else (FileNotFoundError,)
        with suppress(*harmless):
            if os.name != "nt":  # which guards a mapped file by itself, and would not delete a read-only one
                partial.chmod(partial.stat().st_mode & ~0o222)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _make_room(bound)  # others may have been writing too


def _make_room(bound: int | None) -> None:
    """Remove abandoned files, and the least recently used entries until the rest take at most `bound` bytes."""
    total = 0
    for entry in entries():
        if entry.partial:
            unwanted = time.time() - entry.used > _ABANDONED_SECONDS
        else:
            total += entry.size
            unwanted = bound is not None and total > bound
        if unwanted:
            with suppress(OSError):  # already gone, or in use on Windows
                entry.path.unlink()


def _checksum(path: Path, content: np.ndarray, threads: int) -> str:
    """A digest of the entry's name and of a sum for each run of bytes.

    Summing keeps up with memory, where a real digest would take ten times as long. It also brings the pages in.
    """

    def sums(start: int) -> bytes:
        piece = content[start : start + _PIECE_BYTES]
        whole = piece.size - piece.size % _SUMMED_BYTES
        runs = piece[:whole].view(np.uint64).reshape(-1, _SUMMED_BYTES // 8)
        return runs.sum(axis=1).tobytes() + piece[whole:].tobytes()

    starts = range(0, content.size, _PIECE_BYTES)
    try:
        with futures.ThreadPoolExecutor(min(threads, 8)) as pool:
            parts = list(pool.map(sums, starts))
    except RuntimeError:  # Python starts no pool once the main thread has ended, though other threads may go on
        parts = list(map(sums, starts))
    return hashlib.sha256(b"".join([path.name.encode(), *parts])).hexdigest()


def _parse_label(text: bytes) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(label := json.loads(text), dict):
            return label
    raise ValueError("its label is damaged")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
