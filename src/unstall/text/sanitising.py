"""`sanitize_control_tokens`: a control token that a message spells out is encoded as the plain text that it is.

Such tokens are bracketed before the template sees them, which tells them from those that the template writes itself.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from unstall.text.markers import Markers

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # for private use, and the ones that transformers takes
_BRACKETS = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]+){_CLOSE}|[{_OPEN}{_CLOSE}]")


class Sanitiser:
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._tokens, self._markers = frozenset(control_tokens), Markers(control_tokens)

    def bracket(self, value: Any) -> Any:
        if isinstance(value, str):
            parts = self._markers.split(value.replace(_OPEN, "").replace(_CLOSE, ""))
            parts[1::2] = [_OPEN + token + _CLOSE for token in parts[1::2]]
            return "".join(parts)
        if isinstance(value, Mapping):
            return {key: self.bracket(item) for key, item in value.items()}
        return [self.bracket(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, prompt: str, usual: Callable[[str], list[int]], plain: Callable[[str], list[int]]) -> list[int]:
        """A template that cuts strings up may leave one bracket of a pair. That still divides the text."""
        first, *rest = _BRACKETS.split(prompt)
        ids = usual(first)
        for bracketed, following in zip(rest[::2], rest[1::2], strict=True):
            ids += continuing(plain if bracketed in self._tokens else usual, bracketed or "")
            ids += continuing(usual, following)
        return ids


def continuing(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """The ids of text that goes on from other text, so without the space that some vocabularies put at the start."""
    lead, ids = encode("\n"), encode("\n" + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)
