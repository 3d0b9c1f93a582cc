"""Speculation: guess a few tokens, check them all in one step, and keep those that the model would have drawn.

A draft is accepted only when it equals the token drawn at its position, and draws are keyed on positions, so the
text is the same with or without it. What is decided here is only how many guesses are worth their cost.
"""

import math
import time
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, Protocol

import numpy as np

from unstall.engine.batch import Batch, MaskAfter, allows, only_token
from unstall.engine.draft_costs import MAX_DRAFTS, Average, StepCosts
from unstall.engine.sequence import Sequence
from unstall.ir.step import Drawn

_PROBE_EVERY = 64  # when a model's guesses have stopped paying, one now and then notices a change
_PROBE_SHARE = 0.01  # or more seldom, so that catching up with the text takes at most this share of the time
_CATCH_UP = 1 / 16  # of a guess is charged for each step that a model has missed
# A row that only just seems to pay gains nothing, and loses if the estimates are kind. So chances are marked down.
_TRUST, _MARGIN = 0.93, 0.02
# Where lookup keeps missing it rests for some steps, so that looking takes about this share of the time at most.
_LOOKING_SHARE = 0.005
_LONGEST_REST = 7
_MISSES_FOR_A_STEP = 2  # of rest
_LIKELY = 0.5  # odds. A guess that holds against longer ones was luck, and ends no rest
_SURE = 0.8  # a model is not asked about a token that lookup gives this chance
_AGREEMENT = 4  # multiplies the odds that lookup adds to a model's guess, when it makes the same one
_ODDS_RANGES = (0.3, 1, 3, 10)
_MOST_EVIDENCE = 20  # that a calibration keeps, so that it follows a change of text

Source = Literal["lookup", "model", "both", "rule"]


class Guess(NamedTuple):
    token: int
    odds: float  # that it holds if those before it do. The drafter's own estimate, which measurement corrects


class Drafter(Protocol):
    depth: int | None  # of the hidden states that it wants for every row

    def guess(self, drafts: list["Draft"]) -> list[Guess | None]:
        """One more token for each draft. Those before it may be another drafter's."""

    def observe(self, batch: Batch, drawn: list[Drawn]) -> None:
        """Called after each step has been committed, a prompt's too."""

    def restart(self) -> None: ...

    def release_memory(self) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class Draft:
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    claims: list[tuple[Source, float]] = field(default_factory=list)  # who guessed each, and at what odds
    chances: list[float] = field(default_factory=list)  # that each holds, with all before it
    mask: np.ndarray | None = None  # what the rule allows next

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0


@dataclass(slots=True)
class _Factor:
    """How much likelier some guesses have proved than was said: a logistic regression with only an intercept."""

    value: float = 1.0
    evidence: float = 3.0

    def add(self, chance: float, held: bool) -> None:
        self.evidence = min(self.evidence + chance * (1 - chance), _MOST_EVIDENCE)
        self.value = min(max(self.value * math.exp((held - chance) / self.evidence), 1e-4), 1e2)


class _Calibration:
    """Of one source: a factor for all its guesses, and one for each range of odds."""

    def __init__(self) -> None:
        self._all = _Factor()
        self._ranges = [_Factor() for _ in range(len(_ODDS_RANGES) + 1)]

    def chance(self, odds: float) -> float:
        return 1 - 1 / (1 + odds * self._all.value * self._ranges[bisect(_ODDS_RANGES, odds)].value)

    def add(self, odds: float, held: bool) -> None:
        chance = self.chance(odds)
        self._all.add(chance, held)
        self._ranges[bisect(_ODDS_RANGES, odds)].add(chance, held)


@dataclass
class _Pace:
    """Of batches of about one size."""

    costs: StepCosts
    guess_cost: Average = field(default_factory=lambda: Average(0.0, memory=16, samples=0))  # of a model's round
    look_cost: Average = field(default_factory=lambda: Average(0.0, memory=16, samples=0))  # if all are looked up
    since_guess: int = 1  # steps. It starts behind, by the prompt
    probe_after: float = _PROBE_EVERY

    @property
    def wants_probe(self) -> bool:
        """A probe is two guesses: one catches up with the text, and the next is timed."""
        return not self.guess_cost.samples if self.since_guess <= 1 else self.since_guess >= self.probe_after

    @property
    def longest_rest(self) -> int:
        return min(int(self.look_cost.value / _LOOKING_SHARE), _LONGEST_REST)

    def time_guess(self, cost: float) -> None:
        usual = self.guess_cost
        if self.since_guess <= 1:
            usual.add(min(cost, 1.5 * usual.value + 0.05) if usual.samples else cost)
            if usual.samples == usual.memory:  # the model is in steady use
                self.probe_after = _PROBE_EVERY
        elif self.since_guess >= _PROBE_EVERY:  # the time went on catching up
            self.probe_after = max(_PROBE_EVERY, cost / _PROBE_SHARE)
            usual.samples = 0  # it may have been timed in a bad spell
        self.since_guess = 0


class Speculation:
    def __init__(
        self, model: Drafter | None, growth: Callable[[int], float] = lambda tokens: 1.0, lookup: Drafter | None = None
    ) -> None:
        """`lookup`'s guesses cost next to nothing, so `model` is asked only where those are unsure.

        `growth` says how many times as long a step of this many tokens takes, for the experts that they choose.
        """
        self._model, self.lookup, self._growth = model, lookup, cache(growth)
        self._drafters = [drafter for drafter in (lookup, model) if drafter]
        self.depth = model.depth if model else None
        self._calibrations: dict[Source, _Calibration] = defaultdict(_Calibration)
        self._recent = deque([0.75], maxlen=32)  # the chances of the model's latest guesses
        self._paces: dict[int, _Pace] = {}
        self._drafts: dict[Sequence, Draft] = {}
        self._model_seconds = 0.0  # spent on guessing them

    def propose(self, sequences: list[Sequence], spare_rows: int, mask_after: MaskAfter) -> list[list[int]]:
        self._drafts, self._model_seconds = {}, 0.0
        awake = [sequence for sequence in sequences if not _takes_rest(sequence)]
        if not awake:
            return [[] for _ in sequences]
        self._drafts = {sequence: Draft(sequence) for sequence in sequences}
        if pace := self._paces.get(len(sequences).bit_length()):
            pace.costs.resize(len(sequences))
        if pace is None or (pace.costs.wants_plain_step and not _any_forced(sequences, mask_after)):
            return [[] for _ in sequences]
        spare_rows = min(spare_rows, pace.costs.most_drafts)
        started = time.perf_counter()
        spent = self._grow([self._drafts[sequence] for sequence in awake], pace, spare_rows, mask_after)
        proposed = _worth_checking(list(self._drafts.values()), pace.costs, spare_rows, spent)
        if self._model is None:
            cost = (time.perf_counter() - started) / pace.costs.plain_seconds.value
            pace.look_cost.add(cost * len(sequences) / len(awake))
            for sequence in awake:  # `observe` takes it back after a hit
                sequence.misses += 1
                sequence.rest = min(sequence.misses // _MISSES_FOR_A_STEP, pace.longest_rest)
        return proposed

    def observe(self, batch: Batch, drawn: list[Drawn], seconds: float) -> None:
        """`seconds` is the time of the whole step, `propose` included."""
        drafts, self._drafts = self._drafts, {}
        for drafter in self._drafters:
            drafter.observe(batch, drawn)
        # A proposal that never became a step says nothing about this one.
        if any(entry.segment.sequence not in drafts for entry in batch.entries):
            return
        for segment, _, draws in batch.entries:
            # The last draw also judges a guess that was not worth a row, so learning goes on while drafting does not.
            draft = drafts[segment.sequence]
            for token, (source, odds), index in zip(draft.tokens, draft.claims, draws, strict=False):
                held = token == drawn[index].token
                if source != "rule":
                    self._calibrations[source].add(odds, held)
                if not held:
                    break
                if odds >= _LIKELY:
                    draft.sequence.misses = draft.sequence.rest = 0
        sequences, seconds = len(batch.entries), seconds - self._model_seconds
        rows = len(batch.step.tokens) - sequences
        if pace := self._paces.get(sequences.bit_length()):
            pace.costs.learn(rows, seconds)
        elif not rows:
            self._paces[sequences.bit_length()] = _Pace(StepCosts(sequences, seconds, self._growth))

    def restart(self) -> None:
        self._drafts = {}
        for drafter in self._drafters:
            drafter.restart()

    def release_memory(self) -> None:
        for drafter in self._drafters:
            drafter.release_memory()

    def close(self) -> None:
        for drafter in self._drafters:
            drafter.close()

    def _grow(self, drafts: list[Draft], pace: _Pace, spare_rows: int, mask_after: MaskAfter) -> float:
        """Add a guess to each draft for as long as one may be worth a row. Returns what the guessing cost."""
        costs = pace.costs
        tokens, spent, rows = float(len(self._drafts)), 0.0, 0
        growing = [draft for draft in drafts if not draft.sequence.request.steered]
        pace.since_guess += 1
        for depth in range(MAX_DRAFTS):
            if rows >= spare_rows:
                break
            rate = tokens / (spent + costs.with_drafts[rows])  # what the time of a plain step is worth, in tokens
            price = (rate * costs.cheapest_row(rows) + _MARGIN) / _TRUST
            growing = [draft for draft in growing if draft.chance > price and depth + 1 < draft.sequence.tokens_left]
            if not growing:
                break
            guesses: dict[Sequence, tuple[Source, Guess]] = {}
            for draft in growing:
                draft.mask = mask_after(draft.sequence, draft.tokens)
                if (forced := only_token(draft.mask)) is not None:
                    guesses[draft.sequence] = "rule", Guess(forced, math.inf)
            free = [draft for draft in growing if draft.sequence not in guesses and not draft.sequence.ended]
            if self.lookup:
                for draft, guess in zip(free, self.lookup.guess(free), strict=True):
                    if guess and allows(draft.mask, guess.token):
                        guesses[draft.sequence] = "lookup", guess
            if self._model:
                spent += self._ask_model(self._model, free, guesses, pace, rate, price)
            # The draw before it gives an end token, and none is wanted after it.
            wanted = {one for one, (_, guess) in guesses.items() if guess.token not in one.request.end_tokens}
            growing = [draft for draft in growing if draft.sequence in wanted]
            for draft in growing:
                source, (token, odds) = guesses[draft.sequence]
                draft.tokens.append(token)
                draft.claims.append((source, odds))
                draft.chances.append(draft.chance * self._calibrations[source].chance(odds))
                if draft.chance > price:
                    tokens, rows = tokens + draft.chance, rows + 1
        return spent

    def _ask_model(
        self,
        model: Drafter,
        drafts: list[Draft],
        guesses: dict[Sequence, tuple[Source, Guess]],
        pace: _Pace,
        rate: float,
        price: float,
    ) -> float:
        """Improve on lookup's guesses, if the tokens to be gained are worth the time. Returns its cost."""
        looked_up = self._calibrations["lookup"]
        unsure, gain = [], 0.0
        for draft in drafts:
            chance = looked_up.chance(guesses[draft.sequence][1].odds) if draft.sequence in guesses else 0.0
            if chance < _SURE:
                unsure.append(draft)
                to_beat = max(price / draft.chance, chance)
                better = sum(hope - to_beat for hope in self._recent if hope > to_beat)
                gain += draft.chance * better / len(self._recent)
        pays = gain > rate * pace.guess_cost.value * (1 + _CATCH_UP * pace.since_guess)
        if not unsure or not (pays or pace.wants_probe):
            return 0.0
        started = time.perf_counter()
        guessed = model.guess(unsure)
        seconds = time.perf_counter() - started
        self._model_seconds += seconds
        pace.time_guess(seconds / pace.costs.plain_seconds.value)
        for draft, guess in zip(unsure, guessed, strict=True):
            if guess and allows(draft.mask, guess.token):
                source, guess = guesses[draft.sequence] = _combined(guess, guesses.get(draft.sequence))
                self._recent.append(self._calibrations[source].chance(guess.odds))
        return pace.guess_cost.value


def _takes_rest(sequence: Sequence) -> bool:
    resting = sequence.rest > 0
    sequence.rest -= resting
    return resting


def _any_forced(sequences: list[Sequence], mask_after: MaskAfter) -> bool:
    return any(only_token(mask_after(sequence, [])) is not None for sequence in sequences)


def _combined(guess: Guess, looked_up: tuple[Source, Guess] | None) -> tuple[Source, Guess]:
    """A model's guess and lookup's, as one."""
    if looked_up is None:
        return "model", guess
    other = looked_up[1]
    if other.token == guess.token:
        return "both", Guess(guess.token, guess.odds * (1 + _AGREEMENT * other.odds))
    if other.odds > guess.odds:
        return "lookup", Guess(other.token, other.odds / (1 + guess.odds))
    return "model", Guess(guess.token, guess.odds / (1 + other.odds))


def _worth_checking(drafts: list[Draft], costs: StepCosts, spare_rows: int, spent: float) -> list[list[int]]:
    """The likeliest guesses of all the drafts, and as many as give the most tokens for the time."""
    ranked = [(chance, index) for index, draft in enumerate(drafts) for chance in draft.chances]
    ranked = sorted(ranked, key=lambda guess: -guess[0])[:spare_rows]
    tokens = [float(len(drafts))]
    for chance, _ in ranked:
        tokens.append(tokens[-1] + _TRUST * chance - _MARGIN)
    best = max(range(len(tokens)), key=lambda rows: tokens[rows] / (spent + costs.with_drafts[rows]))
    lengths = [0] * len(drafts)
    for _, index in ranked[:best]:
        lengths[index] += 1
    return [draft.tokens[:length] for draft, length in zip(drafts, lengths, strict=True)]
