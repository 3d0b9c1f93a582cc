"""Typed, bounded access to a config, which is untrusted."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.ir.spec import MAX_HEAD_SIZE, Activation

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_SIZE = 2**21  # of any other dimension of a weight
MAX_CONTEXT = 2**30
ORIGINAL_CONTEXT = "original_max_position_embeddings"

Values = dict[str, Any]  # a config, in transformers' keys

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
}


class Config:
    """A default stands in for a key that is absent or null. Where null has a meaning, use an `optional_` method."""

    def __init__(self, name: str, values: Mapping[str, Any], context: int | None = None, prefix: str = "") -> None:
        self.name, self.values, self._prefix = name, values, prefix
        self.wanted_context = context
        self.notes: list[str] = []  # for the user, where the result will differ from transformers'

    def with_defaults(self, **defaults: Any) -> "Config":
        """For keys that are absent; a null stays."""
        return self._with({**defaults, **self.values}, self._prefix)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return self._with({**self.values, **values}, self._prefix)

    def _with(self, values: Mapping[str, Any], prefix: str) -> "Config":
        derived = Config(self.name, values, self.wanted_context, prefix)
        derived.notes = self.notes
        return derived

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = MAX_SIZE, least: int = 1) -> int:
        value = self.get(key, default)
        if not is_number(value) or value != int(value) or not least <= value <= most:
            self.reject(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_number(value) or value <= 0:
            self.reject(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key, 0) == 0 else self.number(key)

    def optional_count(self, key: str) -> int | None:
        return None if self.get(key) is None else self.count(key, most=MAX_CONTEXT)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.reject(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: str, choices: Mapping[str, Any]) -> Any:
        value = str(self.get(key, default)).strip().lower()
        if value not in choices:
            self.refuse(key, f"The supported values are {', '.join(choices)}.")
        return choices[value]

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            self.reject(key, "an object")
        return self._with(values, f"{self._prefix}{key}.")

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, default, _ACTIVATIONS)

    def layer_count(self, key: str = "num_hidden_layers") -> int:
        return self.count(key, most=MAX_LAYERS)

    def layer_flags(self, key: str, default: Callable[[int], bool], on: float = 1) -> list[bool]:
        """From a list that has 0 or `on` for each layer."""
        layers, listed = self.layer_count(), self.get(key)
        if listed is None:
            return [default(layer) for layer in range(layers)]
        if not isinstance(listed, list | tuple) or len(listed) < layers:
            self.reject(key, f"a list of {layers} numbers")
        if any(each not in (0, on) for each in listed):
            self.refuse(key, f"Each must be 0 or {on:g}.")
        return [each != 0 for each in listed[:layers]]

    def layer_types(self, *kinds: str, key: str = "layer_types") -> list[str] | None:
        """Each layer's, which must be one of `kinds`, if the config lists them."""
        layers, listed = self.layer_count(), self.get(key)
        if listed is None:
            return None
        if not isinstance(listed, list | tuple) or len(listed) != layers:
            self.reject(key, f"a list of {layers} names")
        if any(kind not in kinds for kind in listed):
            self.refuse(key, f"The supported types are {', '.join(kinds)}.")
        return list(listed)

    def heads(self, width: int, key: str = "num_attention_heads", kv_heads: int | None = None) -> tuple[int, int, int]:
        """Query heads, KV heads and head size."""
        heads = self.count(key, most=MAX_HEADS)
        kv_heads = kv_heads or self.count("num_key_value_heads", heads, MAX_HEADS)
        if heads % kv_heads:
            self.reject(key, f"a multiple of the {kv_heads} KV heads")
        size = self.count("head_dim", max(1, width // heads))
        if size % 2 or size > MAX_HEAD_SIZE:
            raise UnsupportedError(f"{self.name} has head size {size}; it must be even and at most {MAX_HEAD_SIZE}.")
        return heads, kv_heads, size

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                self.refuse(key)

    def refuse(self, key: str, advice: str = "Run this model with transformers.") -> NoReturn:
        raise UnsupportedError(
            f"{self.name} sets {self._prefix}{key} to {self.get(key)!r:.80}, which unstall does not support. {advice}"
        )

    def reject(self, key: str, expected: str) -> NoReturn:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.80}"
        raise CheckpointError(f"In the config of {self.name}, {self._prefix}{key} is {found}; it must be {expected}.")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e38 and math.isfinite(value)
