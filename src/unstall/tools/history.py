"""Past calls and results, put as the template needs them, and so that they render as they were generated."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.json_text import parse_json
from unstall.core.tool_call import ToolCall
from unstall.text.chat import REASONING_KEYS
from unstall.text.json_schema import MAX_SCHEMA_DEPTH
from unstall.text.messages import Message
from unstall.tools import fixed
from unstall.tools.definitions import Tool
from unstall.tools.format import Format, Habits, KeyedArguments
from unstall.tools.marks import ID_PATTERN
from unstall.tools.values import escaped


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]


def assistant_message(text: str, reasoning: str | None, tool_calls: Sequence[ToolCall]) -> Message:
    """A reply in OpenAI's shape, to go into the next request."""
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = [
            _call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in tool_calls
        ]
    return message


def has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def has_results(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" for message in messages)


def has_only_arguments_of(kind: type | None, messages: Sequence[Message]) -> bool:
    """Whether each call is a dict in OpenAI's shape, with arguments of this type."""
    for message in messages:
        calls = message.get("tool_calls", [])
        for call in calls if isinstance(calls, list | tuple) else [None]:
            match call:
                case {"function": {"arguments": arguments}} if kind and isinstance(arguments, kind):
                    pass
                case _:
                    return False
    return True


def checked_history(messages: Sequence[Message]) -> list[Message]:
    """Calls have mappings for arguments and ids of one kind. A result has the id and the name of its call."""
    checked = []
    names: dict[str, str] = {}  # by the id that the call came with
    unanswered: list[str] = []
    for index, given in enumerate(messages):
        place, message = f"messages[{index}]", dict(given)
        listed = message.pop("tool_calls", [])
        if not isinstance(listed, list | tuple):
            raise checks.refuse(f"{place}.tool_calls", listed, "a list of calls")
        if listed:
            calls = [_read_call(f"{place}.tool_calls[{number}]", call) for number, call in enumerate(listed)]
            names |= {call.id: call.name for call in calls}
            unanswered = [call.id for call in reversed(calls)]
            message["tool_calls"] = [_call(_usual_id(call.id), call.name, call.arguments) for call in calls]
        elif message["role"] == "tool":
            # transformers' examples give no ids, and then results answer calls in order.
            call_id = message.get("tool_call_id", unanswered[-1] if unanswered else None)
            if not isinstance(call_id, str) or call_id not in names:
                raise ArgumentError(
                    f"{place} is the result of a call with the id {call_id!r:.80}, but no message before it made that "
                    "call. Put the assistant's message, with its tool_calls, before the results."
                )
            if unanswered and unanswered[-1] == call_id:
                unanswered.pop()
            message |= {"tool_call_id": _usual_id(call_id), "name": names[call_id]}
        checked.append(message)
    return checked


def for_template(messages: Sequence[Message], tools: Sequence[Tool], found: Format) -> list[Message]:
    """From checked messages."""
    if found.problem:
        messages = fixed.as_plain_messages(messages, tools)
    elif found.calls and found.calls.next is None:
        messages = _one_call_at_a_time(messages)
    messages = _with_system_folded(messages, found.habits)
    if found.habits.alternates:
        messages = _with_users_folded(messages)
    return [_assistant(message, found) if message["role"] == "assistant" else message for message in messages]


def _call(call_id: str, name: str, arguments: Any) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_call(place: str, call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    call = call.model_dump() if hasattr(call, "model_dump") else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise checks.refuse(place, call, '{"id": ..., "function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(f"{place}.function.arguments", arguments, MAX_SCHEMA_DEPTH)
    if not isinstance(arguments, Mapping):
        raise checks.refuse(f"{place}.function.arguments", arguments, "a JSON object")
    return ToolCall(str(call.get("id") or place), function["name"], dict(arguments))


def _usual_id(call_id: str) -> str:
    """The same for the same id, so that a prompt that is sent again is found in the cache."""
    if re.fullmatch(ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Each call but a message's first gets a message of its own, just before its result."""
    spread = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {call["id"]: call for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        elif message["role"] == "tool" and (call := waiting.pop(message["tool_call_id"], None)):
            spread.append({"role": "assistant", "content": "", "tool_calls": [call]})
        spread.append(message)
    return spread


def _with_system_folded(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """A system message that the template would refuse, drop or move joins its neighbour, so what is before it stays."""
    folded: list[Message] = []
    takes_user = False  # whether the last is a system message that has become the user's
    for message in messages:
        refused = message["role"] == "system" and not (habits.takes_late_system if folded else habits.takes_system)
        if folded and ((refused and folded[-1]["role"] != "assistant") or (takes_user and message["role"] == "user")):
            folded[-1] = folded[-1] | {"content": folded[-1]["content"] + "\n\n" + message["content"]}
            takes_user = takes_user and refused
        else:
            folded.append(message | {"role": "user"} if refused else message)
            takes_user = refused
    return folded


def _with_users_folded(messages: Sequence[Message]) -> list[Message]:
    """Agents send the user's words, or their own reminders, along with results. They join the message before them."""
    runs: list[list[Message]] = []
    for message in messages:
        if message["role"] == "user" and runs and runs[-1][0]["role"] in ("user", "tool"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | {"content": "\n\n".join(message["content"] for message in run)} for run in runs]


def _assistant(given: Message, found: Format) -> Message:
    message, habits = dict(given), found.habits
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), "")
    if reasoning or habits.needs_reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if "tool_calls" in message:
        if habits.drops_calls_after_text or (reasoning and habits.refuses_text_with_reasoning):
            message["content"] = ""
        message["tool_calls"] = [
            _call(call["id"], call["function"]["name"], _arguments(call["function"]["arguments"], found))
            for call in message["tool_calls"]
        ]
    return habits.with_calls_in_text(message)


def _arguments(arguments: dict[str, Any], found: Format) -> Any:
    if found.habits.arguments_as_text:
        return json.dumps(arguments, ensure_ascii=False)
    style = found.calls and found.calls.arguments
    if not isinstance(style, KeyedArguments):
        return arguments
    return {key: _keyed_value(value, style) for key, value in arguments.items()}


def _keyed_value(value: Any, style: KeyedArguments) -> Any:
    if isinstance(value, str):
        return value if style.is_escaped else escaped(value, style.quote)
    if isinstance(value, list):
        return _JsonList(value)
    return _JsonDict(value) if isinstance(value, dict) else value


class _PrintsAsJson:
    """As the model wrote it, where a template would leave it to Python's `repr`."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


class _JsonList(_PrintsAsJson, list[Any]):
    pass


class _JsonDict(_PrintsAsJson, dict[str, Any]):
    pass
