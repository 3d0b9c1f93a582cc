"""Working out a `Format` by comparing turns that a template has rendered.

Finished turns are compared with each other, as the prompt for a reply is often not the start of one.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from unstall.tools import fixed
from unstall.tools.check import check_round_trip
from unstall.tools.format import CallFormat, Format, Habits, ReasoningFormat
from unstall.tools.marks import (
    CALL_ID,
    INDEX,
    NAME,
    TAG,
    Marks,
    atoms,
    common_end,
    common_start,
    leading_space,
)
from unstall.tools.probe_arguments import PAIR, probe_arguments
from unstall.tools.specimens import (
    IDS,
    NAMES,
    QUESTION,
    REASONING,
    SYSTEM,
    TEXT,
    TOOLS,
    ProbeError,
    Render,
    Specimens,
    before_sentinels,
    cut,
)

# For the templates that drop reasoning from every turn, and so never show its markers in place.
_USUAL_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# Granite 3's templates never write a call, but their instructions say how.
_ASKS_FOR_LIST = re.compile(rf"({TAG.pattern}) followed by a JSON list")


def probe(render: Render, marks: Marks, end_tokens: Collection[int], known_texts: str) -> Format:
    """`known_texts` holds the template's source and the tokenizer's added tokens."""
    bare = Habits(arguments_without_tools=_arguments_without_tools(render, marks))
    try:
        specimens = _with_calls(render, marks, _habits(Specimens(render, marks, TOOLS, bare)))
        found = _Probe(specimens, end_tokens, known_texts).format()
        check_round_trip(found, specimens, end_tokens)
        return found
    except ProbeError as problem:
        habits = _habits(Specimens(render, marks, (), bare))
        found = _Probe(Specimens(render, marks, (), habits), end_tokens, known_texts).format()
        return replace(found, calls=fixed.call_format(marks), problem=str(problem))


def _arguments_without_tools(render: Render, marks: Marks) -> type | None:
    for kind in (dict, str):
        if NAMES[0] in Specimens(render, marks, (), Habits(arguments_as_text=kind is str)).turn(PAIR):
            return kind
    return None


def _habits(specimens: Specimens) -> Habits:
    system, question = {"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}
    early = specimens.whole([system, question], prompt=True)
    late = specimens.after_question({"role": "assistant", "content": TEXT}, system, {"role": "user", "content": "And?"})
    # Some show it only while a question is the last message, and so not after a tool's result.
    answered = specimens.whole([system, question, {"role": "assistant", "content": TEXT}], prompt=False) or early
    return replace(
        specimens.habits,
        takes_system=SYSTEM in early and SYSTEM in answered,
        takes_late_system=SYSTEM in late,
        alternates=not specimens.whole([question, question], prompt=True),
    )


def _with_calls(render: Render, marks: Marks, habits: Habits) -> Specimens:
    prompt = Specimens(render, marks, TOOLS, habits).whole([{"role": "user", "content": "Hi"}], prompt=True)
    if NAMES[1] not in prompt:
        raise ProbeError("has no place for tools")
    for tried in (habits, replace(habits, needs_reasoning=True), replace(habits, arguments_as_text=True)):
        specimens = Specimens(render, marks, TOOLS, tried)
        if NAMES[0] in specimens.turn(PAIR):
            refuses = not specimens.turn(PAIR, text=TEXT, reasoning=REASONING)
            drops = NAMES[0] not in specimens.turn(PAIR, text=TEXT)
            habits = replace(tried, refuses_text_with_reasoning=refuses, drops_calls_after_text=drops)
            return Specimens(render, marks, TOOLS, habits)
    if asked := _ASKS_FOR_LIST.search(marks.mark(prompt)):
        return Specimens(render, marks, TOOLS, replace(habits, list_opener=marks.spell(asked[1])))
    raise ProbeError("does not write tool calls out")


class _Probe:
    """Finds calls only if the specimens have tools."""

    def __init__(self, specimens: Specimens, end_tokens: Collection[int], known_texts: str) -> None:
        self._specimens, self._end_tokens, self._known_texts = specimens, end_tokens, known_texts
        prompt = specimens.after_question()
        turns = [specimens.turn(text=TEXT), specimens.turn(text=TEXT, reasoning=REASONING)]
        turns += [specimens.turn(PAIR), specimens.turn(PAIR, reasoning=REASONING)] if specimens.tools else ["", ""]
        self._header = common_start(prompt, *(before_sentinels(turn) for turn in turns if turn))
        self._prompt_lead = prompt[len(self._header) :]
        self._plain, self._reasoned, self._call, self._reasoned_call = (turn[len(self._header) :] for turn in turns)
        self._reasoning = self._shown_reasoning() or self._usual_reasoning()

    def format(self) -> Format:
        opener, _, closer = self._body(self._plain).partition(TEXT)
        found = Format(self._header, self._reasoning, opener.lstrip(), closer, self._calls(), self._specimens.habits)
        ends = found.end_tokens(self._end_tokens, self._specimens.marks)
        if not ends and found.calls:
            raise ProbeError("puts the end token in the middle of a turn")
        closer = self._specimens.until_end(found.text_closer, ends).lstrip()
        found = replace(found, text_closer=closer if TAG.match(closer) else "")
        return replace(found, calls=found.calls and self._ended(found.calls, ends))

    def _ended(self, calls: CallFormat, ends: Collection[int]) -> CallFormat:
        tail = self._specimens.until_end(calls.tail, ends)
        return replace(
            calls, tail=tail, closer=self._specimens.until_end(calls.closer, ends) if tail == calls.tail else ""
        )

    def _shown_reasoning(self) -> ReasoningFormat | None:
        pairs = [(self._reasoned, self._plain), (self._reasoned_call, self._call)]
        shown = [(turn.partition(REASONING), plain) for turn, plain in pairs if REASONING in turn]
        if not shown:
            return None
        (before, _, _), plain = shown[0]
        gaps = [before_sentinels(after) for (_, _, after), _ in shown]
        closer = gaps[0].removesuffix(common_end(gaps[0], before_sentinels(plain)))
        if not closer.strip():  # the template writes the markers even with nothing between them
            first_tag = TAG.search(gaps[0])
            closer = common_start(*gaps) if REASONING in self._reasoned or not first_tag else first_tag[0]
        prompted = self._prompt_lead.strip().removesuffix(closer.strip())
        opener = before.strip() or prompted.strip() or self._end_of_header(closer)
        if not closer.strip() or not opener:
            return None
        after_closer = leading_space(gaps[0][len(closer.rstrip()) :])
        return ReasoningFormat(opener, closer.strip(), leading_space(closer), after_closer)

    def _end_of_header(self, closer: str) -> str:
        """The opener, where every turn and prompt has one: from the last tag that does not also end the closer."""
        tags = list(TAG.finditer(self._header))
        own = [tag for tag in tags if not closer.rstrip().endswith(tag[0])]
        return self._header[own[-1].start() :].strip() if own else ""

    def _usual_reasoning(self) -> ReasoningFormat | None:
        for opener, closer in _USUAL_REASONING:
            if closer in self._known_texts:
                return ReasoningFormat(self._specimens.marks.mark(opener), self._specimens.marks.mark(closer), "\n")
        return None

    def _body(self, turn: str) -> str:
        """Without the markers of a reasoning that is empty."""
        for marker in (self._reasoning.opener, self._reasoning.closer) if self._reasoning else ():
            if turn.lstrip().startswith(marker):
                turn = turn.lstrip()[len(marker) :]
        return turn

    def _turn(self, *calls: dict[str, object], text: str = "") -> str:
        turn = self._body(self._specimens.turn(*calls, text=text)[len(self._header) :])
        for sentinels, slot in ((NAMES, NAME), (IDS, CALL_ID)):
            turn = re.sub("|".join(sentinels), slot, turn)
        return "".join(INDEX if atom in ("0", "1", "2") else atom for atom in atoms(turn))

    def _calls(self) -> CallFormat | None:
        if not self._specimens.tools:
            return None
        first = cut(self._turn(PAIR), NAME)[0] + NAME
        found = probe_arguments(self._turn)
        tail, following = found.rest, None
        if found.rest_before_next is not None:
            tail = common_start(found.rest, found.rest_before_next)
            following = found.rest_before_next[len(tail) :]
        after_text, closer = self._after_text(first), found.rest[len(tail) :]
        other_leads = self._channel_first(first, found.head)
        calls = CallFormat(first, after_text, following, found.head, found.arguments, tail, closer, other_leads)
        return replace(calls, other_firsts=self._without_bars(first))

    def _without_bars(self, first: str) -> tuple[str, ...]:
        """Granite 3.1 is asked for <|tool_call|>, and writes <tool_call>."""
        marks, opener = self._specimens.marks, self._specimens.habits.list_opener or ""
        if "|" not in opener:
            return ()
        return (first.lstrip().replace(marks.mark(opener), marks.mark(opener.replace("|", ""))),)

    def _channel_first(self, first: str, head: str) -> tuple[str, ...]:
        """Harmony's templates name the recipient before the channel, while its models name it after."""
        parts = re.fullmatch(rf"(?P<channel>({TAG.pattern})commentary)\b.*?(?P<says>{TAG.pattern})", head)
        if not parts or not first.startswith(" to="):
            return ()
        types = ("", " json", " <|constrain|>json", "<|constrain|>json")
        return tuple(parts["channel"] + first + self._specimens.marks.mark(kind) + parts["says"] for kind in types)

    def _after_text(self, first: str) -> str | None:
        between, named, _ = self._turn(PAIR, text=TEXT).partition(TEXT)[2].partition(NAME)
        stays_in_turn = self._specimens.until_end(between, self._end_tokens) == between
        text_has_markers = bool(self._body(self._plain).partition(TEXT)[0].strip())
        if named and between.strip() and (stays_in_turn or text_has_markers):
            return between + NAME
        # The template drops the text, or moves it. A model may still write some, and a tag is a sure sign of its end.
        is_tagged = TAG.match(first.lstrip()) or first.lstrip().startswith("<")
        return first if is_tagged and not text_has_markers else None
