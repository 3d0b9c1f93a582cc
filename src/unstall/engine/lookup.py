"""Drafts from the text so far: what followed its latest words the last time they came."""

from collections.abc import Hashable

from unstall.engine.sequence import Sequence
from unstall.engine.speculation import Draft

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
_REACH = 16384  # tokens searched, which bounds the cost of a guess
_CHARACTERS = 0x110000


class LookupDrafter:
    """Keeps each sequence as a string of one character a token, so that `str.rfind` does the searching."""

    free = True

    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}

    def guess(self, drafts: list[Draft]) -> list[tuple[int, Hashable] | None]:
        return [self._guess(draft) for draft in drafts]

    def restart(self) -> None:
        self._texts.clear()

    release_memory = close = restart

    def _guess(self, draft: Draft) -> tuple[int, Hashable] | None:
        sequence = draft.sequence
        if sequence not in self._texts:
            self._texts = {other: text for other, text in self._texts.items() if not other.ended}
        known = self._texts.get(sequence, "")
        known = self._texts[sequence] = known + _as_text(sequence.tokens[len(known) :])
        text = known[-_REACH:] + _as_text(draft.tokens)
        guess, end = None, len(text) - 1
        for length in _MATCH_LENGTHS:
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length  # a longer match ends no later than a shorter one
            guess = ord(text[end]), length
        return guess


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % _CHARACTERS) for token in tokens])
