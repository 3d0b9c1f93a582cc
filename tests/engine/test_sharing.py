import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.test_scheduler import alone, assert_no_page_is_held
from tests.support.fake_backend import FakeBackend
from unstall.core.errors import UnstallError
from unstall.engine.engine import Engine
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request

pytestmark = pytest.mark.timeout(60)


def make_engine(pause=0.0, **limits):
    backend = FakeBackend(**limits)
    backend.before_step = lambda step: time.sleep(pause)  # lets go of the GIL, as a real step does
    return Engine(Loop(backend, retain_tokens=32), survives_fork=True)


def generate(engine, request, every_token=False, most=None):
    tokens = []
    with engine.call(every_token) as call:
        engine.submit(call, request)
        while call.sequences and len(tokens) < (most or float("inf")):
            tokens += [event.drawn.token for event in engine.wait(call)]
    return tokens


async def generate_async(engine, request, every_token=False):
    tokens = []
    with engine.call(every_token) as call:
        engine.submit(call, request)
        while call.sequences:
            tokens += [event.drawn.token for event in await engine.wait_async(call)]
    return tokens


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_threads_and_coroutines_share_steps_and_each_gets_its_own_tokens(runs_ahead):
    engine = make_engine(pause=0.0002, pages=40, runs_ahead=runs_ahead)

    def thread(number):
        for turn in range(20):
            request = Request([number, turn], 1 + (number + turn) % 17)
            most = 2 if turn % 5 == 0 else None
            assert generate(engine, request, turn % 2 == 0, most)[:most] == alone(request)[:most]

    async def coroutine(number):
        for turn in range(20):
            request = Request([turn, number], 1 + (number * turn) % 17)
            assert await generate_async(engine, request, turn % 2 == 0) == alone(request)

    async def coroutines():
        await asyncio.gather(*map(coroutine, range(6)))

    with ThreadPoolExecutor(8) as pool:
        threads = pool.map(thread, range(8))
        asyncio.run(coroutines())
        list(threads)
    wait_until(lambda: all(thread.name != "unstall" for thread in threading.enumerate()))
    assert engine.loop.backend.tokens_computed > 2 * engine.loop.steps
    assert_no_page_is_held(engine.loop)


def test_a_lone_caller_drives_its_own_steps_and_only_when_it_asks():
    engine = make_engine()
    drivers = []
    engine.loop.backend.before_step = lambda step: drivers.append(threading.get_ident())
    generate(engine, Request([1], 50), every_token=True, most=3)
    assert drivers == [threading.get_ident()] * 3
    assert_no_page_is_held(engine.loop)


def test_cancelling_a_task_frees_its_work_within_two_steps():
    engine = make_engine(pause=0.002)

    async def cancel():
        task = asyncio.create_task(generate_async(engine, Request([1], 200)))
        while engine.loop.steps < 3:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        return engine.loop.steps

    steps = asyncio.run(cancel())
    wait_until(lambda: not engine.loop.scheduler.sequences)
    assert engine.loop.steps <= steps + 2


def test_closing_ends_every_call_in_flight_with_an_error():
    engine = make_engine(pause=0.05, pages=400)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(generate, engine, Request([n], 200), n % 2 == 0) for n in range(4)]
        calls.append(pool.submit(asyncio.run, generate_async(engine, Request([5], 200))))
        wait_until(lambda: len(engine.loop.scheduler.sequences) == 5)
        engine.close()
        assert engine.loop.backend.closed
        assert all("closed" in str(call.exception()) for call in calls)
    engine.close()
    with pytest.raises(UnstallError, match="closed"):
        generate(engine, Request([1], 1))


def test_closing_from_a_signal_handler_on_the_driving_thread_does_not_deadlock():
    engine = make_engine()
    engine.loop.backend.before_step = lambda step: engine.close()
    with pytest.raises(UnstallError, match="closed"):
        generate(engine, Request([1], 9))
    assert engine.loop.backend.closed


def test_an_interrupt_reaches_only_the_driving_thread():
    engine = make_engine()
    main = threading.get_ident()
    other = Request([2], 30)
    with ThreadPoolExecutor(1) as pool:
        calls = []

        def interrupt(step):
            if not calls:
                calls.append(pool.submit(generate, engine, other))
            time.sleep(0.001)
            if len(step.page_tables) == 2 and threading.get_ident() == main:
                raise KeyboardInterrupt

        engine.loop.backend.before_step = interrupt
        with pytest.raises(KeyboardInterrupt):
            generate(engine, Request([1], 200))
        assert calls[0].result() == alone(other)
    assert generate(engine, other) == alone(other)
    assert_no_page_is_held(engine.loop)


def test_threads_that_all_come_at_once_after_a_fork_start_afresh_only_once(monkeypatch):
    engine = make_engine(pause=0.001)
    restart, restarts = engine.loop.restart, []
    monkeypatch.setattr(engine.loop, "restart", lambda: (time.sleep(0.02), restarts.append(restart())))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    requests = [Request([number], 40) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: generate(engine, request), requests)) == list(map(alone, requests))
    assert len(restarts) == 1


def test_a_coroutine_that_began_before_a_fork_gets_an_error_and_does_not_hang(monkeypatch):
    engine = make_engine()
    with engine.call(every_token=True) as call:
        engine.submit(call, Request([1], 40))
        engine.wait(call)
        monkeypatch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UnstallError, match="before a fork"):
            asyncio.run(engine.wait_async(call))


def test_a_sequence_that_is_submitted_just_as_the_model_closes_is_told_so():
    engine = make_engine()
    with engine.call(every_token=False) as call:
        engine.close()
        engine.submit(call, Request([1], 4))
        engine._drive(until=lambda: True)  # as the closing thread does for an order that comes late
        with pytest.raises(UnstallError, match="closed"):
            call.take()


def test_coroutines_work_again_after_a_thread_could_not_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    engine, request = make_engine(), Request([1], 4)
    with monkeypatch.context() as patch, pytest.raises(UnstallError, match="one more thread"):
        patch.setattr(threading.Thread, "start", refuse)
        asyncio.run(generate_async(engine, request))
    assert asyncio.run(generate_async(engine, request)) == alone(request)
