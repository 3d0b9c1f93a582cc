"""`Runtime`: all that is behind a loaded model. `Model`, the drop-in, the server and the doctor share it."""

import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from unstall.api.prompts import Generation, Prompter
from unstall.api.reader import Reader
from unstall.api.submission import Submission
from unstall.backends.protocol import Backend
from unstall.engine.engine import Engine
from unstall.engine.loop import Loop
from unstall.engine.sequence import Event, Request, Sequence
from unstall.formats.checkpoint import Checkpoint
from unstall.placement.report import Placement

if TYPE_CHECKING:
    from unstall.api.embedding import Embedder

# Log-probabilities take several times the memory until a reader packs them, so they do not wait for the text's end.
_LOGPROBS_PACE_SECONDS = 0.05

# A generation's index among those of its call, and its reader.
News = tuple[int, Reader]


@dataclass(frozen=True, eq=False)
class Runtime:
    """The model closes when the last reference to this goes."""

    checkpoint: Checkpoint
    engine: Engine
    prompter: Prompter
    placement: Placement
    growth: Callable[[int], float]  # as `Speculation` takes it

    def __post_init__(self) -> None:
        # Also runs at exit, before the interpreter takes daemon threads down in the middle of a native step.
        weakref.finalize(self, self.engine.close)

    @property
    def loop(self) -> Loop:
        return self.engine.loop

    @property
    def backend(self) -> Backend:
        return self.engine.loop.backend

    @cached_property
    def embedder(self) -> "Embedder":
        from unstall.api.embedding import Embedder

        return Embedder(self.checkpoint, self.prompter)

    @contextmanager
    def submission(self, every_token: bool, pace: float = 0.0, raises: bool = True) -> Iterator[Submission]:
        """The arguments are `Call`'s. Whatever is still running when the block ends is cancelled."""
        with self.engine.call(every_token, pace, raises) as call:
            yield Submission(self.engine, call)

    def run(self, generations: list[Generation], streamed: bool) -> Generator[News, None, None]:
        """Yield a generation's index and reader when it finishes, or if `streamed`, after each of its tokens."""
        with self._reading(generations, streamed, pace=0.0) as (submission, readers):
            for events in submission.bursts():
                yield from _read(submission, events, readers, streamed)

    async def run_async(self, generations: list[Generation], streamed: bool) -> AsyncGenerator[News, None]:
        async with aclosing(self.run_in_bursts(generations, streamed)) as bursts:
            async for burst in bursts:
                for news in burst:
                    yield news

    async def run_in_bursts(
        self, generations: list[Generation], streamed: bool, pace: float = 0.0
    ) -> AsyncGenerator[Iterator[News], None]:
        """`run_async`, with what is waiting handed over together, about every `pace` seconds. Exhaust each burst."""
        with self._reading(generations, streamed, pace) as (submission, readers):
            async with aclosing(submission.bursts_async()) as bursts:
                async for events in bursts:
                    yield _read(submission, events, readers, streamed)

    def logits(self, prompt: list[int]) -> Generator[Any, None, None]:
        """Yield the logits that follow each token in turn. Rows are as `Drawn`'s."""
        with self.submission(every_token=True) as submission:
            submission.start([Request(prompt, 1, keep_logits=True, score_prompt=True)])
            for events in submission.bursts():
                for event in events:
                    assert event.drawn
                    yield event.drawn.logits

    @contextmanager
    def _reading(
        self, generations: list[Generation], streamed: bool, pace: float
    ) -> Iterator[tuple[Submission, dict[Sequence, News]]]:
        every_token = streamed or any(generation.stop for generation in generations)
        if not every_token and any(generation.request.logprobs is not None for generation in generations):
            every_token, pace = True, _LOGPROBS_PACE_SECONDS
        with self.submission(every_token, pace) as submission:
            sequences = submission.start(generation.request for generation in generations)
            readers = {
                sequence: (index, Reader(sequence, generation))
                for index, (sequence, generation) in enumerate(zip(sequences, generations, strict=True))
            }
            yield submission, readers


def _read(submission: Submission, events: list[Event], readers: dict[Sequence, News], streamed: bool) -> Iterator[News]:
    for event in events:
        index, reader = readers[event.sequence]
        if reader.finish_reason:  # drawn after a stop string, before we could cancel
            continue
        reader.read(event)
        if reader.finish_reason and not event.finish_reason:
            submission.cancel(event.sequence)
        if reader.finish_reason or (streamed and reader.has_begun):
            yield index, reader
