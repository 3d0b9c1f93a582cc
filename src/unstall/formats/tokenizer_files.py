"""Finding a tokenizer: a checkpoint's own, or one that the user names."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from unstall.core.errors import ArgumentError, CheckpointError
from unstall.families import modernise, tokenizer_class
from unstall.files.folder import Files
from unstall.files.locate import Hub, hub_for_others
from unstall.files.recognise import refuse_foreign_file
from unstall.formats.gguf.choice import find, is_gguf
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.vocabulary import read_vocabulary
from unstall.formats.transformers.adapters import is_adapter, named_base
from unstall.formats.transformers.config import CONFIG
from unstall.load_options import LoadOptions, ModelName
from unstall.text import Tokenizer, reading
from unstall.text.settings import given_template


def checkpoint_tokenizer(files: Files | Gguf, config: Mapping[str, Any], options: LoadOptions) -> Tokenizer | None:
    """The one in `files`, unless the options name another."""
    if options.tokenizer is not None:
        hub = hub_for_others(options.hub)
        return read_tokenizer(options.tokenizer, chat_template=options.chat_template, config=config, hub=hub)
    tokenizer = _read(files, config, options.chat_template)
    if tokenizer is None and options.chat_template is not None:
        raise ArgumentError(f"{files.name} has no tokenizer to use chat_template with. Name one with tokenizer=.")
    return tokenizer


def read_tokenizer(
    source: ModelName,
    *,
    revision: str | None = None,
    chat_template: ModelName | None = None,
    config: Mapping[str, Any] | None = None,
    hub: Hub = None,
) -> Tokenizer:
    """From a hub name, a folder, a vocabulary or a GGUF file. `config` stands in where there is no config.json."""
    files, vocabulary = _find_vocabulary(source, revision, hub)
    saved = None if isinstance(files, Gguf) else files.json(CONFIG)
    tokenizer = _read(files, modernise(files.name, saved or config or {}), chat_template, vocabulary)
    if tokenizer is None:
        raise CheckpointError(f"{files.name} has no tokenizer.")
    return tokenizer


def tokenizer_folder(source: ModelName, *, revision: str | None = None, hub: Hub = None) -> Path | None:
    """A local folder with the tokenizer's files and the config, downloaded if need be. None for a GGUF file."""
    files, vocabulary = _find_vocabulary(source, revision, hub)
    if isinstance(files, Gguf):
        return None
    wanted = {vocabulary, CONFIG, *reading.COMPANION_FILES}
    if vocabulary == "vocab.json":
        wanted.add("merges.txt")
    files.fetch(sorted(name for name in files.names() if name in wanted or name.endswith(".jinja")))
    return files.folder


def _read(
    files: Files | Gguf, config: Mapping[str, Any], chat_template: ModelName | None, vocabulary: str | None = None
) -> Tokenizer | None:
    templates = None if chat_template is None else given_template(chat_template)
    if isinstance(files, Gguf):
        return read_vocabulary(files, templates)
    return reading.read_tokenizer(files, partial(tokenizer_class, config), templates, vocabulary)


def _find_vocabulary(source: ModelName, revision: str | None, hub: Hub) -> tuple[Files | Gguf, str]:
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None
    if path and os.path.isfile(path) and not is_gguf(path):
        refuse_foreign_file(path)
        return Files(str(source), path.absolute().parent), path.name
    files = find(source, [reading.VOCABULARY_FILES], revision, hub)
    if isinstance(files, Gguf):
        return files, files.file_name
    if is_adapter(files) and files.first(reading.VOCABULARY_FILES) is None:
        files = named_base(files, hub)
    if (vocabulary := files.first(reading.VOCABULARY_FILES)) is None:
        raise CheckpointError(f"{files.name} has no tokenizer: none of {', '.join(reading.VOCABULARY_FILES)} is there.")
    return files, vocabulary
