"""What a protocol provides: a body that says what it asks, and a reply that words the model's news."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from unstall.api.prompts import Prompter
from unstall.api.reader import Reader
from unstall.core.results import Chunk
from unstall.core.tool_call import ToolCall
from unstall.protocols.body import Body
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Ask, Job
from unstall.protocols.json_parts import encode, json_parts
from unstall.text import Tokenizer


class Piece(NamedTuple):
    """News of one choice. A stream has a piece for each token, and a whole reply one for each choice."""

    choice: int
    chunk: Chunk
    reader: Reader


class Reply(ABC):
    """A stream is `opening`, the `events` of each piece, and then `closing` or `failure`. Each gives text in parts."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        """For `json_parts`."""

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def events(self, piece: Piece) -> Iterable[str]: ...

    def keep_alive(self) -> Iterable[str]:
        return (": keep-alive\n\n",)

    @abstractmethod
    def closing(self) -> Iterable[str]: ...

    @abstractmethod
    def failure(self, error: HttpError) -> Iterable[str]: ...


class GenerateBody(Body):
    stream: bool = False

    @abstractmethod
    def ask(self, split_reasoning: bool) -> Ask:
        """`split_reasoning` is the server's setting, for a protocol that leaves the choice open."""

    @abstractmethod
    def reply(self, job: Job, model_name: str, tokenizer: Tokenizer) -> Reply: ...


class InquiryBody(Body):
    @abstractmethod
    def answer(self, prompter: Prompter) -> dict[str, Any]:
        """For `json_parts`."""


def new_id(prefix: str = "") -> str:
    return prefix + secrets.token_hex(12)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def event(data: dict[str, Any], name: str | None = None) -> Iterator[str]:
    """A server-sent event, in parts."""
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_parts(data)
    yield "\n\n"


def short_event(data: dict[str, Any], name: str) -> str:
    """An event with no iterator in it, at a fraction of the cost."""
    return f"event: {name}\ndata: {encode(data)}\n\n"
