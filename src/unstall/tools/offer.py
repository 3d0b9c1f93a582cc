"""What one turn may hold, and the markers that follow from that. The grammar and the parser both work from this."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property

from unstall.core.frozen import frozen
from unstall.tools.format import CallFormat, Format
from unstall.tools.marks import NAME, SLOT, common_start, first_marker, leading_space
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


@frozen
class Entry:
    """A way into a call."""

    trigger: str  # once the model has written this, it must go on
    opener: str  # which begins with the trigger, and ends with the slot for the name
    name: str | None = None  # if the trigger names the tool


@frozen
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
        openers = [self.calls.after_text.lstrip(), *self.calls.other_firsts]
        if (short := self.calls.without_opener) and short.startswith("<") and not self.format.text_opener:
            openers.append(short)
        return tuple(Entry(self._trigger(opener), opener) for opener in openers)

    @cached_property
    def entries_beside_answer(self) -> tuple[Entry, ...]:
        """In place of a text that follows a grammar. That may be JSON too, so bare JSON must name a tool."""
        first = self.calls.first.lstrip()
        if first.startswith("{"):
            lead = first + self.calls.head
            return tuple(Entry(SLOT.split(lead.replace(NAME, name))[0], first, name) for name in self.schemas)
        return tuple(Entry(self._trigger(opener), opener) for opener in (first, *self.calls.other_firsts))

    def _trigger(self, opener: str) -> str:
        """It goes on past whatever it shares with the text's closer."""
        shared = common_start(opener, self.format.text_closer)
        rest = opener[len(shared) :]
        return shared + leading_space(rest) + first_marker(rest)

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
    if found.text_opener and end.endswith(found.text_opener.rstrip()):
        return Place.TEXT
    if reasoning and end.endswith(reasoning.closer) and not found.channels:  # there, every prompt ends so
        return Place.BODY
    if reasoning and end.endswith(reasoning.opener):
        return Place.REASONING
    if not is_prefilled:
        return Place.START
    if reasoning is None:
        return Place.TEXT
    header = found.header.strip().removesuffix(reasoning.opener).rstrip()
    turn = end[end.rfind(header) + len(header) :] if header and header in end else end
    return Place.REASONING if turn.rfind(reasoning.opener) > turn.rfind(reasoning.closer) else Place.TEXT
