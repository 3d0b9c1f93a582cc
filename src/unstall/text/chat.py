"""Chat templates: choosing one, and turning messages into a prompt with it."""

from collections.abc import Mapping, Sequence
from typing import Any

from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.text.messages import Message, normalise_messages

# Templates read a message's reasoning under either of the first two names. Some servers return it under the third.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_END_OF_PREFILL = "UNSTALLENDOFPREFILL"


@frozen
class ChatTemplates:
    model_name: str
    sources: Mapping[str, str]  # by name; nearly always just "default"
    sanitises: bool = False  # whether control tokens that messages spell out are encoded as plain text
    control_tokens: tuple[str, ...] | None = None  # where the checkpoint lists them

    def source(self, with_tools: bool) -> str:
        source = self.sources.get("tool_use" if with_tools and "tool_use" in self.sources else "default")
        if source is None:
            raise ArgumentError(
                f"{self.model_name} has no chat template, so it cannot take messages. Give it plain text, use its "
                "instruct version, or load it with chat_template= (--chat-template) set to a Jinja template or file."
            )
        return source

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        from unstall.text.sandbox import render

        source = self.source(variables.get("tools") is not None)
        chat = [_with_reasoning_aliases(message) for message in normalise_messages(messages)]
        continues = variables.get("continue_final_message")
        if continues:
            _mark_end(chat[-1], continues if isinstance(continues, str) else "content")
        defaults = {"add_generation_prompt": not continues, "tools": None, "documents": None}
        text = render(source, {**defaults, **variables, "messages": chat})
        return _left_open(text) if continues else text


def _with_reasoning_aliases(message: Message) -> Message:
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _mark_end(message: Message, key: str) -> None:
    """The prefill's own text may also occur in the markers after it, so its end is found by a word that cannot."""
    if not isinstance(message.get(key), str):
        raise ArgumentError(f"continue_final_message needs a last message with text as its {key!r}.")
    for name in REASONING_KEYS if key in REASONING_KEYS else (key,):
        if isinstance(message.get(name), str):
            message[name] += _END_OF_PREFILL + " "


def _left_open(text: str) -> str:
    """Cut off whatever the template wrote after the last message's own words."""
    prompt, found, rest = text.rpartition(_END_OF_PREFILL)
    if not found:
        raise ArgumentError("continue_final_message needs a last message whose text the chat template writes out.")
    template_trims = not rest.startswith(" ")
    return prompt.rstrip() if template_trims else prompt
