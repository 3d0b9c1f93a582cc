"""`Submission`: one caller's sequences in the engine, and the loop that drains their events."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Iterator

from unstall.engine.call import Call
from unstall.engine.engine import Engine
from unstall.engine.sequence import Event, Request, Sequence
from unstall.ir.step import Drawn


class Submission:
    """From `Runtime.submission`. Read it either as events come, or one sequence at a time with `next_draw`."""

    def __init__(self, engine: Engine, call: Call) -> None:
        self._engine = engine
        self._call = call
        self._unread: dict[Sequence, deque[Drawn]] = defaultdict(deque)

    def start(self, requests: Iterable[Request]) -> list[Sequence]:
        """A sequence for each request. Equal prompts are computed once."""
        sequences = []
        firsts: dict[tuple[int, ...], Sequence] = {}
        for request in requests:
            prompt = tuple(request.prompt)
            sequences.append(self._engine.submit(self._call, request, firsts.get(prompt)))
            firsts.setdefault(prompt, sequences[-1])
        return sequences

    def fork(self, parent: Sequence, request: Request, tokens: list[int]) -> Sequence:
        """Start from `tokens`, sharing the KV pages of a parent that begins alike."""
        return self._engine.submit(self._call, request, parent, tokens)

    def steer(self, sequence: Sequence, token: int) -> None:
        self._engine.steer(sequence, token)

    def cancel(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            self._unread.pop(sequence, None)
        self._engine.cancel(self._call, *sequences)

    def bursts(self) -> Iterator[list[Event]]:
        """The events that have come since the last burst, until every sequence has ended."""
        while self._call.sequences:
            yield self._engine.wait(self._call)

    async def bursts_async(self) -> AsyncGenerator[list[Event], None]:
        while self._call.sequences:
            yield await self._engine.wait_async(self._call)

    def next_draw(self, sequence: Sequence) -> Drawn:
        """Wait for this sequence's next draw. Those of the others are kept until they are asked for."""
        while not self._unread[sequence]:
            for event in next(self.bursts()):
                assert event.drawn
                self._unread[event.sequence].append(event.drawn)
        return self._unread[sequence].popleft()
