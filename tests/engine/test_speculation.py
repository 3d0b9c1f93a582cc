"""Whether drafting pays is decided by a clock, which these tests replace with a model of the hardware."""

import random
import time

import pytest

from tests.support.fake_backend import FakeBackend
from unstall.core.sequence import Request, Sequence
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.speculation import Speculation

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

    def make(choose, step_cost, row_cost):
        def charge(step):
            if step.positions[-1] >= TOKENS:
                clock[0] += step_cost * (1 + row_cost * (len(step.tokens) - 1))

        backend = FakeBackend(64, 32, 400, 64, choose=choose)
        backend.before_step = charge
        return backend

    return make


def speed_up(backend, drafter):
    loop = Loop(backend, 0, Speculation(drafter))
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


def test_a_cheap_model_that_mostly_agrees_pays(hardware):
    drafter = ModelDrafter(hardware(mostly_rambling, 0.08, 0.1), 1000, 1000, 0)
    assert speed_up(hardware(rambling, 1, 0.1), drafter) > 2


@pytest.mark.parametrize(("choose", "cost"), [(copying, 0.1), (mostly_rambling, 1.0)])
def test_a_model_that_disagrees_or_is_as_slow_is_soon_left_out(hardware, choose, cost):
    drafter = ModelDrafter(hardware(choose, cost, 0.02), 1000, 1000, 0)
    assert speed_up(hardware(rambling, 1, 0.1), drafter) > 0.93
