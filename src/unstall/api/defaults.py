"""What a checkpoint's generation settings mean for `generate`: each is followed, harmless, or named in a warning."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from unstall.api.options import FILTERS, check_option
from unstall.core import checks
from unstall.core.errors import ArgumentError, warn

# The option that each setting is the default for.
_OPTIONS = {name: name for name in ("max_new_tokens", "min_new_tokens", "temperature", "repetition_penalty", *FILTERS)}
_OPTIONS["stop_strings"] = "stop"
# These change transformers' result, except at the values given. Those that only tune beam search go with `num_beams`.
_NOT_FOLLOWED: dict[str, tuple[Any, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_decoder_ids": ([],),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "top_h": (),
    "watermarking_config": (),
}
_TRANSFORMERS_MAX_LENGTH = 20  # its default, which old checkpoints spell out


def checkpoint_defaults(generation: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """The options that the settings imply. transformers' implicit top-k of 50 is not one."""
    defaults: dict[str, Any] = {"temperature": 1.0}
    for setting, option in _OPTIONS.items():
        if generation.get(setting) is not None:
            with _ignored_if_wrong(setting):
                defaults[option] = check_option(option, generation[setting], vocabulary)
    if not generation.get("do_sample"):
        del defaults["temperature"]
    defaults["logit_bias"] = {}
    for setting in ("sequence_bias", "bad_words_ids", "suppress_tokens"):
        with _ignored_if_wrong(setting):
            single = {phrase[0]: bias for phrase, bias in _phrases(generation, setting).items() if len(phrase) == 1}
            if setting == "bad_words_ids":  # transformers never bans an end token this way
                ends = generation.get("eos_token_id")
                single = {
                    token: single[token] for token in single.keys() - (ends if isinstance(ends, list) else [ends])
                }
            known = {token: bias for token, bias in single.items() if 0 <= token < vocabulary}
            defaults["logit_bias"] |= check_option("logit_bias", known, vocabulary)
    return defaults


def warn_of_settings_not_followed(name: str, generation: Mapping[str, Any], context: int) -> None:
    """Not for the drop-in, which reads the settings by itself."""
    ignored = [key for key, idle in _NOT_FOLLOWED.items() if generation.get(key) not in (None, *idle)]
    for setting in ("sequence_bias", "bad_words_ids"):
        with suppress(ArgumentError):  # `checkpoint_defaults` has warned of it
            if any(len(phrase) > 1 for phrase in _phrases(generation, setting)):
                ignored.append(f"{setting} (where it has more than one token)")
    longest = generation.get("max_length", context)
    limits_length = isinstance(longest, int) and longest < context and longest != _TRANSFORMERS_MAX_LENGTH
    if limits_length and "max_new_tokens" not in generation:
        ignored.append("max_length (pass max_new_tokens)")
    if ignored:
        warn(
            f"{name} has generation settings that unstall.load does not follow: {', '.join(ignored)}. "
            "For transformers' own results, use the drop-in, unstall.hf."
        )


def _phrases(generation: Mapping[str, Any], setting: str) -> dict[tuple[int, ...], Any]:
    """The runs of tokens that a setting names, each with its bias."""
    given = generation.get(setting) or []
    try:
        if setting == "sequence_bias":
            return {_ids(phrase): bias for phrase, bias in (given.items() if isinstance(given, Mapping) else given)}
        phrases = given if setting == "bad_words_ids" else [[token] for token in given]
        return dict.fromkeys(map(_ids, phrases), -math.inf)
    except (TypeError, ValueError):
        raise checks.refuse("It", given, "token ids, laid out as transformers has them") from None


def _ids(phrase: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, phrase))


@contextmanager
def _ignored_if_wrong(setting: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        warn(f"Ignoring {setting} in the checkpoint's generation settings. {error}")
