"""Who holds each page of a pool, and which are remembered for later prompts. Slots are given out in the same way."""

import heapq
from collections import Counter
from collections.abc import Hashable

from unstall.engine.state.growth import Growth


class PagePool:
    def __init__(self, total: int, retain: int) -> None:
        """Up to `retain` remembered pages outlive their holders."""
        self.total = total
        self.growth: Growth | None = None  # for a pool that may get more than `total`
        self._retain = retain
        self._holders: dict[int, int] = {}
        self._untouched = 0  # this id and all above it
        self._free: list[int] = []  # a heap: low ids go out first, so only as much memory is touched as was needed
        self._idle: dict[int, None] = {}  # remembered and not held, least recently used first
        self._pages: dict[Hashable, int] = {}  # the remembered ones, by what they hold
        self._keys: dict[int, Hashable] = {}
        self._claimed: Counter[Hashable] = Counter()

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    @property
    def unused(self) -> int:
        """How many can be taken without forgetting any."""
        return self.available - len(self._idle)

    @property
    def to_come(self) -> int:
        """How many more it may grow by."""
        return self.growth.ceiling - self.total if self.growth else 0

    @property
    def promised(self) -> int:
        """The same, unless memory is known to be short."""
        return 0 if self.growth and self.growth.is_refused else self.to_come

    @property
    def remembered(self) -> list[Hashable]:
        return list(self._pages)

    def grow_for(self, count: int) -> int:
        """Try to make room for this many more to be held. Returns how many it gained."""
        assert self.growth is not None
        before = self.total
        self.total = self.growth.larger(before, len(self._holders) + count, len(self._idle))
        return self.total - before

    def take(self) -> int:
        if not self._free and self._untouched < self.total:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self._forget_one()
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def holders(self, page: int) -> int:
        return self._holders[page]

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
            self._forget_one()

    def find(self, key: Hashable) -> int | None:
        return self._pages.get(key)

    def remember(self, key: Hashable, page: int) -> bool:
        """Offer a held page to later prompts. It takes the place of an idle twin, but not of one that is held."""
        twin = self._pages.get(key)
        if not self._retain or page in self._keys or twin in self._holders:
            return False
        if twin is not None:
            self.forget(twin)
        self._pages[key], self._keys[page] = page, key
        return True

    def refresh(self, key: Hashable) -> None:
        """If its page is idle, make that the last to be dropped."""
        page = self._pages.get(key)
        if page in self._idle:
            self._idle[page] = self._idle.pop(page)

    def forget(self, page: int) -> None:
        """Call before writing to a page that may be remembered."""
        if page not in self._keys:
            return
        del self._pages[self._keys.pop(page)]
        if page in self._idle:
            del self._idle[page]
            heapq.heappush(self._free, page)

    def claim(self, keys: list[Hashable], room: int) -> None:
        """Let `room` more pages outlive their holders, and drop those under these keys last."""
        self._claimed.update(keys)
        self._retain += room

    def unclaim(self, keys: list[Hashable], room: int) -> None:
        for key in keys:
            self._claimed[key] -= 1
            if not self._claimed[key]:
                del self._claimed[key]
        self._retain -= room

    def forget_unclaimed(self, key: Hashable) -> None:
        if key in self._pages and key not in self._claimed:
            self.forget(self._pages[key])

    def _forget_one(self) -> None:
        unclaimed = (page for page in self._idle if self._keys[page] not in self._claimed)
        self.forget(next(unclaimed, next(iter(self._idle))))
