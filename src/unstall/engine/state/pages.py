"""Stores that are cut into pages. Forks and prompts that begin alike share pages, which are copied before a write."""

import sys
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from unstall.engine.sequence import Sequence
from unstall.engine.state.pool import PagePool
from unstall.ir.step import NO_PAGE

EMPTY_PREFIX = 0


class Place(NamedTuple):
    """All the tokens before a position: the name of its full pages, and the rest."""

    position: int
    prefix: int
    tail: tuple[int, ...]


class Pages:
    """Each sequence's page table in one pool: what every manager of pages has in common."""

    def __init__(self, page_size: int, total: int, retain_tokens: int) -> None:
        self._page_size = page_size
        self.pool = PagePool(total, self._pages_for(retain_tokens))
        self.tables: dict[Sequence, list[int]] = {}
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return self.pool.available

    def held(self, sequence: Sequence) -> int:
        return len(_present(self.tables.get(sequence, [])))

    def freed_by(self, victims: list[Sequence], sequence: Sequence) -> int:
        return sum(map(self.held, victims))

    def shortfall(self, sequence: Sequence, length: int) -> int:
        table = self.tables.get(sequence, ())
        needed = max(0, self._pages_for(length) - len(table))
        index = sequence.stored // self._page_size
        if index < len(table) and self.pool.is_shared(table[index]):
            needed += 1
        return needed - self.pool.available

    def reserve(self, sequence: Sequence, length: int) -> int:
        table = self.tables.setdefault(sequence, [])
        index = sequence.stored // self._page_size
        if index < len(table):
            page = table[index]
            if self.pool.is_shared(page):
                table[index] = self._copy(page)
                self.pool.release([page])
            else:
                self.pool.forget(page)
        while len(table) * self._page_size < length:
            table.append(self.pool.take())
        return len(table) * self._page_size

    def rewind(self, sequence: Sequence, position: int) -> None:
        table, kept = self.tables[sequence], self._pages_for(position)
        self.pool.release(table[kept:])
        del table[kept:]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(_present(self.tables.pop(sequence, [])))

    def longest_prefix(self, sequence: Sequence, prefixes: list[int]) -> int:
        raise NotImplementedError

    def adopt_prefix(self, sequence: Sequence, prefixes: list[int]) -> None:
        raise NotImplementedError

    def remember_copy(self, sequence: Sequence, index: int, key: Hashable) -> None:
        """Offer one of the sequence's pages as it is now, whatever the sequence goes on to write there."""
        source = self.tables[sequence][index]
        if self.pool.find(key) is not None:
            self.pool.refresh(key)
        elif self.pool.available and source != NO_PAGE:
            copy = self._copy(source)
            self.pool.remember(key, copy)
            self.pool.release([copy])

    def can_adopt_copy(self, sequence: Sequence, prefixes: list[int], key: Hashable) -> bool:
        return self.pool.find(key) is not None and self.longest_prefix(sequence, prefixes) == len(prefixes)

    def adopt_copy(self, sequence: Sequence, prefixes: list[int], key: Hashable) -> None:
        """`adopt_prefix`, and then go on inside a copy of the page that is remembered under this key."""
        (page,) = self._share_remembered([key])
        self.adopt_prefix(sequence, prefixes)
        if self.pool.available:  # if not, `reserve` copies it or takes it over
            offered, page = page, self._copy(page)
            self.pool.release([offered])
        table, at = self.tables[sequence], slice(len(prefixes), len(prefixes) + 1)
        replaced, table[at] = table[at], [page]
        self.pool.release(replaced)

    def _copy(self, page: int) -> int:
        """A new page, which the next step fills from this one."""
        self._copies.append((page, self.pool.take()))
        return self._copies[-1][1]

    def _share_remembered(self, keys: Iterable[Hashable]) -> list[int]:
        pages = []
        for key in keys:
            page = self.pool.find(key)
            assert page is not None
            pages.append(self.pool.share(page))
        return pages

    def _take_paging(self, sequences: list[Sequence], width: int) -> tuple[np.ndarray, tuple[tuple[int, int], ...]]:
        """The tables of these sequences, and the copies that are due."""
        tables = np.empty((len(sequences), width), np.int32)
        tables.fill(NO_PAGE)
        for row, sequence in enumerate(sequences):
            table = self.tables[sequence]
            tables[row, : len(table)] = table
        copies, self._copies = tuple(self._copies), []
        return tables, copies

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)


class FullPages(Pages):
    """Keeps every position: the token history, and the keys and values of layers that see them all.

    Every model has these pages, so they also name the prefixes by which other managers remember their state. A page
    is remembered under its tokens and the name of the prefix before them. These are compared whole, so no collision
    can serve the wrong state.
    """

    def __init__(self, page_size: int, total: int, retain_tokens: int) -> None:
        super().__init__(page_size, total, retain_tokens)
        self._new_names = count(EMPTY_PREFIX + 1)
        self._names: dict[int, int] = {}  # of the prefix that each remembered page ends

    def name_prefixes(self, sequence: Sequence, pages: int) -> None:
        """Extend `sequence.prefixes` to this many full pages, and offer those to later prompts."""
        prefixes, table = sequence.prefixes, self.tables[sequence]
        for index in range(len(prefixes), pages):
            key = self.key(sequence.tokens, prefixes, index)
            twin = self.pool.find(key)
            name = next(self._new_names) if twin is None else self._names[twin]
            if self.pool.remember(key, table[index]):
                self._names[table[index]] = name
            prefixes.append(name)

    def known_prefixes(self, sequence: Sequence) -> list[int]:
        """The sequence's own prefixes, then those of its later pages that another has computed."""
        prefixes = list(sequence.prefixes)
        for index in range(len(prefixes), sequence.reusable // self._page_size):
            page = self.pool.find(self.key(sequence.tokens, prefixes, index))
            if page is None:
                break
            prefixes.append(self._names[page])
        return prefixes

    def remember_tail(self, sequence: Sequence, length: int) -> None:
        """Offer the part-filled page that the first `length` positions end in. The sequence must write no more."""
        index, filled = divmod(length, self._page_size)
        if index and filled:
            self.pool.remember(self.place(sequence.tokens, sequence.prefixes, length), self.tables[sequence][index])

    def adopt_tail(self, sequence: Sequence) -> int:
        """If it holds only full pages, share a tail that it goes on from. Returns how many positions that has."""
        table, start = self.tables.get(sequence, []), sequence.stored
        if not start or start != len(table) * self._page_size:
            return 0
        for length in range(min(start + self._page_size - 1, sequence.reusable), start, -1):
            if (page := self.pool.find(self.place(sequence.tokens, sequence.prefixes, length))) is not None:
                table.append(self.pool.share(page))
                return length - start
        return 0

    def room_to_stay(self) -> int:
        return self.available + self.pool.promised

    def needed_to_stay(self, length: int, guesses: int) -> int:
        return self._pages_for(length)

    def reach(self, sequence: Sequence) -> int:
        return sys.maxsize

    def describe(self, sequences: list[Sequence], fields: dict[str, Any]) -> None:
        width = max([len(self.tables[sequence]) for sequence in sequences])
        fields["page_tables"], fields["copies"] = self._take_paging(sequences, width)

    def advance(self, sequence: Sequence, first_new: int) -> None:
        pass  # its pages were remembered as they were named

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        return True

    def fork(self, child: Sequence, parent: Sequence, position: int) -> None:
        self.tables[child] = [self.pool.share(page) for page in self.tables[parent][: self._pages_for(position)]]

    def longest_prefix(self, sequence: Sequence, prefixes: list[int]) -> int:
        return len(prefixes)

    def adopt_prefix(self, sequence: Sequence, prefixes: list[int]) -> None:
        first, stop = len(sequence.prefixes), len(prefixes)
        found = self._share_remembered(self.key(sequence.tokens, prefixes, index) for index in range(first, stop))
        table = self.tables.setdefault(sequence, [])
        replaced, table[first:stop] = table[first:stop], found
        self.pool.release(replaced)

    def key(self, tokens: list[int], prefixes: list[int], index: int) -> Hashable:
        before = prefixes[index - 1] if index else EMPTY_PREFIX
        return before, tuple(tokens[index * self._page_size : (index + 1) * self._page_size])

    def place(self, tokens: list[int], prefixes: list[int], position: int) -> Place:
        """The key of a part-filled page, and of a snapshot."""
        index = position // self._page_size
        tail = tuple(tokens[index * self._page_size : position])
        return Place(position, prefixes[index - 1] if index else EMPTY_PREFIX, tail)


def _present(table: list[int]) -> list[int]:
    """Any missing pages come first."""
    return table[table.count(NO_PAGE) :]
