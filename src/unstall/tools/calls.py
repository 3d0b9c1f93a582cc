"""Reading one call from text that the grammar has let through."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from unstall.core.frozen import frozen
from unstall.tools.arguments_grammar import json_value
from unstall.tools.format import KeyedArguments, ValueMarkers
from unstall.tools.lark import SLOT_PATTERNS, Lark
from unstall.tools.marks import CALL_ID, NAME, SLOT, leading_space
from unstall.tools.matching import accepts
from unstall.tools.offer import Offer
from unstall.tools.schemas import Schema, parameters_of
from unstall.tools.values import OTHER_KEY, PYTHON_WORDS, Values, unescaped, values_of


def _finite(text: str) -> float:
    """JSON has no infinity, which Python would make of 1e999."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


_DECODER = json.JSONDecoder(parse_float=_finite, parse_int=lambda text: int(Decimal(text)), parse_constant=int)


@frozen
class ReadCall:
    name: str
    arguments: dict[str, Any]
    id: str | None  # where the format has the model write one
    length: int


class _Incomplete(Exception):
    pass


def read_call(offer: Offer, leads: Iterable[str], text: str) -> ReadCall | None:
    """The call that `text` begins with, if all of it is there. `leads` are what may come before its arguments."""
    for lead in leads:
        cursor = _Cursor(text, offer)
        try:
            cursor.pass_over(lead)
            name = cursor.slots[NAME]
            style = offer.calls.arguments
            arguments = cursor.keyed(offer.schemas[name], style) if isinstance(style, KeyedArguments) else cursor.json()
            cursor.pass_over(offer.calls.tail)
        except (_Incomplete, RecursionError):
            continue
        return ReadCall(name, arguments, cursor.slots.get(CALL_ID), cursor.position)
    return None


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


class _Cursor:
    def __init__(self, text: str, offer: Offer) -> None:
        self._text, self.position = text, 0
        self._patterns = SLOT_PATTERNS | {NAME: _any_of(offer.schemas)}
        self.slots: dict[str, str] = {}

    def pass_over(self, marked: str) -> None:
        self.slots |= zip(SLOT.findall(marked), self._match(self._pattern(marked)).groups(), strict=True)

    def _pattern(self, marked: str) -> str:
        return "".join(f"({self._patterns[mark]})" if mark in self._patterns else re.escape(mark) for mark in marked)

    def json(self) -> Any:
        try:
            value, self.position = _DECODER.raw_decode(self._text, self.position)
        except (ValueError, RecursionError):
            raise _Incomplete from None
        return value

    def keyed(self, root: Schema, style: KeyedArguments) -> dict[str, Any]:
        parameters = parameters_of(root, root)
        keys = "|".join(filter(None, [_any_of(parameters.schemas), OTHER_KEY + "?" if parameters.others else ""]))
        openers = _any_of({markers.opener for markers in style.markers.values()})
        arguments: dict[str, Any] = {}
        while not self._takes(style.last if arguments else style.empty):
            lead = self._pattern(style.between if arguments else style.first)
            key = self._match(f"{lead}(?P<key>{keys})(?={openers})")["key"]
            allowed = values_of(parameters.schemas.get(key, parameters.others), root, style)
            for markers in sorted(allowed, key=lambda markers: -len(markers.opener)):
                if self._takes(markers.opener):
                    arguments[key] = self._value(root, style, markers, allowed[markers])
                    break
            else:
                raise _Incomplete
        return arguments

    def _value(self, root: Schema, style: KeyedArguments, markers: ValueMarkers, values: Values) -> Any:
        """With its closer. Text that could be a string or another of the parameter's values is the other."""
        if values.any_string:
            return _typed(self._string(style), root, style, values)
        if style.nests and markers != style.markers["string"]:
            return self._nested(style)
        start = self.position
        for word in values.words:
            if self._takes(word + markers.closer):
                return PYTHON_WORDS[word]
        may_be_string = bool(values.strings or values.patterns)
        try:
            value = self.json()
            written = self._text[start : self.position]
            if self._takes(markers.closer) and (not may_be_string or _fits(written, root, values)):
                return value
        except _Incomplete:
            pass
        if not may_be_string:
            raise _Incomplete
        self.position = start
        return self._string(style)

    def _nested(self, style: KeyedArguments) -> Any:
        """Such a value shows its own type."""
        colon = style.markers["integer"].opener
        if self._takes(style.markers["string"].opener.removeprefix(colon)):
            return self._string(style)
        for word, value in PYTHON_WORDS.items():
            if self._takes(word):
                return value
        if self._takes("["):
            return [self._nested(style) for _ in self._members(style.between, "]")]
        if not self._text.startswith(style.first + '"', self.position) and self._takes(style.first):
            key = f"({OTHER_KEY}){re.escape(colon)}"
            return {self._match(key)[1]: self._nested(style) for _ in self._members(style.between, style.last)}
        return self.json()

    def _members(self, separator: str, closer: str) -> Iterator[None]:
        """Stops at the start of each."""
        while not self._takes(closer):
            self._takes(separator)
            self._match(" *")  # after JSON's own comma
            yield

    def _string(self, style: KeyedArguments) -> str:
        if style.quote:
            if self._text.find(style.quote, self.position) < 0:  # far quicker, while a long string is being written
                raise _Incomplete
            plain = rf"[^{style.quote}\\]*"
            written = self._match(rf"{plain}(?:\\.{plain})*")[0]
            self.pass_over(style.quote)
            return unescaped(written)
        start, end = self.position, self._text.find(style.string_end, self.position)
        if end < 0:
            raise _Incomplete
        self.position = end + len(style.string_end)
        return self._text[start:end].removesuffix(leading_space(style.markers["string"].closer))

    def _takes(self, text: str) -> bool:
        match = re.compile(self._pattern(text)).match(self._text, self.position)
        if match:
            self.position = match.end()
        return bool(match)

    def _match(self, pattern: str) -> re.Match[str]:
        match = re.compile(pattern, re.DOTALL).match(self._text, self.position)
        if match is None:
            raise _Incomplete
        self.position = match.end()
        return match


def _typed(text: str, root: Schema, style: KeyedArguments, values: Values) -> Any:
    if text in values.words:
        return PYTHON_WORDS[text]
    if _fits(text, root, values):
        return _DECODER.decode(text)
    if style.wrapper and text.startswith(style.wrapper[0]) and text.endswith(style.wrapper[1]):
        return text.removeprefix(style.wrapper[0]).removesuffix(style.wrapper[1])
    return text


def _fits(text: str, root: Schema, values: Values) -> bool:
    if not values.schemas:
        return False
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    lark = Lark({})
    return accepts(lark.grammar(json_value(lark, values.json_schema(), root, None)), text)
