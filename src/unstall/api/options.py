"""The options of `generate`: their checks, and their defaults from the checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from unstall.api.answers import ANSWER_OPTIONS, Answer, read_answer
from unstall.core import checks
from unstall.core.errors import ArgumentError, blaming, warn
from unstall.core.frozen import frozen
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias
from unstall.tools import ToolUse, read_tool_use

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 100
# Dividing by less could overflow float32, and the draw is the likeliest token anyway.
COLDEST = 1e-5

_SAMPLING = tuple(field.name for field in fields(Sampling))
FILTERS = ("top_k", "top_p", "min_p", "typical_p")
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")


@frozen
class Options:
    sampling: Sampling
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    logit_bias: Bias | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    logprobs: int | None = None
    ignore_eos: bool = False
    answer: Answer | None = None
    tool_use: ToolUse = ToolUse()
    split_reasoning: bool | None = None  # None: only a chat in channels is split
    max_reasoning_tokens: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


def resolve_options(
    given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int, strict_schema: bool = False
) -> Options:
    """Check a caller's options and lay them over the defaults. None means unset.

    With `strict_schema`, a keyword of `json_schema` that cannot be enforced is an error, not a warning.
    """
    checks.known_names("option", given, (*_CHECKS, "logit_bias", *ANSWER_OPTIONS, *_TOOL_OPTIONS))
    given = {name: value for name, value in given.items() if value is not None}
    plain = [name for name in given if name not in (*ANSWER_OPTIONS, *_TOOL_OPTIONS)]
    own = {name: check_option(name, given[name], vocabulary) for name in plain}
    if own.get("min_new_tokens", 0) > own.get("max_new_tokens", math.inf):
        message = "min_new_tokens is larger than max_new_tokens. Lower the one or raise the other."
        raise ArgumentError(message, parameter="min_new_tokens")
    values = {**defaults, **own}
    values["logit_bias"] = _as_arrays({**defaults.get("logit_bias", {}), **own.get("logit_bias", {})})
    values["answer"] = answer = _answer(given, strict_schema)
    values["tool_use"] = use = read_tool_use(*map(given.get, _TOOL_OPTIONS))
    if use.tools or "max_reasoning_tokens" in own:
        values.setdefault("split_reasoning", True)
    if answer or use.tools:
        _leave_the_end_to(answer.option if answer else "tools", own, values)
    if answer or own.get("ignore_eos"):
        values["stop"] = own.get("stop", ())  # the checkpoint's would cut short a text that was asked for whole
    sampling = _sampling({name: values.pop(name) for name in _SAMPLING if name in values}, own, vocabulary)
    return Options(sampling, **values)


def check_option(name: str, value: Any, vocabulary: int) -> Any:
    with blaming(name):
        return _bias(value, vocabulary) if name == "logit_bias" else _CHECKS[name](name, value)


def _answer(given: Mapping[str, Any], strict: bool) -> Answer | None:
    names = [name for name in ANSWER_OPTIONS if name in given]
    if not names:
        return None
    with blaming(names[-1]):
        if len(names) > 1:
            raise ArgumentError(f"{' and '.join(names)} each say what the whole text must be. Give one of them.")
        return read_answer(names[0], given[names[0]], strict)


def _leave_the_end_to(option: str, own: Mapping[str, Any], values: dict[str, Any]) -> None:
    """Under a grammar, there comes a point where only an end token may follow."""
    for name in ("min_new_tokens", "ignore_eos"):
        if own.get(name):
            message = f"{name} cannot go with {option}, whose grammar decides where the text ends. Leave it out."
            raise ArgumentError(message, parameter=name)
    values["min_new_tokens"] = 0  # nor the checkpoint's


def _sampling(values: dict[str, Any], own: Mapping[str, Any], vocabulary: int) -> Sampling:
    if values.get("temperature", 0.0) < COLDEST:
        idle = [name for name in FILTERS if name in own and own[name] != getattr(Sampling, name)]
        if idle and "temperature" not in own:
            warn(f"{' and '.join(idle)} will do nothing, as decoding is greedy. Pass a temperature above 0 to sample.")
        values = {name: value for name, value in values.items() if name not in ("temperature", *FILTERS)}
    if values.get("top_k", 0) >= vocabulary:
        values["top_k"] = 0
    return Sampling(**values)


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


def _template_kwargs(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value) or "messages" in value:
        raise checks.refuse(name, value, "a dict from the template's variable names, other than messages, to values")
    return value


def _bias(value: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refuse("logit_bias", value, "a dict from token ids to numbers")
    # JSON has only text for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in value]
    for key in keys:
        if not hasattr(key, "__index__"):
            raise checks.refuse("Each logit_bias key", key, f"a token id from 0 to {vocabulary - 1}")
    amounts = [checks.real_number("Each logit_bias", amount, -math.inf, 1e6) for amount in value.values()]
    return dict(zip(checks.token_ids("logit_bias", keys, vocabulary), amounts, strict=True))


def _as_arrays(biases: Mapping[int, float]) -> Bias | None:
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
    "split_reasoning": checks.flag,
    "max_reasoning_tokens": partial(checks.whole_number, low=0),
    "chat_template_kwargs": _template_kwargs,
}
