"""Whether drafting pays is decided by a clock, which these tests replace with a model of the hardware."""

import random
import time

import pytest

from tests.support.fake_backend import FakeBackend
from unstall.core.errors import UnstallWarning
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request, Sequence
from unstall.engine.speculation import Guess, Speculation
from unstall.ir.spec import share_chosen

TOKENS = 400
PASSAGE = random.Random(0).choices(range(1000), k=TOKENS)
NOISE = random.Random(1).choices(range(30), k=2 * TOKENS + 1)


def copying(history, key):
    return PASSAGE[len(history) % TOKENS]


def rambling(history, key):
    return NOISE[len(history)]


def mostly_rambling(history, key):
    return NOISE[len(history)] + (hash((len(history),)) % 7 == 0)


@pytest.fixture
def hardware(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def make(choose, step_cost, row_cost, first=TOKENS):
        def charge(step):
            if step.positions[-1] >= first:
                clock[0] += step_cost * (1 + row_cost * (len(step.tokens) - 1))

        backend = FakeBackend(64, 32, 400, 64, choose=choose)
        backend.before_step = charge
        return backend

    return make


def speculation(drafter, *growth):
    if isinstance(drafter, ModelDrafter):
        return Speculation(drafter, *growth)
    return Speculation(None, *growth, lookup=drafter)


def speed_up(backend, drafter):
    loop = Loop(backend, 0, speculation(drafter))
    sequence = Sequence(Request(PASSAGE, TOKENS), lambda event: None, list(PASSAGE))
    loop.scheduler.add(sequence)
    while loop.step():
        pass
    assert sequence.tokens[TOKENS:] == [backend.choose(range(length), 0) for length in range(TOKENS, 2 * TOKENS)]
    assert sequence.accepted_tokens == TOKENS - loop.steps
    return TOKENS / time.perf_counter()


def test_lookup_runs_long_drafts_through_copied_text(hardware):
    assert speed_up(hardware(copying, 1, 0.1), LookupDrafter()) > 4


def test_lookup_stops_when_its_guesses_do_not_hold(hardware):
    assert speed_up(hardware(rambling, 1, 0.3), LookupDrafter()) > 0.97


def test_lookup_stops_when_rows_cost_as_much_as_steps(hardware):
    assert speed_up(hardware(rambling, 1, 1.0), LookupDrafter()) > 0.97


@pytest.mark.parametrize(("cost", "looks"), [(0.04, range(20, 45)), (0.001, range(190, 201))])
def test_lookup_rests_on_fresh_text_if_looking_is_dear_and_wakes_for_a_copy(hardware, monkeypatch, cost, looks):
    backend = hardware(lambda history, key: copying(history, key) + 1000 * (len(history) < TOKENS + 200), 1, 0.1)
    looked_at, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + cost * len(looked_at))

    class Timed(LookupDrafter):
        def guess(self, drafts):
            looked_at.extend(draft.sequence.new_tokens for draft in drafts if not draft.tokens)
            return super().guess(drafts)

    loop = Loop(backend, 0, speculation(Timed()))
    loop.scheduler.add(sequence := Sequence(Request(PASSAGE, TOKENS), lambda event: None, list(PASSAGE)))
    while loop.step():
        pass
    assert sum(position <= 200 for position in looked_at) in looks
    assert sequence.accepted_tokens > 160


def test_a_cheap_model_that_mostly_agrees_pays(hardware):
    drafter = ModelDrafter(hardware(mostly_rambling, 0.08, 0.1), 1000, 1000, 0)
    assert speed_up(hardware(rambling, 1, 0.1), drafter) > 2


@pytest.mark.parametrize(("choose", "cost"), [(copying, 0.1), (mostly_rambling, 1.0)])
def test_a_model_that_disagrees_or_is_as_slow_is_soon_left_out(hardware, choose, cost):
    drafter = ModelDrafter(hardware(choose, cost, 0.02), 1000, 1000, 0)
    assert speed_up(hardware(rambling, 1, 0.1), drafter) > 0.93


def test_drafts_stop_where_rows_become_dear(hardware):
    backend = hardware(copying, 1, 0.02)
    charge = backend.before_step
    backend.before_step = lambda step: [charge(step) for _ in range(1 if len(step.tokens) <= 6 else 5)]
    assert speed_up(backend, LookupDrafter()) > 3.8


@pytest.mark.parametrize("slow", ["model", "draft model"])
def test_drafting_comes_back_after_its_first_timings_met_a_burst(hardware, slow):
    backend, small = hardware(rambling, 1, 0.1), hardware(mostly_rambling, 0.08, 0.1)
    victim = backend if slow == "model" else small
    charge = victim.before_step

    def with_a_burst(step):
        for _ in range(1 if len(victim.steps) != (8 if slow == "model" else 1) else 20):
            charge(step)

    victim.before_step = with_a_burst
    assert speed_up(backend, ModelDrafter(small, 1000, 1000, 0)) > 1.6


def test_a_model_is_not_asked_where_lookup_is_sure(hardware):
    small = hardware(copying, 0.1, 0.1)
    loop = Loop(hardware(copying, 1, 0.05), 0, Speculation(ModelDrafter(small, 1000, 1000, 0), lookup=LookupDrafter()))
    loop.scheduler.add(sequence := Sequence(Request(PASSAGE, 200), lambda event: None, list(PASSAGE)))
    while loop.step():
        pass
    assert sequence.accepted_tokens > 170 and len(small.steps) < 20


def with_experts(tokens):
    """A mixture that chooses 8 experts of 128, which take four fifths of one token's time."""
    return 0.2 + 0.8 * share_chosen(8, 128, tokens) / share_chosen(8, 128, 1)


def drafted_by_a_mixture(monkeypatch, drafter, *growth):
    """In 100 tokens: the drafts that were checked, and how many times as fast they made it."""
    clock, backend = [0.0], FakeBackend(64, 32, 400, 64, choose=copying)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def charge(step):
        clock[0] += with_experts(len(step.tokens)) if step.positions[-1] >= TOKENS else 0

    backend.before_step = charge
    loop = Loop(backend, 0, speculation(drafter, *growth))
    loop.scheduler.add(sequence := Sequence(Request(PASSAGE, 101), lambda event: None, list(PASSAGE)))
    while loop.step():
        pass
    return sequence.drafted_tokens, 100 / clock[0]


class Guessing:
    """Is right about the passage with a set chance."""

    def __init__(self, chance):
        self._chance, self._random = chance, random.Random(0)

    def guess(self, drafts):
        truths = [copying([*draft.sequence.tokens, *draft.tokens], 0) for draft in drafts]
        return [Guess(truth + (self._random.random() > self._chance), 1) for truth in truths]

    def observe(self, batch, drawn):
        pass


def test_drafts_that_would_pay_in_a_dense_model_are_not_worth_their_experts(monkeypatch):
    unaware, slower = drafted_by_a_mixture(monkeypatch, Guessing(0.5))
    drafted, speed = drafted_by_a_mixture(monkeypatch, Guessing(0.5), with_experts)
    assert drafted == 0 < unaware and slower < speed == pytest.approx(1)


def test_sure_drafts_pay_for_their_experts(monkeypatch):
    drafted, speed = drafted_by_a_mixture(monkeypatch, LookupDrafter(), with_experts)
    assert drafted > 70 and speed > 1.5


def run_batch(backend, drafter, prompt, lengths):
    """Returns the time that it took."""
    loop, started = Loop(backend, 0, drafter and speculation(drafter)), time.perf_counter()
    for length in lengths:
        loop.scheduler.add(Sequence(Request(prompt, length), lambda event: None, list(prompt)))
    while loop.step():
        pass
    return time.perf_counter() - started


def test_lookup_costs_a_batch_nothing_when_every_row_takes_its_full_time_and_the_batch_shrinks(hardware):
    def seconds(drafter):
        backend = hardware(lambda history, key: NOISE[len(history)] % 3, 1, 1.0, first=8)
        return run_batch(backend, drafter, [1] * 8, [20] * 7 + [100] * 8)

    assert seconds(LookupDrafter()) < 1.03 * seconds(None)


def test_a_model_that_does_not_pay_is_asked_more_seldom_when_catching_up_is_dear(hardware):
    def seconds(drafter):
        return run_batch(hardware(rambling, 1, 1.0, first=8), drafter, [1] * 8, [400] * 2)

    small = hardware(copying, 0.1, 1.0, first=0)
    assert seconds(ModelDrafter(small, 1000, 1000, 0)) < 1.03 * seconds(None)


def test_a_draft_model_whose_cache_is_too_small_for_the_batch_does_not_read_the_texts_again_and_again(hardware):
    small = FakeBackend(16, 12, 400, 64, choose=rambling)
    with pytest.warns(UnstallWarning, match="cache is full"):
        run_batch(hardware(rambling, 1, 0.01, first=0), ModelDrafter(small, 192, 1000, 0), PASSAGE[:50], [40] * 4)
    assert 0 < small.tokens_computed <= 2 * 4 * 90
