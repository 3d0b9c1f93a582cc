"""`EmbeddingSettings`: how a checkpoint's makers turn a text into one vector."""

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from unstall.core.frozen import frozen

POOLINGS = ("last", "mean")


class Dense(NamedTuple):
    """activation(weight x + bias), on a pooled vector."""

    weight: np.ndarray
    bias: np.ndarray
    activation: Callable[[np.ndarray], np.ndarray]


@frozen
class EmbeddingSettings:
    """The defaults are for a model that was not trained to embed."""

    pooling: str = "last"  # one of `POOLINGS`, or else the checkpoint's own name for one that is not supported
    pools_prompt: bool = True  # whether a mean counts the prompt's tokens
    dense: tuple[Dense, ...] = ()
    dimensions: int | None = None  # how many of a vector's values are kept
    normalize: bool = True

    prompts: Mapping[str, str] = field(default_factory=dict)  # by name: what goes before a text, such as a query
    default_prompt: str = ""
    max_tokens: int | None = None
    lower_case: bool = False
    adds_end: bool = False  # an end token follows the text, even if the tokenizer adds none
    # If set, a text is a user's message and its prompt the system's, and these are the chat template's variables.
    chat: Mapping[str, Any] | None = None
    frames_chat: bool = False  # the tokenizer's own tokens go round the template's
