"""The header of one GGUF file: its settings, and where each tensor lies. Every count and offset is checked here.

The `gguf` package has a reader, but it takes seconds over a vocabulary, believes any count, needs the whole file at
hand and rejects PowerInfer's magic.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.core.sizes import format_bytes
from unstall.formats.gguf.kinds import Kind, kind_numbered

MAGICS = (b"GGUF", b"PWRI")
# Each is several times what any model needs.
MAX_HEADER_BYTES = 2**26
MAX_ENTRIES = 2**16  # settings; also tensors
MAX_LIST_ITEMS = 2**21  # in all lists together

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 2**16

Fetch = Callable[[int, int], bytes]  # the file's bytes from one offset to another


@frozen
class Extent:
    """One tensor's place in its file."""

    kind: Kind
    shape: tuple[int, ...]  # rows first, the reverse of the file's order
    start: int
    stop: int


@frozen
class Header:
    magic: bytes
    settings: dict[str, Any]
    tensors: dict[str, Extent]


def damaged(name: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{name} is truncated or damaged: {reason}. Delete it and download it again.")


def read_header(name: str, size: int, fetch: Fetch) -> Header:
    cursor = _Cursor(name, size, fetch)
    magic = cursor.take(4)
    if magic not in MAGICS:
        raise CheckpointError(f"{name} is not a GGUF file: it begins with {magic!r}. Download it again.")
    if (version := cursor.number("I")) not in (2, 3):
        what = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise UnsupportedError(f"{name} is a GGUF file {what}; unstall reads little-endian versions 2 and 3.")
    tensor_count, setting_count = cursor.number("Q"), cursor.number("Q")
    if max(tensor_count, setting_count) > MAX_ENTRIES:
        raise damaged(name, f"it claims {tensor_count:,} tensors and {setting_count:,} settings")
    settings: dict[str, Any] = {}
    for _ in range(setting_count):
        key = cursor.text()
        if key in settings:
            raise damaged(name, f"it sets {key!r:.80} twice")
        settings[key] = cursor.value(cursor.number("I"))
    listed = [cursor.tensor() for _ in range(tensor_count)]
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(name, f"its alignment, {alignment!r:.80}, is not a power of two")
    base = end = cursor.position + -cursor.position % alignment
    tensors: dict[str, Extent] = {}
    for offset, key, number, shape in sorted(listed):
        kind = kind_numbered(number)
        if kind is None:
            raise UnsupportedError(
                f"In {name}, {key!r:.80} has type {number}, which the gguf package does not know. "
                "Upgrade that package, or choose another of the model's files, such as Q4_K_M."
            )
        if shape[-1] % kind.block_values:
            raise damaged(name, f"the rows of {key!r:.80} are not whole {kind.name} blocks")
        if key in tensors or offset % alignment or base + offset < end:
            raise damaged(name, f"{key!r:.80} is listed twice, misaligned or on top of another tensor")
        end = base + offset + kind.row_bytes(math.prod(shape))
        if end > size:
            raise damaged(name, f"it has {size:,} bytes, and {key!r:.80} ends at byte {end:,}")
        tensors[key] = Extent(kind, shape, base + offset, end)
    return Header(magic, settings, tensors)


class _Cursor:
    """Fetches the file's first bytes as they are needed, as nothing says how long a header is."""

    def __init__(self, name: str, size: int, fetch: Fetch) -> None:
        self._name, self._size, self._fetch = name, size, fetch
        self._bytes = b""
        self._items_left = MAX_LIST_ITEMS
        self.position = 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        self._reach(self.position)
        return self._bytes[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _TEXT:
            return self.text()
        if kind != _LIST:
            code = self._code(kind)
            # The shortest decimal that fits, so that a temperature saved as 0.6 is 0.6 again.
            return float(str(np.float32(self.number(code)))) if code == "f" else self.number(code)
        kind, count = self.number("I"), self.number("Q")
        self._items_left -= count
        if self._items_left < 0:
            raise damaged(self._name, f"it claims a list of {count:,} items")
        if kind == _TEXT:
            return self._texts(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> tuple[int, str, int, tuple[int, ...]]:
        """Its offset, name, type and shape."""
        key, rank = self.text(), self.number("I")
        if not 1 <= rank <= 4:
            raise damaged(self._name, f"{key!r:.80} claims {rank:,} dimensions")
        shape = tuple([self.number("Q") for _ in range(rank)][::-1])
        kind = self.number("I")
        return self.number("Q"), key, kind, shape

    def _texts(self, count: int) -> list[str]:
        """`text` many times over. A vocabulary has up to a million, so this loop calls as little as it can."""
        texts: list[str] = []
        self._reach(self.position + 8 * count)
        content, have, stop, length_at = self._bytes, len(self._bytes), self.position, _LENGTH.unpack_from
        for _ in range(count):
            start = stop + 8
            if start > have or (stop := start + length_at(content, stop)[0]) > have:
                self.position = start - 8
                texts.append(self.text())
                content, have, stop = self._bytes, len(self._bytes), self.position
            else:
                texts.append(content[start:stop].decode("utf-8", "replace"))
        self.position = stop
        return texts

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._name, f"a setting has the unknown type {kind:,}")
        return _NUMBERS[kind]

    def _reach(self, end: int) -> None:
        if end <= (have := len(self._bytes)):
            return
        if end > self._size:
            raise damaged(self._name, f"it has {self._size:,} bytes, and its header goes on past them")
        if end > MAX_HEADER_BYTES:
            raise damaged(self._name, f"it claims a header of over {format_bytes(MAX_HEADER_BYTES)}")
        self._bytes += self._fetch(have, min(max(end, 2 * have, _FIRST_READ), self._size, MAX_HEADER_BYTES))
