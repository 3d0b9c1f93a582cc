"""Whether a grammar accepts a text. That needs no model's vocabulary: bytes will do, and a token for each mark."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from unstall.tools.marks import SPECIAL

_END = 256


def stand_in_ids(marks: Iterable[str]) -> dict[str, int]:
    return {mark: _END + 1 + index for index, mark in enumerate(marks)}


def accepts(grammar: str, marked: str, token_of: dict[str, int]) -> bool:
    """`token_of` comes from `stand_in_ids`, and is what the grammar was written with."""
    import llguidance

    tokens: list[int] = []
    for character in marked:
        tokens += [token_of[character]] if SPECIAL.match(character) else character.encode()
    header = '%llguidance {"no_forcing": true}\n'
    matcher = llguidance.LLMatcher(_vocabulary(len(token_of)), header + grammar, log_level=0)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@lru_cache(maxsize=8)
def _vocabulary(marks: int) -> Any:
    import llguidance

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(marks)))


class _Bytes:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, marks: int) -> None:
        self.special_token_ids = list(range(_END, _END + 1 + marks))
        self.tokens = [bytes([byte]) for byte in range(_END)] + [b"<%d>" % token for token in self.special_token_ids]
        self.eos_token_id, self.bos_token_id = _END, None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
