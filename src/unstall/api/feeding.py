"""Feeds the engine from an iterator of any length, and holds no more of it than one step can run."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from unstall.api.prompts import Generation
from unstall.api.reader import Reader
from unstall.api.runtime import Runtime
from unstall.api.submission import Submission
from unstall.core.errors import ArgumentError, DrawError, UnstallError
from unstall.core.results import FinishReason
from unstall.engine.sequence import Event, Request, Sequence

# Items that take longer than this to come are started as they are, and the model gets as long as they took.
_PATIENCE_SECONDS = 0.1
# What a sequence can bring on itself as it runs. Any other error is the model's, and would meet every item.
_ITEMS_FAULTS = (ArgumentError, DrawError)

Label = TypeVar("Label")


class Reads(Protocol):
    finish_reason: FinishReason | None

    def read(self, event: Event) -> None: ...


class Task(NamedTuple):
    """One sequence to run, and how to make its reader."""

    request: Request
    reader: Callable[[Sequence], Reads]

    @classmethod
    def of(cls, generation: Generation) -> "Task":
        return cls(generation.request, partial(Reader, generation=generation))


class Round(NamedTuple):
    """What has happened since the last one: about a step's worth."""

    finished: list[tuple[Any, list[Any] | UnstallError]]  # each item's label, with its tasks' readers or its error
    new_tokens: int


@dataclass
class _Item(Generic[Label]):
    label: Label
    sequences: list[Sequence]
    readers: list[Reads]
    unfinished: int


def feed(runtime: Runtime, items: Iterator[tuple[Label, list[Task] | UnstallError]]) -> Generator[Round, None, None]:
    """Run each item's tasks. One that is already an error is passed on. Closing the generator cancels the rest.

    `items` is read on the caller's thread, as a database's cursor must be. If it raises, the items that it has already
    given are finished first.
    """
    width = runtime.backend.limits.step_draws
    source = _Source(items)
    with runtime.submission(every_token=True, raises=False) as submission:
        running = _Running(submission)
        while running or not source.has_ended:
            runtime.engine.check_usable()
            if len(running) < width and (not running or source.is_due()):
                taken = source.take(width - len(running))
                running.start([(label, tasks) for label, tasks in taken if isinstance(tasks, list)])
                if refused := [(label, error) for label, error in taken if isinstance(error, UnstallError)]:
                    yield Round(list(refused), 0)
            if running:
                yield running.advance()
    source.raise_if_failed()


class _Source(Generic[Label]):
    def __init__(self, items: Iterator[tuple[Label, list[Task] | UnstallError]]) -> None:
        self.has_ended = False
        self._items = items
        self._failure: Exception | None = None
        self._due = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def take(self, room: int) -> list[tuple[Label, list[Task] | UnstallError]]:
        """Items with about this many tasks in all, or those that come in good time."""
        taken = []
        start = time.monotonic()
        while room > 0 and not self.has_ended:
            try:
                label, tasks = next(self._items)
            except Exception as error:
                self.has_ended, self._failure = True, None if isinstance(error, StopIteration) else error
                break
            taken.append((label, tasks))
            room -= len(tasks) if isinstance(tasks, list) else 1
            if (waited := time.monotonic() - start) > _PATIENCE_SECONDS:
                self._due = time.monotonic() + waited
                break
        return taken

    def raise_if_failed(self) -> None:
        if self._failure:
            try:
                raise self._failure
            finally:
                self._failure = None  # a cycle through the traceback would keep a dropped model's memory


class _Running:
    """Its length is the number of sequences in the engine."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._sequences: dict[Sequence, tuple[_Item[Any], Reads]] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def start(self, items: list[tuple[Any, list[Task]]]) -> None:
        """Together, so that equal prompts are computed once."""
        started = iter(self._submission.start(task.request for _, tasks in items for task in tasks))
        for label, tasks in items:
            sequences = list(islice(started, len(tasks)))
            readers = [task.reader(sequence) for task, sequence in zip(tasks, sequences, strict=True)]
            item = _Item(label, sequences, readers, len(tasks))
            self._sequences.update(zip(sequences, ((item, reader) for reader in readers), strict=True))

    def advance(self) -> Round:
        finished: list[tuple[Any, list[Any] | UnstallError]] = []
        new_tokens = 0
        for event in next(self._submission.bursts()):
            if event.sequence not in self._sequences:  # drawn before we could cancel it
                continue
            item, reader = self._sequences[event.sequence]
            if isinstance(event.error, _ITEMS_FAULTS):
                self._drop(item.sequences)
                finished.append((item.label, event.error))
            elif event.error:
                raise event.error
            else:
                reader.read(event)
                new_tokens += isinstance(reader, Reader) and reader.has_begun
                if reader.finish_reason:
                    self._end(event)
                    item.unfinished -= 1
                    if not item.unfinished:
                        finished.append((item.label, item.readers))
        return Round(finished, new_tokens)

    def _end(self, last: Event) -> None:
        del self._sequences[last.sequence]
        if not last.finish_reason:  # the reader met a stop string
            self._submission.cancel(last.sequence)

    def _drop(self, sequences: list[Sequence]) -> None:
        self._submission.cancel(*(each for each in sequences if self._sequences.pop(each, None)))
