"""The one form in which chat templates see messages, however the caller wrote them."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError, UnsupportedError

Message = dict[str, Any]

_PART_TYPE = re.compile("(input_|output_)?(text|refusal|image|audio|video|file|document)(_url)?")

_ONLY_TEXT = "unstall takes only text, even for a multimodal model. Leave it out, or use transformers."


def normalise_messages(messages: Any) -> list[Message]:
    """New dicts, each with a `role`, one string as its `content`, and no key that is None. Other keys stay as they are.

    Templates are written for strings, and test whether a key is there, not whether it is None.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ArgumentError("A chat is a list of one or more messages, such as {'role': 'user', 'content': 'Hello'}.")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(name: str, given: Any) -> Message:
    if hasattr(given, "model_dump"):  # a reply from the openai package, passed back as it came
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ArgumentError(f"{name} must be a dict with a 'role' and a 'content'.")
    message = {key: value for key, value in given.items() if value is not None}
    refuse_media(name, message)
    if message["role"] == "assistant":
        message.setdefault("content", message.get("refusal", ""))
    content = message.get("content")
    if message["role"] == "tool" and _is_data(content):
        message["content"] = _as_json(f"{name}.content", content)
    elif isinstance(content, list | tuple):
        message["content"] = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    elif not isinstance(content, str):
        raise checks.refuse(f"{name}.content", content, "a string or a list of text parts")
    return message


def _is_data(content: Any) -> bool:
    """Whether it is what a function returned, as opposed to text or a list of parts."""
    if not isinstance(content, list | tuple):
        return isinstance(content, dict | int | float)
    kinds = (item.get("type") for item in content if isinstance(item, Mapping))
    return not any(isinstance(kind, str) and _PART_TYPE.fullmatch(kind) for kind in kinds)


def _as_json(name: str, data: Any) -> str:
    try:
        return json.dumps(data, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} must be text, or hold only what JSON can: {error}.") from None


def refuse_media(name: str, message: Mapping[str, Any]) -> None:
    for key in ("audio", "images"):
        if message.get(key):
            raise UnsupportedError(f"{name} has {key}, and {_ONLY_TEXT}")
    content = message.get("content")
    if message.get("role") == "tool" and _is_data(content):
        return
    for index, part in enumerate(content if isinstance(content, list | tuple) else ()):
        match part:
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise UnsupportedError(f"{name}.content[{index}] is of type {reprlib.repr(kind)}, and {_ONLY_TEXT}")


def _part(name: str, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise checks.refuse(name, part, '{"type": "text", "text": "..."}')
