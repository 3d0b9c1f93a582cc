"""All that differs between transformers 4.57 and 5. The rest of the drop-in is written as if for 5."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

IS_VERSION_4 = transformers.__version__.startswith("4.")

PreTrainedConfig: Any = transformers.PretrainedConfig if IS_VERSION_4 else transformers.PreTrainedConfig

# These two changed in the course of version 5.
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
CROP_0_KEEPS_ALL = "tokens_to_remove" in inspect.signature(transformers.DynamicCache.crop).parameters

_VERSION_4_MAX_LENGTH = 20  # its default, which it takes to mean that no length was given
# Only Llama's tokenizer classes add a BOS on request there. These undo their other defaults.
_NOT_LLAMAS = {"bos_token": None, "eos_token": None, "unk_token": None, "padding_side": "right"}


def config_keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config's values, under the names that the installed config classes read."""
    if not IS_VERSION_4:
        return dict(values)
    # Version 5 drops these by itself. Without them, one that is set is known to be the script's.
    generation = PreTrainedConfig._get_global_generation_defaults()
    return {key: value for key, value in _with_flat_rope(values).items() if key not in generation}


def _with_flat_rope(values: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 has a key for each part of `rope_parameters`."""
    flat = dict(values)
    rope = flat.pop("rope_parameters", None)
    if not isinstance(rope, Mapping):
        return flat
    if "rope_theta" in (local := rope.get("sliding_attention") or {}):
        flat["rope_local_base_freq"] = local["rope_theta"]
    scaling = dict(rope.get("full_attention") or {} if local else rope)
    for key, neox_key in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        if key in scaling:
            flat[key] = scaling.pop(key)
            if values.get("model_type") == "gpt_neox":
                flat[neox_key] = flat[key]
    scaling["type"] = scaling.pop("rope_type", scaling.get("type", "default"))  # the name that Phi-3 insists on
    if scaling["type"] != "default" and not flat.get("rope_scaling"):
        flat["rope_scaling"] = scaling
    return flat


def rope_parameters_of(config: Any) -> Mapping[str, Any]:
    """At least the base and the rotated share, for a family that has one rotation for all layers."""
    if not IS_VERSION_4:
        return getattr(config, "rope_parameters", None) or {}
    if hasattr(config, "rope_local_base_freq"):
        return {}
    return {key: getattr(config, key) for key in ("rope_theta", "partial_rotary_factor") if hasattr(config, key)}


def stray_generation_settings(model: Any, names: tuple[str, ...]) -> list[str]:
    """Those that a script has set on `model.config`, where they would have no effect."""
    if not IS_VERSION_4:
        return [name for name in names if vars(model.config).get(name) is not None]
    if any(isinstance(module, PreTrainedModel) for module in model.modules()):
        return []  # `merged_generation_config` follows them wherever version 4 would
    return list(model.config._get_non_default_generation_parameters())


def merged_generation_config(model: Any, passed: GenerationConfig | None, use_model_defaults: bool | None) -> Any:
    """A copy of the passed config, with the model's settings in place of those that it leaves unset."""
    if IS_VERSION_4:
        # Its configs hold a default where those of 5 hold None, so it has rules of its own for what counts as unset.
        merged, _ = GenerationMixin._prepare_generation_config(model, passed, use_model_defaults)
        merged.top_h = None
        if merged.max_length == _VERSION_4_MAX_LENGTH:
            merged.max_length = None
        return merged
    merged = GenerationConfig() if passed is None else copy.copy(passed)
    for name, value in vars(model.generation_config).items():
        if getattr(merged, name, None) is None:
            setattr(merged, name, value)
    return merged


def fast_tokenizer(pipeline: Any, keywords: Mapping[str, Any]) -> Any:
    """Round a `tokenizers.Tokenizer`. It follows `add_bos_token` and `add_eos_token`, if they are given."""
    if IS_VERSION_4 and keywords.keys() & {"add_bos_token", "add_eos_token"}:
        return transformers.LlamaTokenizerFast(tokenizer_object=pipeline, **{**_NOT_LLAMAS, "legacy": True, **keywords})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, **keywords)


def sentencepiece_base() -> Any:
    """The tokenizer class that leaves a text to SentencePiece."""
    return transformers.LlamaTokenizer if IS_VERSION_4 else transformers.SentencePieceBackend


def sentencepiece_keywords(add_bos_token: bool, add_eos_token: bool) -> dict[str, Any]:
    if IS_VERSION_4:
        return {**_NOT_LLAMAS, "add_bos_token": add_bos_token, "add_eos_token": add_eos_token}
    ends = [name for name, added in (("bos", add_bos_token), ("eos", add_eos_token)) if added]
    return {"special_tokens_pattern": "_".join(ends) or "none"}
