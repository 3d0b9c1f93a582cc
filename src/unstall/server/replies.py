"""The JSON of a reply, whole or as server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

from unstall.core.results import Chunk, Timings, TokenLogprobs
from unstall.server.fields import Job
from unstall.server.logprobs import TextLogprobs, chat_logprobs
from unstall.text import Tokenizer

# All ASCII, so that no line break of any kind in a model's text can end an event.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Piece(NamedTuple):
    """News of one choice."""

    choice: int
    chunk: Chunk
    prompt_logprobs: list[TokenLogprobs]


class Reply(ABC):
    prefix: str
    whole_kind: str
    event_kind: str
    plain_choice: str  # nearly every event is only text, and filling this in costs far less than encoding a dict

    def __init__(self, job: Job, model_name: str, tokenizer: Tokenizer) -> None:
        self._job, self._tokenizer = job, tokenizer
        kind = self.event_kind if job.stream else self.whole_kind
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model_name}
        self._opening = f'data: {_encode(self._head)[:-1]},"choices":['
        self._closing = '],"usage":null}\n\n' if job.stream_usage else "]}\n\n"
        self._begun: set[int] = set()
        self._timings: dict[int, Timings] = {}

    def whole(self, pieces: list[Piece]) -> bytes:
        choices = [self._choice(piece) for piece in sorted(pieces, key=lambda piece: piece.choice)]
        return _encode(self._head | {"choices": choices, "usage": self._usage()}).encode()

    def events(self, pieces: list[Piece]) -> bytes:
        choices: list[str] = []
        for piece in pieces:
            index, chunk, _ = piece
            if index not in self._begun or chunk.finish_reason or chunk.logprobs:
                choices += map(_encode, self._deltas(self._choice(piece), first=index not in self._begun))
                self._begun.add(index)
            elif chunk.text:
                choices.append(self.plain_choice % (index, _encode(chunk.text)))
        return "".join([self._opening + choice + self._closing for choice in choices]).encode()

    def last_events(self) -> bytes:
        usage = f'{self._opening}],"usage":{_encode(self._usage())}}}\n\n' if self._job.stream_usage else ""
        return f"{usage}data: [DONE]\n\n".encode()

    def _choice(self, piece: Piece) -> dict[str, Any]:
        index, chunk, _ = piece
        if chunk.timings:
            self._timings[index] = chunk.timings
        entries = chunk.logprobs or []
        if entries and entries[-1].token_id in self._job.generations[index].request.end_tokens:
            entries = entries[:-1]  # it is not in the text
        if self._job.prompt_only:
            return {"index": index, **self._content(piece, "", []), "finish_reason": "length"}
        return {"index": index, **self._content(piece, chunk.text, entries), "finish_reason": chunk.finish_reason}

    def _usage(self) -> dict[str, Any]:
        prompts = [timings for index, timings in self._timings.items() if index % self._job.n == 0]  # each counts once
        prompt_tokens = sum(timings.prompt_tokens for timings in prompts)
        new_tokens = 0 if self._job.prompt_only else sum(timings.new_tokens for timings in self._timings.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(timings.cached_tokens for timings in prompts)},
        }

    @abstractmethod
    def _content(self, piece: Piece, text: str, entries: list[TokenLogprobs]) -> dict[str, Any]:
        """A choice's text and log-probabilities."""

    @abstractmethod
    def _deltas(self, choice: dict[str, Any], first: bool) -> list[dict[str, Any]]:
        """A choice as it appears in a stream."""


class ChatReply(Reply):
    prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def _content(self, piece: Piece, text: str, entries: list[TokenLogprobs]) -> dict[str, Any]:
        logprobs = chat_logprobs(self._tokenizer, entries) if self._job.logprobs else None
        return {"message": {"role": "assistant", "content": text, "refusal": None}, "logprobs": logprobs}

    def _deltas(self, choice: dict[str, Any], first: bool) -> list[dict[str, Any]]:
        """As from OpenAI, the role and the reason for finishing have events of their own."""
        blank: dict[str, Any] = {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": None}
        text, logprobs = choice["message"]["content"], choice["logprobs"]
        deltas = [blank | {"delta": {"role": "assistant", "content": ""}}] if first else []
        if text or (logprobs and logprobs["content"]):
            deltas.append(blank | {"delta": {"content": text}, "logprobs": logprobs})
        if choice["finish_reason"]:
            deltas.append(blank | {"finish_reason": choice["finish_reason"]})
        return deltas


class CompletionReply(Reply):
    prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"
    plain_choice = '{"index":%d,"text":%s,"logprobs":null,"finish_reason":null}'

    def __init__(self, job: Job, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, model_name, tokenizer)
        self._logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(tokenizer))

    def _content(self, piece: Piece, text: str, entries: list[TokenLogprobs]) -> dict[str, Any]:
        job, index = self._job, piece.choice
        echo = job.echoes[index // job.n] if job.echoes and index not in self._begun else None
        logprobs = self._logprobs[index] if job.logprobs else None
        if logprobs:
            if echo is not None:
                logprobs.add_prompt(echo, job.generations[index].request.prompt[0], piece.prompt_logprobs)
            logprobs.add(entries)
        return {"text": (echo or "") + text, "logprobs": logprobs and logprobs.take()}

    def _deltas(self, choice: dict[str, Any], first: bool) -> list[dict[str, Any]]:
        return [choice]
