"""Ctrl-C lands wherever Python looks for signals: on entering a function, and after a call into C."""

import sys
from functools import partial
from inspect import CO_GENERATOR
from itertools import count

import pytest

from tests.engine.test_scheduler import alone, assert_no_page_is_held, drawn
from tests.engine.test_sharing import generate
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
