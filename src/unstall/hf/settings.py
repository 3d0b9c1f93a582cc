"""One call's generation settings, by transformers' order of precedence."""

import difflib
import re
from numbers import Real
from typing import Any

import torch
from transformers import GenerationConfig

from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.hf.rejections import checked_by_transformers, rejection, unsupported
from unstall.hf.versions import merged_generation_config, stray_generation_settings

DEFAULT_NEW_TOKENS = 20
DEFAULTS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "early_stopping": False,
}
_INNER_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")  # `generate` gives none

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff")
# Each with the values at which it is switched off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "penalty_alpha": (0,),
    "dola_layers": (),
    "num_beam_groups": (1,),
    "constraints": (),
    "force_words_ids": (),
    "low_memory": (False,),
    "guidance_scale": (1,),
    "token_healing": (False,),
    "assistant_early_exit": (),
    "assistant_ensemble_weight": (),
    "speculation_type": (),
}
_UNSUPPORTED_INPUTS = (
    "inputs_embeds",
    "position_ids",
    "token_type_ids",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "custom_generate",
    "assistant_tokenizer",
    "adapter_names",
)
_MEDIA = re.compile(r"pixel_values.*|(image|video)_.*|input_features.*")
_WITHOUT_EFFECT = ("trust_remote_code", "synced_gpus", "logits_to_keep", "use_model_defaults")


def resolve_settings(model: Any, passed: GenerationConfig | None, keywords: dict[str, Any]) -> GenerationConfig:
    """Keywords, even None, win over the passed config, that over the model's, and that over the defaults."""
    if passed is None:
        _refuse_edited_config(model)
    elif not isinstance(passed, GenerationConfig):
        raise checks.refuse("generation_config", passed, "a GenerationConfig")
    # Whoever says do_sample=False, as to a pipeline, means to switch off the sampling that a config has.
    asked = keywords if keywords.get("do_sample") is False else {**(vars(passed) if passed else {}), **keywords}
    settings = merged_generation_config(model, passed, keywords.get("use_model_defaults"))
    for name, value in DEFAULTS.items():
        if getattr(settings, name, None) is None:
            setattr(settings, name, value)
    with checked_by_transformers():
        check_inputs(settings.update(**keywords), known=vars(settings))
    for name in ("num_beams", "num_return_sequences"):
        count = getattr(settings, name)
        setattr(settings, name, 1 if count is None else checks.whole_number(name, count, 1))
    for name in ("max_length", "max_time", "length_penalty"):
        if not isinstance(value := getattr(settings, name), Real | torch.Tensor | None):
            raise rejection(TypeError, str(checks.refuse(name, value, "a number")))
    _refuse_unsupported(settings)
    idle = [name for name in _SAMPLING if asked.get(name) not in (None, DEFAULTS.get(name))]
    if idle and not settings.do_sample:
        warn(f"Without do_sample=True, decoding is greedy and ignores {' and '.join(idle)}, as in transformers.")
    return settings


def check_inputs(inputs: dict[str, Any], known: Any = ()) -> None:
    """Refuse by name whatever would have changed transformers' result."""
    for name, value in inputs.items():
        if value is None or name in _WITHOUT_EFFECT:
            continue
        if name in _INNER_OUTPUTS and not value:
            continue
        # Old tokenizers return zeros for models that never read them. Others are meant, and GPT-2 would embed them.
        if name in ("token_type_ids", "mm_token_type_ids") and not torch.as_tensor(value).any():
            continue
        if _MEDIA.fullmatch(name):
            raise unsupported(
                name, "It runs only a multimodal model's text model. Use transformers for images and audio."
            )
        if name in _UNSUPPORTED_INPUTS or name in _INNER_OUTPUTS:
            raise unsupported(name)
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else "Check its spelling, or leave it out."
        raise ArgumentError(f"The argument {name!r} is not used by the model. {hint}")


def _refuse_unsupported(settings: GenerationConfig) -> None:
    for name, off in _UNSUPPORTED.items():
        # Contrastive search starts only from greedy decoding.
        idle = name == "penalty_alpha" and (settings.do_sample or settings.num_beams > 1)
        if getattr(settings, name, None) not in (None, *off) and not idle:
            raise unsupported(name)
    if settings.return_dict_in_generate and settings.output_hidden_states:
        raise unsupported("output_hidden_states in generate", "Call the model on the sequences, with that argument.")
    for name in _INNER_OUTPUTS:
        if settings.return_dict_in_generate and getattr(settings, name, None):
            raise unsupported(name)


def _refuse_edited_config(model: Any) -> None:
    names = (*DEFAULTS, "max_length", "min_length", "no_repeat_ngram_size", "bad_words_ids")
    for name in stray_generation_settings(model, names):
        raise ArgumentError(f"model.config.{name} does not control generation. Set model.generation_config.{name}.")
