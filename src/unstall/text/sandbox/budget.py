"""The time and memory that one rendering of a template may use. Both grow with what it is given to render."""

import sys
import time
from collections.abc import ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from types import MethodType
from typing import Any, NoReturn, TypeVar

from jinja2.utils import Namespace

from unstall.core.errors import CheckpointError

# Each limit is a base, and so much more for each character of input.
_SECONDS, _SECONDS_PER_CHARACTER = 3.0, 5e-6
_BYTES, _BYTES_PER_CHARACTER = 32 * 2**20, 64
_OUTPUT, _OUTPUT_PER_CHARACTER = 2**20, 8
_LARGEST_INPUT = 2**28

SCALARS = frozenset((int, float, bool, type(None)))
_NODE = 16  # about the characters that a number, or the punctuation round an item, takes
_RECORD = 160  # the bytes that it takes to keep track of a value
_SMALL = 2**14  # bytes, which take too little time to be worth a look at the clock
_COLLECTIONS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)

_Value = TypeVar("_Value")


def refuse(excess: str) -> NoReturn:
    raise CheckpointError(
        f"The chat template {excess}, so it was stopped. Load the model with a sound chat_template= (--chat-template)."
    )


def written_size(value: Any, limit: int) -> int:
    """About how many characters `value` has when written out. Counting stops once past `limit`.

    A list that holds another twice is small in memory, but printing, comparing or hashing it visits both.
    """
    size, level, depth = _NODE, [value], 0
    while level:
        below: list[Any] = []
        depth += 1
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif type(item) not in SCALARS:
                for children in _children(item):
                    size += len(children) * (_NODE + depth)
                    if size > limit:
                        return size
                    below += children
        level = below
    return size


def _children(value: Any) -> tuple[Any, ...]:
    if isinstance(value, dict):
        return value.keys(), value.values()
    if isinstance(value, _COLLECTIONS):
        return (value,)
    if isinstance(value, Namespace):
        return _children(value._Namespace__attrs)
    return ([value.__self__],) if isinstance(value, MethodType) else ()


class Budget:
    def __init__(self, variables: Any) -> None:
        given = written_size(variables, _LARGEST_INPUT)
        self.most_output = _OUTPUT + _OUTPUT_PER_CHARACTER * given
        self._most_bytes = _BYTES + _BYTES_PER_CHARACTER * given
        self._seconds = _SECONDS + _SECONDS_PER_CHARACTER * given
        self._deadline = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds
        self._used = 0
        self._made: dict[int, tuple[Any, int]] = {}  # values and their sizes, by id

    def tick(self) -> None:
        """Only this thread's own work counts, so a busy machine refuses nothing. That clock is the slower to read."""
        if time.monotonic() > self._next_look:
            left = self._deadline - time.thread_time()
            if left <= 0:
                refuse(f"ran past its limit of {self._seconds:.0f} seconds")
            self._next_look = time.monotonic() + left

    def size_of(self, value: Any) -> int:
        if type(value) is str:
            return len(value)
        return _NODE if type(value) in SCALARS else written_size(value, self._most_bytes)

    def reserve(self, size: int) -> None:
        """Call before making something of this size."""
        self.tick()
        if self._used + size > self._most_bytes:
            self._forget_unused()
            if self._used + size > self._most_bytes:
                refuse(f"needs more than its limit of {self._most_bytes >> 20} MiB of memory")

    def spend(self, size: int) -> None:
        if size > _SMALL or self._used + size > self._most_bytes:
            self.reserve(size)
        self._used += size

    def keep(self, value: _Value, contents: int = 0) -> _Value:
        """Count a new value, and the `contents` bytes that were made with it, for as long as the template holds it."""
        if id(value) not in self._made:
            size = sys.getsizeof(value) + contents + _RECORD
            self.spend(size)
            self._made[id(value)] = value, size
        return value

    def _forget_unused(self) -> None:
        """Many templates add to one string, turn by turn. Its earlier values are garbage, and must not count."""
        unused = (object(), 0)
        references_if_unused = sys.getrefcount(unused[0])
        for key in reversed(list(self._made)):  # a container is newer than its contents, and lets go of them
            if sys.getrefcount(self._made[key][0]) <= references_if_unused:
                self._used -= self._made.pop(key)[1]


BUDGET: ContextVar[Budget] = ContextVar("budget")
