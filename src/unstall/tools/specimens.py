"""Turns rendered with sentinels for their names and values. The text between those is the template's own."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from unstall.core.errors import ArgumentError
from unstall.tools.definitions import Tool
from unstall.tools.format import Habits
from unstall.tools.marks import Marks

QUESTION, TEXT, REASONING, SYSTEM = "zqquestion", "zqtext", "zqreasoning", "zqsystem"
NAMES, IDS = ("zqfirsttool", "zqsecondtool"), ("zqcallone", "zqcalltwo")
KEYS, VALUES = ("zqkeyone", "zqkeytwo"), ("zqvalueone", "zqvaluetwo")

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Anything."} for key in KEYS},
    "required": list(KEYS),
}
TOOLS = tuple(Tool(name, "Does something.", _PARAMETERS, _PARAMETERS) for name in NAMES)

Render = Callable[..., str]


class ProbeError(Exception):
    """The template's format is not one that can be followed. The message completes "its chat template ..."."""


class Specimens:
    def __init__(self, render: Render, marks: Marks, tools: Sequence[Tool], habits: Habits) -> None:
        self._render, self.marks, self.tools, self.habits = render, marks, tools, habits

    def whole(self, messages: Sequence[Mapping[str, Any]], prompt: bool) -> str:
        """Nothing, if the template refuses. Some show reasoning only when it is switched on, by one of two names."""
        tools = [tool.definition() for tool in self.tools] or None
        try:
            return self._render(
                messages, tools=tools, add_generation_prompt=prompt, enable_thinking=True, thinking=True
            )
        except ArgumentError:
            return ""

    def after_question(self, *messages: Mapping[str, Any]) -> str:
        """With no messages, the prompt for a reply."""
        text = self.whole([{"role": "user", "content": QUESTION}, *messages], prompt=not messages)
        return self.marks.mark(text.partition(QUESTION)[2])

    def turn(self, *calls: Mapping[str, Any], text: str = "", reasoning: str = "") -> str:
        """`calls` are their arguments."""
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if reasoning or self.habits.needs_reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": self._given(arguments)}}
                for call_id, name, arguments in zip(IDS, NAMES, calls, strict=False)
            ]
        return self.after_question(self.habits.with_calls_in_text(message))

    def until_end(self, turn: str, end_tokens: Collection[int]) -> str:
        """Up to an end token, or to the instructions that a template puts after every chat."""
        ends = [mark for mark, token in self.marks.token_of.items() if token in end_tokens]
        for end in filter(None, [*ends, self._trailer(ends)]):
            turn = turn.partition(end)[0]
        return turn

    def _trailer(self, ends: Sequence[str]) -> str:
        _, *after_end = re.split("|".join([*ends, "(?!)"]), self._unanswered)
        return after_end[0].strip() if len(after_end) > 1 else ""

    @cached_property
    def _unanswered(self) -> str:
        return self.marks.mark(self.whole([{"role": "user", "content": QUESTION}], prompt=False).partition(QUESTION)[2])

    def _given(self, arguments: Mapping[str, Any]) -> Any:
        return json.dumps(arguments) if self.habits.arguments_as_text else arguments


def cut(text: str, *sentinels: str) -> list[str]:
    """The text before, between and after the sentinels, which must come in this order."""
    parts = []
    for sentinel in sentinels:
        before, found, text = text.partition(sentinel)
        if not found:
            raise ProbeError("writes calls in a form that unstall does not know")
        parts.append(before)
    return [*parts, text]


def before_sentinels(text: str) -> str:
    return re.split("|".join((TEXT, REASONING, *NAMES, *IDS)), text, maxsplit=1)[0]
