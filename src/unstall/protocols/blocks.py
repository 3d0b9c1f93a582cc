"""A reply that is a list of blocks (reasoning, text and tool calls), each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from unstall.core.tool_call import ToolCall
from unstall.protocols.job import Job
from unstall.protocols.reply import Piece, Reply, new_id

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    call: ToolCall | None = None
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=new_id)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply(Reply):
    """For one choice. A whole reply is made as a stream is, and its events are left unworded."""

    def __init__(self, job: Job, model_name: str) -> None:
        super().__init__(job)
        self._model_name = model_name
        self._blocks: list[Block] = []  # those that have closed
        self._growing: Block | None = None
        self._last: Piece | None = None  # once the model has finished

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        for piece in pieces:
            list(self._read(piece))
        return self._finished()

    def events(self, piece: Piece) -> Iterator[str]:
        for events in self._read(piece):
            yield from events

    def _read(self, piece: Piece) -> Iterator[Iterable[str]]:
        chunk = piece.chunk
        if chunk.reasoning:
            yield from self._grow("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._grow("text", chunk.text)
        for call in chunk.tool_calls:
            yield from self._close()
            block = Block("call", len(self._blocks), call)
            self._blocks.append(block)
            yield self._called(block, call)
        if chunk.finish_reason:
            self._last = piece
            yield from self._close(is_cut_short=chunk.finish_reason == "length")

    def _grow(self, kind: BlockKind, text: str) -> Iterator[Iterable[str]]:
        if self._growing is None or self._growing.kind != kind:
            yield from self._close()
            self._growing = Block(kind, len(self._blocks))
            yield self._opened(self._growing)
        self._growing.texts.append(text)
        yield self._grew(self._growing, text)

    def _close(self, is_cut_short: bool = False) -> Iterator[Iterable[str]]:
        if block := self._growing:
            block.is_cut_short = is_cut_short
            self._blocks.append(block)
            self._growing = None
            yield self._closed(block)

    @abstractmethod
    def _finished(self) -> dict[str, Any]:
        """The whole reply."""

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[str]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Iterator[str]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[str]: ...

    @abstractmethod
    def _called(self, block: Block, call: ToolCall) -> Iterator[str]:
        """All the events of a call, which is sent only once it is whole."""
