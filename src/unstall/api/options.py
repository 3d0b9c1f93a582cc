"""The options of `generate`: their checks, and their defaults from the checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from unstall.core import checks
from unstall.core.errors import ArgumentError, blaming, warn
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 100
# Dividing by less could overflow float32, and the draw is the likeliest token anyway.
COLDEST = 1e-5

_SAMPLING = tuple(field.name for field in fields(Sampling))
_FILTERS = ("top_k", "top_p", "min_p", "typical_p")


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    logit_bias: Bias | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    logprobs: int | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | str | None = None  # checked when it is compiled
    strict_schema: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


def resolve_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> Options:
    """Check a caller's options and lay them over the defaults. None means unset."""
    checks.known_names("option", given, (*_CHECKS, "logit_bias"))
    given = {name: value for name, value in given.items() if value is not None}
    values: dict[str, Any] = {}
    for name, value in given.items():
        with blaming(name):
            values[name] = _bias(value, vocabulary) if name == "logit_bias" else _CHECKS[name](name, value)
    if values.get("min_new_tokens", 0) > values.get("max_new_tokens", math.inf):
        raise ArgumentError(
            "min_new_tokens is larger than max_new_tokens. Lower the one or raise the other.",
            parameter="min_new_tokens",
        )
    if "json_schema" in values:
        for name in ("min_new_tokens", "ignore_eos"):
            if values.get(name):
                raise ArgumentError(
                    f"{name} cannot go with json_schema, whose text ends with the JSON. Leave it out.", parameter=name
                )
        values["min_new_tokens"] = 0  # nor the checkpoint's
    values = {**defaults, **values}
    if values.get("temperature", 0.0) < COLDEST:
        idle = [name for name in _FILTERS if name in given and values[name] != getattr(Sampling, name)]
        if idle and "temperature" not in given:
            warn(f"{' and '.join(idle)} will do nothing, as decoding is greedy. Pass a temperature above 0 to sample.")
        values = {name: value for name, value in values.items() if name not in ("temperature", *_FILTERS)}
    if values.get("top_k", 0) >= vocabulary:
        values["top_k"] = 0
    return Options(Sampling(**{name: values.pop(name) for name in _SAMPLING if name in values}), **values)


def checkpoint_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a checkpoint's generation settings imply. transformers' implicit top-k of 50 is not one."""
    defaults: dict[str, Any] = {"temperature": 1.0}
    for name in ("max_new_tokens", "min_new_tokens", "temperature", "repetition_penalty", *_FILTERS):
        if generation.get(name) is not None:
            try:
                defaults[name] = _CHECKS[name](name, generation[name])
            except ArgumentError as error:
                warn(f"Ignoring one of the checkpoint's generation settings: {error}")
    if not generation.get("do_sample"):
        del defaults["temperature"]
    return defaults


def _stop(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple | set | frozenset) or not all(isinstance(s, str) and s for s in strings):
        raise checks.refuse(name, value, "a string or a list of strings, none of them empty")
    if len(strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in strings):
        raise ArgumentError(f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters each.")
    return tuple(strings)


def _logprobs(name: str, value: Any) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.whole_number(name, value, 0, MAX_LOGPROBS)


def _json_schema(name: str, value: Any) -> Mapping[str, Any] | str:
    if not isinstance(value, Mapping | str):
        raise checks.refuse(name, value, "a dict or JSON text")
    return value


def _template_kwargs(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value) or "messages" in value:
        raise checks.refuse(name, value, "a dict from the template's variable names, other than messages, to values")
    return value


def _bias(value: Any, vocabulary: int) -> Bias | None:
    if not isinstance(value, Mapping):
        raise checks.refuse("logit_bias", value, "a dict from token ids to numbers")
    # JSON has only text for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in value]
    for key in keys:
        if not hasattr(key, "__index__"):
            raise checks.refuse("Each logit_bias key", key, f"a token id from 0 to {vocabulary - 1}")
    amounts = [checks.real_number("Each logit_bias", amount, -math.inf, 1e6) for amount in value.values()]
    biases = dict(zip(checks.token_ids("logit_bias", keys, vocabulary), amounts, strict=True))
    with np.errstate(over="ignore"):
        return Bias(np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)) if biases else None


_fraction = partial(checks.real_number, low=0, high=1)
_penalty = partial(checks.real_number, low=-100, high=100)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": partial(checks.whole_number, low=1),
    "min_new_tokens": partial(checks.whole_number, low=0),
    "temperature": partial(checks.real_number, low=0, high=1e6),
    "top_k": lambda name, value: max(0, checks.whole_number(name, value, low=-1)),  # other engines say -1 for "all"
    "top_p": _fraction,
    "min_p": _fraction,
    "typical_p": _fraction,
    "repetition_penalty": partial(checks.real_number, low=0.01, high=100),
    "frequency_penalty": _penalty,
    "presence_penalty": _penalty,
    "stop": _stop,
    "seed": checks.whole_number,
    "logprobs": _logprobs,
    "ignore_eos": checks.flag,
    "json_schema": _json_schema,
    "chat_template_kwargs": _template_kwargs,
}
