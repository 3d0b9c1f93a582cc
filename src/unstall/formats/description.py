"""Everything that can be known about a model before its weights are read, and the way to read them."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, get_args

import numpy as np

from unstall.core import checks
from unstall.core.errors import ArgumentError, CheckpointError, UnsupportedError, warn
from unstall.families import architecture_of, tokenizer_class
from unstall.families.binding import bind, fit, stored_embedding
from unstall.families.config import MAX_CONTEXT
from unstall.families.generation import resolve_generation
from unstall.families.layout import Architecture
from unstall.families.legacy import modernise
from unstall.files.folder import Files
from unstall.files.locate import Location, locate
from unstall.files.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Lora, check_settings
from unstall.files.recognise import USE_ORIGINAL, refuse_foreign_file
from unstall.files.shards import WEIGHT_FILES, open_shards, shard_names, versions
from unstall.files.tensor_file import FileChanged
from unstall.formats.gguf import layout
from unstall.formats.gguf.choice import find, is_gguf
from unstall.formats.gguf.config import config_of, warn_if_relu, with_activation
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.statistics import neuron_counts, statistics_files
from unstall.formats.gguf.vocabulary import read_vocabulary, sampling_settings, token_settings
from unstall.formats.gguf.weights import GgufWeights
from unstall.ir.encodings import Encoding, FloatName
from unstall.ir.spec import Activation, ModelSpec
from unstall.ir.weights import Source, Weights
from unstall.text import Tokenizer, reading
from unstall.text.settings import given_template

Hub = Mapping[str, Any] | None  # token, cache_dir, local_files_only, force_download, subfolder, revision

_Arguments = ParamSpec("_Arguments")
_CONFIG = "config.json"
_FLOAT_NAMES: dict[str, FloatName] = {"float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
_QUANTISER_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}  # from before configs said so


@dataclass(frozen=True)
class Description:
    name: str
    spec: ModelSpec
    stored_dtype: FloatName
    open_weights: Callable[[], Weights]  # downloads them if need be, and checks their shapes
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)  # in today's transformers keys
    # Changes whenever the weights would. None for weights that have no files, or are not yet downloaded.
    identity: Callable[[], str | None] = lambda: None
    longest_context: int = 0  # what `context=` may ask for, where rotary scaling reaches past the spec's
    # While the weights are not at hand: fetches them and describes again, as they can settle the head and the dtype.
    download: Callable[[], "Description"] | None = None
    stored: Mapping[str, Encoding] = field(default_factory=dict)  # as in `BackendSettings`
    # For each layer, how often each neuron of its MLP fired. None where the checkpoint comes with no statistics.
    neuron_counts: Callable[[], Sequence[np.ndarray] | None] = lambda: None
    # Describes it anew, and can be pickled for another process. None for a model that has no files.
    again: Callable[[], "Description"] | None = None


def _repeatable(describing: Callable[_Arguments, Description]) -> Callable[_Arguments, Description]:
    @wraps(describing)
    def remembered(*given: _Arguments.args, **keywords: _Arguments.kwargs) -> Description:
        return replace(describing(*given, **keywords), again=partial(remembered, *given, **keywords))

    return remembered


@_repeatable
def describe(
    source: Location,
    *,
    context: int | None = None,
    revision: str | None = None,
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    adapter: Location | None = None,
    activation: str | None = None,
    config: Mapping[str, Any] | None = None,
    hub: Hub = None,
) -> Description:
    """Downloads none of the model's weights. An adapter's are fetched, because they can change the spec."""
    needs = [WEIGHT_FILES, *[(_CONFIG,)] * (config is None), *[reading.VOCABULARY_FILES] * (tokenizer is None)]
    activation = None if activation is None else checks.choice("activation", activation, get_args(Activation))
    files = find(source, needs, revision, hub)
    elsewhere = {key: value for key, value in (hub or {}).items() if key not in ("revision", "subfolder")}
    templates = None if chat_template is None else given_template(chat_template)

    def read_text(values: Mapping[str, Any]) -> Tokenizer | None:
        if tokenizer is not None:
            return read_tokenizer(tokenizer, chat_template=chat_template, config=values, hub=elsewhere)
        if isinstance(files, Gguf):
            text = read_vocabulary(files, templates)
        else:
            text = reading.read_tokenizer(files, partial(tokenizer_class, values), templates)
        if text is None and templates:
            raise ArgumentError(f"{files.name} has no tokenizer to use chat_template with. Name one with tokenizer=.")
        return text

    if isinstance(files, Gguf):
        if adapter is not None:
            raise UnsupportedError(
                f"adapter= cannot be merged into a GGUF file, whose weights are already rounded. {USE_ORIGINAL}"
            )
        return _describe_gguf(files, context, activation, config, read_text)
    if activation is not None:
        raise ArgumentError(f"activation is for GGUF files, which name none. The config of {files.name} names its own.")
    raw = _saved_config(files) if config is None else config
    values = _modernised(files.name, raw)
    architecture = architecture_of(files.name, values, context)
    for name, method in _QUANTISER_FILES.items():
        if name in files.names():
            raise UnsupportedError(
                f"{files.name} is quantised with {method}, which unstall cannot read. {USE_ORIGINAL}"
            )

    lora, lora_versions = (None, []) if adapter is None else _read_adapter(adapter, elsewhere)
    text = read_text(values)
    if not templates and (files.json(_CONFIG) or raw).get("custom_pipelines"):  # a given config has lost that key
        warn(
            f"{files.name} wraps its prompts in pipeline code of its own, which was not run. "
            "Write prompts in the form that its model card shows, or give that form as chat_template=."
        )

    vocabulary = fit(architecture, {}, lora).spec.vocabulary
    generation = files.json("generation_config.json")
    repaired, settings, ends = resolve_generation(files.name, values, generation, text, vocabulary)
    longest = architecture_of(files.name, values, MAX_CONTEXT).spec.context

    def described(tensors: Mapping[str, Any]) -> Description:
        def identity() -> str | None:
            return _identity([*versions(tensors), *lora_versions], values) if tensors else None

        bare = _with_tensors(files.name, repaired, architecture, tensors, lora)
        return replace(
            bare, tokenizer=text, end_tokens=ends, generation=settings, identity=identity, longest_context=longest
        )

    def download() -> Description:
        return described(open_shards(files.fetch(shard_names(files))))

    try:
        if paths := _local_shards(files):
            return described(open_shards(paths))
    except FileChanged:
        raise
    except CheckpointError:
        pass  # the config alone is enough here; `download` says what is amiss
    return replace(described({}), download=download, open_weights=lambda: download().open_weights())


def _describe_gguf(
    model: Gguf,
    context: int | None,
    activation: str | None,
    config: Mapping[str, Any] | None,
    read_text: Callable[[Mapping[str, Any]], Tokenizer | None],
) -> Description:
    values = _gguf_config(model) if config is None else _modernised(model.name, config)
    values = with_activation(model, values, activation) if activation else values
    spec = layout.fit(model, architecture_of(model.name, values, context).spec)
    weights = GgufWeights(model, layout.lay_out(model, spec))
    if activation is None:
        warn_if_relu(model, spec)
    text = read_text(values)
    generation = {**{key: values.get(key) for key in token_settings(model)}, **sampling_settings(model)}
    repaired, settings, ends = resolve_generation(model.name, values, generation, text, spec.vocabulary)
    description = Description(
        model.name,
        spec,
        weights.float_name(),
        weights.open,
        tokenizer=text,
        end_tokens=ends,
        generation=settings,
        config={"dtype": weights.float_name(), **repaired},
        identity=lambda: _identity(model.versions(), values) if model.is_open else None,
        longest_context=architecture_of(model.name, values, MAX_CONTEXT).spec.context,
        stored=weights.stored,
        neuron_counts=cache(partial(neuron_counts, model, spec)),
    )

    def download() -> Description:
        # The statistics come first, because a cached model is the sign that the files beside it are cached too.
        model.files.fetch(list(statistics_files(model).values()))
        model.download()
        return description

    return description if model.is_open else replace(description, download=download)


def describe_loaded(
    name: str, config: Mapping[str, Any], tensors: Mapping[str, Source], *, context: int | None = None
) -> Description:
    """A model that is already in memory. `tensors` has its state dict's names."""
    values = _modernised(name, config)
    return _with_tensors(name, values, architecture_of(name, values, context), tensors, None)


def read_config(source: Location, *, revision: str | None = None, hub: Hub = None) -> dict[str, Any]:
    """In today's transformers keys, whether or not the family is supported. Token ids stay as the file has them."""
    files = find(source, [(_CONFIG,)], revision, hub)
    return _gguf_config(files) if isinstance(files, Gguf) else _modernised(files.name, _saved_config(files))


def read_tokenizer(
    source: Location,
    *,
    revision: str | None = None,
    chat_template: Location | None = None,
    config: Mapping[str, Any] | None = None,
    hub: Hub = None,
) -> Tokenizer:
    """From a hub name, a folder, a vocabulary or a GGUF file. `config` stands in where there is no config.json."""
    files, vocabulary = _tokenizer_files(source, revision, hub)
    templates = None if chat_template is None else given_template(chat_template)
    if isinstance(files, Gguf):
        tokenizer = read_vocabulary(files, templates)
    else:
        values = _modernised(files.name, files.json(_CONFIG) or config or {})
        tokenizer = reading.read_tokenizer(files, partial(tokenizer_class, values), templates, vocabulary)
    if tokenizer is None:
        raise CheckpointError(f"{files.name} has no tokenizer.")
    return tokenizer


def tokenizer_folder(source: Location, *, revision: str | None = None, hub: Hub = None) -> Path | None:
    """A local folder with the tokenizer's files and the config, downloaded if need be. None for a GGUF file."""
    files, vocabulary = _tokenizer_files(source, revision, hub)
    if isinstance(files, Gguf):
        return None
    wanted = {vocabulary, _CONFIG, *reading.COMPANION_FILES, *["merges.txt"] * (vocabulary == "vocab.json")}
    files.fetch(sorted(name for name in files.names() if name in wanted or name.endswith(".jinja")))
    return files.folder


def _with_tensors(
    name: str, values: Mapping[str, Any], architecture: Architecture, tensors: Mapping[str, Source], lora: Lora | None
) -> Description:
    fitted = fit(architecture, tensors, lora)
    dtype = _FLOAT_NAMES.get(str(values.get("dtype")))
    if dtype is None and (table := stored_embedding(fitted, tensors)) and table.shape:
        dtype = _FLOAT_NAMES.get(table.read(0, 0).dtype.name)
    open_weights = partial(bind, name, fitted, tensors, architecture.spec.head.tied, lora)
    return Description(name, fitted.spec, dtype or "float32", open_weights, config=values)


def _gguf_config(model: Gguf) -> dict[str, Any]:
    return {**config_of(model), **token_settings(model)}


def _identity(opened: Sequence[object], values: Mapping[str, Any]) -> str:
    import hashlib

    facts = [repr(opened), json.dumps(values, sort_keys=True, default=str)]
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def _modernised(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise ArgumentError(f"config must be a mapping, not {type(config).__name__}.")
    try:
        return modernise(config)
    except RecursionError:
        raise CheckpointError(f"The config of {name} is nested too deeply to be a model's.") from None


def _saved_config(files: Files) -> dict[str, Any]:
    if (config := files.json(_CONFIG)) is not None:
        return config
    names = sorted(files.names())
    if (settings := files.json(ADAPTER_CONFIG)) is not None:
        base = settings.get("base_model_name_or_path") or "its base model"
        raise CheckpointError(f"{files.name} is an adapter, not a model. Load {base} with adapter={files.name!r}.")
    if "params.json" in names:
        raise CheckpointError(
            f"{files.name} is in its publisher's own format (params.json), not transformers'. "
            "Load the model's transformers version, whose name often ends in -hf."
        )
    for name in names:
        if name.endswith(".bin") and files.is_local(name):
            refuse_foreign_file(files.folder / name)
    raise CheckpointError(f"{files.name} has no config.json. Give the folder or hub name of a transformers checkpoint.")


def _local_shards(files: Files) -> list[Path] | None:
    """None unless they are all here."""
    if not any(map(files.is_local, WEIGHT_FILES)):
        return None
    names = shard_names(files)
    return files.fetch(names) if all(map(files.is_local, names)) else None


def _tokenizer_files(source: Location, revision: str | None, hub: Hub) -> tuple[Files | Gguf, str]:
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None
    if path and os.path.isfile(path) and not is_gguf(path):
        refuse_foreign_file(path)
        return Files(str(source), path.absolute().parent), path.name
    files = find(source, [reading.VOCABULARY_FILES], revision, hub)
    if isinstance(files, Gguf):
        return files, files.file_name
    if (vocabulary := files.first(reading.VOCABULARY_FILES)) is None:
        raise CheckpointError(f"{files.name} has no tokenizer: none of {', '.join(reading.VOCABULARY_FILES)} is there.")
    return files, vocabulary


def _read_adapter(source: Location, hub: Hub) -> tuple[Lora, list[object]]:
    files = locate(source, [(ADAPTER_CONFIG,), ADAPTER_WEIGHTS], hub=hub)
    settings, weights = files.json(ADAPTER_CONFIG), files.first(ADAPTER_WEIGHTS)
    if settings is not None:
        check_settings(files.name, settings)
    if settings is None or weights is None:
        raise CheckpointError(
            f"{files.name} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {' or '.join(ADAPTER_WEIGHTS)}."
        )
    tensors = open_shards(files.fetch([weights]))
    return Lora(files.name, settings, tensors), [*versions(tensors), settings]
