"""Pools that start small, on a back end whose memory others may take."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.test_scheduler import alone, drawn, finish, modes, play, retained, scripts, start
from tests.support.fake_backend import FakeBackend
from unstall.core.errors import CapacityError
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request
from unstall.ir.step import SLOTS

pytestmark = pytest.mark.filterwarnings("ignore:Some sequences must wait", "ignore:The draft model")


@pytest.fixture(autouse=True, scope="module")
def start_smaller():
    with patch.multiple("unstall.ir.step", _FIRST_TOKENS=8, _FIRST_SLOTS=2):
        yield


class GrowingBackend(FakeBackend):
    """`room` is the most that each pool can get for now."""

    def __init__(self, *sizes, room=None, **more):
        super().__init__(*sizes, **more)
        self.limits = replace(self.limits, grows=True)
        self.room, self.asked = self.limits.ceilings | (room or {}), 0
        self.shrink()

    def grow(self, pool, units):
        assert units <= self.limits.ceilings[pool]
        self.asked += 1
        if units <= self.room[pool]:
            self.units[pool] = max(self.units[pool], units)
        return units <= self.units[pool]

    def shrink(self):
        self.units = self.limits.at_start
        self.slots, self.states = {pool: {} for pool in self.limits.pools}, {}

    def submit(self, step):
        assert all(step.units_used(pool) <= units for pool, units in self.units.items())
        return super().submit(step)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(scripts, modes, retained, st.sampled_from([{}, {6: 30}]), st.sampled_from([0, 24]), st.booleans())
def test_each_gets_its_own_tokens_however_little_the_pools_can_grow(script, mode, retain, windows, slots, cramped):
    room = {None: 9, 6: 9, SLOTS: 3} if cramped else {}
    backend = GrowingBackend(4, 64, runs_ahead=mode == "ahead", windows=windows, slots=slots, room=room)
    play(script, backend, GrowingBackend(3, 40, room={None: 12} if cramped else {}), mode, retain)


def test_growth_takes_few_steps_and_recomputes_nothing():
    loop = Loop(GrowingBackend(pages=10_000, runs_ahead=True), retain_tokens=0)
    for first in range(4):
        start(loop, Request([first], 100))
    finish(loop)
    assert loop.backend.tokens_computed == 400
    assert 100 <= loop.backend.units[None] <= 160 and loop.backend.asked <= 15


def test_it_grows_sooner_than_forget_a_prompt_unless_memory_is_short():
    for room, cached in ((1000, 20), (8, 0)):
        loop = Loop(GrowingBackend(pages=1000, room={None: room}), retain_tokens=4000)
        for first in (0, 1, 2, 3, 0):
            sequence, events = start(loop, Request([first] * 21, 2))
            finish(loop)
            assert drawn(events) == alone(sequence.request)
        assert sequence.cached_tokens == cached


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_only_those_that_cannot_fit_alone_are_refused(runs_ahead):
    loop = Loop(GrowingBackend(runs_ahead=runs_ahead, room={None: 5}), retain_tokens=100)
    sizes = [(4, 8), (21, 1), (18, 3), (30, 1), (10, 20), (3, 12)]
    started = [start(loop, Request([at] * length, new)) for at, (length, new) in enumerate(sizes)]
    finish(loop)
    refused = [isinstance(events[-1].error, CapacityError) for _, events in started]
    assert refused == [False, True, False, True, True, False]
    for (sequence, events), failed in zip(started, refused, strict=True):
        got = drawn(events[:-1] if failed else events)
        assert got == alone(sequence.request)[: max(0, 21 - len(sequence.request.prompt))]


def test_one_that_waits_starts_once_memory_is_free_and_seldom_asks_meanwhile():
    loop = Loop(GrowingBackend(pages=200, room={None: 60}), retain_tokens=0)
    start(loop, Request([1] * 8, 200))
    _, events = start(loop, Request([2] * 240, 1))
    for _ in range(64):
        loop.step()
    assert not events and loop.backend.asked < 16
    loop.backend.room[None] = 200
    for _ in range(64):
        loop.step()
    assert events[-1].finish_reason == "length" and len(loop.scheduler.sequences) == 1
