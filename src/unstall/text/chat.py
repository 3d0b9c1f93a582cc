"""Chat templates: choosing one, and turning messages into a prompt with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unstall.core.errors import ArgumentError


@dataclass(frozen=True)
class ChatTemplates:
    model_name: str
    sources: Mapping[str, str]  # by name; nearly always just "default"

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        source = self.sources.get("tool_use" if variables.get("tools") and "tool_use" in self.sources else "default")
        if source is None:
            raise ArgumentError(
                f"{self.model_name} has no chat template, so it cannot take messages. Give it plain text, use its "
                "instruct version, or load it with chat_template= (--chat-template) set to a Jinja template or file."
            )
        _check(messages)
        continues = variables.get("continue_final_message")
        defaults = {"add_generation_prompt": not continues, "tools": None, "documents": None}
        from unstall.text.sandbox import render

        text = render(source, {**defaults, **variables, "messages": messages})
        return _left_open(text, messages[-1].get("content")) if continues else text


def _check(messages: Sequence[Mapping[str, Any]]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise ArgumentError("A chat is a list of one or more messages, such as {'role': 'user', 'content': 'Hello'}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"Message {index} must be a dict with a 'role' and a 'content'.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ArgumentError(f"Message {index} must have text as its 'content'.")


def _left_open(text: str, content: Any) -> str:
    """Cut off whatever the template wrote after the last message's own words."""
    start = text.rfind(content.strip()) if isinstance(content, str) and content.strip() else -1
    if start < 0:
        raise ArgumentError("continue_final_message needs a last message whose text the chat template writes out.")
    return text[: start + len(content.lstrip() if text.startswith(content.lstrip(), start) else content.strip())]
