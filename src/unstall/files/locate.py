"""From what a user typed to a checkpoint's files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unstall.core.errors import ArgumentError, CheckpointError
from unstall.files.folder import Files
from unstall.files.recognise import refuse_foreign_file

Location = str | os.PathLike[str]
Hub = Mapping[str, Any] | None  # the keys are `_HUB_ARGUMENTS`

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_PAGE = re.compile(r"^(https?://)?(huggingface\.co|hf\.co)/")
_HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download", "subfolder", "revision")


def locate(source: Location, needs: Sequence[Sequence[str]], revision: str | None = None, hub: Hub = None) -> Files:
    """`needs` lists groups of alternative files. A cached snapshot with one of each group is used with no request."""
    if not isinstance(source, str | os.PathLike) or not (typed := os.fsdecode(source)).strip():
        raise ArgumentError(f"Expected a hub name, a folder or a GGUF file, not {source!r}.")
    arguments = {key: value for key, value in (hub or {}).items() if value is not None}
    if unknown := sorted(set(arguments) - set(_HUB_ARGUMENTS)):
        raise ArgumentError(f"Unknown hub argument {unknown[0]!r}; the choices are {', '.join(_HUB_ARGUMENTS)}.")
    if not isinstance(arguments.get("subfolder", ""), str):
        raise ArgumentError(f"subfolder must be text, not {arguments['subfolder']!r}.")
    if revision is not None:
        arguments["revision"] = revision
    path = Path(os.path.expanduser(typed))
    if os.path.isdir(path):
        return Files(typed, path.absolute() / arguments.get("subfolder", ""))
    if os.path.exists(path):
        if os.path.isfile(path):
            refuse_foreign_file(path)
        raise CheckpointError(f"{typed} is a single file. Give the folder that holds it: {path.absolute().parent}")
    name = _HUB_PAGE.sub("", typed.strip()).rstrip("/")
    if not _HUB_NAME.fullmatch(name):
        raise CheckpointError(f"There is no folder {typed!r}, and it is not a hub name such as 'owner/model'.")
    from unstall.files.hub import HubFiles

    return HubFiles(name, needs, **arguments)


def hub_for_others(hub: Hub) -> Hub:
    """For an adapter, a base model or a tokenizer, to which the model's revision and subfolder do not apply."""
    return {key: value for key, value in (hub or {}).items() if key not in ("revision", "subfolder")}
