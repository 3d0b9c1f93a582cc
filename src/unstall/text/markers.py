"""Finding the added tokens that a text spells out."""

import re
from collections.abc import Iterable

_WINDOW = 2**14  # a regular expression holds the GIL while it searches, so it is given this much at a time


class Markers:
    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted(filter(None, texts), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._longest = len(longest_first[0]) if longest_first else 0

    def split(self, text: str) -> list[str]:
        """Text and markers by turns, beginning and ending with text, which may be empty."""
        parts, taken, position = [], 0, 0
        while position < len(text):
            window_end = position + _WINDOW
            match = self._pattern.search(text, position, window_end + self._longest)
            if match and match.start() < window_end:
                parts += [text[taken : match.start()], match[0]]
                taken = position = match.end()
            else:
                position = window_end
        return [*parts, text[taken:]]
