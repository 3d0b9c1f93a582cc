"""Gathers the blocks or items of a protocol's history into the messages that chat templates read."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from unstall.protocols.errors import HttpError


@dataclass
class _Message:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's message answers


class Conversation:
    """What one role says in a row is one message, as many templates insist that roles alternate."""

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name  # of the history in the request
        self._call_ids: set[str] = set()
        self._messages: list[_Message] = []

    def add_text(self, role: str, text: str) -> None:
        self._open(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._open("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").calls.append(call)
        self._call_ids.add(call_id)

    def add_result(self, call_id: str, text: str) -> None:
        if call_id not in self._call_ids:  # the library would name a place in the messages, which the client never saw
            message = f"{self._field_name} has a result for the call {call_id!r:.80}, but no such call before it."
            raise HttpError(400, f"{message} Send each call along with its result.", self._field_name)
        self._messages.append(_Message("tool", [text], call_id=call_id))

    def messages(self) -> list[dict[str, Any]]:
        """Keys that are None are dropped by the library."""
        if not self._messages:
            raise HttpError(400, f"{self._field_name} is empty. Give a message with some content.", self._field_name)
        return [
            {
                "role": message.role,
                "content": "\n".join(filter(None, message.texts)),
                "reasoning_content": "\n".join(message.reasoning) or None,
                "tool_calls": message.calls or None,
                "tool_call_id": message.call_id,
            }
            for message in self._messages
        ]

    def _open(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]


def function_tool(name: str, description: str, parameters: dict[str, Any] | None, strict: bool) -> dict[str, Any]:
    """A tool as the library takes it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}


def check_allowed(allowed: Set[str | None], offered: Set[str | None]) -> None:
    """Of `tool_choice`'s list of allowed tools. Those of the provider have no name."""
    if unknown := sorted(filter(None, allowed - offered)):
        raise HttpError(400, f"tool_choice allows {unknown[0]!r:.140}, which is not one of the tools.", "tool_choice")


def named_choice(name: str) -> dict[str, Any]:
    """Not the bare name, which could be "auto"."""
    return {"type": "function", "function": {"name": name}}
