"""How a model writes its turn. Every string here is marked text.

turn = [reasoning] [text] [calls]
calls = first  head arguments tail  (next  head arguments tail)*  closer
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any

from unstall.core.frozen import frozen
from unstall.tools.marks import NAME, SLOT, TAG, Marks, common_end


@frozen
class ReasoningFormat:
    opener: str
    closer: str
    before_closer: str = ""  # the template's white space
    after_closer: str = ""


@frozen
class Channels:
    """Harmony's, as gpt-oss has them. A turn is several messages, each with a heading that names its channel.

    A template shows only reasoning, then an answer or a call. Its models may also say something before a call, reason
    twice, or add to a heading.
    """

    channel: str  # before the channel's name
    says: str  # after the heading
    between: str  # from one message to the next one's heading

    @property
    def preamble(self) -> str:
        """The heading of words for the user that do not end the turn."""
        return f"{self.channel}commentary{self.says}"


@frozen
class JsonArguments:
    separators: tuple[str, str] | None = (", ", ": ")  # None where the template spreads them over lines


@frozen
class ValueMarkers:
    opener: str  # from the key to the value
    closer: str


@frozen
class KeyedArguments:
    """Each argument on its own, in tags or as in Python. A string is written as it is, and any other value as JSON."""

    first: str  # before the first key
    between: str  # from a value's closer to the next key
    last: str  # after the last value's closer
    empty: str  # in place of all those
    markers: Mapping[str, ValueMarkers]  # by JSON type
    wrapper: tuple[str, str] | None = None  # round a string that has awkward characters, as XML's CDATA is
    nests: bool = False  # objects are written as the arguments are, not as JSON, and so are the strings in arrays
    is_escaped: bool = False  # whether the template puts the backslashes into a quoted string

    @property
    def quote(self) -> str | None:
        """Where strings end at a quotation mark, so that one inside needs a backslash."""
        closer = self.markers["string"].closer
        return closer if closer in ("'", '"') else None

    @property
    def string_end(self) -> str:
        """What ends a string, even where the model leaves out the white space before it."""
        return self.markers["string"].closer.lstrip()


@frozen
class CallFormat:
    first: str  # up to and including the first call's name, in a turn with no text
    after_text: str | None  # the same after text; None if there can be none
    next: str | None  # up to and including a further call's name; None if there can be none
    head: str
    arguments: JsonArguments | KeyedArguments
    tail: str
    closer: str
    other_leads: tuple[str, ...] = ()  # that models write in place of `first` and `head`, for a turn's only call
    other_firsts: tuple[str, ...] = ()  # that they write in place of `first` or `after_text`

    @property
    def first_leads(self) -> tuple[str, ...]:
        """The ways to begin a turn's calls, up to the arguments."""
        return (*(first.lstrip() + self.head for first in (self.first, *self.other_firsts)), *self.other_leads)

    @cached_property
    def ending(self) -> str:
        """The text that every call ends with."""
        style = self.arguments
        ends = (style.last, style.empty) if isinstance(style, KeyedArguments) else ("}",)
        return SLOT.split(common_end(*(end + self.tail for end in ends)))[-1]

    @property
    def without_opener(self) -> str | None:
        """`first` as it is when the model forgets the tag that it begins with, if that can still be told from text."""
        first = self.first.lstrip()
        tag = TAG.match(first)
        rest = first[tag.end() :].lstrip() if tag else NAME
        return rest if len(rest) > 3 and rest.endswith(NAME) else None


@frozen
class Habits:
    """What a template needs of the messages that it is given."""

    arguments_as_text: bool = False
    needs_reasoning: bool = False  # in each assistant's message, if only an empty one
    refuses_text_with_reasoning: bool = False  # in a message with calls
    drops_calls_after_text: bool = False
    list_opener: str | None = None  # it asks for calls as a JSON list after this, but writes none: they go in the text
    takes_system: bool = True
    takes_late_system: bool = True
    alternates: bool = False  # it refuses a user's message after another, or after a result
    arguments_without_tools: type | None = None  # dict or str, if it writes such calls out when no tools are offered

    def with_calls_in_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """An assistant's message, for a template that may leave that to us."""
        if self.list_opener is None or "tool_calls" not in message:
            return message
        written = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
        return message | {"content": message["content"] + self.list_opener + written}


@frozen
class Format:
    header: str = ""  # from the end of a question to the start of the turn
    reasoning: ReasoningFormat | None = None
    text_opener: str = ""
    text_closer: str = ""
    calls: CallFormat | None = None
    habits: Habits = field(default_factory=Habits)
    problem: str | None = None  # why `calls` is the fixed format, and not the template's own

    @cached_property
    def channels(self) -> Channels | None:
        tags = re.fullmatch(f"({TAG.pattern})final({TAG.pattern})", self.text_opener)
        if not tags or not self.reasoning or self.reasoning.opener != f"{tags[1]}analysis{tags[2]}":
            return None
        return Channels(tags[1], tags[2], self.reasoning.closer)

    def describe(self, marks: Marks) -> str:
        """Of the calls, in a line."""
        if self.problem or self.calls is None:
            return f"a fixed format, as the template {self.problem}"
        style = self.calls.arguments
        kind = "JSON" if isinstance(style, JsonArguments) else "Python-style" if style.quote else "tagged"
        lead = " ".join(SLOT.sub("...", marks.spell(self.calls.first).replace(NAME, "NAME")).split())
        return f"the template's own, {kind}: {lead}"

    def end_tokens(self, listed: Collection[int], marks: Marks) -> frozenset[int]:
        """Some checkpoints list, as an end token, a marker that more of the turn can follow."""
        markers = [self.text_opener]
        if self.reasoning:
            markers += [self.reasoning.opener, self.reasoning.closer]
        if self.calls:
            markers += [self.calls.first, self.calls.after_text or "", self.calls.next or "", self.calls.head]
        return frozenset(listed) - {marks.token_of.get(mark) for mark in "".join(markers)}
