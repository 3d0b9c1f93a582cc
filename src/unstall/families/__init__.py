"""From a config to a `ModelSpec` and a weight map. This is the lowest layer that knows a family by name."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from unstall.core.errors import UnsupportedError
from unstall.families import falcon, gemma, gpt2, gpt_neox, llama, mpt, opt, phi, starcoder2
from unstall.families.config import Config
from unstall.families.layout import Architecture
from unstall.files.recognise import USE_ORIGINAL

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "falcon": falcon.falcon,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
    "gpt_neox": gpt_neox.gpt_neox,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mpt": mpt.mpt,
    "opt": opt.opt,
    "phi": phi.phi,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "starcoder2": starcoder2.starcoder2,
}

_QUANTISERS = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8"}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ENCODER_DECODERS = re.compile(r"(m|u|um|long)?t5|m?bart|marian|pegasus|whisper")
_ENCODERS = re.compile(r".*bert.*|electra|mpnet")
_OTHER_TASKS = re.compile(r"\w+For(SequenceClassification|TokenClassification|QuestionAnswering)")

# What transformers' AutoTokenizer falls back on, and the types for which it overrules the checkpoint's own word.
_DEFAULT_TOKENIZERS = {
    "GPT2Tokenizer": ("gpt2", "opt", "phi", "starcoder2"),
    "GPTNeoXTokenizer": ("gpt_neox", "mpt"),
    "GemmaTokenizer": ("gemma2", "gemma3_text"),
    "Qwen2Tokenizer": ("qwen2", "qwen3"),
}
_OVERRULED = ("gpt_bigcode", "mistral", "phi3", "qwen2")


def architecture_of(name: str, values: Mapping[str, Any], context: int | None = None) -> Architecture:
    """`values` is a config that has been through `legacy.modernise`."""
    config = Config(name, values, context)
    _refuse_quantised(config)
    kind = config.get("model_type")
    if not isinstance(kind, str):
        config.reject("model_type", "the name of a family, such as 'llama'")
    if (sort := _unsupported_sort(config, kind)) or kind not in FAMILIES:
        raise UnsupportedError(
            f"{name} is {sort or 'a model'} of type {kind!r}, which unstall does not support. "
            f"It runs dense, decoder-only language models of these types: {', '.join(FAMILIES)}."
        )
    config.refuse_if_set("per_layer_config")
    if not config.flag("is_causal", True):
        config.refuse("is_causal")
    return FAMILIES[kind](config)


def tokenizer_class(values: Mapping[str, Any], declared: str | None) -> str | None:
    """The class that transformers would read this model's tokenizer with; None for its generic one."""
    kind = values.get("model_type")
    default = next((name for name, kinds in _DEFAULT_TOKENIZERS.items() if kind in kinds), None)
    return default if kind in _OVERRULED else declared or values.get("tokenizer_class") or default


def _unsupported_sort(config: Config, kind: str) -> str | None:
    inner = config.section("text_config")
    if any(part.get(key, 0) not in (0, 1) for part in (config, inner) for key in _EXPERTS) or "moe" in kind:
        return "a mixture-of-experts model"
    if config.get("is_encoder_decoder") or _ENCODER_DECODERS.fullmatch(kind):
        return "an encoder-decoder model"
    classes = str(config.get("architectures"))
    if _ENCODERS.fullmatch(kind) or "ForMaskedLM" in classes:
        return "an encoder-only model"
    if task := _OTHER_TASKS.search(classes):
        return f"a {task[0]} model, with no head for generating text,"
    return None


def _refuse_quantised(config: Config) -> None:
    settings = config.section("quantization_config")
    if config.get("quantization") and not settings.get("quant_method"):
        method = "MLX"
    elif settings.values:
        eight_or_four = settings.get("load_in_8bit") or settings.get("load_in_4bit")
        method = str(settings.get("quant_method", "bitsandbytes" if eight_or_four else "an unnamed method"))
    else:
        return
    method = _QUANTISERS.get(method.lower(), method)
    raise UnsupportedError(f"{config.name} is quantised with {method}, which unstall cannot read. {USE_ORIGINAL}")
