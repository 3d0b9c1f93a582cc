"""A checkpoint's generation settings, with token ids that are provably wrong put right."""

import re
from collections.abc import Mapping
from typing import Any

from unstall.core.errors import CheckpointError, warn
from unstall.text import Tokenizer

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Before generation_config.json existed, these lived in config.json.
_SETTINGS = (
    *_IDS,
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "early_stopping", "length_penalty", "penalty_alpha"),
    *("repetition_penalty", "diversity_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("renormalize_logits", "remove_invalid_values", "output_scores", "return_dict_in_generate"),
)
_BOOKKEEPING = ("transformers_version", "_from_model_config", "_commit_hash")
# Early conversion scripts wrote their config class's default (BOS, EOS), whatever the vocabulary said.
_STALE_DEFAULTS = ((0, 1), (1, 2))
_END_MARKER = re.compile(rb"end|eos|eot|</s>", re.IGNORECASE)


def resolve_generation(
    name: str, config: Mapping[str, Any], saved: Mapping[str, Any] | None, tokenizer: Tokenizer | None, vocabulary: int
) -> tuple[dict[str, Any], dict[str, Any], tuple[int, ...]]:
    """The repaired config, the generation settings, and every token that ends a text."""
    if saved is None:
        saved = {key: config[key] for key in _SETTINGS if key in config}
    repairs: dict[str, None] = {}
    config = _repaired(name, config, tokenizer, vocabulary, repairs)
    settings = _repaired(name, saved, tokenizer, vocabulary, repairs)
    settings = {key: value for key, value in settings.items() if value is not None and key not in _BOOKKEEPING}
    if repairs:
        warn(f"{name} has token ids that cannot be right, so they were repaired: {'; '.join(repairs)}.")
    own = _usable(tokenizer.eos_id if tokenizer else None, vocabulary)
    if "eos_token_id" not in settings and not _listed(config.get("eos_token_id")) and own is not None:
        settings["eos_token_id"] = own
    ends = [*_listed(settings.get("eos_token_id")), *_listed(config.get("eos_token_id")), *_listed(own)]
    return config, settings, tuple(dict.fromkeys(ends))


def _listed(ids: Any) -> list[Any]:
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def _usable(token: int | None, vocabulary: int) -> int | None:
    return token if token is not None and 0 <= token < vocabulary else None


def _repaired(
    name: str, values: Mapping[str, Any], tokenizer: Tokenizer | None, vocabulary: int, repairs: dict[str, None]
) -> dict[str, Any]:
    true = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id} if tokenizer else {}
    stale = tokenizer is not None and _has_stale_defaults(values, tokenizer)
    result = dict(values)
    for key in _IDS:
        given = _listed(values.get(key))
        if not all(type(token) is int for token in given):
            raise CheckpointError(f"In {name}, {key} is {values[key]!r:.80}; it must be a token id or a list of them.")
        kept = [] if stale and key in true else [token for token in given if _usable(token, vocabulary) is not None]
        if kept != given:
            right = kept or _usable(true.get(key), vocabulary)
            if right is None and stale and key == "bos_token_id":
                right = _usable(true["eos_token_id"], vocabulary)  # with no BOS, a text starts where another ends
            if right != values[key]:
                result[key] = right
                repairs[f"{key} {values[key]} is now {'unset' if right is None else right}"] = None
    return result


def _has_stale_defaults(values: Mapping[str, Any], tokenizer: Tokenizer) -> bool:
    bos, eos = values.get("bos_token_id"), values.get("eos_token_id")
    if (bos, eos) not in _STALE_DEFAULTS or type(eos) is not int or tokenizer.eos_id in (None, eos):
        return False
    return not _END_MARKER.search(tokenizer.token_bytes(eos))
