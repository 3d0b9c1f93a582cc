"""When a pool asks its back end for more memory, and how much."""

from collections.abc import Callable

_SPARE = 4  # units, for what is taken only if it is free: drafts' slots, snapshots and their pages
_PATIENCE = 32  # how often a size that was refused is passed over before the back end is asked again


class Growth:
    """It counts and never looks at a clock, so that ranks which each have a scheduler ask alike."""

    def __init__(self, grow: Callable[[int], bool], ceiling: int) -> None:
        self._grow, self.ceiling = grow, ceiling
        self._refused: int | None = None  # the least such size
        self._passed_over = 0

    @property
    def is_refused(self) -> bool:
        return self._refused is not None

    def larger(self, total: int, needed: int, remembered: int) -> int:
        """The pool's new size. It grows in few steps, and without forgetting what is remembered, if memory allows."""
        used = needed + remembered
        if used + used // 8 + _SPARE <= total:
            return total
        if self._passed_over >= _PATIENCE:
            self.ask_again()
        for size in (used + used // 2 + _SPARE, needed):
            size = min(size, self.ceiling)
            if size > total and self._try(size):
                return size
        return total

    def ask_again(self) -> None:
        self._refused, self._passed_over = None, 0

    def _try(self, size: int) -> bool:
        if self._refused is not None and size >= self._refused:
            self._passed_over += 1
            return False
        if self._grow(size):
            return True
        self._refused = size
        return False
