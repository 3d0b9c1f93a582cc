"""Claims on the prefix cache, for callers who feed a text a few tokens at a time.

A claim holds nothing. While it lives, the prefix cache has room for its text, drops its end last, and lets a sequence
that follows it start inside a page. It lapses when the caller lets go of it.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import ref

from unstall.core.errors import warn
from unstall.engine.sequence import Claim, Sequence
from unstall.engine.state.pages import FullPages, Place
from unstall.engine.state.pool import PagePool
from unstall.engine.state.slots import SlotStates
from unstall.engine.state.window import WindowPages

_WORTH_A_WARNING = 32  # tokens that are computed again


@dataclass(slots=True)
class _Claimed:
    """A claim's text, once its sequence has ended, and what it asked of each pool."""

    tokens: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)
    end: Place | None = None
    start: Place | None = None  # the end of the claim that it followed
    shares: dict[PagePool, tuple[list[Hashable], int]] = field(default_factory=dict)


class Claims:
    def __init__(self, page_size: int, full: FullPages, windows: list[WindowPages], slots: SlotStates | None) -> None:
        self._page_size = page_size
        self._full, self._windows, self._slots = full, windows, slots
        self._paged: list[FullPages | WindowPages] = [full, *windows]
        self._claimed: dict[ref[Claim], _Claimed] = {}
        self._lapsed: deque[ref[Claim]] = deque()  # any thread may add to it
        self._warned = False

    def update(self, sequence: Sequence) -> None:
        """Before a sequence writes: forget the claims that have lapsed, and make room to remember its pages."""
        while self._lapsed:
            self._drop(self._claimed.pop(self._lapsed.popleft()))
        claim = _alive(sequence.request.claim)
        if claim and ref(claim) not in self._claimed:
            claimed = self._claimed[ref(claim, self._lapsed.append)] = _Claimed()
            self._ask(claimed, len(sequence.tokens) + sequence.tokens_left)

    def keep(self, sequence: Sequence, final: int) -> None:
        """Remember where a sequence with a claim ends. It must write no more, and its pages must have been named."""
        self.update(sequence)
        claimed, followed = self._find(sequence.request.claim), self._find(sequence.request.follows)
        if not claimed:
            return
        claimed.tokens, claimed.prefixes = sequence.tokens[:final], sequence.prefixes[: final // self._page_size]
        claimed.end = end = self._full.place(claimed.tokens, claimed.prefixes, final)
        claimed.start = followed.end if followed else None
        self._ask(claimed, final)
        if end.tail:
            for pages in self._paged:
                pages.pool.remember(end, pages.tables[sequence][len(claimed.prefixes)])
        if self._slots and (slot := self._slots.holdings[sequence].states.get(final)) is not None:
            self._slots.pool.remember(end, slot)

    def go_into_page(self, sequence: Sequence) -> int:
        """From the end of a page, copy the next of the followed text. Returns how many positions it has alike."""
        followed, index = self._find(sequence.request.follows), len(sequence.prefixes)
        start = index * self._page_size
        if not followed or sequence.stored != start or followed.tokens[:start] != sequence.tokens[:start]:
            return 0
        stop = min(start + self._page_size - 1, sequence.reusable)
        count = _common_length(followed.tokens[start:stop], sequence.tokens[start:stop])
        if not count:
            return 0
        is_full = index < len(followed.prefixes)
        keys = {
            pages: pages.key(followed.tokens, followed.prefixes, index) if is_full else followed.end
            for pages in self._paged
        }
        if not all(pages.can_adopt_copy(sequence, sequence.prefixes, key) for pages, key in keys.items()):
            return 0
        for pages, key in keys.items():
            pages.adopt_copy(sequence, sequence.prefixes, key)
        return count

    def warn_of_loss(self, sequence: Sequence) -> None:
        """Once it has skipped all that it can."""
        followed, length = self._find(sequence.request.follows), sequence.stored + _WORTH_A_WARNING
        if self._warned or not followed or length > min(len(followed.tokens), sequence.reusable):
            return
        if followed.tokens[:length] == sequence.tokens[:length]:
            self._warned = True
            warn(_EVICTED + (_OF_STATES if self._slots else _OF_PAGES))

    def _find(self, reference: ref[Claim] | None) -> _Claimed | None:
        claim = _alive(reference)
        return self._claimed.get(ref(claim)) if claim else None

    def _ask(self, claimed: _Claimed, length: int) -> None:
        """For room to remember this many tokens, in place of what it had asked for."""
        ends: list[Hashable] = [claimed.end] if claimed.end else []
        pages = length // self._page_size + 2  # with the part-filled ones at its start and its end
        old, claimed.shares = claimed.shares, {self._full.pool: (ends, pages)}
        for window in self._windows:
            claimed.shares[window.pool] = [*window.last_window(claimed.prefixes), *ends], pages
        if self._slots:
            claimed.shares[self._slots.pool] = ends, 2
        for pool, share in claimed.shares.items():
            pool.claim(*share)
        for pool, share in old.items():
            pool.unclaim(*share)

    def _drop(self, claimed: _Claimed) -> None:
        """Its end stays, for a caller who takes back the next step. Its start goes, or a loop would flush all else."""
        for pool, share in claimed.shares.items():
            pool.unclaim(*share)
            pool.forget_unclaimed(claimed.start)


def _alive(reference: ref[Claim] | None) -> Claim | None:
    return reference() if reference else None


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


_EVICTED = "The tokens of a cache that was passed in are computed again, as their state is no longer kept. "
_OF_PAGES = "To keep more caches, or longer ones, load the model with more cache_tokens."
_OF_STATES = (
    "A recurrent state cannot be cropped: go back to a copy.deepcopy of the cache instead. To keep more caches, load "
    "the model with more state_slots and cache_tokens."
)
