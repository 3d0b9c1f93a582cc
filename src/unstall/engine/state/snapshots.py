"""The prefix cache of a model with recurrent state.

Such a model can start only where its state was kept, and a state takes as much memory as thousands of tokens' keys
and values. So it is kept in few places: at a prompt's boundaries, where the prompt parts from an earlier one, and
where the sequence ends. A snapshot inside a page comes with a copy of that page.
"""

from collections.abc import Hashable
from typing import cast

from unstall.engine.sequence import Sequence
from unstall.engine.state.boundaries import ControlTokens
from unstall.engine.state.pages import EMPTY_PREFIX, FullPages, Place
from unstall.engine.state.slots import SlotStates
from unstall.engine.state.window import WindowPages
from unstall.ir.step import Limits


class Snapshots:
    def __init__(
        self, limits: Limits, slots: SlotStates, full: FullPages, windows: list[WindowPages], controls: ControlTokens
    ) -> None:
        self._page_size = limits.page_size
        # A sequence also leaves one where it started and one where it ends. None of its own must push another out.
        self._most_marks = max(1, limits.snapshots - 2)
        self._slots, self._full, self._controls = slots, full, controls
        self._paged: list[FullPages | WindowPages] = [full, *windows]
        self._boundaries: dict[Sequence, list[int]] = {}

    def reuse(self, sequence: Sequence, takes_more: bool) -> int:
        """Skip to the furthest snapshot on the sequence's way, and mark where to take more. Returns what that saved."""
        prefixes, before = self._full.known_prefixes(sequence), sequence.stored
        parted = len(prefixes) * self._page_size
        whole_pages = min(pages.longest_prefix(sequence, prefixes) for pages in self._paged)
        if sequence not in self._boundaries:
            self._boundaries[sequence] = self._controls.boundaries(sequence.request.prompt)
        boundaries = self._boundaries[sequence]
        for place in self._on_the_way(sequence, prefixes[:whole_pages]):
            if place.position > sequence.stored and self._has_pages(sequence, place, prefixes):
                self._adopt(sequence, place, prefixes)
            elif place.position in boundaries:  # a long chat must not outlive its system prompt's snapshot
                for manager in (self._slots, *self._paged):
                    manager.pool.refresh(place)
        marks, holding = boundaries.copy(), self._slots.holdings[sequence]
        if parted - sequence.stored >= self._page_size or parted in holding.marks:
            marks.insert(1, parted)
        if takes_more:
            holding.marks = [at for at in marks[: self._most_marks] if at > sequence.stored]
        return sequence.stored - before

    def take_marked(self, sequence: Sequence, final: int) -> None:
        holding = self._slots.holdings[sequence]
        for position in holding.marks:
            if position <= final:
                self.take(sequence, position)
        holding.marks = [position for position in holding.marks if position > final]

    def take(self, sequence: Sequence, position: int) -> None:
        """If the sequence holds its state there. The pages before must have been named."""
        slot = self._slots.holdings[sequence].states.get(position)
        if slot is None:
            return
        place = self._full.place(sequence.tokens, sequence.prefixes, position)
        self._slots.pool.remember(place, slot)
        if place.tail:
            for pages in self._paged:
                pages.remember_copy(sequence, position // self._page_size, place)

    def release(self, sequence: Sequence) -> None:
        self._boundaries.pop(sequence, None)

    def _on_the_way(self, sequence: Sequence, prefixes: list[int]) -> list[Place]:
        """Furthest first."""
        last = min(sequence.reusable, (len(prefixes) + 1) * self._page_size - 1)
        names = [EMPTY_PREFIX, *prefixes]
        places = cast(list[Place], self._slots.pool.remembered)
        near = [one for one in places if one.position <= last and names[one.position // self._page_size] == one.prefix]
        return sorted(
            (one for one in near if one == self._full.place(sequence.tokens, prefixes, one.position)), reverse=True
        )

    def _has_pages(self, sequence: Sequence, place: Place, prefixes: list[int]) -> bool:
        whole = prefixes[: place.position // self._page_size]
        return all(
            pages.longest_prefix(sequence, whole) == len(whole)
            and (not place.tail or pages.pool.find(_tail_key(pages, sequence, place, prefixes, len(whole))) is not None)
            for pages in self._paged
        )

    def _adopt(self, sequence: Sequence, place: Place, prefixes: list[int]) -> None:
        slot, whole = self._slots.pool.find(place), prefixes[: place.position // self._page_size]
        assert slot is not None
        self._slots.adopt(sequence, place.position, slot)
        for pages in self._paged:
            if place.tail:
                pages.adopt_copy(sequence, whole, _tail_key(pages, sequence, place, prefixes, len(whole)))
            else:
                pages.adopt_prefix(sequence, whole)
        sequence.stored, sequence.prefixes = place.position, whole


def _tail_key(
    pages: FullPages | WindowPages, sequence: Sequence, place: Place, prefixes: list[int], index: int
) -> Hashable:
    """When pages run short, copies are the first to go. A full page that begins alike serves as well."""
    if pages.pool.find(place) is None and index < len(prefixes):
        return pages.key(sequence.tokens, prefixes, index)
    return place
