"""Marked text: a string in which a special token, or a slot of a call, is one character.

A special token is not the text that spells it. Those characters are surrogates, which no decoded text can hold.
"""

import re
from collections.abc import Mapping
from itertools import takewhile

from unstall.text.markers import Markers

NAME, CALL_ID, INDEX = "\udffd", "\udffe", "\udfff"  # slots: the tool's name, the call's id, and its place in the turn
ID_PATTERN = "[a-zA-Z0-9]{9}"  # Mistral's templates take no other kind, and the rest take any
SLOT = re.compile(f"[{NAME}-{INDEX}]")
SPECIAL_MARKS = [chr(code) for code in range(0xD800, ord(NAME))]
SPECIAL = re.compile("[\ud800-\udffc]")
# A special token, or what looks like one.
TAG = re.compile(rf"{SPECIAL.pattern}|<[^<>\s{NAME}-{INDEX}]+>|\[/?[A-Z_][A-Z_ ]*\]")

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


class Marks:
    """Gives each special token its character, when it first turns up in a template's text."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._ids, self._markers = special_tokens, Markers(special_tokens)
        self._spellings: dict[str, str] = {}
        self.of_token: dict[int, str] = {}
        self.token_of: dict[str, int] = {}

    def mark(self, text: str) -> str:
        parts = self._markers.split(text)
        parts[1::2] = map(self._character, parts[1::2])
        return "".join(parts)

    def spell(self, marked: str) -> str:
        return SPECIAL.sub(lambda match: self._spellings[match[0]], marked)

    def _character(self, spelling: str) -> str:
        token = self._ids[spelling]
        if token not in self.of_token:
            if len(self.of_token) == len(SPECIAL_MARKS):
                return spelling
            character = SPECIAL_MARKS[len(self.of_token)]
            self.of_token[token], self.token_of[character], self._spellings[character] = character, token, spelling
        return self.of_token[token]


def atoms(marked: str) -> list[str]:
    """Tags, words and single characters. No format divides one."""
    return _ATOM.findall(marked)


def _shared(rows: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


def common_start(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared([atoms(text)[::-1] for text in texts])))


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def first_marker(marked: str) -> str:
    """The least of `marked` that is unmistakable: its first tag, or else its first word and the character after."""
    text = marked.lstrip()
    literal = SLOT.split(text)[0]
    if tag := TAG.match(literal):
        return tag[0]
    if literal.startswith("<"):
        return literal
    start = re.match(rf".*?(\w+\W|{TAG.pattern})", literal, re.DOTALL)
    return start[0] if start else literal
