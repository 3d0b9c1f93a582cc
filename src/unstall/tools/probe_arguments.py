"""Working out how a template writes a call's arguments."""

import json
import re
from collections.abc import Callable
from typing import Any

from unstall.core.frozen import frozen
from unstall.tools.format import JsonArguments, KeyedArguments, ValueMarkers
from unstall.tools.marks import NAME, SPECIAL, common_start, first_marker
from unstall.tools.specimens import KEYS, VALUES, ProbeError, cut

PAIR: dict[str, object] = dict(zip(KEYS, VALUES, strict=True))

# A value of each other type, and the ways in which templates spell it.
_EXAMPLES: dict[str, tuple[Any, str]] = {
    "integer": (7919, r"7919"),
    "number": (79.875, r"79\.875"),
    "boolean": (False, r"[Ff]alse"),
    "null": (None, r"null|None"),
    "array": ([7919], r"\[7919\]"),
    "object": ({"zq": 7919}, r"\{.?zq.?: ?7919\}"),
}
_AWKWARD = f"{VALUES[0]}<&\n{VALUES[0]}"

# Given each call's arguments, the turn, with slots for names and ids.
Turn = Callable[..., str]


@frozen
class ProbedArguments:
    head: str
    arguments: JsonArguments | KeyedArguments
    rest: str  # of a turn, after its last call's arguments
    rest_before_next: str | None  # after another call's, up to and including the next one's name


def probe_arguments(turn: Turn) -> ProbedArguments:
    one, two = (text.partition(NAME)[2] for text in (turn(PAIR), turn(PAIR, PAIR)))
    return _as_json(one, two) or _as_keyed(turn, one, two)


def _up_to_name(text: str) -> str | None:
    before, found, _ = text.partition(NAME)
    return before + NAME if found else None


def _as_json(one: str, two: str) -> ProbedArguments | None:
    start = one.rfind("{", 0, one.find(KEYS[0]))
    try:
        value, end = json.JSONDecoder().raw_decode(one, max(start, 0))
    except ValueError:
        return None
    if value != PAIR:
        return None
    styles = ((", ", ": "), (",", ":"))
    separators = next((style for style in styles if json.dumps(PAIR, separators=style) == one[start:end]), None)
    return ProbedArguments(one[:start], JsonArguments(separators), one[end:], _up_to_name(two[end:]))


def _as_keyed(turn: Turn, one: str, two: str) -> ProbedArguments:
    lead, opener, between, _, rest = cut(one, KEYS[0], VALUES[0], KEYS[1], VALUES[1])
    closer = common_start(between, rest)
    closer = closer[: closer.rfind(">") + 1] or closer  # not the start of whichever tag comes next
    if not first_marker(closer):
        raise ProbeError("writes strings with nothing to mark their end")
    between, rest = between[len(closer) :], rest[len(closer) :]
    markers = {"string": ValueMarkers(opener, closer)}
    for kind, (value, spelling) in _EXAMPLES.items():
        written = cut(turn({**PAIR, KEYS[0]: value}), KEYS[0], KEYS[1])[1].removesuffix(between)
        found = list(re.finditer(spelling, written))
        if found:  # else the round trip will tell
            markers[kind] = ValueMarkers(written[: found[-1].start()], written[found[-1].end() :])
        else:
            markers[kind] = markers.get("integer", markers["string"])

    empty = turn({}).partition(NAME)[2]
    following = _up_to_name(cut(two, VALUES[1])[1][len(closer) :]) if two else None
    last = _to_first_closer(common_start(rest, following) if following else rest)
    head = common_start(lead, empty)
    head = head[: head.rfind(NAME) + 1]
    empty = empty.removesuffix(rest[len(last) :])[len(head) :]
    first = lead[len(head) :]
    nests = f"{first}zq{markers['integer'].opener}7919{last}" in turn({KEYS[0]: _EXAMPLES["object"][0]})
    is_escaped = closer in ("'", '"') and f"{VALUES[0]}\\{closer}" in turn({KEYS[0]: VALUES[0] + closer})
    wrapper = _wrapper(turn, opener, closer)
    arguments = KeyedArguments(first, between, last, empty, markers, wrapper, nests, is_escaped)
    return ProbedArguments(head, arguments, rest[len(last) :], following and following[len(last) :])


def _to_first_closer(text: str) -> str:
    """Enough to show that no argument follows."""
    closer = re.match(rf".*?([>)}}]|{SPECIAL.pattern})", text, re.DOTALL)
    return closer[0] if closer else text


def _wrapper(turn: Turn, opener: str, closer: str) -> tuple[str, str] | None:
    written = cut(turn({KEYS[0]: _AWKWARD}), KEYS[0] + opener, closer)[1]
    before, found, after = written.partition(_AWKWARD)
    return (before, after) if found and before and after else None
