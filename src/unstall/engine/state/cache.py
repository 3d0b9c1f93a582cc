"""`Cache`: all of a sequence's state, moved as one. It keeps `Sequence.stored` true of every kind of store."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from unstall.engine.sequence import Sequence
from unstall.engine.state.boundaries import ControlTokens
from unstall.engine.state.claims import Claims
from unstall.engine.state.growth import Growth
from unstall.engine.state.manager import Manager, PageManager
from unstall.engine.state.pages import FullPages
from unstall.engine.state.slots import SlotStates
from unstall.engine.state.snapshots import Snapshots
from unstall.engine.state.window import WindowPages
from unstall.ir.step import Limits, Pool

Grow = Callable[[Pool, int], bool]  # `Backend.grow`


class Cache:
    def __init__(self, limits: Limits, retain_tokens: int, controls: ControlTokens, grow: Grow | None = None) -> None:
        self._page_size = limits.page_size
        self._retains = retain_tokens > 0  # if not, only what is claimed is reused
        self._full = FullPages(limits.page_size, limits.pages, retain_tokens)
        windows = [WindowPages(window, limits, retain_tokens) for window in limits.windows]
        self._paged: list[PageManager] = [self._full, *windows]
        self.managers: list[Manager] = [*self._paged]
        self._shares_pages = retain_tokens > 0 and not limits.slots  # recurrent state needs a snapshot too
        self._slots: SlotStates | None = None
        self._snapshots: Snapshots | None = None
        if limits.slots:
            self._slots = SlotStates(limits.slots, limits.snapshots if retain_tokens else 0)
            self.managers.append(self._slots)
            self._snapshots = Snapshots(limits, self._slots, self._full, windows, controls)
        self._claims = Claims(limits.page_size, self._full, windows, self._slots)
        if grow is not None:
            for manager, (pool, ceiling) in zip(self.managers, limits.ceilings.items(), strict=True):
                manager.pool.total, manager.pool.growth = limits.at_start[pool], Growth(partial(grow, pool), ceiling)
        # The length up to which each sequence has room of its own, so that most decode steps ask no manager.
        self.reserved: dict[Sequence, int] = {}

    @property
    def holders(self) -> list[Sequence]:
        return list(self._full.tables)

    @property
    def held_tokens(self) -> int:
        """In whole pages. A shared page counts once."""
        return (self._full.pool.total - self._full.available) * self._page_size

    def has_begun(self, sequence: Sequence) -> bool:
        """Whether it holds room for the tokens that it already has."""
        if self._slots and not self._slots.has_begun(sequence):
            return False
        return len(self._full.tables.get(sequence, ())) * self._page_size >= len(sequence.tokens) - 1

    def reach(self, sequence: Sequence) -> int:
        return min(manager.reach(sequence) for manager in self.managers)

    def reserve(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        """Take room to write up to `length`, if that leaves `spare` units of each kind. Otherwise take none."""
        self._claims.update(sequence)
        for manager in self.managers:
            lacking = manager.shortfall(sequence, length) + spare
            if manager.pool.growth is not None:
                lacking -= manager.pool.grow_for(lacking + manager.available)
            if lacking > 0:
                return False
        self.reserved[sequence] = min([manager.reserve(sequence, length) for manager in self.managers])
        return True

    def lacks_slots(self, sequence: Sequence, length: int, spare: int) -> bool:
        return self._slots is not None and self._slots.shortfall(sequence, length) + spare > self._slots.pool.to_come

    def lacks_memory(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        """After `reserve` has failed: whether a pool that was too small could not grow."""
        return any(one.pool.to_come and one.shortfall(sequence, length) + spare > 0 for one in self.managers)

    def ask_again(self) -> None:
        """Memory that was refused may be free by now."""
        for manager in self.managers:
            if manager.pool.growth is not None:
                manager.pool.growth.ask_again()

    def might_reserve(self, sequence: Sequence, length: int, spare: int, victims: list[Sequence]) -> bool:
        """False if `reserve` would fail even with all that the victims hold."""
        return all(
            manager.shortfall(sequence, length) + spare <= manager.freed_by(victims, sequence)
            for manager in self.managers
        )

    def describe(self, sequences: list[Sequence]) -> dict[str, Any]:
        """The fields of the next `Step` that say where these sequences' state is."""
        fields: dict[str, Any] = {}
        for manager in self.managers:
            manager.describe(sequences, fields)
        return fields

    def advance(self, sequence: Sequence, final: int) -> None:
        """The first `final` positions hold no draft, and have been computed or will be before the next step."""
        if not sequence.stored:  # it lost its state while the step ran
            return
        named, pages = len(sequence.prefixes), min(final, sequence.stored) // self._page_size
        if pages > named:
            self._full.name_prefixes(sequence, pages)
        if self._slots:
            final = min(final, sequence.stored)
            if self._snapshots:  # before a window gives back the pages that they lie in
                self._snapshots.take_marked(sequence, final)
            self._slots.let_go(sequence, final)
        if pages > named:
            for manager in self._paged:
                manager.advance(sequence, named)

    def rewind(self, sequence: Sequence, position: int) -> None:
        """Keep at most the first `position` positions. If a store cannot go back so far, keep none."""
        position = min(position, sequence.stored)
        if not self._can_go_on(sequence, position):
            self.release(sequence)
            return
        for manager in self.managers:
            manager.rewind(sequence, position)
        self.reserved.pop(sequence, None)
        sequence.stored = position
        del sequence.prefixes[position // self._page_size :]

    def fork(self, child: Sequence, parent: Sequence) -> None:
        position = min(parent.stored, child.reusable)
        if not self._can_go_on(parent, position):
            return
        for manager in self.managers:
            manager.fork(child, parent, position)
        self.reserved.pop(parent, None)  # its last page is now shared
        child.stored, child.prefixes = position, parent.prefixes[: position // self._page_size]

    def release(self, sequence: Sequence) -> None:
        for manager in self.managers:
            manager.release(sequence)
        if self._snapshots:
            self._snapshots.release(sequence)
        self.reserved.pop(sequence, None)
        sequence.stored, sequence.prefixes = 0, []

    def preempt(self, sequence: Sequence) -> None:
        """Release a sequence that will run again. It goes on from here if it comes back before its pages are taken."""
        if self._snapshots and self._retains and sequence.stored:
            self.advance(sequence, sequence.stored)
            self._snapshots.take(sequence, sequence.stored)
        self.release(sequence)

    def remember_end(self, sequence: Sequence, final: int) -> None:
        """For a sequence that has finished, so that a chat's next turn can go on from its very last position.

        Without a snapshot, windows can start only at a page's end.
        """
        if sequence.request.claim or not self._retains:
            return
        if self._snapshots:
            self._snapshots.take(sequence, final)
        elif self.managers == [self._full] and sequence.stored >= final:
            self._full.remember_tail(sequence, final)

    def keep_claimed(self, sequence: Sequence) -> None:
        """For a sequence with a claim, just before it is released for good. The last token drawn is left out."""
        drawn = sequence.new_tokens > 0 and not sequence.request.steered
        if final := min(sequence.stored, len(sequence.tokens) - drawn):
            self.advance(sequence, final)
            self._claims.keep(sequence, final)

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Skip what another sequence has computed. Returns how many positions that saved."""
        if not (self._retains or sequence.request.follows):
            return 0
        if self._snapshots:
            saved = self._snapshots.reuse(sequence, takes_more=self._retains)
        else:
            saved = self._reuse_pages(sequence) + self._reuse_tail(sequence)
        self._claims.warn_of_loss(sequence)
        return saved

    def _reuse_tail(self, sequence: Sequence) -> int:
        tail = self._claims.go_into_page(sequence)
        if not tail and len(self._paged) == 1:
            tail = self._full.adopt_tail(sequence)
        if tail:
            self.reserved.pop(sequence, None)
            sequence.stored += tail
        return tail

    def next_page(self, sequence: Sequence) -> Hashable | None:
        """A name for the page that the sequence computes next, if it is new and the prefix cache could supply it."""
        index = len(sequence.prefixes)
        if not self._shares_pages or index >= sequence.reusable // self._page_size:
            return None
        key = self._full.key(sequence.tokens, sequence.prefixes, index)
        return key if self._full.pool.find(key) is None else None

    def _reuse_pages(self, sequence: Sequence) -> int:
        prefixes = self._full.known_prefixes(sequence)
        # One manager's shorter answer may not suit another, which had agreed to the longer one.
        while (end := len(prefixes) * self._page_size) > sequence.stored:
            agreed = min([manager.longest_prefix(sequence, prefixes) for manager in self._paged])
            if agreed == len(prefixes):
                for manager in self._paged:
                    manager.adopt_prefix(sequence, prefixes)
                self.reserved.pop(sequence, None)
                saved = end - sequence.stored
                sequence.stored, sequence.prefixes = end, prefixes
                return saved
            del prefixes[agreed:]
        return 0

    def _can_go_on(self, sequence: Sequence, position: int) -> bool:
        return position > 0 and all(manager.can_rewind(sequence, position) for manager in self.managers)
