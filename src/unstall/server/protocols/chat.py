"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from unstall.server.body import Fields, Items, must_be, wrong, wrong_value
from unstall.server.errors import HttpError
from unstall.server.job import Ask, Job
from unstall.server.protocols.logprobs import chat_logprobs
from unstall.server.protocols.openai import CompletionBody, CompletionReply, TopCount
from unstall.server.reply import Piece, Reply
from unstall.text import Tokenizer

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Length = Annotated[int | None, Field(ge=1), must_be("a whole number of at least 1")]


class Message(Fields):
    """The keys that a chat template may see. The library checks what they hold."""

    role: str = Field(default=None, validate_default=True)
    content: Any = None
    name: str = ""
    refusal: Any = None
    audio: Any = None
    reasoning_content: str = ""

    @model_validator(mode="before")
    @classmethod
    def _has_no_calls(cls, given: Any) -> Any:
        if isinstance(given, dict) and (
            given.get("role") in ("tool", "function") or given.get("tool_calls") or given.get("function_call")
        ):
            raise wrong("is a tool's call or its result, and tools are not supported.")
        return given

    @field_validator("role", mode="plain")
    @classmethod
    def _template_role(cls, given: Any) -> str:
        if not isinstance(given, str) or given.strip().lower() not in ROLES:
            raise wrong_value("one of " + ", ".join(map(repr, ROLES)))
        return ROLES[given.strip().lower()]

    def for_template(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value or key == "content"}


Messages = Annotated[
    Items[Annotated[Message, must_be("an object with a role and content")]],
    Field(min_length=1),
    must_be("a list of one or more messages"),
]


class ChatBody(CompletionBody):
    messages: Messages = Field(default=None, validate_default=True)
    max_tokens: Length = None
    max_completion_tokens: Length = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: Any = None

    def ask(self, split_reasoning: bool) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self.shared_options() | {
            "max_new_tokens": self.length(),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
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


class ChatReply(CompletionReply):
    id_prefix, whole_kind, event_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def _choice(self, piece: Piece) -> dict[str, Any]:
        index, chunk, _ = piece
        message = {"role": "assistant", "content": chunk.text, "refusal": None}
        logprobs = chat_logprobs(self._tokenizer, self._entries(piece)) if self.job.logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _deltas(self, piece: Piece) -> list[dict[str, Any]]:
        """As from OpenAI, the role and the reason for finishing have events of their own."""
        index, chunk, _ = piece
        blank: dict[str, Any] = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        deltas = [] if index in self._begun else [blank | {"delta": {"role": "assistant", "content": ""}}]
        entries = self._entries(piece)
        if chunk.text or entries:
            logprobs = chat_logprobs(self._tokenizer, entries) if self.job.logprobs else None
            deltas.append(blank | {"delta": {"content": chunk.text}, "logprobs": logprobs})
        if chunk.finish_reason:
            deltas.append(blank | {"finish_reason": chunk.finish_reason})
        return deltas
