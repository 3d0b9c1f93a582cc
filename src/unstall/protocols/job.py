"""What every protocol asks of the model, and the job that is sure to run. No reply begins before this is done."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, replace
from typing import Any

from unstall.api.prompts import Generation, Prompter
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.protocols.errors import HttpError

MAX_CHOICES = 128
MAX_LOGPROBS_BYTES = 512 * 2**20  # that one request may hold until they are sent
_BYTES_PER_LOGPROB = 200
_BYTES_PER_ALTERNATIVE = 8


@frozen
class Ask:
    """A request in the library's terms."""

    prompts: list[Any]
    options: Mapping[str, Any]  # of `generate`; None means unset
    fields: Mapping[str, str] = field(default_factory=dict)  # where the protocol calls "prompt" or an option otherwise
    n: int = 1
    stream: bool = False
    strict_schema: bool = True
    echo: bool = False
    prompt_only: bool = False  # no new tokens are wanted, and the one that a sequence must draw is left out


@frozen
class Job:
    generations: list[Generation]  # by the choice's index: `n` for the first prompt, then `n` for the next
    n: int
    stream: bool
    has_stop_strings: bool
    logprobs: bool
    echoes: list[str] | None  # each prompt's text
    prompt_only: bool


def prepare(ask: Ask, prompter: Prompter) -> Job:
    choices = ask.n * len(ask.prompts)
    if choices > MAX_CHOICES:
        raise HttpError(400, f"The prompts times n make {choices} choices; the limit is {MAX_CHOICES}.", "n")
    with _naming_fields(ask):
        options = prompter.options(ask.options, strict_schema=ask.strict_schema)
        # The longest is the likeliest to be refused, and then the others need not be tokenized.
        longest_first = sorted(range(len(ask.prompts)), key=lambda index: -len(ask.prompts[index]))
        prepared = {index: prompter.prepare(ask.prompts[index], options, count=ask.n) for index in longest_first}
    generations = [generation for index in sorted(prepared) for generation in prepared[index]]
    if options.logprobs is not None:
        if ask.echo:
            generations = [replace(each, request=replace(each.request, score_prompt=True)) for each in generations]
        _check_logprobs_fit(generations, options.logprobs)
    echoes = None
    if ask.echo:
        tokenizer = prompter.need_tokenizer("echo")
        echoes = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in ask.prompts]
    return Job(
        generations, ask.n, ask.stream, bool(options.stop), options.logprobs is not None, echoes, ask.prompt_only
    )


def prompt_ids(ask: Ask, prompter: Prompter) -> list[int]:
    """What the model would be given, whether or not it fits."""
    (prompt,) = ask.prompts
    with _naming_fields(ask):
        return prompter.tokenize(prompt, prompter.options(ask.options, must_fit=False))


def reasoning_options(
    effort: str | None, template_kwargs: Mapping[str, Any] | None, enable: bool = False
) -> dict[str, Any]:
    """The options for an effort, or for reasoning that is only turned on. The request's own variables come first.

    Chat templates have no common switch, so each spelling is set. A budget makes "none" hold where there is no switch.
    """
    variables: dict[str, Any] = {}
    if effort == "none":
        variables = {"enable_thinking": False, "thinking": False}
    elif effort:
        variables = {"enable_thinking": True, "thinking": True, "reasoning_effort": effort}
    elif enable:
        variables = {"enable_thinking": True, "thinking": True}
    return {
        "chat_template_kwargs": {**variables, **(template_kwargs or {})},
        "max_reasoning_tokens": 0 if effort == "none" else None,
    }


@contextmanager
def _naming_fields(ask: Ask) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, UnsupportedError) as error:
        parameter = error.parameter if error.parameter and error.parameter in ask.options else "prompt"
        raise HttpError(400, str(error), ask.fields.get(parameter, parameter), error.code) from None


def _check_logprobs_fit(generations: list[Generation], alternatives: int) -> None:
    requests = [generation.request for generation in generations]
    tokens = sum(request.max_new_tokens for request in requests)
    tokens += sum(len(request.prompt) for request in requests if request.score_prompt)
    size = tokens * (_BYTES_PER_LOGPROB + alternatives * _BYTES_PER_ALTERNATIVE)
    if size > MAX_LOGPROBS_BYTES:
        raise HttpError(
            400,
            f"Log-probabilities for up to {tokens:,} tokens would take {size >> 20:,} MiB, past the limit of "
            f"{MAX_LOGPROBS_BYTES >> 20} MiB. Lower max_tokens or n.",
            "logprobs",
        )
