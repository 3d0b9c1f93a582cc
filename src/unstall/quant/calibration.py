"""The built-in text that a model reads before its codes are chosen, to show which inputs of each matrix are large."""

from contextlib import suppress
from pathlib import Path

from unstall.core.errors import ArgumentError
from unstall.ir.sampling import derive_key
from unstall.ir.spec import ModelSpec
from unstall.text import Tokenizer

MAX_LENGTH = 256  # of a sequence; any KV cache that a model is allowed to load with holds this many
MAX_TOKENS = 640  # in all, as a small vocabulary spells the text in far more


def calibration_ids(spec: ModelSpec, tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    """Sequences that fit the model's context and vocabulary. They are the same on every call."""
    passages = [[token for token in ids if token < spec.vocabulary] for ids in _encoded(tokenizer)]
    if not any(passages):
        # The largest activations come in the same columns whatever the text, so scattered ids still find them.
        passages = [[derive_key(key, index) % spec.vocabulary for index in range(128)] for key in range(3)]
    length, share = min(spec.context, MAX_LENGTH), MAX_TOKENS // len(passages)
    return tuple(
        tuple(ids[:share][start : start + length]) for ids in passages for start in range(0, len(ids[:share]), length)
    )


def _encoded(tokenizer: Tokenizer | None) -> list[list[int]]:
    if tokenizer is None:
        return []
    # No chat template is used: some write today's date, and the codes would then change from day to day.
    passages = []
    for text in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("\n---\n"):
        with suppress(ArgumentError):  # a vocabulary that cannot spell it
            passages.append(tokenizer.encode(text))
    return passages
