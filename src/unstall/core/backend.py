"""What the scheduler needs from a back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from unstall.core.encoding import Encoding, FloatName, Quantize
from unstall.core.placement import Placement
from unstall.core.program import Buffer, Collective
from unstall.core.step import Drawn, Step

MAX_THREADS = 1024


@dataclass(frozen=True)
class BackendSettings:
    stored_dtype: FloatName  # the checkpoint's own
    context: int  # no sequence is longer
    quantize: Quantize | None = None
    dtype: FloatName | None = None  # None: the back end's choice. "float32" is the parity mode
    device: str = "cpu"  # or "cuda:N"
    threads: int | None = None
    cache_tokens: int | None = None  # None: a bounded share of what the weights leave
    calibration: tuple[tuple[int, ...], ...] = ()  # sequences of token ids, whose activations guide the choice of codes
    name: str = ""  # of the checkpoint
    identity: str | None = None  # changes whenever the weights do. None: nothing made from them may be cached
    # What the file has for each matrix, named as in `Precision.own`. Empty where `stored_dtype` says it all.
    stored: Mapping[str, Encoding] = field(default_factory=dict, hash=False)
    context_asked: bool = False  # the user set it, so a split leaves room for all of it


@dataclass(frozen=True)
class Limits:
    page_size: int
    pages: int  # the scheduler may use ids 0 to pages - 1
    step_tokens: int
    step_draws: int  # also the most sequences in a step
    # `submit` returns before the step has run, a second step may be submitted meanwhile, and that step's tokens may
    # refer to the first one's draws. Otherwise tokens are never negative.
    runs_ahead: bool = False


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

    def close(self) -> None: ...


class ShareBackend(Backend, Protocol):
    """Runs one device's share of a model, a stretch at a time. A step is `begin`, `advance` to the end, `finish`."""

    def begin(self, step: Step) -> None: ...

    def advance(self, first: int, stop: int) -> None:
        """Run these ops of the program, and sample after its last. On a card this only queues the work."""

    def send(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        """Start to copy the step's rows to the host. The function waits for them."""

    def receive(self, buffer: Buffer, rows: np.ndarray, add: bool) -> None: ...

    def finish(self) -> Handle: ...


class Group(Protocol):
    """The ranks that a model is sharded over."""

    def collect(self, collective: Collective, rows: Callable[[Buffer], Any]) -> None:
        """`rows` gives the step's rows of a buffer, as a NumPy array or a torch tensor."""
