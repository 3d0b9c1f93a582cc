"""Running `Embedding`s through the generation loop, and pooling their hidden states into vectors."""

from collections import deque
from contextlib import aclosing

import numpy as np

from unstall.api.embedding import Embedding
from unstall.api.runtime import Runtime
from unstall.api.submission import Submission
from unstall.core.errors import UnstallError
from unstall.core.progress import JobBar
from unstall.core.results import FinishReason
from unstall.engine.sequence import Event, Sequence
from unstall.ir.step import Limits

# Enough to keep steps full. More would only hold pages, and make other callers wait behind a long list.
_STEPS_AHEAD = 4


class Pool:
    """Reads one sequence's events."""

    def __init__(self, embedding: Embedding) -> None:
        self.finish_reason: FinishReason | None = None
        self.prompt_tokens = len(embedding.request.prompt)
        self.cached_tokens = 0
        self._embedding = embedding
        self._total: np.ndarray | float = 0.0

    def read(self, event: Event) -> None:
        assert event.drawn and event.drawn.hidden
        for row in event.drawn.hidden[0]:  # one at a time, so that the sum does not depend on the chunks
            self._total = np.add(self._total, row, dtype=np.float64)
        self.finish_reason, self.cached_tokens = event.finish_reason, event.sequence.cached_tokens

    def vector(self) -> np.ndarray:
        request, options = self._embedding
        vector = np.asarray(self._total) / (self.prompt_tokens - request.hidden_from)
        if not np.isfinite(vector).all():
            raise UnstallError(
                "The model's hidden states are not numbers: the weights are damaged, or float16 overflowed. Try "
                "dtype='bfloat16' or 'float32'."
            )
        for weight, bias, activation in options.dense:
            # Not `@`, whose threads would take the cores from the next step.
            vector = activation(np.einsum("oi,i->o", weight, vector.astype(np.float32)) + bias)
        vector = vector[: options.dimensions]
        if options.normalize:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector.astype(np.float32)


class Vectors:
    """Those of a list of embeddings, which are started in order, a few steps' worth at a time."""

    def __init__(self, embeddings: list[Embedding], dimensions: int) -> None:
        self.values = np.empty((len(embeddings), dimensions), np.float32)
        self.cached_tokens = 0
        self._waiting = deque(enumerate(embeddings))
        self._running: dict[Sequence, tuple[int, Pool]] = {}

    def compute(self, runtime: Runtime, bar: JobBar) -> None:
        with bar, runtime.submission(every_token=True) as submission:
            self._start_more(submission, runtime.backend.limits)
            for events in submission.bursts():
                self._read(events)
                finished = [event.sequence for event in events if event.finish_reason]
                bar.advance(len(finished), sum(len(sequence.tokens) for sequence in finished))
                self._start_more(submission, runtime.backend.limits)

    async def compute_async(self, runtime: Runtime) -> None:
        with runtime.submission(every_token=True) as submission:
            self._start_more(submission, runtime.backend.limits)
            async with aclosing(submission.bursts_async()) as bursts:
                async for events in bursts:
                    self._read(events)
                    self._start_more(submission, runtime.backend.limits)

    def _start_more(self, submission: Submission, limits: Limits) -> None:
        tokens = sum(len(sequence.tokens) - sequence.stored for sequence in self._running)
        room = 2 * limits.step_draws - len(self._running)
        starting: list[tuple[int, Embedding]] = []
        while self._waiting and tokens < _STEPS_AHEAD * limits.step_tokens and len(starting) < room:
            starting.append(self._waiting.popleft())
            tokens += len(starting[-1][1].request.prompt)
        sequences = submission.start(embedding.request for _, embedding in starting)
        for sequence, (index, embedding) in zip(sequences, starting, strict=True):
            self._running[sequence] = index, Pool(embedding)

    def _read(self, events: list[Event]) -> None:
        for event in events:
            index, pool = self._running[event.sequence]
            pool.read(event)
            if pool.finish_reason:
                self.values[index] = pool.vector()
                self.cached_tokens += pool.cached_tokens
                del self._running[event.sequence]
