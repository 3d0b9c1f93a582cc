"""Brings together the lines that begin alike, so that the prefix cache still holds what they share."""

import json
from collections.abc import Iterable, Iterator

from unstall.batch.lines import Line

WINDOW_LINES = 1000
WINDOW_CHARACTERS = 16 * 2**20

# In the order in which chat templates put them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")


def by_prefix(lines: Iterable[Line]) -> Iterator[Line]:
    """Sorted a window at a time, which bounds memory, and how far a line can move."""
    window: list[Line] = []
    characters = 0
    for line in lines:
        window.append(line)
        characters += line.size
        if len(window) == WINDOW_LINES or characters >= WINDOW_CHARACTERS:
            yield from _emptied_in_order(window)
            characters = 0
    yield from _emptied_in_order(window)


def _emptied_in_order(window: list[Line]) -> Iterator[Line]:
    window.sort(key=lambda line: json.dumps([line.body.get(name) for name in _PROMPT_FIELDS], sort_keys=True))
    yield from window
    window.clear()
