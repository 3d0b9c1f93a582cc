"""Whether a grammar accepts a text. That needs no model's vocabulary: bytes will do, and a token for each mark."""

from functools import cache
from typing import Any

from unstall.tools.marks import SPECIAL_MARKS

_END = 256
STAND_INS = {mark: _END + 1 + index for index, mark in enumerate(SPECIAL_MARKS)}


def accepts(grammar: str, marked: str) -> bool:
    """The grammar has `STAND_INS` for the ids of marks."""
    import llguidance

    tokens: list[int] = []
    for character in marked:
        tokens += [STAND_INS[character]] if character in STAND_INS else character.encode()
    header = '%llguidance {"no_forcing": true}\n'
    matcher = llguidance.LLMatcher(_vocabulary(), header + grammar, log_level=0)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@cache
def _vocabulary() -> Any:
    import llguidance

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


class _Bytes:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self) -> None:
        self.special_token_ids = [_END, *STAND_INS.values()]
        self.tokens = [bytes([byte]) for byte in range(_END)] + [b"<%d>" % token for token in self.special_token_ids]
        self.eos_token_id, self.bos_token_id = _END, None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
