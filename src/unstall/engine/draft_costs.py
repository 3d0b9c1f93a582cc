"""What drafts cost, as measured on the steps themselves. Costs are in steps with no drafts.

Checking is not linear in the rows: the first few ride on weights that are read anyway, and later ones pay for their
arithmetic. So each number of drafts has a cost of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unstall.core.sizes import divide_up

MAX_DRAFTS = 15  # for one sequence
_MOST_DRAFTS = 256  # in a step

_HOPEFUL_ROW_COST, _DEAREST_ROW = 0.1, 1.5
_FIRST_PLAIN_STEP, _PLAIN_STEP_EVERY = 4, 64  # only a step with no drafts shows what those with some cost
_FORGET_AFTER = 48  # steps for each sample, so that a bad spell does not rule a number of drafts out for long
_FORGET_EVERY = 16
_SETTLED = 3  # samples
_SURPRISE = 1.25  # a step that is slower than expected by more has met another program's burst


@dataclass(slots=True)
class Average:
    """Follows its first samples quickly, then about the last `memory` of them."""

    value: float
    memory: int
    samples: float = 1

    def add(self, sample: float) -> None:
        self.samples = min(self.samples + 1, self.memory)
        self.value += (sample - self.value) / self.samples


class StepCosts:
    """For batches of about one size."""

    def __init__(self, sequences: int, seconds: float, growth: Callable[[int], float]) -> None:
        """`seconds` is the time of a step with no drafts, and `growth` is as `Speculation` takes it."""
        self.plain_seconds = Average(seconds, memory=4)
        self._sequences, self._growth = sequences, growth
        self._unit = (sequences + 1) // 2  # fewer drafts than this do not stand out from the noise
        self._row_costs: dict[int, Average] = {}  # by the units of drafts in the step
        self._measured_at: dict[int, int] = {}
        self._steps, self._since_plain, self._plain_after = 0, 0, _FIRST_PLAIN_STEP
        self._rows = self._count_rows()
        self._tabulate()

    @property
    def wants_plain_step(self) -> bool:
        return self._since_plain >= self._plain_after

    @property
    def most_drafts(self) -> int:
        """Until rows have been timed their cost is only a hope, on which few are staked."""
        return len(self.with_drafts) - 1 if self._row_costs else self._unit

    def cheapest_row(self, drafts: int) -> float:
        """The least that each further draft may cost. A dear row can open the way to cheaper ones."""
        if drafts not in self._cheapest:
            now, *further = self.with_drafts[drafts:]
            self._cheapest[drafts] = min((cost - now) / rows for rows, cost in enumerate(further, 1))
        return self._cheapest[drafts]

    def resize(self, sequences: int) -> None:
        """Or a batch that has shrunk would seem to check its drafts for nothing."""
        if change := sequences - self._sequences:
            scale = 1 + change * min(self.with_drafts[1] - 1, 1 / self._sequences)
            self.plain_seconds.value *= scale
            for cost in self._row_costs.values():
                cost.value /= scale
            self._since_plain += 2 * _PLAIN_STEP_EVERY * abs(change) // self._sequences
            self._sequences = sequences
            self._rows = self._count_rows()
            self._tabulate()

    def learn(self, drafts: int, seconds: float) -> None:
        self._steps += 1
        if self._steps % _FORGET_EVERY == 0:
            self._forget()
        plain = self.plain_seconds
        if drafts >= len(self.with_drafts):  # a grammar has forced them
            return
        if drafts:
            self._since_plain += 1
            if not self._learn_rows(drafts, seconds / plain.value):
                return  # or a dear row would pass for a slow machine
        else:
            if self.wants_plain_step:
                self._plain_after = min(2 * self._plain_after, _PLAIN_STEP_EVERY)
            self._since_plain = 0
        # The plain step follows the drift, which comes as the text grows and as the machine gets busy.
        seconds /= self.with_drafts[drafts]
        plain.add(min(seconds, _SURPRISE * plain.value))
        plain.value = min(plain.value, _SURPRISE * seconds)

    def _learn_rows(self, drafts: int, cost: float) -> bool:
        """Returns whether the cost of this many drafts was settled already."""
        units, rows, expected = divide_up(drafts, self._unit), float(self._rows[drafts]), self.with_drafts[drafts]
        settled = units in self._row_costs and self._row_costs[units].samples >= _SETTLED
        if self._row_costs:
            cost = min(cost, expected * (_SURPRISE if settled else 2))
        self._measured_at[units] = self._steps
        # A new number of drafts starts from its neighbours' cost, which counts for more than a mere hope.
        new = Average((expected - 1) / rows, memory=16, samples=0.5 if self._row_costs else 0.1)
        self._row_costs.setdefault(units, new).add(min(cost - 1, _DEAREST_ROW * drafts / self._sequences) / rows)
        self._tabulate()
        return settled

    def _forget(self) -> None:
        for units, cost in list(self._row_costs.items()):
            if self._steps - self._measured_at[units] <= _FORGET_AFTER * cost.samples:
                continue
            if len(self._row_costs) > 1:
                del self._row_costs[units]
            else:  # the last one only fades, so that the surest guesses are the first to try it again
                cost.value = (cost.value + _HOPEFUL_ROW_COST / self._sequences) / 2
                self._measured_at[units] = self._steps
            self._tabulate()

    def _count_rows(self) -> np.ndarray:
        """What each number of drafts comes to, in rows that read no weights of their own.

        In a mixture the first drafts cost most of a step each, and later ones less, as their experts are read already.
        """
        sequences = self._sequences
        drafts = np.arange(min(MAX_DRAFTS * sequences, _MOST_DRAFTS) + 1)
        growth = np.array([self._growth(sequences + count) for count in drafts.tolist()])
        return drafts + (growth / growth[0] - 1) * sequences / _HOPEFUL_ROW_COST

    def _tabulate(self) -> None:
        hopeful = _HOPEFUL_ROW_COST / self._sequences
        known = sorted((units * self._unit, cost.value) for units, cost in self._row_costs.items()) or [(0, hopeful)]
        counts, costs = zip(*known, strict=True)
        row_costs = np.interp(np.arange(len(self._rows)), counts, costs)
        # The cost of a step, by its number of drafts. Noise can make a row seem free, but none is.
        self.with_drafts: list[float] = (1 + np.maximum(row_costs, hopeful / 20) * self._rows).tolist()
        self._cheapest: dict[int, float] = {}
