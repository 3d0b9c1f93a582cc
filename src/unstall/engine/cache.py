"""Each sequence's pages: reserving, sharing, copying before a write, and reusing a known prefix."""

from unstall.engine.pages import ROOT, Pages
from unstall.engine.sequence import Sequence
from unstall.ir.step import Limits


class Cache:
    def __init__(self, limits: Limits, retain_tokens: int) -> None:
        self.page_size = limits.page_size
        self.pages = Pages(limits.pages, self._pages_for(retain_tokens))
        self.holders: set[Sequence] = set()  # those that have pages
        self._copies: list[tuple[int, int]] = []

    def shortfall(self, sequence: Sequence, length: int) -> int:
        """How many more pages than are available it takes to write up to `length`."""
        page = self._page_written_next(sequence)
        copies = page is not None and self.pages.is_shared(page)
        return max(0, self._pages_for(length) - len(sequence.pages)) + copies - self.pages.available

    def reserve(self, sequence: Sequence, length: int) -> None:
        page = self._page_written_next(sequence)
        if page is not None and self.pages.is_shared(page):
            own = sequence.pages[sequence.stored // self.page_size] = self.pages.take()
            self._copies.append((page, own))
            self.pages.release([page])
        elif page is not None:
            self.pages.forget(page)
        while len(sequence.pages) * self.page_size < length:
            sequence.pages.append(self.pages.take())
        self.holders.add(sequence)

    def take_copies(self) -> tuple[tuple[int, int], ...]:
        """The copies that the next step must make."""
        copies, self._copies = tuple(self._copies), []
        return copies

    def truncate(self, sequence: Sequence, stored: int) -> None:
        """Keep only the first `stored` positions."""
        sequence.stored = min(sequence.stored, stored)
        kept = self._pages_for(sequence.stored)
        self.pages.release(sequence.pages[kept:])
        del sequence.pages[kept:], sequence.prefixes[sequence.stored // self.page_size :]
        if not sequence.pages:
            self.holders.discard(sequence)

    def fork(self, child: Sequence, parent: Sequence) -> None:
        child.stored = min(parent.stored, child.reusable)
        child.pages = [self.pages.share(page) for page in parent.pages[: self._pages_for(child.stored)]]
        child.prefixes = parent.prefixes[: child.stored // self.page_size]
        if child.pages:
            self.holders.add(child)

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Skip the pages that another sequence has computed. Returns how many positions that saved."""
        size, before = self.page_size, sequence.stored
        index = len(sequence.prefixes)
        while sequence.stored < (end := (index + 1) * size) <= sequence.reusable:
            found = self.pages.find(sequence.prefixes[-1] if index else ROOT, sequence.tokens[end - size : end])
            if found is None:
                break
            replaced, sequence.pages[index : index + 1] = sequence.pages[index : index + 1], [found[0]]
            self.pages.share(found[0])
            self.pages.release(replaced)
            sequence.prefixes.append(found[1])
            sequence.stored, index = end, index + 1
            self.holders.add(sequence)
        return sequence.stored - before

    def remember(self, sequence: Sequence, computed: int) -> None:
        """Offer the full pages among the first `computed` positions to later prompts."""
        size, prefixes = self.page_size, sequence.prefixes
        for index in range(len(prefixes), min(computed, sequence.stored) // size):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            prefixes.append(self.pages.remember(prefixes[-1] if index else ROOT, tokens, sequence.pages[index]))

    def _page_written_next(self, sequence: Sequence) -> int | None:
        index = sequence.stored // self.page_size
        return sequence.pages[index] if index < len(sequence.pages) else None

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)
