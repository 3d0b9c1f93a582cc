"""Ctrl-C lands wherever Python looks for signals: on entering a function, and after a call into C."""

import asyncio
import sys
import threading
from functools import partial
from inspect import CO_GENERATOR
from itertools import count

import numpy as np
import pytest

from tests.engine.test_scheduler import alone, assert_no_page_is_held, drawn, finish, start
from tests.engine.test_sharing import generate, generate_async, make_engine
from tests.support.fake_backend import FakeBackend
from unstall.core.errors import UnstallError
from unstall.engine.call import Call
from unstall.engine.engine import Engine
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request

OWN, OTHER = Request([1, 2, 3, 4, 5], 2), Request([6], 3)
pytestmark = pytest.mark.timeout(120)


def wake(wakes):
    wakes.append(True)


def is_interrupted(moment, work):
    moments = count()

    def interrupt(frame, event, argument):
        # Not in a generator, where this hook also runs as it is dropped, which a signal's handler never does.
        ours = frame.f_globals["__name__"].startswith("unstall.") or frame.f_code is wake.__code__
        if (
            ours
            and not frame.f_code.co_flags & CO_GENERATOR
            and event in ("call", "c_return")
            and next(moments) == moment
        ):
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize(("runs_ahead", "most"), [(False, None), (True, 1)])
def test_an_interrupt_at_each_moment_leaves_the_model_usable_and_wakes_the_others(runs_ahead, most):
    for moment in count():
        engine = Engine(Loop(FakeBackend(runs_ahead=runs_ahead), retain_tokens=8), survives_fork=True)
        other, wakes = Call(every_token=True), []
        other.notify = partial(wake, wakes)
        engine.submit(other, OTHER)
        if not is_interrupted(moment, partial(generate, engine, OWN, True, most)):
            break
        assert generate(engine, Request([1], 9)) == alone(Request([1], 9))
        assert wakes
        try:
            tokens = drawn(other.take())
            other.take()
        except UnstallError:
            pass
        else:
            assert tokens == alone(OTHER)
        assert_no_page_is_held(engine.loop)
    assert moment > 100


@pytest.mark.parametrize("first", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_an_interrupt_while_tidying_up_after_a_failed_step_changes_no_text(first, runs_ahead):
    def fail_once(step):
        if not failed:
            failed.append(first())
            raise failed[0]

    def fail_and_go_on():
        try:
            loop.step()
        except KeyboardInterrupt as error:
            if error not in failed:
                raise
        loop.step()

    for moment in range(400):
        loop = Loop(FakeBackend(runs_ahead=runs_ahead), retain_tokens=8)
        started = [start(loop, Request([token] * 5, 9)) for token in (1, 2)]
        for _ in range(3):
            loop.step()
        failed = []
        loop.backend.before_step = fail_once
        is_interrupted(moment, fail_and_go_on)
        loop.backend.before_step = lambda step: None
        finish(loop)
        errors = [events.pop().error for _, events in started if events[-1].error]
        assert len(errors) <= 1 and all("interrupted" in str(error) for error in errors)
        for sequence, events in started:
            assert drawn(events) == alone(sequence.request)[: len(events)]
        assert sum(len(events) == 9 for _, events in started) == 2 - len(errors)
        assert_no_page_is_held(loop)


def test_a_rule_that_is_interrupted_is_not_asked_again_and_only_its_sequence_ends():
    class Interrupted:
        calls = 0

        def mask(self, tokens, drafts):
            self.calls += 1
            if self.calls == 3:
                raise KeyboardInterrupt
            return np.array([0xFFF], np.uint32)

    loop, rule = Loop(FakeBackend(), retain_tokens=0), Interrupted()
    _, ruled = start(loop, Request([1], 9, rule=rule))
    other, events = start(loop, Request([2], 9))
    with pytest.raises(KeyboardInterrupt):
        finish(loop)
    finish(loop)
    assert rule.calls == 3 and "interrupted" in str(ruled[-1].error)
    assert drawn(events) == alone(other.request)


def test_a_sleeper_goes_on_when_the_thread_that_should_wake_it_is_interrupted(monkeypatch):
    monkeypatch.setattr("unstall.engine.engine._LONGEST_SLEEP", 0.01)
    engine, results = make_engine(), []
    engine._turn["driver"] = [0]
    sleeper = threading.Thread(target=lambda: results.append(generate(engine, OTHER)))
    sleeper.start()
    while not engine._sleepers:
        sleeper.join(0.001)
    del engine._turn["driver"]
    sleeper.join()
    assert results == [alone(OTHER)]


def test_coroutines_work_again_after_an_interrupt_as_their_helper_starts(monkeypatch):
    def interrupt(thread):
        raise KeyboardInterrupt

    engine = make_engine()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupt)
        asyncio.run(generate_async(engine, OWN))
    assert asyncio.run(generate_async(engine, OWN)) == alone(OWN)
