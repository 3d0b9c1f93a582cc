"""`Step.slots` as the device takes it. Rows that pad a step read no slot and write none."""

from typing import Any, NamedTuple

import numpy as np

from unstall.ir.step import NO_SLOT, Step

RUN_TOKENS = 64


class SlotInputs(NamedTuple):
    reads: Any  # of each token: the slot that its sequence starts from
    writes: Any  # of each token
    earlier: Any  # of each token: how many of the step's tokens come before it in its sequence
    sequences: Any  # (sequences, 2): first row, and rows (0 in padding)
    runs: Any  # the same for the plain ops' runs

    def fill(self, step: Step) -> None:
        assert step.slots is not None
        count, lengths = len(step.tokens), np.diff(step.starts)
        self.reads[:count], self.reads[count:] = np.repeat(step.slots.reads, lengths), NO_SLOT
        self.writes[:count], self.writes[count:] = step.slots.writes, NO_SLOT
        self.earlier[:count], self.earlier[count:] = _earlier(step), 0
        _fill_spans(self.sequences, step.starts[:-1], count)
        if len(self.runs):
            _fill_spans(self.runs, run_starts(step), count)


def run_starts(step: Step) -> np.ndarray:
    """A run is up to `RUN_TOKENS` tokens of one sequence, of which only the last may write a slot."""
    assert step.slots is not None
    starts = _earlier(step) % RUN_TOKENS == 0
    starts[1:] |= step.slots.writes[:-1] != NO_SLOT
    return np.flatnonzero(starts)


def _earlier(step: Step) -> np.ndarray:
    return np.arange(len(step.tokens)) - np.repeat(step.starts[:-1], np.diff(step.starts))


def _fill_spans(table: np.ndarray, starts: np.ndarray, stop: int) -> None:
    table[: len(starts)] = np.stack([starts, np.diff(starts, append=stop)], 1)
    table[len(starts) :] = 0
