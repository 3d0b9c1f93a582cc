"""All that `from_pretrained` settles before a weight is read."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from unstall.backends.devices import allowed_devices
from unstall.backends.opening import backend_settings
from unstall.backends.traits import NATIVE
from unstall.core import checks
from unstall.core.errors import CapacityError
from unstall.core.frozen import frozen
from unstall.core.sizes import format_bytes
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.opening import open_checkpoint, read_config
from unstall.hf.adapters import DEFAULT_NAME
from unstall.hf.configs import make_config, take_overrides, with_scaling
from unstall.hf.keywords import (
    BITSANDBYTES_FLAGS,
    DESCRIBING,
    cannot_quantise,
    take,
    take_hub,
    take_reading_config,
    take_running,
    take_source,
)
from unstall.hf.rejections import checked_by_transformers, rejection
from unstall.hf.versions import PreTrainedConfig
from unstall.ir.encodings import Quantize
from unstall.load_options import LoadOptions
from unstall.passes.lower import lower


@frozen
class Pretrained:
    name: str
    checkpoint: Checkpoint
    options: LoadOptions
    config: Any
    generation_config: GenerationConfig
    mapped: bool  # transformers would have made a device map
    adapter_name: str | None  # of the adapter that is merged in, if there is one


def read_pretrained(source: Any, keywords: dict[str, Any]) -> Pretrained:
    source = take_source(source, keywords)
    mapped = keywords.get("device_map") is not None
    hub, describing = take_hub(keywords), take(keywords, DESCRIBING)
    adapter_name = keywords.pop("adapter_name", None) or DEFAULT_NAME
    method = take_reading_config(keywords)
    running, limit = take_running(keywords)
    options = LoadOptions.checked(**running, **describing, hub=hub)
    allowed_devices(options)  # a wrong device should cost no download
    generation = keywords.pop("generation_config", None)
    if not isinstance(generation, GenerationConfig | None):
        raise checks.refuse("generation_config", generation, "a GenerationConfig")
    values = _given_config(keywords.pop("config", None), source, hub)
    settings = {name: keywords[name] for name in keywords if name in vars(GenerationConfig())}
    if keywords:
        values = values or read_config(source, hub=hub)
        values = {**values, **take_overrides(keywords, values)}
    if unknown := sorted(keywords.keys() - settings.keys()):
        raise rejection(TypeError, f"from_pretrained got an unexpected keyword argument {unknown[0]!r}.")

    checkpoint = open_checkpoint(source, replace(options, config=values))
    if method and not (checkpoint.stored or checkpoint.config.get("quantization_config")):
        raise cannot_quantise(method)
    if limit is not None:
        _check_limit(checkpoint, options, limit)
    with checked_by_transformers():
        generation = copy.deepcopy(generation) or GenerationConfig(**{**checkpoint.generation, **settings})
    config = make_config({**checkpoint.config, "vocab_size": checkpoint.spec.vocabulary}, str(source))
    return Pretrained(
        str(source),
        checkpoint,
        options,
        config,
        generation,
        mapped or options.quantize in BITSANDBYTES_FLAGS,
        adapter_name if checkpoint.adapter else None,
    )


def _given_config(config: Any, source: Any, hub: dict[str, Any]) -> Mapping[str, Any] | None:
    if isinstance(config, PreTrainedConfig):
        values = {**config.to_dict(), "model_type": config.model_type}  # the generic class writes an empty one
        rope = values.get("rope_parameters") or {}
        # Assigning `config.rope_scaling`, as model cards do, replaces the base along with the scaling.
        if "rope_parameters" in values and not (rope.get("rope_theta") or rope.get("full_attention")):
            values |= with_scaling(read_config(source, hub=hub), rope)
        return values
    if config is None or isinstance(config, Mapping):
        return config
    if isinstance(config, str) or hasattr(config, "__fspath__"):
        return read_config(config, hub=hub)
    raise checks.refuse("config", config, "a config object, a hub name or a folder")


def _check_limit(checkpoint: Checkpoint, options: LoadOptions, limit: int) -> None:
    """As in transformers, `max_memory` bounds the weights on the CPU. `cache_tokens` bounds the KV cache."""
    settings = backend_settings(checkpoint, options)

    def weight_bytes(quantize: Quantize | None) -> int:
        precision = NATIVE.precision(None, replace(settings, quantize=quantize))
        return sum(map(NATIVE.weight_bytes, lower(checkpoint.spec, precision).weights))

    if (needed := weight_bytes(options.quantize)) > limit:
        cures = [f"{flag}=True" for width, flag in BITSANDBYTES_FLAGS.items() if weight_bytes(width) <= limit]
        raise CapacityError(
            f"The weights take {format_bytes(needed)}, and max_memory allows {format_bytes(limit)} on the CPU. "
            f"Raise the limit{''.join(f', or use {cure}' for cure in cures)}."
        )
