"""`Splitter`: marked text in, and out the reasoning, the text and the whole calls that can no longer change."""

from collections.abc import Callable, Iterable, Sequence

from unstall.core.frozen import frozen
from unstall.core.tool_call import ToolCall
from unstall.tools.calls import read_call
from unstall.tools.format import Channels
from unstall.tools.grammar import call_grammar
from unstall.tools.history import new_call_id
from unstall.tools.marks import SPECIAL
from unstall.tools.matching import STAND_INS, accepts
from unstall.tools.offer import Choice, Entry, Offer, Place

_SPACE = " \t\r\n"  # as in the grammar
_RECIPIENT = "to="  # in a channel's heading


@frozen
class Delta:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Splitter:
    """Divides marked text. It holds back what may be the start of a marker, and white space that may come before one.

    With `is_answer`, the text follows a grammar of its own, so nothing in it is a marker. Unless it
    `splits_reasoning`, that stays in the text, as it was written.
    """

    def __init__(
        self,
        offer: Offer,
        is_answer: bool = False,
        splits_reasoning: bool = True,
        is_new_id: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self.place = offer.start
        self._offer, self._is_answer, self._splits_reasoning = offer, is_answer, splits_reasoning
        self._is_new_id = is_new_id
        self._used_ids: set[str] = set()
        self._may_call = bool(offer.schemas) and offer.choice is not Choice.NONE
        self._held = ""
        self._is_fresh = self.place is not Place.TEXT  # nothing but white space has come since the last marker
        self._after_reasoning = False
        self._ended: set[Place] = set()  # where the turn has had a message already, in a format with channels
        self._leads: tuple[str, ...] = ()  # what may come before the next call's arguments
        self._text = self._reasoning = ""  # not yet given out
        self._calls: tuple[ToolCall, ...] = ()

    def push(self, marked: str) -> Delta:
        self._held += marked
        if self.place is not Place.CALLS or self._may_end_call(len(marked)):
            while self._step():
                pass
        return self._delta()

    def finish(self) -> Delta:
        """A call that was cut short is dropped, as is a marker that has got as far as a special token."""
        held, self._held = SPECIAL.split(self._held)[0], ""
        if self.place is Place.REASONING and not self._splits_reasoning:
            self._text += held
        elif self.place is Place.REASONING:
            self._reasoning += held.strip() if self._is_fresh else held.rstrip()
        elif self.place is Place.TEXT or (self.place is not Place.CALLS and self._may_be_bare_text()):
            self._text += held.lstrip() if self._after_reasoning and self.place is Place.BODY else held
        return self._delta()

    def _delta(self) -> Delta:
        delta = Delta(self._text, self._reasoning, self._calls)
        self._text, self._reasoning, self._calls = "", "", ()
        return delta

    def _may_be_bare_text(self) -> bool:
        must_call = self._may_call and self._offer.choice is Choice.REQUIRED
        return not must_call and not (self._may_call and self._offer.format.text_opener)

    def _step(self) -> bool:
        """Whether to take another."""
        match self.place:
            case Place.START:
                return self._at_start()
            case Place.REASONING:
                return self._in_reasoning()
            case Place.BODY:
                return self._at_body()
            case Place.TEXT:
                return self._in_text()
        return self._in_calls()

    def _at_start(self) -> bool:
        reasoning, held = self._offer.format.reasoning, self._held.lstrip(_SPACE)
        markers = (reasoning.opener, reasoning.closer) if reasoning else ()
        for marker, place in zip(markers, (Place.REASONING, Place.BODY), strict=False):
            if held.startswith(marker):
                self._pass_reasoning_marker(marker, place)
                return True
        if any(marker.startswith(held) for marker in markers):
            return False
        self.place = Place.BODY
        return True

    def _in_reasoning(self) -> bool:
        assert self._offer.format.reasoning
        closer, entries = self._offer.format.reasoning.closer, self._offer.entries_in_reasoning
        if self._is_fresh and self._splits_reasoning:
            self._held = self._held.lstrip(_SPACE)
        text, marker = self._take_until([closer, *(entry.trigger for entry in entries)])
        if self._splits_reasoning:
            self._reasoning += text
        else:
            self._text += text
        self._is_fresh = self._is_fresh and not text
        if marker == closer:
            self._ended.add(Place.REASONING)
            self._pass_reasoning_marker(closer, Place.BODY)
        elif marker:
            self._enter(entries)
        return bool(marker)

    def _pass_reasoning_marker(self, marker: str, place: Place) -> None:
        space, _, self._held = self._held.partition(marker)
        self.place, self._after_reasoning = place, self._splits_reasoning
        if not self._splits_reasoning:
            self._text += space + marker

    def _at_body(self) -> bool:
        offer, held = self._offer, self._held.lstrip(_SPACE)
        opener = offer.format.text_opener
        entries = offer.entries_at_start + offer.entries_in_text if self._may_call else ()
        if self._is_answer and self._may_call:
            entries = offer.entries_beside_answer
        if not held:
            return False
        if offer.format.channels and (is_passed := self._pass_heading(offer.format.channels, held)) is not None:
            return is_passed
        if opener and held.startswith(opener):
            self._held, self.place = held[len(opener) :], Place.TEXT
            if not self._is_answer:
                self._is_fresh = True
                return True
        elif opener.startswith(held):
            return False
        elif not self._may_be_bare_text():
            self._held, self.place, self._leads = held, Place.CALLS, offer.calls.first_leads
        elif any(held.startswith(entry.trigger) for entry in entries):
            self._enter(entries)
        elif any(entry.trigger.startswith(held) for entry in entries):
            return False
        else:
            if self._after_reasoning and offer.format.reasoning:
                self._held = self._held.removeprefix(offer.format.reasoning.after_closer) if self._is_answer else held
            self.place = Place.TEXT
        self._is_fresh = False
        return True

    def _pass_heading(self, channels: Channels, held: str) -> bool | None:
        """False if it is not whole yet. None if what is held is no heading, or is a call's."""
        starts = (channels.channel, _RECIPIENT)
        heading, says, rest = held.partition(channels.says)
        if not held.startswith(starts):
            return False if any(start.startswith(held) for start in starts) else None
        if not says:
            return False
        if _RECIPIENT in heading and self._may_call:
            return None
        # A message to a tool that was not offered is not for the user either.
        self.place = Place.REASONING if "analysis" in heading or _RECIPIENT in heading else Place.TEXT
        self._held, self._is_fresh = rest, not self._is_answer
        gap = "\n\n" if self.place in self._ended else ""
        if self.place is Place.REASONING and self._splits_reasoning:
            self._reasoning += gap
        else:
            self._text += gap
        return True

    def _in_text(self) -> bool:
        if self._is_fresh:
            self._held = self._held.lstrip(_SPACE)
        entries = self._offer.entries_in_text if self._may_call else ()
        if self._is_answer and self._offer.start is not Place.TEXT:
            entries = ()
        closer, channels = self._offer.format.text_closer, self._offer.format.channels
        markers = [entry.trigger for entry in entries]
        if channels:  # the next heading says whether a call follows
            markers = [channels.between, *(each for each in markers if not channels.between.startswith(each))]
        if closer and not any(trigger.startswith(closer) for trigger in markers):
            markers.append(closer)
        text, marker = self._take_until(markers)
        self._text += text
        self._is_fresh = self._is_fresh and not text
        if channels and marker == channels.between:
            self.place, self._held = Place.BODY, self._held.partition(marker)[2]
            self._ended.add(Place.TEXT)
        elif marker:
            self._enter(entries)  # after the text's closer there is no way in, so the rest is dropped
        return bool(marker)

    def _in_calls(self) -> bool:
        call = read_call(self._offer, self._leads, self._held)
        if call is None:
            return False
        if self._is_answer and not self._is_sound(self._held[: call.length]):  # an answer that looks like a call
            self.place, self._may_call = Place.TEXT, False
            return True
        # The model's own id makes history render as it was generated, but clients need each to be new.
        call_id = call.id if call.id and call.id not in self._used_ids and self._is_new_id(call.id) else new_call_id()
        self._used_ids |= {call_id}
        self._calls += (ToolCall(call_id, call.name, call.arguments),)
        following = self._offer.calls.next
        self._held, self._leads = self._held[call.length :], (following + self._offer.calls.head,) if following else ()
        return True

    def _enter(self, entries: Iterable[Entry]) -> None:
        head = self._offer.calls.head
        self.place, self._held = Place.CALLS, self._held.lstrip(_SPACE)
        self._leads = tuple(entry.opener + head for entry in entries if self._held.startswith(entry.trigger))

    def _may_end_call(self, new: int) -> bool:
        """Reading a long call again at every token would take time that grows with its square."""
        ending = self._offer.calls.ending
        return bool(self._leads) and ending in self._held[-(new + len(ending)) :]

    def _is_sound(self, call: str) -> bool:
        return accepts(call_grammar(self._offer, STAND_INS), call)

    def _take_until(self, markers: Sequence[str]) -> tuple[str, str | None]:
        """Takes what is surely text. If a marker follows that, it is returned, and is next but for white space."""
        held = self._held
        if not markers:
            self._held = ""
            return held, None
        found = [(start, marker) for marker in markers if (start := held.find(marker)) >= 0]
        if found:
            start, marker = min(found)
            text = held[:start].rstrip(_SPACE)
            self._held = held[len(text) :]
            return text, marker
        text = held[: min(_start_of_part(held, marker) for marker in markers)].rstrip(_SPACE)
        self._held = held[len(text) :]
        return text, None


def _start_of_part(text: str, marker: str) -> int:
    """Where `text` ends with the start of `marker`, or else its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
