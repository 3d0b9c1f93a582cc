"""The `Rule` for bans that depend on the text so far. A mask costs the same at any length."""

from collections import defaultdict

import numpy as np


class Bans:
    """Like transformers' own processors, it reads the `padded` row, of which the engine has only the real tokens."""

    def __init__(
        self,
        padded: list[int],
        prompt_length: int,
        vocabulary: int,
        phrases: dict[tuple[int, ...], list[int]],
        ngram: int,
        at_first: list[int],
    ) -> None:
        self._text = list(padded)  # and then the new tokens, but no drafts
        self._prompt_length = self._read = prompt_length
        self._vocabulary = vocabulary
        self._phrases = phrases  # from all but the last token of each, to the last
        self._lengths = {len(start) for start in phrases}
        self._ngram = ngram
        self._at_first = at_first
        self._reach = max([ngram - 1, *self._lengths, 0])  # how far back a ban can look
        self._seen: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # the text's n-grams, as the phrases are
        self._note_ngrams(0)

    def mask(self, tokens: list[int], drafts: list[int]) -> np.ndarray | None:
        known = len(self._text)
        self._text += tokens[self._read :]
        self._read = len(tokens)
        self._note_ngrams(known)
        recent = self._text[max(0, len(self._text) - self._reach) :] + drafts
        banned = list(self._at_first) if len(tokens) == self._prompt_length and not drafts else []
        for length in self._lengths:
            banned += self._phrases.get(tuple(recent[-length:]), ())
        if self._ngram:
            banned += self._repeats(recent)
        ids = np.array([token for token in banned if 0 <= token < self._vocabulary], np.uint32)
        if not len(ids):
            return None
        mask = np.full(-(-self._vocabulary // 32), 0xFFFFFFFF, np.uint32)
        np.bitwise_and.at(mask, ids // 32, ~(np.uint32(1) << ids % 32))
        return mask

    def _note_ngrams(self, first_end: int) -> None:
        if self._ngram:
            before = self._ngram - 1
            for end in range(max(first_end, before), len(self._text)):
                self._seen[tuple(self._text[end - before : end])].add(self._text[end])

    def _repeats(self, recent: list[int]) -> list[int]:
        """The tokens that would complete an n-gram that the text has, or one that ends among the drafts."""
        before = self._ngram - 1
        if len(recent) < before:
            return []
        start = recent[len(recent) - before :]
        in_recent = [recent[end] for end in range(before, len(recent)) if recent[end - before : end] == start]
        return [*self._seen.get(tuple(start), ()), *in_recent]
