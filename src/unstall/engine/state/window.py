"""The pages of sliding-window layers, which a sequence gives back as they leave its window.

A later prompt can skip to a position only if the whole window before it is still remembered. To remember every page
would save no memory, so a page that leaves the window is kept only near a place where prompts are likely to part.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from unstall.engine.sequence import Sequence
from unstall.engine.state.pages import Pages
from unstall.ir.step import NO_PAGE, Limits, Paging

_REWIND_TOKENS = 16  # a draft model goes back this far, when none of its guesses held
# Before any two prompts have been seen to part, these are kept of each: its start, for a short system prompt before a
# long document, and its end, for a long one before a question. The end is a window and a question long, or more.
_START_TOKENS = 768
_QUESTION_TOKENS = 384
_LEAST_END_TOKENS = 1408


class WindowPages(Pages):
    """A table has an entry for every page from position 0, and those that were given back are `NO_PAGE`."""

    def __init__(self, window: int, limits: Limits, retain_tokens: int) -> None:
        total = limits.windows[window]
        super().__init__(limits.page_size, total, retain_tokens)
        self._window = window
        self._rewind_pages = self._pages_for(_REWIND_TOKENS)
        self._span = self._pages_for(window - 1) + self._rewind_pages + 1  # the most that it holds between steps
        if total <= self._span:
            raise ValueError(f"A window of {window} tokens needs more than {self._span} pages, and has {total}.")
        # What a step may add. It leaves room for a second window, or a long prompt would push out all that is kept.
        self._step_pages = max(1, min(self._pages_for(limits.step_tokens), total - 2 * self._span))
        # For each sequence, in pages: where it parts from all known prompts, and where it could start.
        self._parted: dict[Sequence, int] = {}
        self._started: dict[Sequence, int] = {}

    def room_to_stay(self) -> int:
        return self.available + self.pool.promised - self._step_pages

    def needed_to_stay(self, length: int, guesses: int) -> int:
        return min(self._pages_for(length), self._span)

    def reach(self, sequence: Sequence) -> int:
        # A newcomer reserves a whole window at once, so that it does not start on a prompt that it cannot finish.
        first = self._first_held(sequence.stored // self._page_size)
        return (first + self._span + self._step_pages) * self._page_size

    def shortfall(self, sequence: Sequence, length: int) -> int:
        return super().shortfall(sequence, min(length, self.reach(sequence)))

    def reserve(self, sequence: Sequence, length: int) -> int:
        return super().reserve(sequence, min(length, self.reach(sequence)))

    def describe(self, sequences: list[Sequence], fields: dict[str, Any]) -> None:
        width = fields["page_tables"].shape[1]
        fields.setdefault("windows", {})[self._window] = Paging(*self._take_paging(sequences, width))

    def advance(self, sequence: Sequence, first_new: int) -> None:
        prefixes, table = sequence.prefixes, self.tables[sequence]
        for index in range(first_new, len(prefixes)):
            self.pool.remember(prefixes[index], table[index])
        proven = list(self._proven(sequence))
        kept = [*proven, *self._likely(sequence)]
        for index in range(table.count(NO_PAGE), self._first_held(len(prefixes))):
            page, table[index] = table[index], NO_PAGE
            if not self.pool.is_shared(page) and not any(index in pages for pages in kept):
                self.pool.forget(page)
            self.pool.release([page])
        if not sequence.new_tokens:  # in a small pool, the rest of a prompt must not push out what it shares
            for pages in proven:
                for prefix in prefixes[pages.start : pages.stop]:
                    self.pool.refresh(prefix)

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        return self.tables[sequence].count(NO_PAGE) <= self._first_read(position)

    def fork(self, child: Sequence, parent: Sequence, position: int) -> None:
        table = self.tables[parent]
        first = max(table.count(NO_PAGE), self._first_held(position // self._page_size))
        shared = [self.pool.share(page) for page in table[first : self._pages_for(position)]]
        self.tables[child] = [NO_PAGE] * first + shared

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)  # its last window stays remembered, for the next turn of a chat
        self._parted.pop(sequence, None)
        self._started.pop(sequence, None)

    def longest_prefix(self, sequence: Sequence, prefixes: list[int]) -> int:
        self._parted[sequence] = max(len(prefixes), self._parted.get(sequence, 0))
        stop = len(prefixes)
        for index in reversed(range(stop)):
            if index < self._first_read(stop * self._page_size):
                break
            if self.pool.find(prefixes[index]) is None:
                stop = index
        return stop

    def adopt_prefix(self, sequence: Sequence, prefixes: list[int]) -> None:
        first = self._first_read(len(prefixes) * self._page_size)
        found = self._share_remembered(prefixes[first:])
        super().release(sequence)
        self.tables[sequence] = [NO_PAGE] * first + found
        self._started[sequence] = len(prefixes)

    def key(self, tokens: list[int], prefixes: list[int], index: int) -> Hashable:
        return prefixes[index]

    def last_window(self, prefixes: list[int]) -> list[int]:
        """The keys of the pages that a sequence needs, to start after these prefixes."""
        return prefixes[self._first_read(len(prefixes) * self._page_size) :]

    def _proven(self, sequence: Sequence) -> Iterator[range]:
        """The windows before the places that this sequence has in common with an earlier one."""
        for stop in (self._started.get(sequence, 0), self._parted.get(sequence, 0)):
            yield range(self._first_read(stop * self._page_size), stop)

    def _likely(self, sequence: Sequence) -> Iterator[range]:
        prompt = len(sequence.request.prompt)
        end = max(self._window + _QUESTION_TOKENS, _LEAST_END_TOKENS)
        yield range(min(prompt, _START_TOKENS) // self._page_size)
        yield range(max(0, prompt - end) // self._page_size, prompt // self._page_size)

    def _first_read(self, position: int) -> int:
        """The first page that a token at this position attends to."""
        return max(0, position + 1 - self._window) // self._page_size

    def _first_held(self, full_pages: int) -> int:
        return self._first_read((full_pages - self._rewind_pages) * self._page_size)
