"""From a request's body to a `Job` that is sure to run. Every refusal is made here, before any reply begins."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unstall.api.prompts import Generation, Prompter
from unstall.core import checks
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.core.json_text import parse_json
from unstall.server.errors import HttpError

MAX_DEPTH = 100  # leaves room for the deepest schema
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Options of `generate` that are fields under the same name.
_OPTIONS = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "stop", "seed"),
    *("top_k", "min_p", "typical_p", "repetition_penalty", "min_new_tokens", "ignore_eos", "json_schema"),
)
_SHARED = (*_OPTIONS, "model", "n", "stream", "stream_options", "max_tokens", "max_completion_tokens", "logprobs")
_CHAT = (*_SHARED, "response_format", "messages", "top_logprobs", "chat_template_kwargs")
_COMPLETION = (*_SHARED, "response_format", "prompt", "echo")
# These cannot change the answer.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
)
# These can, unless they have one of these values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "best_of": (1,),
    **dict.fromkeys(("audio", "moderation", "reasoning_effort", "verbosity", "web_search_options"), ()),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Job:
    generations: list[Generation]  # by the choice's index: `n` for the first prompt, then `n` for the next
    n: int
    stop: tuple[str, ...]
    stream: bool
    stream_usage: bool
    logprobs: bool
    echoes: list[str] | None  # each prompt's text
    prompt_only: bool  # max_tokens is 0, and the one token that a sequence must draw is left out


def read_job(body: bytes, prompter: Prompter, chat: bool) -> Job:
    fields = _Fields(parse_json("The body", body, MAX_DEPTH), _CHAT if chat else _COMPLETION)
    prompt_field = "messages" if chat else "prompt"
    asked = fields.given.get(prompt_field)
    with _blaming(prompt_field):
        prompts: list[Any] = [_messages(asked)] if chat else _prompts(asked)
    n = fields.get("n", checks.whole_number, 1, MAX_CHOICES) or 1
    if n * len(prompts) > MAX_CHOICES:
        raise HttpError(400, f"The prompts times n make {n * len(prompts)} choices; the limit is {MAX_CHOICES}.", "n")
    fields.get("model", _text)
    stream, echo = bool(fields.get("stream", checks.flag)), bool(fields.get("echo", checks.flag))
    stream_usage = bool(fields.get("stream_options", _includes_usage))
    length = _length(fields, chat)
    given = {name: fields.given[name] for name in (*_OPTIONS, "chat_template_kwargs") if name in fields.given}
    given |= {"max_new_tokens": 1 if length == 0 else length, "logprobs": _logprobs(fields, chat)}
    if (schema := fields.get("response_format", _schema)) is not None:
        if "json_schema" in given:
            raise HttpError(400, "Give response_format or json_schema, not both.", "json_schema")
        given["json_schema"] = schema
    with _blaming(*fields.given):
        options = prompter.options(given, strict_schema=True)
    with _blaming(prompt_field, "json_schema" if schema is None else "response_format"):
        tokenizer = prompter.need_tokenizer("OpenAI's API, whose replies are text")
        generations = [each for prompt in prompts for each in prompter.prepare(prompt, options, n)]
    if echo and options.logprobs is not None:
        generations = [replace(each, request=replace(each.request, score_prompt=True)) for each in generations]
    echoes = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in prompts] if echo else None
    return Job(generations, n, options.stop, stream, stream_usage, options.logprobs is not None, echoes, length == 0)


class _Fields:
    def __init__(self, body: Any, known: tuple[str, ...]) -> None:
        if not isinstance(body, dict):
            raise checks.refuse("The body", body, "a JSON object")
        self.given = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
        for name, value in self.given.items():
            if name in _UNSUPPORTED:
                if value not in _UNSUPPORTED[name] and not (name == "best_of" and value == body.get("n")):
                    message = f"{name} is not supported, and would change the answer. Leave it out."
                    raise HttpError(400, message, name, "unsupported_parameter")
            elif name not in known:
                with _blaming(name[:100], code="unknown_parameter"):
                    checks.known_names("field", [name[:100]], known)

    def get(self, name: str, check: Callable[..., Any], *limits: int) -> Any:
        if name not in self.given:
            return None
        with _blaming(name):
            return check(name, self.given[name], *limits)


@contextmanager
def _blaming(*names: str, code: str | None = None) -> Iterator[None]:
    """Turns the library's refusal into a 400 whose `param` is the field that it is about, or else the first."""
    try:
        yield
    except (ArgumentError, UnsupportedError) as error:
        message = str(error)
        subject = message.removeprefix("Each ").partition(" ")[0]
        if subject == "json_schema" and "response_format" in names:
            subject = "response_format"
        if subject == "The" and " the context of " in message:
            code = "context_length_exceeded"  # which clients look for, to shorten a chat
        raise HttpError(400, message, subject if subject in names else names[0], code) from None


def _length(fields: _Fields, chat: bool) -> int | None:
    lengths = {fields.get(name, checks.whole_number, int(chat)) for name in ("max_tokens", "max_completion_tokens")}
    lengths.discard(None)
    if len(lengths) > 1:
        raise HttpError(400, "max_tokens and max_completion_tokens disagree. Give one.", "max_tokens")
    return next(iter(lengths), None if chat else COMPLETION_TOKENS)


def _logprobs(fields: _Fields, chat: bool) -> int | None:
    if not chat:
        if isinstance(fields.given.get("logprobs"), bool):
            return 0 if fields.given["logprobs"] else None
        return fields.get("logprobs", checks.whole_number, 0, MAX_TOP_LOGPROBS)
    top = fields.get("top_logprobs", checks.whole_number, 0, MAX_TOP_LOGPROBS)
    if fields.get("logprobs", checks.flag):
        return top or 0
    if top:
        raise HttpError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise checks.refuse(name, value, "a string")
    return value


def _includes_usage(name: str, value: Any) -> bool:
    if not isinstance(value, dict):
        raise checks.refuse(name, value, "an object")
    return value.get("include_usage") is not None and checks.flag("include_usage", value["include_usage"])


def _schema(name: str, value: Any) -> Any:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": schema} | {"type": "json_schema", "json_schema": {"schema": schema}} if (
            schema is not None
        ):
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    wanted = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
    raise checks.refuse(name, value, wanted)


def _prompts(value: Any) -> list[Any]:
    def is_prompt(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise checks.refuse("prompt", value, "a string, a list of token ids, or a list of either")


def _messages(value: Any) -> list[dict[str, str]]:
    if not isinstance(value, list) or not value:
        raise checks.refuse("messages", value, "a list of one or more messages")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(value)]


def _message(name: str, message: Any) -> dict[str, str]:
    if not isinstance(message, dict):
        raise checks.refuse(name, message, "an object with a role and content")
    if message.get("role") in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise UnsupportedError(f"{name} is a tool's call or its result, and tools are not supported.")
    if message.get("audio"):
        raise UnsupportedError(f"{name} has audio, and this model takes only text.")
    role = _ROLES[checks.choice(f"{name}.role", message.get("role"), _ROLES)]
    content = message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    if isinstance(content, list):
        content = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    if not isinstance(content, str):
        raise checks.refuse(f"{name}.content", content, "a string or a list of text parts")
    more = {key: _text(f"{name}.{key}", message[key]) for key in ("name", "reasoning_content") if message.get(key)}
    return {"role": role, "content": content, **more}


def _part(name: str, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedError(f"{name} is of type {reprlib.repr(kind)}, and this model takes only text.")
    raise checks.refuse(name, part, '{"type": "text", "text": "..."}')
