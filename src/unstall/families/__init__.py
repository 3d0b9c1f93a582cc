"""From a config to a `ModelSpec` and a weight map. This is the lowest layer that knows a family by name."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unstall.core.errors import ArgumentError, CheckpointError, UnsupportedError, warn
from unstall.families import (
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm,
    llama,
    minimax,
    ministral3,
    mixtral,
    mpt,
    muse_glimmer,
    nemotron_h,
    olmo,
    opt,
    phi,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
    starcoder2,
)
from unstall.families.config import MAX_CONTEXT, Config, Values
from unstall.families.family import Family, modernise_common_keys, text_model_config
from unstall.families.mixtures import COUNT_KEYS
from unstall.families.weight_map import Architecture

_FILES = (
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm,
    llama,
    minimax,
    ministral3,
    mixtral,
    mpt,
    muse_glimmer,
    nemotron_h,
    olmo,
    opt,
    phi,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
    starcoder2,
)

FAMILIES = {family.model_type: family for file in _FILES for family in file.FAMILIES}
GGUF_FORMS = {form.name: (family, form) for family in FAMILIES.values() for form in family.gguf}

_BY_ANY_TYPE = {kind: family for family in FAMILIES.values() for kind in (family.model_type, *family.old_types)}
_EXPERTS = (*COUNT_KEYS, "moe_num_experts")
_ENCODER_DECODERS = re.compile(r"(m|u|um|long)?t5|m?bart|marian|pegasus|whisper")
_ENCODERS = re.compile(r".*bert.*|electra|mpnet")
_BIDIRECTIONAL_CLASSES = re.compile(r"\w+(Bidirectional|EncoderModel|BiModel|BiForMNTP)\w*")
_BIDIRECTIONAL = "Its attention is bidirectional, like an encoder's. Run it with transformers or sentence-transformers."
_OTHER_TASKS = re.compile(r"\w+For(SequenceClassification|TokenClassification|QuestionAnswering)")


def modernise(name: str, config: Mapping[str, Any]) -> Values:
    """A copy in today's keys, which transformers can build its own config class from. Doing it twice changes nothing.

    What decides is the content, never the repository's name.
    """
    if not isinstance(config, Mapping):
        raise ArgumentError(f"config must be a mapping, not {type(config).__name__}.")
    try:
        values = copy.deepcopy(dict(config))
    except RecursionError:
        raise CheckpointError(f"The config of {name} is nested too deeply to be a model's.") from None
    modernise_common_keys(values)
    kind = values.get("model_type")
    if kind is None and "llamaforcausallm" in str(values.get("architectures")).lower():
        kind = "llama"
    if not isinstance(kind, str):
        return values
    values["model_type"] = kind = kind.strip().lower()
    if family := _BY_ANY_TYPE.get(kind) or _text_family(kind, values):
        if kind in family.multimodal_types:
            values = text_model_config(values, family)
        if family.modernise:
            family.modernise(values)
        values["model_type"] = family.model_type
        if isinstance(classes := values.get("architectures"), list):
            spellings = [each.lower() for each in (family.class_name, *family.old_class_names)]
            values["architectures"] = [family.class_name if str(one).lower() in spellings else one for one in classes]
    return values


def _text_family(kind: str, values: Values) -> Family | None:
    """That of a multimodal checkpoint's text model. Some types have several, and the first is the default."""
    inner = values.get("text_config")
    named = inner.get("model_type") if isinstance(inner, dict) else None
    families = (family for family in FAMILIES.values() if kind in family.multimodal_types)
    return next((family for family in families if named in (None, kind, family.model_type, *family.old_types)), None)


def architecture_of(name: str, values: Mapping[str, Any], context: int | None = None) -> Architecture:
    """`values` is a config that has been through `modernise`, and `context` the one that the user asked for."""
    config = Config(name, values, context)
    kind = config.get("model_type")
    if not isinstance(kind, str):
        config.reject("model_type", "the name of a family, such as 'llama'")
    if (sort := _unsupported_sort(config, kind)) or kind not in FAMILIES:
        inner = config.section("text_config").get("model_type")
        around = f" around {inner!r:.80}" if inner else ""
        raise UnsupportedError(
            f"{name} is {sort or 'a model'} of type {kind!r}{around}, which unstall does not support. "
            f"It runs decoder-only language models of these types: {', '.join(FAMILIES)}."
        )
    config.refuse_if_set("per_layer_config")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", _BIDIRECTIONAL)
    if config.get("use_bidirectional_attention") is True:
        config.refuse("use_bidirectional_attention", _BIDIRECTIONAL)
    architecture = FAMILIES[kind].read(config)
    for note in dict.fromkeys(config.notes):
        warn(note)
    longest = FAMILIES[kind].read(Config(name, values, MAX_CONTEXT)).spec.context
    return replace(architecture, longest_context=longest, towers=FAMILIES[kind].towers + architecture.towers)


def draft_head_of(name: str, values: Mapping[str, Any], context: int | None = None) -> Architecture:
    """For a config that `architecture_of` has passed, of one of `types_with_draft_heads`."""
    family = FAMILIES[values["model_type"]]
    assert family.draft_head is not None
    return family.draft_head.read(Config(name, values, context), family.read)


def types_with_draft_heads() -> list[str]:
    return [kind for kind, family in FAMILIES.items() if family.draft_head]


def tokenizer_class(values: Mapping[str, Any], declared: str | None) -> str | None:
    """The class that transformers would read this model's tokenizer with; None for its generic one."""
    family = FAMILIES.get(str(values.get("model_type")))
    if family and family.overrules_tokenizer:
        return family.tokenizer_class
    return declared or values.get("tokenizer_class") or (family.tokenizer_class if family else None)


def _unsupported_sort(config: Config, kind: str) -> str | None:
    inner, has_experts = config.section("text_config"), kind in FAMILIES and FAMILIES[kind].has_experts
    counted = [key for part in (config, inner) for key in _EXPERTS if part.get(key, 0) not in (0, 1)]
    if counted and not has_experts:
        return f"a mixture-of-experts model (it sets {counted[0]})"
    if "moe" in kind and kind not in FAMILIES:
        return "a mixture-of-experts model"
    if config.get("is_encoder_decoder") or _ENCODER_DECODERS.fullmatch(kind):
        return "an encoder-decoder model"
    classes = str(config.get("architectures"))
    if _ENCODERS.fullmatch(kind) or "ForMaskedLM" in classes:
        return "an encoder-only model"
    if found := _BIDIRECTIONAL_CLASSES.search(classes):
        return f"a bidirectional model ({found[0]})"
    if task := _OTHER_TASKS.search(classes):
        return f"a {task[0]} model, with no head for generating text,"
    return None
