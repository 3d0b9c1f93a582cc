"""OpenAI's /v1/chat/completions."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, model_validator

from unstall.core.tool_call import ToolCall
from unstall.protocols.body import Fields, Items, must_be, wrong
from unstall.protocols.conversation import check_allowed
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Ask, Job, reasoning_options
from unstall.protocols.logprobs import chat_logprobs
from unstall.protocols.openai import CompletionBody, CompletionReply, Effort, Length, TopCount, role_of
from unstall.protocols.reply import Piece, Reply, arguments_text
from unstall.text import Tokenizer


class Message(Fields):
    """The keys that a chat template may see. The library checks what they hold."""

    role: Annotated[str, role_of("system", "developer", "user", "assistant", "tool")] = Field(
        default="", validate_default=True
    )
    content: Any = None
    name: str = ""
    refusal: Any = None
    audio: Any = None
    reasoning_content: str = ""
    reasoning: Any = None  # another name for that
    tool_calls: Any = None
    tool_call_id: Any = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_old_call(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("role") == "function" or given.get("function_call")):
            raise wrong("is a function's call or its result, which are not supported. Use tools and tool_calls.")
        return given

    def for_template(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value or key == "content"}


Messages = Annotated[
    Items[Annotated[Message, must_be("an object with a role and content")]],
    Field(min_length=1),
    must_be("a list of one or more messages"),
]


class ChatBody(CompletionBody):
    history_field = "messages"

    messages: Messages = Field(default=None, validate_default=True)
    max_tokens: Length = None
    max_completion_tokens: Length = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Any], must_be("a list of tools")] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    max_reasoning_tokens: Any = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, must_be("an object of the template's variables")] = None

    def ask(self, split_reasoning: bool) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options = {
            **self.shared_options(),
            **self._tool_options(),
            **reasoning_options(self.reasoning_effort, self.chat_template_kwargs),
            "max_new_tokens": self.length(),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "split_reasoning": True if split_reasoning or self.tools or self.reasoning_effort else None,
        }
        if self.max_reasoning_tokens is not None:
            options["max_reasoning_tokens"] = self.max_reasoning_tokens
        return Ask(
            [[message.for_template() for message in self.messages]],
            options,
            self.shared_fields() | {"prompt": "messages"},
            n=self.n,
            stream=self.stream,
            strict_schema=self.response_format.strict,
        )

    def reply(self, job: Job, model_name: str, tokenizer: Tokenizer) -> Reply:
        return ChatReply(job, model_name, tokenizer, self.stream_options.include_usage)

    def _tool_options(self) -> dict[str, Any]:
        tools, choice = self.tools, self.tool_choice
        match choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
                names = {_name_of(tool) for tool in allowed}
                check_allowed(names, {_name_of(tool) for tool in tools})
                tools, choice = [tool for tool in tools if _name_of(tool) in names], mode
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


class ChatReply(CompletionReply):
    id_prefix, whole_kind, event_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def __init__(self, job: Job, model_name: str, tokenizer: Tokenizer, stream_usage: bool) -> None:
        super().__init__(job, model_name, tokenizer, stream_usage)
        self._calls_sent: Counter[int] = Counter()  # by choice; clients merge calls that share an index

    def _choice(self, piece: Piece) -> dict[str, Any]:
        index, chunk, _ = piece
        message: dict[str, Any] = {"role": "assistant", "content": chunk.text, "refusal": None}
        if chunk.reasoning:
            message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message |= {"content": chunk.text or None, "tool_calls": map(_call, chunk.tool_calls)}
        logprobs = chat_logprobs(self._tokenizer, self._entries(piece)) if self.job.logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _deltas(self, piece: Piece) -> list[dict[str, Any]]:
        """As from OpenAI, the role, each call and the reason for finishing have events of their own."""
        index, chunk, _ = piece
        blank: dict[str, Any] = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        deltas = [] if index in self._begun else [blank | {"delta": {"role": "assistant", "content": ""}}]
        if chunk.reasoning:
            deltas.append(blank | {"delta": {"reasoning_content": chunk.reasoning}})
        entries = self._entries(piece)
        if chunk.text or entries:
            logprobs = chat_logprobs(self._tokenizer, entries) if self.job.logprobs else None
            deltas.append(blank | {"delta": {"content": chunk.text}, "logprobs": logprobs})
        for call in chunk.tool_calls:
            deltas.append(blank | {"delta": {"tool_calls": [{"index": self._calls_sent[index], **_call(call)}]}})
            self._calls_sent[index] += 1
        if chunk.finish_reason:
            deltas.append(blank | {"finish_reason": chunk.finish_reason})
        return deltas


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
