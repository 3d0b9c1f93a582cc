"""What one turn may hold, and the markers that follow from that. The grammar and the parser both work from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from unstall.tools.format import CallFormat, Format
from unstall.tools.marks import NAME, first_marker
from unstall.tools.schemas import Schema


class Place(Enum):
    """In a turn."""

    START = auto()  # where reasoning may begin
    REASONING = auto()
    BODY = auto()  # past any reasoning, and before text or calls
    TEXT = auto()
    CALLS = auto()


class Choice(Enum):
    NONE = auto()
    AUTO = auto()
    REQUIRED = auto()


@dataclass(frozen=True)
class Entry:
    """A way into a call."""

    trigger: str  # once the model has written this, it must go on
    opener: str  # which begins with the trigger, and ends with the slot for the name
    name: str | None = None  # if the trigger names the tool


@dataclass(frozen=True)
class Offer:
    format: Format
    start: Place  # where the prompt leaves the model
    schemas: Mapping[str, Schema]  # of the tools that may be called, by name
    choice: Choice = Choice.AUTO
    parallel: bool = True

    @property
    def calls(self) -> CallFormat:
        assert self.format.calls
        return self.format.calls

    @cached_property
    def entries_in_text(self) -> tuple[Entry, ...]:
        if not self.schemas or not self.calls.after_text:
            return ()
        openers = [self.calls.after_text.lstrip()]
        if (short := self.calls.without_opener) and short.startswith("<") and not self.format.text_opener:
            openers.append(short)
        return tuple(Entry(first_marker(opener), opener) for opener in openers)

    @cached_property
    def entries_at_start(self) -> tuple[Entry, ...]:
        """Of a text with no opener. They are less sure signs, which count only before anything else is written."""
        if not self.schemas or self.format.text_opener:
            return ()
        first, short, name_end = self.calls.first.lstrip(), self.calls.without_opener, self.calls.head[:1]
        known = [entry.opener for entry in self.entries_in_text]
        entries = [] if first in known else [Entry(first_marker(first), first)]
        if short and short not in known and name_end == '"' and short[:-1].isascii():
            # JSON may as well be the answer, so only the name of a tool commits.
            entries += [Entry(short.replace(NAME, name) + name_end, short, name) for name in self.schemas]
        return tuple(entries)

    @cached_property
    def entries_in_reasoning(self) -> tuple[Entry, ...]:
        """A model may go from reasoning to a call without closing it."""
        reasoning = self.format.reasoning
        if reasoning is None or self.format.text_opener or self.choice is Choice.NONE:
            return ()
        return tuple(entry for entry in self.entries_in_text[:1] if not reasoning.closer.startswith(entry.trigger))


def starting_place(found: Format, prompt: str, is_prefilled: bool = False) -> Place:
    """Where a prompt that ends with this marked text leaves the model."""
    end, reasoning = prompt.rstrip(), found.reasoning
    if found.text_opener and end.endswith(found.text_opener):
        return Place.TEXT
    if reasoning and end.endswith(reasoning.closer):
        return Place.BODY
    if reasoning and end.endswith(reasoning.opener):
        return Place.REASONING
    if not is_prefilled:
        return Place.START
    turn = end.rpartition(found.header.strip().removesuffix(reasoning.opener))[2] if reasoning and found.header else end
    is_open = reasoning and turn.rfind(reasoning.opener) > turn.rfind(reasoning.closer)
    return Place.REASONING if is_open else Place.TEXT
