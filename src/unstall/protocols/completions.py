"""OpenAI's /v1/completions."""

from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field, field_validator

from unstall.protocols.body import must_be, wrong_value
from unstall.protocols.job import Ask, Job
from unstall.protocols.logprobs import TextLogprobs
from unstall.protocols.openai import CompletionBody, CompletionReply, TopCount
from unstall.protocols.reply import Piece, Reply
from unstall.text import Tokenizer

DEFAULT_TOKENS = 16  # OpenAI's

Length = Annotated[int | None, Field(ge=0), must_be("a whole number of at least 0")]


def listed_prompts(given: Any) -> list[Any]:
    """For a validator. There is at least one."""

    def is_prompt(prompt: Any) -> bool:
        # Not `all(map(...))`, which would hold the GIL for the whole of a huge list.
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(is_prompt(prompt) for prompt in given):
        return given
    raise wrong_value("a string, a list of token ids, or a list of either")


class TextBody(CompletionBody):
    prompt: list[Any] = Field(default=None, validate_default=True)
    max_tokens: Length = None
    max_completion_tokens: Length = None
    logprobs: TopCount | None = None
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _list_prompts(cls, given: Any) -> list[Any]:
        return listed_prompts(given)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _count_of_flag(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return 0 if given else None
        return given

    def ask(self, split_reasoning: bool) -> Ask:
        length = self.length()
        new_tokens = DEFAULT_TOKENS if length is None else max(length, 1)
        return Ask(
            self.prompt,
            self.shared_options() | {"max_new_tokens": new_tokens, "logprobs": self.logprobs},
            self.shared_fields(),
            n=self.n,
            stream=self.stream,
            strict_schema=self.response_format.strict,
            echo=self.echo,
            prompt_only=length == 0,
        )

    def reply(self, job: Job, model_name: str, tokenizer: Tokenizer) -> Reply:
        return TextReply(job, model_name, tokenizer, self.stream_options.include_usage)


class TextReply(CompletionReply):
    id_prefix, whole_kind, event_kind = "cmpl-", "text_completion", "text_completion"
    plain_choice = '{"index":%d,"text":%s,"logprobs":null,"finish_reason":null}'

    def __init__(self, job: Job, model_name: str, tokenizer: Tokenizer, stream_usage: bool) -> None:
        super().__init__(job, model_name, tokenizer, stream_usage)
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(tokenizer))

    def _choice(self, piece: Piece) -> dict[str, Any]:
        job, (index, chunk, reader) = self.job, piece
        echo = job.echoes[index // job.n] if job.echoes and index not in self._begun else None
        text, entries, reason = chunk.text, self._entries(piece), chunk.finish_reason
        if job.prompt_only:
            text, entries, reason = "", [], "length"
        logprobs = None
        if job.logprobs and echo is not None:
            first_token = job.generations[index].request.prompt[0]
            logprobs = self._logprobs[index].with_prompt(echo, first_token, reader.prompt_logprobs, entries)
        elif job.logprobs:
            logprobs = self._logprobs[index].of(entries)
        return {"index": index, "text": (echo or "") + text, "logprobs": logprobs, "finish_reason": reason}

    def _deltas(self, piece: Piece) -> list[dict[str, Any]]:
        return [self._choice(piece)]
