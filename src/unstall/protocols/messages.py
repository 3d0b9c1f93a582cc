"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from unstall.api.prompts import Prompter
from unstall.core.errors import CONTEXT_LENGTH_EXCEEDED
from unstall.core.tool_call import ToolCall
from unstall.protocols.blocks import Block, BlockReply
from unstall.protocols.body import Body, Fields, Items, ProvidersTool, by_type, must_be, text_as_list
from unstall.protocols.conversation import Conversation, function_tool, named_choice
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Ask, Job, prompt_ids, reasoning_options
from unstall.protocols.reply import GenerateBody, InquiryBody, Reply, arguments_text, new_id, short_event
from unstall.text import Tokenizer

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Some coding agents open the system prompt with a stamp that changes at each request, so no prefix could be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def error_object(error: HttpError) -> dict[str, Any]:
    message = str(error)
    if error.code == CONTEXT_LENGTH_EXCEEDED:
        message = f"prompt is too long: {message}"  # these errors have no code, so clients look for the words
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


class TextBlock(Fields):
    text: str

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_text(role, self.text)


Texts = Annotated[
    Items[Annotated[TextBlock, by_type({"text": TextBlock})]],
    text_as_list,
    must_be("a string or a list of text blocks"),
]


class ThinkingBlock(Fields):
    thinking: str = ""  # a redacted one has none

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_reasoning(self.thinking)


class ToolUseBlock(Fields):
    id: str
    name: str
    input: dict[str, Any]

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_call(self.id, self.name, self.input)


class ToolResultBlock(Fields):
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False

    def add_to(self, conversation: Conversation, role: str) -> None:
        text = "\n".join(block.text for block in self.content)
        conversation.add_result(self.tool_use_id, f"Error: {text}" if self.is_error else text)


_BLOCKS: dict[str, type[Fields]] = {
    "text": TextBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
}


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, by_type(_BLOCKS)]],
        text_as_list,
        must_be("a string or a list of blocks"),
    ]


class ClientTool(Fields):
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class BuiltInTool(ProvidersTool):
    function_shape = '{"name": ..., "input_schema": ...}'


class Mode(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def for_library(self) -> Any:
        return "required" if self.type == "any" else self.type


class Named(Fields):
    name: str
    disable_parallel_tool_use: bool = False

    def for_library(self) -> Any:
        return named_choice(self.name)


class Thinking(Fields):
    type: str  # any but "enabled" and "disabled" leaves the choice to the model
    budget_tokens: Annotated[int | None, Field(ge=0), must_be("a whole number of at least 0")] = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class Request(Body):
    """What a message and a count of its tokens share."""

    ignored = (
        *("metadata", "cache_control", "context_management", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("user_profile_id", "workspace_id"),
    )
    history_field = "messages"

    system: Texts = Field(default_factory=list)
    messages: Annotated[Items[Message], Field(min_length=1), must_be("a list of one or more messages")]
    tools: Items[
        Annotated[ClientTool | BuiltInTool, by_type({"custom": ClientTool}, default="custom", other=BuiltInTool)]
    ] = Field(default_factory=list)
    tool_choice: Annotated[Mode | Named, by_type({"auto": Mode, "any": Mode, "none": Mode, "tool": Named})] = Mode(
        type="auto"
    )
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put output_config.format
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_tokens: Annotated[int | None, Field(ge=1), must_be("a whole number of at least 1")] = None
    stop_sequences: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None

    def skipped(self) -> list[str]:
        return [f"tools of type {reprlib.repr(tool.type)}" for tool in self.tools if isinstance(tool, BuiltInTool)]

    def _ask(self) -> Ask:
        messages = self._conversation().messages()
        last = messages[-1]
        is_prefill = bool(last["role"] == "assistant" and last["content"] and not last["tool_calls"])
        output_format = self.output_config.format or self.output_format
        tools = [tool for tool in self.tools if isinstance(tool, ClientTool)]
        options = {
            **self._reasoning_options({"continue_final_message": True} if is_prefill else {}),
            "split_reasoning": True,
            "tools": [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            "tool_choice": self.tool_choice.for_library(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "json_schema": output_format.json_schema if output_format else None,
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
        }
        return Ask([messages], options)

    def _conversation(self) -> Conversation:
        conversation = Conversation("messages")
        for block in self.system:
            if text := _BILLING_HEADER.sub("", block.text):
                conversation.add_text("system", text)
        for message in self.messages:
            # Results must come straight after their calls, whatever the user says with them.
            for part in sorted(message.content, key=lambda part: not isinstance(part, ToolResultBlock)):
                part.add_to(conversation, message.role)
        return conversation

    def _reasoning_options(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        template_kwargs = template_kwargs | self.chat_template_kwargs
        if self.thinking.type == "disabled":
            return reasoning_options("none", template_kwargs)
        options = reasoning_options(self.output_config.effort, template_kwargs, enable=self.thinking.type == "enabled")
        return options | {"max_reasoning_tokens": self.thinking.budget_tokens}


class CountBody(Request, InquiryBody):
    def answer(self, prompter: Prompter) -> dict[str, Any]:
        return {"input_tokens": len(prompt_ids(self._ask(), prompter))}


class MessagesBody(Request, GenerateBody):
    def ask(self, split_reasoning: bool) -> Ask:
        return replace(self._ask(), stream=self.stream)

    def reply(self, job: Job, model_name: str, tokenizer: Tokenizer) -> Reply:
        return MessagesReply(job, model_name, self.max_tokens)


class MessagesReply(BlockReply):
    def __init__(self, job: Job, model_name: str, max_tokens: int | None) -> None:
        super().__init__(job, model_name)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._max_tokens = max_tokens

    def opening(self) -> Iterator[str]:
        # How much of the prompt is cached is not known yet. The last event corrects the counts.
        usage = _usage(len(self.job.generations[0].request.prompt), cached_tokens=0, new_tokens=0)
        message: dict[str, Any] = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        yield _event("message_start", message=message)

    def keep_alive(self) -> Iterator[str]:
        yield _event("ping")

    def closing(self) -> Iterator[str]:
        message = self._finished()
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        yield _event("message_delta", delta=delta, usage=message["usage"])
        yield _event("message_stop")

    def failure(self, error: HttpError) -> Iterator[str]:
        yield short_event(error_object(error), "error")

    def _finished(self) -> dict[str, Any]:
        assert self._last
        _, chunk, reader = self._last
        timings = chunk.timings
        assert timings
        if chunk.finish_reason == "tool_calls":
            reason = "tool_use"
        elif chunk.finish_reason == "length":
            reason = "max_tokens" if timings.new_tokens == self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "end_turn" if reader.stop_string is None else "stop_sequence"
        return {
            **self._head,
            "content": iter([_content(block) for block in self._blocks]),
            "stop_reason": reason,
            "stop_sequence": reader.stop_string if reason == "stop_sequence" else None,
            "usage": _usage(timings.prompt_tokens, timings.cached_tokens, timings.new_tokens),
        }

    def _opened(self, block: Block) -> Iterator[str]:
        yield _event("content_block_start", index=block.index, content_block=_content(block))

    def _grew(self, block: Block, text: str) -> Iterator[str]:
        key = "thinking" if block.kind == "reasoning" else "text"
        yield _event("content_block_delta", index=block.index, delta={"type": f"{key}_delta", key: text})

    def _closed(self, block: Block) -> Iterator[str]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": block.id}
            yield _event("content_block_delta", index=block.index, delta=signature)
        yield _event("content_block_stop", index=block.index)

    def _called(self, block: Block, call: ToolCall) -> Iterator[str]:
        arguments = {"type": "input_json_delta", "partial_json": arguments_text(call)}
        yield _event("content_block_start", index=block.index, content_block=_content(block) | {"input": {}})
        yield _event("content_block_delta", index=block.index, delta=arguments)
        yield _event("content_block_stop", index=block.index)


def _content(block: Block) -> dict[str, Any]:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": block.call.arguments}
    if block.kind == "reasoning":
        # Nothing is signed, but clients do not send back thinking that has no signature.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.texts else ""}
    return {"type": "text", "text": block.text}


def _usage(prompt_tokens: int, cached_tokens: int, new_tokens: int) -> dict[str, int]:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": new_tokens,
    }


def _event(kind: str, **fields: Any) -> str:
    return short_event({"type": kind, **fields}, kind)
