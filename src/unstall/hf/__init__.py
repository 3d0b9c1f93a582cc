"""transformers' names, running on unstall. Change the import line and keep the script.

from unstall.hf import AutoModelForCausalLM, AutoTokenizer, pipeline

Names that are not listed here are transformers' own, so `import unstall.hf as transformers` works too.
"""

from importlib import import_module
from typing import Any

from unstall.core import extras
from unstall.core.errors import warn

__all__ = [
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "GenerationConfig",
    "PeftModel",
    "accelerate",
    "pipeline",
]

extras.require("unstall.hf", extras.HF)

_HOMES = {
    "AutoConfig": "configs",
    "AutoModelForCausalLM": "causal_lm",
    "AutoTokenizer": "tokenizing",
    "PeftModel": "adapters",
    "accelerate": "accelerating",
    "pipeline": "text_pipeline",
}
# Early Llama scripts name these, in several spellings, for files that transformers no longer reads.
_LLAMA_TOKENIZERS = ("llamatokenizer", "llamatokenizerfast")
# Scripts give these images too, so they stay transformers' own.
_MULTIMODAL_LOADERS = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", "AutoModelForVision2Seq")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"unstall.hf.{_HOMES[name]}"), name)
    if name.lower() in _LLAMA_TOKENIZERS:
        return __getattr__("AutoTokenizer")
    is_family = name.endswith("ForCausalLM") or name == "GPT2LMHeadModel"
    if is_family and (found := import_module("unstall.hf.causal_lm").class_named(name)):
        return found
    if name.startswith("__") and name != "__version__":
        raise AttributeError(f"module 'unstall.hf' has no attribute {name!r}")
    theirs = getattr(import_module("transformers"), name)
    if name in _MULTIMODAL_LOADERS or (name.endswith("ForConditionalGeneration") and _has_our_text_model(theirs)):
        warn(
            f"{name} is transformers' own, and runs at its speed. For text alone, load the same checkpoint with "
            "unstall.hf.AutoModelForCausalLM."
        )
    return theirs


def _has_our_text_model(model_class: Any) -> bool:
    kind = getattr(getattr(model_class, "config_class", None), "model_type", None)
    return any(kind in family.multimodal_types for family in import_module("unstall.families").FAMILIES.values())
