"""Running a step that has taps: its program stops before each layer whose input is wanted."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from unstall.backends.protocol import Handle, PartitionBackend
from unstall.ir.program import Program, stream_of
from unstall.ir.sampling import NO_TOKEN
from unstall.ir.step import Drawn, Step


class Tapping:
    """Takes the place of a back end's `advance` and `finish`, and is then the step's handle."""

    def __init__(self, step: Step) -> None:
        self._taps = step.taps
        self._rows = np.concatenate([np.arange(tap.rows.start, tap.rows.stop) for tap in step.taps])
        self._depths = {depth for tap in step.taps for depth in tap.depths}
        self._copies: dict[int, Callable[[], np.ndarray]] = {}

    def advance(self, backend: PartitionBackend, program: Program, first: int, stop: int) -> None:
        for layer, start in program.layer_starts:
            if layer in self._depths and first <= start < stop:
                if start > first:
                    backend.advance(first, start)
                self._copies[layer], first = backend.tap(self._rows, last=False), start
        backend.advance(first, stop)
        if stop == len(program.ops) and program.samples and len(program.spec.layers) in self._depths:
            self._copies[len(program.spec.layers)] = backend.tap(self._rows, last=True)

    def finish(self, backend: PartitionBackend) -> Handle:
        self._draws = backend.finish()
        return self

    def result(self) -> list[Drawn]:
        drawn = self._draws.result()
        states = {depth: wait() for depth, wait in self._copies.items()}
        starts = accumulate((len(tap.rows) for tap in self._taps), initial=0)
        # Copies, so that one sequence's rows do not keep the whole step's, which may be in pinned memory.
        return drawn + [
            Drawn(NO_TOKEN, hidden=tuple(states[depth][start : start + len(tap.rows)].copy() for depth in tap.depths))
            for tap, start in zip(self._taps, starts, strict=False)
        ]


def run_step(backend: PartitionBackend, program: Program, step: Step) -> Handle:
    """For a back end that runs a program from end to end. Of a group of ranks, only the first answers taps."""
    backend.begin(step)
    if step.hidden is not None:
        backend.receive(stream_of(program.spec), step.hidden, add=False)
    if not (step.taps and program.samples):
        backend.advance(0, len(program.ops))
        return backend.finish()
    tapping = Tapping(step)
    tapping.advance(backend, program, 0, len(program.ops))
    return tapping.finish(backend)
