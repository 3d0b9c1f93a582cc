"""Speculation: guess a few tokens, check them all in one step, and keep those that the model would have drawn.

A draft is accepted only when it equals the token drawn at its position, and draws are keyed on positions, so the
text is the same with or without it. What is decided here is only how many guesses are worth their cost.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

from unstall.engine.batch import Batch
from unstall.engine.sequence import Sequence
from unstall.ir.step import Drawn

MAX_DRAFTS = 15
_PLAIN_STEP_EVERY = 48  # costs are relative to a step with no drafts, which drifts as the text grows
_PROBE_EVERY = 64  # when drafting has stopped paying, one guess now and then notices a change
_PROBE_SHARE = 0.01  # or more seldom, so that catching up with the text takes at most this share of the time
_HOPEFUL_ROW_COST = 0.1
_MARGIN = 1.1  # a row that only just seems to pay gains nothing, and loses if the estimates are kind


class Drafter(Protocol):
    free: bool  # guessing costs next to nothing, so only checking has to pay

    def guess(self, drafts: list["Draft"]) -> list[tuple[int, Hashable] | None]:
        """One more token for each draft, and its grade: guesses of one grade are about equally likely to hold."""

    def restart(self) -> None: ...

    def release_memory(self) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class Draft:
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    grades: list[Hashable] = field(default_factory=list)
    worth_checking: int = 0  # the last guess may not be
    chance: float = 1.0  # that all of those hold


@dataclass(slots=True)
class _Average:
    """Follows its first samples quickly, then about the last `memory` of them."""

    value: float
    memory: int
    samples: float = 1

    def add(self, sample: float, weight: float = 1) -> None:
        self.samples = min(self.samples + weight, self.memory)
        self.value += (sample - self.value) * min(weight / self.samples, 1)


@dataclass
class _Costs:
    """For batches of about one size. The costs are shares of a step with no drafts."""

    plain_seconds: _Average
    row: _Average  # of checking one draft. One that needs more experts counts as several: see `_rows`
    guess: _Average  # of one round of guesses
    sequences: int  # in the batch that they describe now
    since_plain: int = 0
    since_guess: int = 0
    probe_after: float = _PROBE_EVERY

    def resize(self, sequences: int, rows: float) -> None:
        """A sequence costs about `rows`. Or a batch that has shrunk would seem to check its drafts for nothing."""
        change = sequences - self.sequences
        scale = 1 + change * min(self.row.value * rows, 1 / self.sequences)
        self.plain_seconds.value *= scale
        self.row.value /= scale
        self.since_plain += 2 * _PLAIN_STEP_EVERY * abs(change) // self.sequences
        self.sequences = sequences


class Speculation:
    def __init__(self, drafter: Drafter, growth: Callable[[int], float] = lambda tokens: 1.0) -> None:
        """`growth` says how many times as long a step of this many tokens takes, for the experts that they choose."""
        self._drafter, self._growth = drafter, growth
        self._holds: dict[Hashable, _Average] = defaultdict(lambda: _Average(0.5, memory=32))
        self._any_holds = _Average(0.75, memory=32)
        self._costs: dict[int, _Costs] = {}
        self._drafts: dict[Sequence, Draft] = {}

    def propose(self, sequences: list[Sequence], spare_rows: int) -> list[list[int]]:
        drafts = [Draft(sequence) for sequence in sequences]
        self._drafts = {draft.sequence: draft for draft in drafts}
        costs = self._costs.get(len(sequences).bit_length())
        if costs and costs.sequences != len(sequences):
            costs.resize(len(sequences), self._rows(costs.sequences, 1))
        if costs and costs.since_plain < _PLAIN_STEP_EVERY:
            self._grow(drafts, costs, spare_rows)
        return [draft.tokens[: draft.worth_checking] for draft in drafts]

    def observe(self, batch: Batch, drawn: list[Drawn], seconds: float) -> None:
        drafts, self._drafts = self._drafts, {}
        # A proposal that never became a step says nothing about this one.
        if any(entry.segment.sequence not in drafts for entry in batch.entries):
            return
        for segment, _, draws in batch.entries:
            # The last draw also judges a guess that was not worth a row, so learning goes on while drafting does not.
            draft = drafts[segment.sequence]
            for token, grade, index in zip(draft.tokens, draft.grades, draws, strict=False):
                held = token == drawn[index].token
                self._holds[grade].add(held)
                self._any_holds.add(held)
                if not held:
                    break
        self._learn_cost(len(batch.entries), len(batch.step.tokens) - len(batch.entries), seconds)

    def restart(self) -> None:
        self._drafts = {}
        self._drafter.restart()

    def release_memory(self) -> None:
        self._drafter.release_memory()

    def close(self) -> None:
        self._drafter.close()

    def _grow(self, drafts: list[Draft], costs: _Costs, spare_rows: int) -> None:
        """Add guesses while each raises the expected tokens for each unit of time."""
        tokens, spent, checked = float(len(drafts)), 1.0, 0

        def cost_of(more: int) -> float:
            return costs.row.value * (self._rows(len(drafts), checked + more) - self._rows(len(drafts), checked))

        growing = [draft for draft in drafts if not draft.sequence.request.steered]
        costs.since_guess += 1
        if costs.row.samples == 1:  # until rows have been timed their cost is only a hope, on which few are staked
            spare_rows = min(spare_rows, (len(drafts) + 1) // 2)
        for depth in range(MAX_DRAFTS):
            growing = [draft for draft in growing if depth + 1 < draft.sequence.tokens_left][:spare_rows]
            hoped = self._any_holds.value * sum(draft.chance for draft in growing)
            pays = hoped > (costs.guess.value + cost_of(len(growing))) * tokens / spent
            if not growing or not (self._drafter.free or pays or costs.since_guess > costs.probe_after):
                return
            started = time.perf_counter()
            guesses = self._drafter.guess(growing)
            segment = (time.perf_counter() - started) / costs.plain_seconds.value
            if depth or costs.since_guess <= 2:
                costs.guess.add(min(segment, 2 * costs.guess.value + 0.1))
            else:  # the time went on catching up with the text
                costs.probe_after = max(_PROBE_EVERY, segment / _PROBE_SHARE)
            costs.since_guess = 0
            spent += costs.guess.value
            for draft, guess in zip(growing, guesses, strict=True):
                if guess is None:
                    continue
                draft.tokens.append(guess[0])
                draft.grades.append(guess[1])
                holds = self._holds[guess[1]].value
                # A dear row may open the way to cheaper ones, so it is priced with the run that is to be expected.
                chance, run = draft.chance * holds, int(1 / max(1 - holds, 1 / (MAX_DRAFTS - depth)))
                if chance > _MARGIN * cost_of(run) / run * tokens / spent:
                    draft.worth_checking, draft.chance = depth + 1, chance
                    tokens, spent = tokens + chance, spent + cost_of(1)
                    spare_rows, checked = spare_rows - 1, checked + 1
            growing = [draft for draft in growing if draft.worth_checking > depth]

    def _rows(self, sequences: int, drafts: int) -> float:
        """What checking this many drafts costs, in rows that read no weights of their own.

        In a mixture the first drafts cost most of a step each, and later ones less, as their experts are read already.
        """
        more_experts = self._growth(sequences + drafts) / self._growth(sequences) - 1
        return drafts + more_experts * sequences / _HOPEFUL_ROW_COST

    def _learn_cost(self, sequences: int, rows: int, seconds: float) -> None:
        costs = self._costs.get(sequences.bit_length())
        hopeful = _HOPEFUL_ROW_COST / sequences
        if costs is None:
            self._costs[sequences.bit_length()] = _Costs(
                _Average(seconds, memory=4), _Average(hopeful, memory=16), _Average(0.0, memory=16), sequences
            )
        elif rows:
            extra = max(seconds / costs.plain_seconds.value - 1, 0)
            # Many rows stand out from the noise in a step's time better than few.
            costs.row.add(min(extra, 1.5 * rows / sequences) / self._rows(sequences, rows), weight=min(rows, 4))
            costs.since_plain += 1
        else:
            plain = costs.plain_seconds
            plain.add(min(seconds, 1.5 * plain.value))  # another program's burst is not our cost
            plain.value = min(plain.value, 1.25 * seconds)
            costs.row.value += (hopeful - costs.row.value) / 256  # so that one bad spell does not end drafting for good
            costs.since_plain = 0
