"""What the scheduler needs from a back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from unstall.ir.operands import Buffer
from unstall.ir.program import Collective
from unstall.ir.step import Drawn, Limits, Pool, Step
from unstall.placement.report import Placement


class Handle(Protocol):
    def result(self) -> list[Drawn]:
        """Wait for the step, with the GIL released. Called once for each step, in the order of submission."""


class Finished(NamedTuple):
    drawn: list[Drawn]

    def result(self) -> list[Drawn]:
        return self.drawn


class StartAgain(Exception):
    """A share has changed to other kernels in mid-step, so the step must run again from its first op."""


class Backend(Protocol):
    """Used by one thread at a time, though not always the same one."""

    @property
    def limits(self) -> Limits: ...

    @property
    def placement(self) -> Placement: ...

    def submit(self, step: Step) -> Handle:
        """After an error here or in `result`, the pages that the step would have left alone are still valid."""

    def grow(self, pool: Pool, units: int) -> bool:
        """Let steps use this many pages or slots, up to the ceiling. False if that much memory is not free."""

    def shrink(self) -> None:
        """Give back the memory of the KV cache and the slots, but for `Limits.at_start`. What they held is lost."""

    def close(self) -> None: ...


@runtime_checkable
class PartitionBackend(Backend, Protocol):
    """Runs one device's share of a model, a stretch at a time. A step is `begin`, `advance` to the end, `finish`."""

    def holding(self, step: Step) -> AbstractContextManager[None]:
        """Set the device up once for a whole step, and not for each call. No other GPU may be used meanwhile."""

    def begin(self, step: Step) -> None: ...

    def advance(self, first: int, stop: int) -> None:
        """Run these ops of the program, and sample after its last. On a GPU this only queues the work.

        Only the first may have streamed matrices.
        """

    def send(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        """Start to copy the step's rows to the host. The function waits for them."""

    def receive(self, buffer: Buffer, rows: np.ndarray, add: bool) -> None: ...

    def tap(self, rows: np.ndarray, last: bool) -> Callable[[], np.ndarray]:
        """Start to copy these rows of the stream to the host. The function waits for them, whatever has run since.

        With `last` the program has run to its end, and they go through all of its head but the head's own matrix.
        """

    def finish(self) -> Handle: ...

    def lend(self, matrix: str) -> Any:
        """One of its matrices as it holds it, for `WeightSupply.borrowed`."""


class Group(Protocol):
    """The ranks that a model is sharded over."""

    def collect(self, collective: Collective, rows: Callable[[Buffer], Any]) -> None:
        """`rows` gives the step's rows of a buffer, as a NumPy array or a torch tensor."""
