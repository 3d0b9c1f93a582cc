"""The test of a probed format: the grammar must accept the template's own awkward calls, and the parser return them."""

from collections.abc import Collection
from typing import Any

from unstall.tools.format import Format
from unstall.tools.grammar import turn_grammar
from unstall.tools.history import checked_history, for_template
from unstall.tools.matching import accepts, stand_in_ids
from unstall.tools.offer import Offer, starting_place
from unstall.tools.schemas import type_of
from unstall.tools.specimens import IDS, NAMES, ProbeError, Specimens
from unstall.tools.splitter import Splitter

AWKWARD: dict[str, Any] = {
    "code": '  if (a < b && c) {\n\tsay("it\'s ü, 日本 \\n");\n}\n',
    "digits": "007",
    "count": -3,
    "ratio": 0.5,
    "flag": True,
    "nothing": None,
    "items": ["a, b", 2],
    "record": {"inner": {"key": "x: y"}, "on": False},
}
_SCHEMAS = {
    NAMES[0]: {"type": "object", "properties": {key: {"type": type_of(value)} for key, value in AWKWARD.items()}},
    NAMES[1]: {"type": "object", "properties": {"flag": {"type": "boolean"}}},
}


def check_round_trip(found: Format, specimens: Specimens, end_tokens: Collection[int]) -> None:
    assert found.calls
    marks = specimens.marks
    calls = list(zip(NAMES, [AWKWARD, {"flag": False}] if found.calls.next else [AWKWARD], strict=False))
    listed = [{"id": IDS[index], "name": name, "arguments": given} for index, (name, given) in enumerate(calls)]
    messages = for_template(checked_history([{"role": "assistant", "content": "", "tool_calls": listed}]), (), found)
    turn = specimens.after_question(*messages).removeprefix(found.header)
    ends = found.end_tokens(end_tokens, marks)
    turn = next((turn[:index] for index, mark in enumerate(turn) if marks.token_of.get(mark) in ends), turn)

    offer = Offer(found, starting_place(found, found.header), _SCHEMAS)
    stand_ins = stand_in_ids(marks.token_of)
    read = [(call.name, call.arguments) for call in Splitter(offer).push(turn).tool_calls]
    if read != calls or not accepts(turn_grammar(offer, stand_ins), turn, stand_ins):
        raise ProbeError("writes calls that cannot be read back unchanged")
