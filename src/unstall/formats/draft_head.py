"""`DraftHead`: what the rest of unstall may ask of the layer with which a checkpoint guesses its own next tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from unstall.core.errors import ArgumentError
from unstall.ir.encodings import Encoding
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Weights

_INSTEAD = "Use draft='lookup', or name a small model of the same family as draft."


class DraftHead(Protocol):
    """A small model but for its embedding and its head, which are its checkpoint's."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def stored(self) -> Mapping[str, Encoding]: ...

    def download(self) -> None: ...

    def open_weights(self) -> Weights: ...

    def identity(self) -> str | None: ...


def with_ends_of(model: ModelSpec, head: ModelSpec) -> ModelSpec:
    """A model's tensors or its adapter may have changed them since the config was read."""
    return replace(head, vocabulary=model.vocabulary, head=model.head)


def no_draft_head(name: str, why: str) -> ArgumentError:
    return ArgumentError(f"draft='mtp' needs the checkpoint's own draft head, and {name} has none: {why}. {_INSTEAD}")


def family_has_none(name: str, kind: object, others: list[str]) -> ArgumentError:
    return no_draft_head(name, f"it is of type {kind!r}, and unstall runs those of {', '.join(others)}")
