"""The generation loop: plan a step, submit it, commit what it drew. One thread at a time runs it.

Ctrl-C can land between any two writes, even those of a handler that tidies up after an earlier one. So nothing here
relies on a handler. A flag is up while the loop's state changes, and whoever next finds it up starts afresh.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from unstall.backends.protocol import Backend, Handle
from unstall.core.errors import CapacityError
from unstall.engine.batch import Batch
from unstall.engine.scheduler import Scheduler
from unstall.engine.sequence import Sequence
from unstall.engine.speculation import Speculation
from unstall.engine.state.boundaries import ControlTokens


class Loop:
    def __init__(
        self,
        backend: Backend,
        retain_tokens: int,
        speculation: Speculation | None = None,
        controls: ControlTokens | None = None,
    ) -> None:
        self.backend = backend
        grow = backend.grow if backend.limits.grows else None
        self.scheduler = Scheduler(backend.limits, retain_tokens, controls or ControlTokens(), grow)
        self.steps = 0
        self.speculation: Speculation | None = None
        self._ever_used: WeakSet[Speculation] = WeakSet()
        self._in_flight: deque[tuple[Batch, Handle]] = deque()
        self._half_changed = False
        self.speculate(speculation)

    def speculate(self, speculation: Speculation | None) -> None:
        """Change the drafter between two steps. The old one stays open, for as long as its owner keeps it."""
        # A drafter that reads hidden states has missed those of the pages that were written without it.
        if self._in_flight or (speculation and speculation.depth is not None):
            self.restart()
        elif self.speculation:
            self.speculation.restart()
        self.speculation = speculation
        if speculation:
            self._ever_used.add(speculation)
        # Drafts are made from tokens that the host has read, so speculation cannot run ahead.
        self._depth = 2 if self.backend.limits.runs_ahead and speculation is None else 1

    def obey(self, order: Callable[[], None]) -> None:
        """Make a change between two steps. If it is cut short, it may be given again."""
        self.recover()
        self._half_changed = True
        order()
        self._half_changed = False

    def step(self) -> bool:
        """Advance by one step. False if there was nothing to run."""
        self.recover()
        self._half_changed = True
        advanced = self._step()
        self._half_changed = False
        return advanced

    def recover(self) -> None:
        """Start from a clean slate if the last step or order was cut short."""
        if self._half_changed:
            self.restart()
            self._half_changed = False

    def restart(self, suspects: list[Sequence] | None = None) -> None:
        """Drop the steps in flight and every page. Sequences keep their tokens and recompute the rest."""
        self.scheduler.restart(suspects or [])
        if self.speculation:
            self.speculation.restart()
        while self._in_flight:
            with suppress(Exception):
                self._in_flight.popleft()[1].result()

    def release_memory(self) -> None:
        """`restart`, and give back the memory of the pages, those of draft models included."""
        self.restart()
        for speculation in self._ever_used:
            speculation.release_memory()
        self.backend.shrink()

    def close(self) -> None:
        self.restart()
        for speculation in self._ever_used:
            speculation.close()
        self.backend.close()

    def _step(self) -> bool:
        batch, started = None, time.perf_counter()  # drafts cost time on the host too
        try:
            batch = self.scheduler.batch(self.speculation.propose if self.speculation else None)
            if batch is not None:
                if self.speculation and self.speculation.depth is not None:
                    batch = batch.tapping_all(self.speculation.depth)
                self._in_flight.append((batch, self.backend.submit(batch.step)))
                self.steps += 1
                if len(self._in_flight) < self._depth:
                    return True
            if not self._in_flight:
                return self.scheduler.unblock()
            batch, handle = self._in_flight.popleft()
            drawn = handle.result()
        except Exception as error:
            self._isolate(batch, error)
            return True
        self.scheduler.commit(batch, drawn)
        if self.speculation:
            self.speculation.observe(batch, drawn, time.perf_counter() - started)
        return True

    def _isolate(self, batch: Batch | None, error: Exception) -> None:
        """Find whose error it was by running each sequence alone, so that it touches no other."""
        suspects = _sequences(batch) if batch else list(self.scheduler.sequences)
        # The step may fit once the cache has given up what it kept for others.
        cramped = isinstance(error, CapacityError) and self.backend.limits.grows
        may_fit = cramped and not any(map(self.scheduler.is_suspect, suspects))
        self.restart(suspects)
        if cramped:
            with suppress(Exception):  # ranks are stopped by their first error
                self.release_memory()
        if batch is None or (len(suspects) == 1 and not may_fit):
            for sequence in suspects:
                self.scheduler.fail(sequence, error)


def _sequences(batch: Batch) -> list[Sequence]:
    return [entry.segment.sequence for entry in batch.entries]
