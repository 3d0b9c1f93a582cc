"""From what a user typed to one GGUF model: a file, a folder's or repository's only one, or `owner/repo:Q4_K_M`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unstall.core.errors import ArgumentError, CheckpointError
from unstall.files.folder import Files
from unstall.files.locate import Location, locate
from unstall.files.recognise import first_bytes
from unstall.formats.gguf.header import MAGICS
from unstall.formats.gguf.parts import Gguf

MAX_PARTS = 1024

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_NOT_MODELS = re.compile(r"(^|[-_./])mmproj|imatrix\.gguf$|(^|/)\.", re.IGNORECASE)
_TYPE = re.compile(r"(?<=[-._/])((UD-)?[IT]?Q\d(_\w+)?|B?FP?(16|32))(?=[-./])", re.IGNORECASE)
_HUB_FILE = re.compile(
    r"(?:(?:https?://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)/(?:(?:blob|resolve)/([^/]+)/)?(.+\.gguf)(?:\?.*)?",
    re.IGNORECASE | re.ASCII,
)


def find(
    source: Location,
    needs: Sequence[Sequence[str]],
    revision: str | None = None,
    hub: Mapping[str, Any] | None = None,
    or_else: Sequence[str] = (),
) -> Files | Gguf:
    """`locate`, with GGUF. A folder's GGUF file is taken only where nothing meets the first of `needs`.

    A cached snapshot with one of the files `or_else` needs no others.
    """
    typed = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    path = Path(os.path.expanduser(typed))
    if os.path.isfile(path):
        if is_gguf(path):
            return _open(typed, Files(typed, path.absolute().parent), path.name)
    elif not os.path.isdir(path):
        place, _, wanted = typed.strip().rpartition(":")
        if len(place) > 1 and wanted and not wanted.startswith("//"):  # neither a drive nor an address
            return _choose(typed, locate(place, [], revision, hub), wanted.strip())
        if (address := _HUB_FILE.fullmatch(typed.strip())) and not os.path.isdir(path.parts[0]):
            return _choose(typed, locate(address[1], [], revision or address[2], hub), address[3])
        if path.suffix.lower() == ".gguf":
            raise CheckpointError(f"There is no file {typed!r}. For one on the hub, write owner/repository:file.gguf.")
    files = locate(source, [(*group, *or_else) for group in needs], revision, hub)
    if files.first(needs[0]) is None and _models(files):
        return _choose(typed, files, None)
    return files


def is_gguf(file: Path) -> bool:
    return file.suffix.lower() == ".gguf" or first_bytes(file)[:4] in MAGICS


def _choose(typed: str, files: Files, wanted: str | None) -> Gguf:
    downloaded = [model for model in _models(files) if all(map(files.is_local, _parts(model)))]
    if wanted and len(found := _matching(downloaded, wanted, loosely=False)) == 1:
        return _open(typed, files, found[0])
    files.refresh()
    models = _models(files)
    if not models:
        raise CheckpointError(f"{files.name} has no GGUF files. Leave out ':{wanted}', and use quantize= instead.")
    if len(found := _matching(models, wanted)) != 1:
        choices = [_shortest_name(model, models) for model in (found or models)[:60]]
        trouble = f"has {len(found)} GGUF models" if found else "has no GGUF model"
        example = next((choice for choice in choices if choice.upper() == "Q4_K_M"), choices[0])
        raise ArgumentError(
            f"{files.name} {trouble}{f' that {wanted!r} names' if wanted else ''}. "
            f"Choose one, as in {files.name}:{example}. The choices are {', '.join(choices)}."
        )
    return _open(typed, files, found[0])


def _open(typed: str, files: Files, name: str) -> Gguf:
    parts = _parts(name)
    if missing := [part for part in parts if not files.is_local(part) and part not in files.names()]:
        raise CheckpointError(
            f"{typed} is split into {len(parts)} files, and {len(missing)} of them cannot be found, such as "
            f"{missing[0]}. Download or copy them into the same folder."
        )
    return Gguf(typed, files, parts)


def _models(files: Files) -> list[str]:
    """Each by the name of its first part. Repositories often keep a split model in a folder of its own."""
    below = {path.relative_to(files.folder).as_posix() for path in files.folder.glob("*/*.gguf")}
    names = [name for name in files.names() | below if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name)]
    return sorted({_parts(name)[0] for name in names})


def _parts(name: str) -> list[str]:
    if (split := _PART.fullmatch(name)) is None or not 1 <= int(split[3]) <= MAX_PARTS:
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)]


def _matching(models: list[str], wanted: str | None, loosely: bool = True) -> list[str]:
    """By a file's name, or else by a word of it. Q6_K is no word of Q6_K_L, and only loosely one of UD-Q6_K."""
    if wanted is None:
        return models
    word = rf"{re.escape(wanted)}($|[-./])"
    patterns = [f"^{re.escape(_parts(wanted)[0])}$", rf"(^|[-._/])(?<!UD-){word}"]
    if loosely:
        patterns.append(f"UD-{word}")
    found = ([model for model in models if re.search(pattern, model, re.IGNORECASE)] for pattern in patterns)
    return next(filter(None, found), [])


def _shortest_name(model: str, models: list[str]) -> str:
    words = [match[1] for match in _TYPE.finditer(f"/{model}")]
    return next((word for word in reversed(words) if _matching(models, word) == [model]), model)
