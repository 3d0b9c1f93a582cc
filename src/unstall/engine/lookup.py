"""Drafts from text that came before: what followed the sequence's latest tokens, in itself or in earlier replies.

Texts are strings of one character a token, so that `str.rfind` does the searching and there is no index to build.
Each place whose suffix matches votes for the token after it, and the longer the match, the more votes it has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unstall.engine.batch import Batch, allows
from unstall.engine.sequence import Sequence
from unstall.engine.speculation import Draft, Guess
from unstall.ir.step import Drawn

# These bound the memory, and the time of a search.
REACH = 32768  # a sequence's own latest tokens
REMEMBERED = 65536  # the latest tokens of earlier replies

_LEAD_IN = 8  # of its prompt's last tokens are kept with a reply, so that its first ones can be guessed
_BREAK = chr(0x10FFFF)  # between two replies. No token has this character
_LONGEST = 32  # a longer match is no likelier to go on
_PLACES_OF_A_LENGTH = 3  # once it has found these, the search wants longer matches
# An edit breaks a long match, which then resumes a few tokens further on.
_WORTH_RESUMING = 8  # a match this long takes the place of the one that is waited for
_SHORTEST_SOURCE = 3  # or this long, if none is
_RESUMES_WITHIN = 6
_RESUMED_BONUS = 4  # is added to the length of a match that resumes
# The odds that a lone match goes on, by its length. They were fitted to chat, code, edits and agents' turns.
_ODDS = np.interp(range(_LONGEST + 1), (0, 1, 2, 3, 4, 8, 16, 32), (0.4, 0.15, 0.55, 1, 1.3, 3, 13, 100)).tolist()
_WEIGHT_OF_REPLIES = 0.4  # a match in another text says less
_MOST_FORBIDDEN = 16  # places that a search passes over, as the rule forbids their guess, before they count as found
_FEW_CHOICES = 32  # a mask with no more words in use leaves little room for a surprise
_UNSEEN_OF_FEW = 0.1
_QUOTED_WITHIN = 3  # tokens. Later ones make an ordinary match
_QUOTED_BONUS = 4  # is added to its length


class _Match(NamedTuple):
    text: str
    end: int  # where its guess is
    length: int  # 0 for the token after one that was replaced
    weight: float


@dataclass(slots=True)
class _Reading:
    """What is known of one sequence."""

    text: str = ""  # its latest tokens
    tokens: int = 0  # how many it had then
    drafted: int = 0  # how many guesses followed those
    matches: list[_Match] = field(default_factory=list)  # of the tokens and the guesses
    source: _Match | None = None  # the last long match, as far as it held
    strayed: int = 0  # tokens since then


class LookupDrafter:
    depth: int | None = None

    def __init__(self, remembers: bool = False, spaced: Callable[[int], int | None] | None = None) -> None:
        """Unless it `remembers` replies, no sequence's speed says anything of another's text.

        `spaced` is the tokenizer's `with_space`.
        """
        self._spaced = lru_cache(maxsize=4096)(spaced or (lambda token: None))
        self._remembers = remembers
        self._replies = ""
        self._readings: dict[Sequence, _Reading] = {}

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def observe(self, batch: Batch, drawn: list[Drawn]) -> None:
        for entry in batch.entries:
            sequence = entry.segment.sequence
            if sequence not in self._readings:
                self._retire_ended()  # a cancelled one ends between steps
                self._readings[sequence] = _Reading()
            if sequence.ended:
                self._retire(sequence)

    def remember(self, tokens: list[int]) -> None:
        reply = _as_text(tokens[-REMEMBERED:]) + _BREAK
        # A reply that comes again moves to the end, and pushes no other out.
        self._replies = (self._replies.replace(_BREAK + reply, _BREAK) or _BREAK) + reply
        self._replies = self._replies[-REMEMBERED:]

    def restart(self) -> None:
        self._retire_ended()
        self._readings = {}

    def release_memory(self) -> None:
        self._readings, self._replies = {}, ""

    close = release_memory

    def _retire_ended(self) -> None:
        for sequence in [sequence for sequence in self._readings if sequence.ended]:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self._readings[sequence]
        if self._remembers and sequence.new_tokens > 1 and not sequence.request.steered:
            self.remember(sequence.tokens[-(sequence.new_tokens + _LEAD_IN) :])

    def _guess(self, draft: Draft) -> Guess | None:
        reading = self._readings.get(draft.sequence)
        if reading is None:
            reading = self._readings[draft.sequence] = _Reading()
        if draft.tokens and reading.tokens == len(draft.sequence.tokens) and reading.drafted == len(draft.tokens) - 1:
            reading.matches = _advanced(reading.matches, _character(draft.tokens[-1]))
        else:
            _catch_up(reading, draft.sequence.tokens)
            reading.matches = []
        reading.drafted = len(draft.tokens)
        reading.matches = _allowed(reading.matches, draft.mask)
        if not reading.matches:
            reading.matches = self._search(reading, _as_text(draft.tokens), draft.mask)
        narrow = draft.mask is not None and np.count_nonzero(draft.mask) <= _FEW_CHOICES
        return _vote(reading.matches, _UNSEEN_OF_FEW if narrow else 1.0)

    def _search(self, reading: _Reading, drafted: str, mask: np.ndarray | None) -> list[_Match]:
        text = reading.text + drafted
        suffix = text[-_LONGEST:]
        matches = _find(suffix, text, 1.0, mask) + _find(suffix, self._replies, _WEIGHT_OF_REPLIES, mask)
        if mask is not None:
            matches += _allowed(self._quoted(text), mask)
        if reading.source and (reading.strayed or drafted):
            matches += _allowed(_resumed(suffix, reading.source, reading.strayed + len(drafted)), mask)
        if matches and not drafted:
            longest = max(matches, key=lambda match: match.length)
            if longest.length >= _WORTH_RESUMING or (reading.source is None and longest.length >= _SHORTEST_SOURCE):
                reading.source, reading.strayed = longest, 0
        return matches

    def _quoted(self, text: str) -> list[_Match]:
        """A JSON string often quotes the prompt, where its first word came after a space and was another token."""
        for length in range(min(_QUOTED_WITHIN, len(text)), 0, -1):
            if (first := self._spaced(ord(text[-length]))) is not None:
                start = text.rfind(_character(first) + text[len(text) - length + 1 :], 0, len(text) - 1)
                if start >= 0:
                    return [_Match(text, start + length, length + _QUOTED_BONUS, 1.0)]
        return []


def _catch_up(reading: _Reading, tokens: list[int]) -> None:
    """Read the new tokens, and follow the source for as long as they copy it."""
    count = min(len(tokens) - reading.tokens, REACH)
    if not count:
        return
    new = _as_text(tokens[-count:])
    reading.text, reading.tokens = (reading.text + new)[-REACH:], len(tokens)
    if reading.source and not reading.strayed:
        text, end, length, weight = reading.source
        held = 0
        while held < count and text[end + held : end + held + 1] == new[held]:
            held += 1
        reading.source, reading.strayed = _Match(text, end + held, length, weight), count - held
    else:
        reading.strayed += count


def _find(suffix: str, text: str, weight: float, mask: np.ndarray | None) -> list[_Match]:
    """The latest matches, and the longest, in one pass from the text's end."""
    matches: list[_Match] = []
    shortest, stop, found, forbidden = 1, len(text) - 1, 0, 0
    while shortest <= len(suffix) and (start := text.rfind(suffix[-shortest:], 0, stop)) >= 0:
        end = start + shortest
        stop = end - 1
        if mask is not None and not _may_follow(text[end], mask) and forbidden < _MOST_FORBIDDEN:
            forbidden += 1
            continue
        length = _length(suffix, text, end, shortest)
        matches.append(_Match(text, end, length, weight))
        found += 1
        if found == _PLACES_OF_A_LENGTH or length // 4 > shortest:
            shortest, found = max(shortest + 1 + shortest // 2, length // 4), 0
    return _allowed(matches, mask)


def _allowed(matches: list[_Match], mask: np.ndarray | None) -> list[_Match]:
    return matches if mask is None else [match for match in matches if _may_follow(match.text[match.end], mask)]


def _may_follow(character: str, mask: np.ndarray) -> bool:
    return character == _BREAK or allows(mask, ord(character))


def _resumed(suffix: str, source: _Match, strayed: int) -> list[_Match]:
    """The place, soon after a match broke, that has the latest token."""
    text, broke, _, weight = source
    start = text.find(suffix[-1], broke, min(broke + _RESUMES_WITHIN, len(text) - 1))
    if start >= 0:
        return [_Match(text, start + 1, min(_length(suffix, text, start + 1, 1) + _RESUMED_BONUS, _LONGEST), weight)]
    # Perhaps one token took the place of another.
    return [_Match(text, broke + 1, 0, weight)] if strayed == 1 and broke + 1 < len(text) else []


def _length(suffix: str, text: str, end: int, known: int) -> int:
    if text.endswith(suffix, 0, end):
        return len(suffix)
    while known < end and text[end - known - 1] == suffix[-known - 1]:
        known += 1
    return known


def _advanced(matches: list[_Match], character: str) -> list[_Match]:
    return [
        _Match(text, end + 1, min(length + 1, _LONGEST) if length else 1 + _RESUMED_BONUS, weight)
        for text, end, length, weight in matches
        if text[end] == character and end + 1 < len(text)
    ]


def _vote(matches: list[_Match], unseen: float) -> Guess | None:
    """`unseen` is the vote for a token that no match has."""
    votes: dict[str, float] = {}
    for text, end, length, weight in matches:
        votes[text[end]] = votes.get(text[end], 0.0) + weight * _ODDS[length]
    total = unseen + sum(votes.values())
    votes.pop(_BREAK, None)
    if not votes:
        return None
    winner = max(votes, key=votes.__getitem__)
    return Guess(ord(winner), votes[winner] / (total - votes[winner]))


def _character(token: int) -> str:
    return chr(token % ord(_BREAK))


def _as_text(tokens: list[int]) -> str:
    return "".join(map(_character, tokens))
