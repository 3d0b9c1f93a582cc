"""All that `from_pretrained` settles before a weight is read."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from unstall import loading
from unstall.core import checks
from unstall.core.encoding import INT4, INT8, Floats, Precision
from unstall.core.errors import CapacityError
from unstall.core.program import Matrix
from unstall.core.sizes import format_bytes
from unstall.description import Description, describe, read_config
from unstall.hf.configs import make_config, take_overrides, with_scaling
from unstall.hf.keywords import DESCRIBING, take, take_hub, take_running, take_source
from unstall.hf.rejections import checked_by_transformers, rejection
from unstall.lowering import lower


@dataclass(frozen=True)
class Pretrained:
    name: str
    describe: Callable[..., Description]  # again, with other keywords
    description: Description
    running: dict[str, Any]  # the keywords of `loading.start`
    config: Any
    generation_config: GenerationConfig
    mapped: bool  # transformers would have made a device map


def read_pretrained(source: Any, keywords: dict[str, Any]) -> Pretrained:
    source = take_source(source, keywords)
    mapped = keywords.get("device_map") is not None
    hub, describing = take_hub(keywords), take(keywords, DESCRIBING)
    running, limit = take_running(keywords)
    checked = loading.check_keywords(**running)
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

    describe_it = partial(describe, source, context=checked.context, config=values, hub=hub, **describing)
    description = describe_it()
    if limit is not None:
        _check_limit(description, checked, limit)
    with checked_by_transformers():
        generation = copy.deepcopy(generation) or GenerationConfig(**{**description.generation, **settings})
    config = make_config({**description.config, "vocab_size": description.spec.vocabulary}, str(source))
    return Pretrained(
        str(source), describe_it, description, running, config, generation, mapped or bool(checked.quantize)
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


def _check_limit(description: Description, keywords: loading.Keywords, limit: int) -> None:
    """As in transformers, `max_memory` bounds the weights. The KV cache comes on top; `cache_tokens` bounds that."""
    name = keywords.dtype or description.stored_dtype
    floats = Floats("bfloat16" if keywords.device != "cpu" and keywords.dtype is None else name)

    def weight_bytes(quantize: str | None) -> int:
        quantised = Precision(INT4 if quantize == "int4" else INT8, INT8, floats)
        weights = lower(description.spec, quantised if quantize else Precision(floats, floats, floats)).weights
        return sum(weight.nbytes if isinstance(weight, Matrix) else 4 * math.prod(weight.shape) for weight in weights)

    if (needed := weight_bytes(keywords.quantize)) > limit:
        cures = [f"load_in_{bits}bit=True" for bits in (8, 4) if weight_bytes(f"int{bits}") <= limit]
        raise CapacityError(
            f"The weights take {format_bytes(needed)}, and max_memory allows {format_bytes(limit)} on "
            f"{keywords.device}. unstall does not split a model across devices. Raise the limit"
            + (f", or use {' or '.join(cures)}." if cures else ", or choose another device.")
        )
