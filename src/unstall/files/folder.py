"""The files of one checkpoint, and the one place where their text is read."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unstall.core.errors import CheckpointError
from unstall.core.sizes import format_bytes
from unstall.files.recognise import refuse_foreign

MAX_TEXT_BYTES = 2**27  # the largest tokenizer.json files are a quarter of this


class Files:
    """A local folder."""

    is_on_hub = False

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def names(self) -> set[str]:
        """Every file that the checkpoint has, downloaded or not, as far down as one subfolder."""
        found = set()
        try:
            for entry in os.scandir(self.folder):
                if entry.is_file():
                    found.add(entry.name)
                elif entry.name == "additional_chat_templates" and entry.is_dir():
                    found.update(f"{entry.name}/{inner}" for inner in os.listdir(entry))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise CheckpointError(f"Cannot list {self.folder}: {error.strerror}.") from error
        return found

    def refresh(self) -> None:
        """Move to the newest version, where the files have versions."""

    def complete(self) -> None:
        """Make `names` whole, where so far it has only the files that are downloaded."""

    def is_local(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)

    def first(self, names: Sequence[str]) -> str | None:
        """The first of these alternatives that exists."""
        present = self.names()
        return next((name for name in names if name in present), None)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        missing = [name for name in names if not self.is_local(name)]
        if missing:
            listed = ", ".join(missing if len(missing) <= 3 else [*missing[:3], "..."])
            raise CheckpointError(
                f"{self.name} is incomplete: {len(missing)} of {len(names)} files are missing "
                f"({listed}). Download or copy them again."
            )
        return [self.folder / name for name in names]

    def size(self, name: str) -> int:
        """Without downloading the file."""
        return self.fetch([name])[0].stat().st_size

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Without downloading the rest of the file."""
        with self.fetch([name])[0].open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def path(self, name: str) -> Path | None:
        return self.fetch([name])[0] if name in self.names() else None

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.path(name)
        return None if path is None else read_json(path)


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise CheckpointError(f"{path} is {format_bytes(size)}; the limit is {format_bytes(MAX_TEXT_BYTES)}.")
        content = path.read_bytes()
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_foreign(path, content[:256])
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path), object_hook=_special_float)
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise CheckpointError(f"{path} should hold a JSON object, not {type(content).__name__}.")
    return content


def _special_float(value: dict[str, Any]) -> Any:
    """How transformers 5 writes infinity and NaN."""
    return float(value["__float__"]) if len(value) == 1 and "__float__" in value else value
