"""Runs requests through the engine and reads back their text, for threads and for coroutines."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np

from unstall.api.prompts import Prompter
from unstall.api.reader import Reader
from unstall.engine.call import Call
from unstall.engine.engine import Engine
from unstall.engine.sequence import Event, Request, Sequence
from unstall.text import TextStream


@dataclass(frozen=True)
class Client:
    """What `Model`, the drop-in and the server share."""

    engine: Engine
    prompter: Prompter

    def run(
        self, requests: list[Request], stop: tuple[str, ...], streamed: bool
    ) -> Generator[tuple[int, Reader], None, None]:
        """Yield a request's index and reader when it finishes, or if `streamed`, after each of its tokens."""
        with self.engine.call(every_token=streamed or bool(stop)) as call:
            readers = self._submit(call, requests, stop)
            while call.sequences:
                yield from self._read(call, self.engine.wait(call), readers, streamed)

    async def run_async(
        self, requests: list[Request], stop: tuple[str, ...], streamed: bool
    ) -> AsyncGenerator[tuple[int, Reader], None]:
        async with aclosing(self.run_in_bursts(requests, stop, streamed)) as bursts:
            async for burst in bursts:
                for news in burst:
                    yield news

    async def run_in_bursts(
        self, requests: list[Request], stop: tuple[str, ...], streamed: bool, pace: float = 0.0
    ) -> AsyncGenerator[Iterator[tuple[int, Reader]], None]:
        """`run_async`, with what is waiting handed over together, about every `pace` seconds. Exhaust each burst."""
        with self.engine.call(every_token=streamed or bool(stop), pace=pace) as call:
            readers = self._submit(call, requests, stop)
            while call.sequences:
                yield self._read(call, await self.engine.wait_async(call), readers, streamed)

    def logits(self, token_ids: list[int]) -> np.ndarray:
        rows = np.empty((len(token_ids), self.prompter.vocabulary), np.float32)
        with self.engine.call(every_token=True) as call:
            self.engine.submit(call, Request(token_ids, 1, keep_logits=True, score_prompt=True))
            filled = 0
            while call.sequences:
                for event in self.engine.wait(call):
                    assert event.drawn
                    row = event.drawn.logits
                    rows[filled] = row if isinstance(row, np.ndarray) else row.cpu().numpy()
                    filled += 1
        return rows

    def _submit(self, call: Call, requests: list[Request], stop: tuple[str, ...]) -> dict[Sequence, tuple[int, Reader]]:
        tokenizer = self.prompter.tokenizer
        readers = {}
        firsts: dict[tuple[int, ...], Sequence] = {}  # equal prompts are computed once
        for index, request in enumerate(requests):
            prompt = tuple(request.prompt)
            text = TextStream(tokenizer, request.prompt, stop) if tokenizer else None
            sequence = self.engine.submit(call, request, parent=firsts.get(prompt))
            firsts.setdefault(prompt, sequence)
            readers[sequence] = index, Reader(sequence, text)
        return readers

    def _read(
        self, call: Call, events: list[Event], readers: dict[Sequence, tuple[int, Reader]], streamed: bool
    ) -> Iterator[tuple[int, Reader]]:
        for event in events:
            index, reader = readers[event.sequence]
            if reader.finish_reason:  # drawn after a stop string, before we could cancel
                continue
            reader.read(event)
            if reader.finish_reason and not event.finish_reason:
                self.engine.cancel(call, event.sequence)
            if reader.finish_reason or (streamed and reader.has_begun):
                yield index, reader
