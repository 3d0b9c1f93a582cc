"""One model's GGUF file, or the parts that it is split into, on the disk or still on the hub."""

from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from unstall.core.errors import CheckpointError
from unstall.files.folder import Files
from unstall.files.tensor_file import TensorFile
from unstall.formats.gguf.header import MAGICS, Extent, Header, damaged, read_header


class Gguf:
    """Reads the headers at once. Of a file that is not downloaded yet, nothing else is fetched."""

    def __init__(self, name: str, files: Files, parts: Sequence[str]) -> None:
        self.name, self.files, self.parts = name, files, parts
        self._opened: dict[str, TensorFile] = {}
        self._sizes: dict[str, int] = {}
        self._homes: dict[str, str] = {}
        self.tensors: dict[str, Extent] = {}
        headers = [self._add(part) for part in parts]
        self.settings, self.magic = headers[0].settings, headers[0].magic
        for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
            number, count = header.settings.get("split.no", 0), header.settings.get("split.count") or 1
            if (number, count) != (index, len(parts)):
                raise CheckpointError(
                    f"{self._title(part)} is a part of a split model, but not the part that its name says. Keep all "
                    f"{count!r:.20} parts in one folder, under their own names, such as model-00001-of-00002.gguf."
                )
        if self.settings.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise damaged(name, "its parts do not hold the tensors that the first one counts")

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.parts[0]).name

    @property
    def is_open(self) -> bool:
        """Whether every part is downloaded and opened."""
        return len(self._opened) == len(self.parts)

    def versions(self) -> list[tuple[object, ...]]:
        return [self._opened[part].version for part in self.parts]

    def floats(self, tensor: str, count: int) -> list[float]:
        """A short vector, wherever the file is."""
        extent = self.tensors[tensor]
        if extent.shape != (count,) or extent.kind.block_values > 1 or extent.kind.encoding is None:
            raise CheckpointError(
                f"In {self.name}, {tensor} is not a list of {count} floats. Convert or download it again."
            )
        content = self._read(self._homes[tensor], extent.start, extent.stop)
        return extent.kind.decode(np.frombuffer(content, np.uint8)[None])[0].astype(np.float32).tolist()

    def download(self) -> None:
        self.files.fetch(self.parts)
        for part in self.parts:
            if (size := self._open(part).size) != self._sizes[part]:
                raise damaged(self._title(part), f"it has {size:,} bytes, not {self._sizes[part]:,}")

    def file_of(self, tensor: str) -> TensorFile:
        """After `download`."""
        return self._opened[self._homes[tensor]]

    def _add(self, part: str) -> Header:
        local = self.files.is_local(part)
        self._sizes[part] = self._open(part).size if local else self.files.size(part)
        header = read_header(self._title(part), self._sizes[part], partial(self._read, part))
        if repeated := header.tensors.keys() & self.tensors.keys():
            raise damaged(self.name, f"two of its parts hold {min(repeated)!r:.80}")
        self.tensors.update(header.tensors)
        self._homes.update(dict.fromkeys(header.tensors, part))
        return header

    def _open(self, part: str) -> TensorFile:
        if part not in self._opened:
            self._opened[part] = TensorFile(self.files.folder / part, MAGICS)
        return self._opened[part]

    def _read(self, part: str, start: int, stop: int) -> bytes:
        if (file := self._opened.get(part)) is None:
            return self.files.read_range(part, start, stop)
        return file.read_bytes(start, stop)

    def _title(self, part: str) -> str:
        return str(self.files.folder / part) if part in self._opened else f"{part} of {self.files.name}"
