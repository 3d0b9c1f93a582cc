"""Taking turns: on a machine whose speed drifts, only a ratio of figures from the same turn means anything."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Name = TypeVar("Name", bound=Hashable)
Figure = TypeVar("Figure")


class Unavailable(Exception):
    """An engine could not be installed or run. The message is shown in its row of the table."""


def take_turns(
    entrants: Mapping[Name, Callable[[int], Figure]],
    turns: int,
    record: Callable[[Name, int, Figure], None] | None = None,
    settled: Callable[[Name, Mapping[Name, list[Figure]]], bool] | None = None,
) -> tuple[dict[Name, list[Figure]], dict[Name, str]]:
    """Calls each entrant with the turn's number, once a turn. Returns their figures, and why any dropped out.

    Every other turn runs backwards, so that a steady drift favours nobody. Put those to be compared side by side.
    An entrant for which `settled(name, figures)` is true after the first turn takes no more.
    """
    figures: dict[Name, list[Figure]] = {name: [] for name in entrants}
    failures: dict[Name, str] = {}
    done: set[Name] = set()
    for turn in range(turns):
        if turn == 1 and settled:
            done = {name for name in figures if settled(name, figures)}
        for name in [name for name in figures if name not in done][:: -1 if turn % 2 else 1]:
            try:
                figures[name].append(entrants[name](turn))
            except Unavailable as error:
                print(f"{name}: {error}", file=sys.stderr)
                failures[name] = str(error)
                del figures[name]
            else:
                if record:
                    record(name, turn, figures[name][-1])
    return figures, failures


class BestSetting:
    """An entrant whose figure is the highest that any of its settings gives in the turn.

    Once trying them all has taken longer than `patience` seconds in a turn, only the winner runs from then on.
    """

    def __init__(self, run: Callable[..., float], settings: Sequence[dict[str, Any]], patience: float = 4.0) -> None:
        self._run, self._settings, self._patience = run, settings, patience
        self.winner = settings[0]

    def __call__(self, turn: int) -> float:
        start = time.perf_counter()
        trials = [(self._run(turn, **setting), setting) for setting in self._settings]
        figure, self.winner = max(trials, key=lambda trial: trial[0])
        if time.perf_counter() - start > self._patience:
            self._settings = [self.winner]
        return figure

    @property
    def choices(self) -> str:
        """The last turn's winner, in words."""
        return ", ".join(f"{key} {'on' if on else 'off'}" for key, on in self.winner.items())


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ours: Sequence[float] | None, theirs: Sequence[float] | None) -> "Ratio | None":
        """The median and range of the ratios within each turn, or None if either side has no figures."""
        if not ours or not theirs:
            return None
        ratios = [a / b for a, b in zip(ours, theirs, strict=False)]  # a settled entrant has only the first
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        spread = f" ({self.low:.2f} to {self.high:.2f})" if self.low != self.high else ""
        return f"{self.median:.2f}x{spread}"


def fresh_ids(count: int, purpose: str, turn: int) -> list[int]:
    """The same for every engine, and new for each purpose and turn, so that no cache helps. None is a special token."""
    return random.Random(f"{purpose} {turn}").choices(range(1000, 40000), k=count)
