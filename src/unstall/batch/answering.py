"""From a line to the model's tasks and back to a reply, by the server's own protocols."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from unstall.api.answers import ANSWER_OPTIONS
from unstall.api.embedding import Embedding
from unstall.api.feeding import Task
from unstall.api.pooling import Pool
from unstall.api.reader import Reader
from unstall.api.runtime import Runtime
from unstall.batch.lines import Line
from unstall.core import checks
from unstall.core.errors import UNKNOWN_PARAMETER, ArgumentError, UnstallError
from unstall.protocols import embeddings
from unstall.protocols.body import Ignored, check_body
from unstall.protocols.completions import TextBody
from unstall.protocols.errors import HttpError
from unstall.protocols.job import prepare
from unstall.protocols.paths import GENERATING
from unstall.protocols.reply import Piece, Reply

# Options of `generate` that a plain line may have, though OpenAI's bodies lack them.
_LIBRARY_OPTIONS = ("max_new_tokens", "choices", "regex", "grammar", "split_reasoning")
_OWN_DATA = ' Data of your own, such as a label, can go under "metadata".'


class Answer(NamedTuple):
    body: dict[str, Any]
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int = 0
    is_cut_short: bool = False


# Makes a line's answer from the readers of its tasks.
Respond = Callable[[list[Any]], Answer]


class Answerer:
    def __init__(self, runtime: Runtime, name: str, defaults: Mapping[str, Any]) -> None:
        """`defaults` are options of `generate`, for the lines that do not set them."""
        self._runtime, self._name = runtime, name
        self._tokenizer = runtime.prompter.need_tokenizer("a batch job, whose results are text")
        self._defaults = {option: value for option, value in defaults.items() if value is not None}
        self._ignored = Ignored()
        runtime.prompter.options(self._defaults | {"temperature": 1.0})  # or a bad flag would be every line's error

    def prepare(self, line: Line) -> tuple[list[Task], Respond]:
        if line.fault:
            raise ArgumentError(line.fault)
        try:
            path = checks.choice("url", line.path, [*GENERATING, embeddings.PATH])
            return self._prepare_generating(path, line) if path in GENERATING else self._prepare_embedding(line)
        except HttpError as error:
            cure = _OWN_DATA if line.is_plain and error.code == UNKNOWN_PARAMETER else ""
            raise UnstallError(f"{error}{cure}", parameter=error.param, code=error.code) from None

    def _prepare_generating(self, path: str, line: Line) -> tuple[list[Task], Respond]:
        prompter, given = self._runtime.prompter, dict(line.body)
        own = {name: given.pop(name) for name in _LIBRARY_OPTIONS if line.is_plain and name in given}
        fields = check_body(GENERATING[path], given, prompter.context, self._ignored.warn)
        ask = fields.ask(split_reasoning=False)
        options = dict(ask.options)
        has_openais_length = isinstance(fields, TextBody) and fields.length() is None
        if has_openais_length and (line.is_plain or "max_new_tokens" in self._defaults):
            options["max_new_tokens"] = None  # and not 16
        options |= {name: value for name, value in own.items() if value is not None}
        ask = replace(ask, options=self._over_defaults(options, line), stream=False)
        job = prepare(ask, prompter)
        reply = fields.reply(job, self._name, self._tokenizer)
        return [Task.of(generation) for generation in job.generations], partial(_generated, reply)

    def _prepare_embedding(self, line: Line) -> tuple[list[Task], Respond]:
        fields = check_body(embeddings.EmbeddingsBody, line.body, self._runtime.prompter.context, self._ignored.warn)
        tasks = [_pooling(embedding) for embedding in fields.prepare(self._runtime.embedder)]
        return tasks, partial(_embedded, fields, self._name)

    def _over_defaults(self, options: dict[str, Any], line: Line) -> dict[str, Any]:
        own = {name: value for name, value in options.items() if value is not None}
        defaults: dict[str, Any] = self._defaults | {"seed": _seed_of(line, self._defaults.get("seed", 0))}
        if not own.keys().isdisjoint(ANSWER_OPTIONS):
            defaults.pop("json_schema", None)
        variables = {**defaults.get("chat_template_kwargs", {}), **own.get("chat_template_kwargs", {})}
        return options | defaults | own | {"chat_template_kwargs": variables}


def _seed_of(line: Line, job_seed: int) -> int:
    """The same whenever and wherever the line runs, but not that of another line with the same prompt."""
    return int.from_bytes(hashlib.sha256(json.dumps([job_seed, line.custom_id]).encode()).digest()[:8], "little")


def _generated(reply: Reply, readers: list[Reader]) -> Answer:
    pieces = [Piece(choice, reader.chunk(), reader) for choice, reader in enumerate(readers)]
    timings = [piece.chunk.timings for piece in pieces if piece.chunk.timings]
    prompts = timings[:: reply.job.n]
    has_text = not reply.job.prompt_only
    return Answer(
        reply.whole(pieces),
        sum(each.prompt_tokens for each in prompts),
        sum(each.cached_tokens for each in prompts),
        sum(each.new_tokens for each in timings) if has_text else 0,
        has_text and any(reader.finish_reason == "length" for reader in readers),
    )


def _pooling(embedding: Embedding) -> Task:
    return Task(embedding.request, lambda sequence: Pool(embedding))


def _embedded(fields: embeddings.EmbeddingsBody, name: str, pools: list[Pool]) -> Answer:
    tokens = sum(pool.prompt_tokens for pool in pools)
    body = fields.reply(name, [pool.vector() for pool in pools], tokens)
    return Answer(body, tokens, sum(pool.cached_tokens for pool in pools))
