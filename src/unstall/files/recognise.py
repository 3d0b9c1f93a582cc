"""Files that are not what the user thinks, known by their first bytes."""

from pathlib import Path
from typing import NoReturn

from unstall.core.errors import CheckpointError, UnsupportedError

USE_ORIGINAL = "Load the model's original repository, with quantize='int4' or 'int8' to make it small."


def refuse_quantised(subject: str, method: str) -> NoReturn:
    raise UnsupportedError(f"{subject} is quantised with {method}, which unstall cannot read. {USE_ORIGINAL}")


def refuse_foreign(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder, "
            "or load the model by its hub name."
        )
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise CheckpointError(f"{path} is a web page, not the file itself. Download it again by its download link.")
    if head[:4] in (b"tjgg", b"lmgg", b"fmgg", b"algg"):
        raise UnsupportedError(f"{path} is in llama.cpp's old GGML format, which unstall cannot read. {USE_ORIGINAL}")
    if head[:4] in (b"GGUF", b"PWRI"):
        raise CheckpointError(f"{path} is a GGUF file, whatever its name says. Load it as a model, by its own path.")


def refuse_foreign_file(path: Path) -> None:
    refuse_foreign(path, first_bytes(path))


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
