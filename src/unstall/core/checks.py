"""Checks on the values that users pass. Each returns the clean value or raises an `ArgumentError`."""

import difflib
import math
import operator
import reprlib
from collections.abc import Collection, Iterable, Set
from typing import Any, TypeVar

import numpy as np

from unstall.core.errors import UNKNOWN_PARAMETER, ArgumentError

Choice = TypeVar("Choice", bound=str)


def refuse(name: str, value: object, wanted: str) -> ArgumentError:
    shown = "a number that large" if isinstance(value, int) and value.bit_length() > 128 else reprlib.repr(value)
    return ArgumentError(f"{name} must be {wanted}, not {shown}.")


def whole_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise refuse(name, value, "a whole number" + _range(low, high))
    return int(value)


def real_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise refuse(name, value, "a number")
    if not low <= value <= high:
        raise refuse(name, value, "a number" + _range(low, high))
    if isinstance(value, int) and value < -(2**1000):  # beyond every float
        return -math.inf
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, value, "True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[Choice]) -> Choice:
    """Letter case and surrounding space do not matter."""
    for candidate in choices:
        if isinstance(value, str) and value.strip().lower() == candidate:
            return candidate
    raise refuse(name, value, "one of " + ", ".join(map(repr, choices)))


def token_ids(name: str, values: Any, vocabulary: int) -> list[int]:
    """From a list, a tuple, an array or a tensor."""
    try:
        if isinstance(values, str | bytes | bytearray | Set):
            raise TypeError
        ids = list(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        raise refuse(name, values, "a flat list of token ids") from None
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        held = f"token id {wrong}" if wrong.bit_length() <= 128 else "a huge number"
        raise ArgumentError(f"{name} holds {held}, but this model's ids run from 0 to {vocabulary - 1}.")
    return ids


def known_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The {kind}s are {', '.join(known)}."
            raise ArgumentError(f"Unknown {kind} {reprlib.repr(name)}. {hint}", parameter=name, code=UNKNOWN_PARAMETER)


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low:g} to {high:g}"
    return f" of at least {low:g}" if low > -math.inf else ""
