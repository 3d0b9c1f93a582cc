"""OpenAI's /v1/responses. Nothing is stored, so each request holds the whole conversation."""

import reprlib
import time
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unstall.core.tool_call import ToolCall
from unstall.protocols.blocks import Block, BlockReply
from unstall.protocols.body import Fields, Items, by_type
from unstall.protocols.conversation import Conversation, check_allowed, named_choice
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Ask, Job, reasoning_options
from unstall.protocols.openai import Effort, Length, Sampling, error_object
from unstall.protocols.reply import GenerateBody, Reply, arguments_text, event, new_id, short_event
from unstall.protocols.responses_input import (
    CUSTOM_ARGUMENT,
    AddedTools,
    AllowedTools,
    Choice,
    CustomTool,
    HostedTool,
    Input,
    Mode,
    Named,
    Namespace,
    Offered,
    Tool,
    flat_name,
)
from unstall.text import Tokenizer


class TextFormat(Fields):
    type: Literal["text", "json_object"]
    strict: bool = True

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else None


class SchemaFormat(Fields):
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class TextSettings(Fields):
    format: Annotated[
        TextFormat | SchemaFormat, by_type({"text": TextFormat, "json_object": TextFormat, "json_schema": SchemaFormat})
    ] = TextFormat(type="text")


class ReasoningSettings(Fields):
    effort: Effort | None = None


class ResponsesBody(GenerateBody, Sampling):
    ignored = (
        *("user", "metadata", "client_metadata", "store", "include", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options", "truncation"),
        *("max_tool_calls", "context_management"),
    )
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"background": (False,), "top_logprobs": (0,), "prompt": ()}
    history_field = "input"

    previous_response_id: Any = None
    conversation: Any = None
    instructions: str | None = None
    input: Input
    max_output_tokens: Length = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Choice = Mode(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()
    chat_template_kwargs: dict[str, Any] | None = None
    # The reply repeats these as they came.
    tools_as_given: Any = Field(default_factory=list, alias="tools")
    choice_as_given: Any = Field(default="auto", alias="tool_choice")

    def skipped(self) -> list[str]:
        hosted = [tool for tool in self._all_tools() if isinstance(tool, HostedTool)]
        return [f"tools of type {reprlib.repr(tool.type)}" for tool in hosted]

    def ask(self, split_reasoning: bool) -> Ask:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                message = f"{name} is not supported, as this server stores nothing. Send the whole history as input."
                raise HttpError(400, message, name, "unsupported_parameter")
        conversation = Conversation("input")
        if self.instructions:
            conversation.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(conversation)
        options = {
            **self.sampling(),
            **self._tool_options(),
            **reasoning_options(self.reasoning.effort, self.chat_template_kwargs),
            "split_reasoning": True,
            "max_new_tokens": self.max_output_tokens,
            "json_schema": self.text.format.json_schema,
        }
        fields = {"prompt": "input", "max_new_tokens": "max_output_tokens", "json_schema": "text"}
        return Ask(
            [conversation.messages()], options, fields, stream=self.stream, strict_schema=self.text.format.strict
        )

    def reply(self, job: Job, model_name: str, tokenizer: Tokenizer) -> Reply:
        settings = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tool_choice": self.choice_as_given,
            "tools": self.tools_as_given,
        }
        return ResponsesReply(job, model_name, settings, dict(self._offered()))

    def _all_tools(self) -> list[Tool]:
        return [*self.tools, *(tool for item in self.input if isinstance(item, AddedTools) for tool in item.tools)]

    def _offered(self) -> Iterator[tuple[str, Offered]]:
        """With the name that the model sees."""
        for entry in self._all_tools():
            if isinstance(entry, Namespace):
                for tool in entry.tools:
                    yield flat_name(entry.name, tool.name), Offered(namespace=entry.name, tool=tool)
            elif not isinstance(entry, HostedTool):
                yield entry.name, Offered(namespace="", tool=entry)

    def _tool_options(self) -> dict[str, Any]:
        offered = list(self._offered())
        choice: str | dict[str, Any]
        if isinstance(self.tool_choice, AllowedTools):
            allowed = {flat_name(named.namespace, named.name) for named in self.tool_choice.tools}
            known = {name for name, _ in offered} | {each.namespace for _, each in offered}
            check_allowed(allowed, known)
            offered = [(name, each) for name, each in offered if name in allowed or each.namespace in allowed]
            choice = self.tool_choice.mode
        elif isinstance(self.tool_choice, Named):
            choice = named_choice(flat_name(self.tool_choice.namespace, self.tool_choice.name))
        else:
            choice = self.tool_choice.type
        tools = [each.tool.for_model(name) for name, each in offered]
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


class ResponsesReply(BlockReply):
    def __init__(self, job: Job, model_name: str, settings: dict[str, Any], offered: dict[str, Offered]) -> None:
        super().__init__(job, model_name)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model_name}
        self._settings = settings
        self._offered = offered
        self._numbers = count()

    def opening(self) -> Iterator[str]:
        yield from self._status_event("response.created", self._response("in_progress"))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        """An event, as some clients' timers do not see comments."""
        yield from self._status_event("response.in_progress", self._response("in_progress"))

    def closing(self) -> Iterator[str]:
        response = self._finished()
        yield from self._status_event(f"response.{response['status']}", response)

    def failure(self, error: HttpError) -> Iterator[str]:
        # The openai package raises only for an event that holds an error object. Other clients wait for the second.
        yield self._event("error", code=error.code, message=str(error), param=error.param, **error_object(error))
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield from self._status_event("response.failed", self._response("failed") | {"error": cause})

    def _finished(self) -> dict[str, Any]:
        assert self._last
        _, chunk, reader = self._last
        assert chunk.timings
        prompt_tokens, new_tokens = chunk.timings.prompt_tokens, chunk.timings.new_tokens
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": chunk.timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": new_tokens,
            "output_tokens_details": {"reasoning_tokens": reader.reasoning_tokens},
            "total_tokens": prompt_tokens + new_tokens,
        }
        if chunk.finish_reason == "length":
            return self._response("incomplete") | {
                "usage": usage,
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return self._response("completed") | {"usage": usage}

    def _response(self, status: str) -> dict[str, Any]:
        return {
            **self._head,
            "status": status,
            "output": iter([self._item(block) for block in self._blocks]),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **self._settings,
            "tools": iter(self._settings["tools"]),
        }

    def _item(self, block: Block) -> dict[str, Any]:
        item = {"id": _item_id(block), "status": "incomplete" if block.is_cut_short else "completed"}
        if block.call:
            return item | self._call_fields(block.call)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block, block.text)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block, block.text)]}

    def _call_fields(self, call: ToolCall) -> dict[str, Any]:
        offered = self._offered[call.name]
        fields = {"call_id": call.id, "name": offered.tool.name}
        if offered.namespace:
            fields["namespace"] = offered.namespace
        if isinstance(offered.tool, CustomTool):
            return fields | {"type": "custom_tool_call", "input": call.arguments[CUSTOM_ARGUMENT]}
        return fields | {"type": "function_call", "arguments": arguments_text(call)}

    def _opened(self, block: Block) -> Iterator[str]:
        item = self._item(block) | {"status": "in_progress", "content": []}
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        yield self._part_event("response.content_part.added", block, part=_part(block, ""))

    def _grew(self, block: Block, text: str) -> Iterator[str]:
        if block.kind == "reasoning":
            yield self._part_event("response.reasoning_text.delta", block, delta=text)
        else:
            yield self._part_event("response.output_text.delta", block, delta=text, logprobs=[])

    def _closed(self, block: Block) -> Iterator[str]:
        if block.kind == "reasoning":
            yield self._part_event("response.reasoning_text.done", block, text=block.text)
        else:
            yield self._part_event("response.output_text.done", block, text=block.text, logprobs=[])
        yield self._part_event("response.content_part.done", block, part=_part(block, block.text))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _called(self, block: Block, call: ToolCall) -> Iterator[str]:
        item = self._item(block)
        key = "arguments" if item["type"] == "function_call" else "input"
        place = {"item_id": item["id"], "output_index": block.index}
        empty = item | {"status": "in_progress", key: ""}
        yield self._event("response.output_item.added", output_index=block.index, item=empty)
        yield self._event(f"response.{item['type']}_{key}.delta", **place, delta=item[key])
        yield self._event(f"response.{item['type']}_{key}.done", **place, name=item["name"], **{key: item[key]})
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _status_event(self, kind: str, response: dict[str, Any]) -> Iterator[str]:
        return event({"type": kind, "sequence_number": next(self._numbers), "response": response}, kind)

    def _part_event(self, kind: str, block: Block, **fields: Any) -> str:
        return self._event(kind, item_id=_item_id(block), output_index=block.index, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return short_event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
