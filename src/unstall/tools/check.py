"""The test of a probed format: the grammar must accept the template's own awkward calls, and the parser return them."""

from collections.abc import Collection
from typing import Any

from unstall.tools.format import Format
from unstall.tools.grammar import turn_grammar
from unstall.tools.history import checked_history, for_template
from unstall.tools.matching import STAND_INS, accepts
from unstall.tools.offer import Offer, starting_place
from unstall.tools.schemas import type_of
from unstall.tools.specimens import IDS, NAMES, TEXT, ProbeError, Specimens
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
    offer = Offer(found, starting_place(found, found.header), _SCHEMAS)
    grammar, ends = turn_grammar(offer, STAND_INS), found.end_tokens(end_tokens, specimens.marks)

    def rendered(**fields: Any) -> str:
        messages = for_template(checked_history([{"role": "assistant", **fields}]), (), found)
        return specimens.until_end(specimens.after_question(*messages).removeprefix(found.header), ends)

    calls = list(zip(NAMES, [AWKWARD, {"flag": False}] if found.calls.next else [AWKWARD], strict=False))
    listed = [{"id": IDS[index], "name": name, "arguments": given} for index, (name, given) in enumerate(calls)]
    turn = rendered(content="", tool_calls=listed)
    read = [(call.name, call.arguments) for call in Splitter(offer).push(turn).tool_calls]
    if read != calls or not accepts(grammar, turn):
        raise ProbeError("writes calls that cannot be read back unchanged")
    plain = Splitter(offer).push(rendered(content=TEXT))
    if TEXT not in plain.text + plain.reasoning:  # one template takes a last message for the start of the reasoning
        raise ProbeError("writes text that cannot be told from a call")
