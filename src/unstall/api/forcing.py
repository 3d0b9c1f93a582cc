"""Chooses the tokens for text that a grammar forces. The engine runs tokens that leave no choice in one step.

A grammar allows every way of cutting such text into tokens. Only the tokenizer's own way is one that the model has seen
in training, and one that the next turn's prompt will repeat.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from unstall.core.frozen import frozen
from unstall.text import Tokenizer

# How llguidance writes a special token among forced bytes. No UTF-8 has the byte 0xFF.
_SPECIAL_TOKEN = re.compile(rb"\xff\[(\d+)\]")
# How far to look each way. Where a token ends depends only on the text near it.
CONTEXT_TOKENS = 4
_LOOKAHEAD_BYTES = 256
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@frozen
class Forcing:
    tokenizer: Tokenizer
    rows: int  # of the logits
    banned: frozenset[int]  # by the bias. The model then spells their text some other way

    def mask(self, recent: Sequence[int], forced: bytes, grammar_mask: Callable[[], np.ndarray]) -> np.ndarray:
        """Allows only the token that the forced bytes begin with or, if that is not certain, all the grammar does."""
        if special := _SPECIAL_TOKEN.match(forced):
            return only(int(special[1]), self.rows)
        tokenizer, mask = self.tokenizer, grammar_mask()
        text = forced[:_LOOKAHEAD_BYTES].partition(b"\xff")[0]
        allowed = _allowed_tokens(mask)
        if any(len(tokenizer.token_bytes(token)) > len(text) for token in allowed):
            return mask  # the next token may run on into text that is the model's to choose
        token = _first_token(tokenizer, _text_before(tokenizer, recent), text)
        if token not in allowed:  # the tokens so far are not the tokenizer's own, so start afresh
            token = _first_token(tokenizer, b"", text)
        return mask if token is None or token not in allowed or token in self.banned else only(token, self.rows)


def only(token: int, rows: int) -> np.ndarray:
    """The mask that allows one token."""
    mask = np.zeros(-(-rows // 32), np.uint32)
    mask[token // 32] = 1 << token % 32
    return mask


def _allowed_tokens(mask: np.ndarray) -> list[int]:
    tokens = []
    for word in np.flatnonzero(mask).tolist():
        bits = int(mask[word])
        while bits:
            bit = bits.bit_length() - 1
            tokens.append(32 * word + bit)
            bits ^= 1 << bit
    return tokens


def _text_before(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    text = b""
    for token in tokens:
        text = b"" if token in tokenizer.special_ids else text + tokenizer.token_bytes(token)
    return text


def _first_token(tokenizer: Tokenizer, before: bytes, text: bytes) -> int | None:
    """The token that begins where `text` does, when the two are tokenized together. None if one spans the join."""
    before = before.lstrip(_CONTINUATION_BYTES)  # it may begin inside a character, and the text may end inside one
    joined, start = (before + text).decode(errors="ignore"), len(before)
    position = 0
    for token in tokenizer.encode_continuation(joined):
        if position >= start:
            return token if position == start else None
        position += len(tokenizer.token_bytes(token))
    return None
