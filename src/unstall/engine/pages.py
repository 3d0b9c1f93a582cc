"""Who holds each page of the KV cache, and which full pages are remembered for later prompts."""

import heapq
from itertools import count

ROOT = 0  # the id of the empty prefix
# A page's tokens and the id of the prefix before them. Compared whole, so no collision can serve the wrong state.
_Key = tuple[int, tuple[int, ...]]


class Pages:
    def __init__(self, total: int, retain: int) -> None:
        """Up to `retain` remembered pages outlive their holders."""
        self.total = total
        self._retain = retain
        self._holders: dict[int, int] = {}
        self._untouched = 0  # this id and all above it
        self._free: list[int] = []  # a heap: low ids go out first, so only as much memory is touched as was needed
        self._idle: dict[int, None] = {}  # remembered and not held, least recently used first
        self._known: dict[_Key, tuple[int, int]] = {}  # to (page, prefix id)
        self._keys: dict[int, _Key] = {}
        self._prefix_ids = count(ROOT + 1)

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    def take(self) -> int:
        if not self._free and self._untouched < self.total:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self._drop_oldest()
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix must outlive its continuations, which cannot be found without it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)
        while len(self._idle) > self._retain:
            self._drop_oldest()

    def find(self, prefix: int, tokens: list[int]) -> tuple[int, int] | None:
        """The page that holds these tokens after that prefix, and the id of the longer prefix."""
        return self._known.get((prefix, tuple(tokens)))

    def remember(self, prefix: int, tokens: list[int], page: int) -> int:
        """Offer a full page to later prompts. Returns the id of the longer prefix."""
        key = (prefix, tuple(tokens))
        if key in self._known:
            return self._known[key][1]
        longer = next(self._prefix_ids)
        if self._retain and page not in self._keys:
            self._known[key], self._keys[page] = (page, longer), key
        return longer

    def forget(self, page: int) -> None:
        """Call before writing to a page that may be remembered."""
        if page in self._keys:
            del self._known[self._keys.pop(page)]

    def _drop_oldest(self) -> None:
        page = next(iter(self._idle))
        del self._idle[page]
        self.forget(page)
        heapq.heappush(self._free, page)
