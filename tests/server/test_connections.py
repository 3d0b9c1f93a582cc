"""Clients that leave or stall, with the app alone and inside another."""

import json
import logging
import socket
import time
from contextlib import closing

import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware

from tests.server.harness import TEXT, before_each_step, gated, is_idle, loop_of, serving, wait_until
from unstall.engine.call import Call
from unstall.engine.sequence import Event, Request
from unstall.server import connection, create_app

pytestmark = pytest.mark.timeout(60)
LEFT = f'requests_total{{route="{TEXT}",status="499"}}'


def inside_another(app):
    outer = FastAPI()
    outer.add_middleware(GZipMiddleware)

    @outer.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    outer.mount("/llm", app)
    return outer


@pytest.fixture(scope="module", params=["alone", "mounted behind middleware"])
def guarded(request, model):
    app, root = create_app(model, api_key="key"), "" if request.param == "alone" else "/llm"
    with serving(inside_another(app) if root else app, root, "key") as server:
        yield server


def test_the_routes_and_the_key_work(model, guarded):
    wanted = model.generate("a", max_new_tokens=16).text
    assert guarded.ask(TEXT, {"prompt": "a"})[1]["choices"][0]["text"] == wanted
    events = guarded.ask(TEXT, {"prompt": "a", "stream": True})[1]
    assert "".join(event["choices"][0]["text"] for event in events) == wanted
    assert [guarded.ask(path, headers={})[0] for path in ("/health", "/metrics")] == [200, 401]


def test_a_token_is_sent_before_the_next_is_made(model, guarded):
    with gated(model) as gate, closing(guarded.send(TEXT, {"prompt": "a", "stream": True})) as stream:
        response = stream.getresponse()
        gate.release()
        assert json.loads(response.readline().removeprefix(b"data: "))["choices"][0]["finish_reason"] is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_work_within_two_steps(model, guarded, stream, stage, caplog):
    loop, wanted = loop_of(model), model.generate("a", max_new_tokens=16).text
    for turn in range(5):
        wait_until(lambda: is_idle(model))
        left, start = guarded.metric(LEFT), loop.steps
        allowed = {"queued": 0, "prefill": 1, "decode": 3}[stage]
        # Scoring takes several steps to read a prompt, however large a step is.
        prompt = {"prompt": [9 + turn] * 400, "echo": True, "logprobs": 0} if stage == "prefill" else {"prompt": "a"}
        with gated(model) as gate:
            with closing(guarded.send(TEXT, {**prompt, "max_tokens": 400, "ignore_eos": True, "stream": stream})):
                for _ in range(allowed):
                    gate.release()
                wait_until(lambda: loop.scheduler.sequences and loop.steps == start + allowed)  # noqa: B023
            wait_until(lambda: guarded.metric(LEFT) == left + 1)  # noqa: B023
        wait_until(lambda: is_idle(model))
        assert loop.steps <= start + allowed + 2
    assert guarded.metric("completions_in_progress") == 0
    assert guarded.ask(TEXT, {"prompt": "a"})[1]["choices"][0]["text"] == wanted
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_body_that_never_ends_is_given_up(guarded, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.1)
    assert guarded.ask(TEXT, b"{", {"Content-Length": "9", "Authorization": "Bearer key"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(model, stream, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 1.0)
    app, sent = create_app(model), []

    async def counting(scope, receive, send):
        async def count(message):
            await send(message)
            if scope["method"] == "POST":
                sent.append(len(message.get("body", b"")))

        await app(scope, receive, count)

    fields = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "n": 8, "logprobs": 20, "stream": stream}
    with serving(counting, send_buffer=4096) as server, socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", server.port))
        body = json.dumps(fields).encode()
        slow.sendall(b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (TEXT.encode(), len(body), body))
        wait_until(lambda: sum(sent) > 2**16 - 1)
        assert server.ask(TEXT, {"prompt": "b"})[0] == 200
        wait_until(lambda: server.metric(LEFT) == 1 and is_idle(model))
        assert server.metric("completions_in_progress") == 0
        assert sum(sent) < 300_000  # of about 2 MB


def test_tokens_that_are_waiting_go_out_in_one_write(model):
    app, writes = create_app(model), []

    async def congested(scope, receive, send):
        async def after_the_model_is_done(message):
            writes.append(message)
            if len(writes) == 2:
                wait_until(lambda: is_idle(model))
            await send(message)

        await app(scope, receive, after_the_model_is_done if scope["type"] == "http" else send)

    fields = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with serving(congested) as server, before_each_step(model, lambda step: time.sleep(0.001)):
        events = server.ask(TEXT, fields)[1]
    assert len(events) > 50 and len(writes) <= 4


def test_pacing_holds_tokens_within_a_span_but_never_the_first_or_the_last():
    posted, counts, call = [], [], Call(every_token=True, pace=0.05)
    sequence = call.open(Request([1], 9), [1], None)
    times = [10.01, 10.02, 10.03, 10.06, 10.07, 10.08, 10.3, 10.31, 10.32]
    for now in times:
        sequence.tokens.append(2)
        sequence.listener(Event(sequence, None, now, None if sequence.tokens_left else "length"))
        posted += call.take() if call.has_news else []
        counts.append(len(posted))
    assert counts == [1, 1, 1, 4, 4, 4, 7, 7, 9]
    assert [event.time for event in posted] == times
