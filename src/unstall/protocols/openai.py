"""What OpenAI's routes share: error objects, and for the two kinds of completion, their fields and their choices."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, ValidationInfo, field_validator

from unstall.core.results import Timings, TokenLogprobs
from unstall.protocols.body import Fields, must_be, unsupported, wrong_value
from unstall.protocols.errors import HttpError
from unstall.protocols.job import MAX_CHOICES, Job
from unstall.protocols.json_parts import encode
from unstall.protocols.reply import GenerateBody, Piece, Reply, event, new_id
from unstall.text import Tokenizer

MAX_TOP_LOGPROBS = 20
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), must_be(f"a whole number from 0 to {MAX_TOP_LOGPROBS}")]
Length = Annotated[int | None, Field(ge=1), must_be("a whole number of at least 1")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_DONE = "data: [DONE]\n\n"


def error_object(error: HttpError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def role_of(*roles: str) -> PlainValidator:
    """Chat templates know the developer as the system."""

    def validate(given: Any) -> str:
        role = given.strip().lower() if isinstance(given, str) else None
        if role is None or role not in roles:
            raise wrong_value("one of " + ", ".join(map(repr, roles)))
        return "system" if role == "developer" else role

    return PlainValidator(validate)


class Sampling(Fields):
    """Options of `generate` that are fields under the same name. The library checks them."""

    temperature: Any = None
    top_p: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    logit_bias: Any = None
    stop: Any = None
    seed: Any = None
    top_k: Any = None
    min_p: Any = None
    typical_p: Any = None
    repetition_penalty: Any = None
    min_new_tokens: Any = None
    ignore_eos: Any = None

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sampling.model_fields}


class StreamOptions(Fields):
    include_usage: bool = False


class AnswerFormat(Fields):
    json_schema: Any = None  # None for plain text
    strict: bool = True


class CompletionBody(GenerateBody, Sampling):
    refuses_unknown = True
    ignored = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "verbosity"),
    )
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "reasoning_effort": ("none",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "suffix": ("",),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    }

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), must_be(f"a whole number from 1 to {MAX_CHOICES}")] = 1
    best_of: Any = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: AnswerFormat = AnswerFormat()
    json_schema: Any = None

    @field_validator("best_of")
    @classmethod
    def _is_no_more_than_n(cls, best_of: Any, info: ValidationInfo) -> Any:
        if best_of not in (1, info.data.get("n")):
            raise unsupported("best_of")
        return best_of

    @field_validator("response_format", mode="plain")
    @classmethod
    def _read_format(cls, given: Any) -> AnswerFormat:
        match given:
            case {"type": "text"}:
                return AnswerFormat()
            case {"type": "json_schema", "json_schema": {"schema": schema} as spec} if schema is not None:
                return AnswerFormat(json_schema=schema, strict=spec.get("strict") is not False)
            case {"type": "json_object", "schema": schema} if schema is not None:
                return AnswerFormat(json_schema=schema)
            case {"type": "json_object"}:
                return AnswerFormat(json_schema={"type": "object"})
        raise wrong_value(
            '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
        )

    def length(self) -> int | None:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise HttpError(400, "max_tokens and max_completion_tokens disagree. Give one.", "max_tokens")
        return next(iter(lengths), None)

    def shared_options(self) -> dict[str, Any]:
        schema = self.response_format.json_schema
        if schema is not None and self.json_schema is not None:
            raise HttpError(400, "Give response_format or json_schema, not both.", "json_schema")
        return self.sampling() | {"json_schema": self.json_schema if schema is None else schema}

    def shared_fields(self) -> dict[str, str]:
        schema_field = "response_format" if self.json_schema is None else "json_schema"
        return {"json_schema": schema_field, "max_new_tokens": "max_tokens"}


class CompletionReply(Reply):
    id_prefix: str
    whole_kind: str
    event_kind: str
    plain_choice: str  # nearly every event is only text, and filling this in costs far less than encoding a dict

    def __init__(self, job: Job, model_name: str, tokenizer: Tokenizer, stream_usage: bool) -> None:
        super().__init__(job)
        self._tokenizer = tokenizer
        self._stream_usage = stream_usage
        kind = self.event_kind if job.stream else self.whole_kind
        self._head = {"id": new_id(self.id_prefix), "object": kind, "created": int(time.time()), "model": model_name}
        self._tail = {"usage": None} if stream_usage else {}
        self._before_choice = f'data: {encode(self._head)[:-1]},"choices":['
        self._after_choice = '],"usage":null}\n\n' if stream_usage else "]}\n\n"
        self._begun: set[int] = set()
        self._timings: dict[int, Timings] = {}
        self._reasoning_tokens = 0

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        for piece in pieces:
            self._count(piece)
        choices = [self._choice(piece) for piece in sorted(pieces, key=lambda piece: piece.choice)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, piece: Piece) -> Iterable[str]:
        index, chunk, _ = piece
        if index not in self._begun or chunk.finish_reason or chunk.logprobs or chunk.reasoning or chunk.tool_calls:
            return self._full_events(piece)
        if not chunk.text:
            return ()
        return (self._before_choice + self.plain_choice % (index, encode(chunk.text)) + self._after_choice,)

    def closing(self) -> Iterator[str]:
        if self._stream_usage:
            yield from event(self._head | {"choices": [], "usage": self._usage()})
        yield _DONE

    def failure(self, error: HttpError) -> Iterator[str]:
        yield from event(error_object(error))
        yield _DONE

    def _full_events(self, piece: Piece) -> Iterator[str]:
        self._count(piece)
        for choice in self._deltas(piece):
            yield from event(self._head | {"choices": [choice]} | self._tail)
        self._begun.add(piece.choice)

    def _count(self, piece: Piece) -> None:
        if piece.chunk.timings:
            self._timings[piece.choice] = piece.chunk.timings
            self._reasoning_tokens += piece.reader.reasoning_tokens

    def _entries(self, piece: Piece) -> list[TokenLogprobs]:
        entries = piece.chunk.logprobs or []
        if entries and entries[-1].token_id in self.job.generations[piece.choice].request.end_tokens:
            return entries[:-1]  # it is not in the text
        return entries

    def _usage(self) -> dict[str, Any]:
        prompts = [timings for index, timings in self._timings.items() if index % self.job.n == 0]  # each counts once
        prompt_tokens = sum(timings.prompt_tokens for timings in prompts)
        new_tokens = 0 if self.job.prompt_only else sum(timings.new_tokens for timings in self._timings.values())
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(timings.cached_tokens for timings in prompts)},
        }
        if self._reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage

    @abstractmethod
    def _choice(self, piece: Piece) -> dict[str, Any]:
        """A piece as it appears in a whole reply."""

    @abstractmethod
    def _deltas(self, piece: Piece) -> list[dict[str, Any]]:
        """A piece as it appears in a stream."""
