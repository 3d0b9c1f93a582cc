"""The server that `unstall serve` runs: connections that say nothing, and stopping."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from tests.server.harness import TEXT, Served, gated, is_idle, loop_of, serving, wait_until
from unstall.server import connection, create_app, listening

pytestmark = pytest.mark.timeout(60)
LONG = {"prompt": "a", "max_tokens": 400, "ignore_eos": True}


@contextmanager
def listening_with(model, drain_seconds=0, send_buffer=None):
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        listener.bind(("127.0.0.1", 0))
        served, server = Served(listener.getsockname()[1]), listening.Server(create_app(model), listener, drain_seconds)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield served, server
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def log(caplog):
    """uvicorn keeps its records from the root logger."""
    logger = logging.getLogger("uvicorn.error")
    yield lambda: logger.addHandler(caplog.handler) or caplog
    logger.removeHandler(caplog.handler)


def is_dropped(client):
    client.settimeout(20)
    with suppress(ConnectionError):
        while client.recv(2**16):
            pass
    return True


def test_a_connection_with_no_request_in_progress_is_dropped(model, monkeypatch):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 0.5)
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    refused = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999\r\n\r\n"
    with listening_with(model) as (served, _), ExitStack() as stack, gated(model) as gate:
        waiting = stack.enter_context(closing(served.send(TEXT, {"prompt": "a", "max_tokens": 1})))
        clients = []
        for answered in (b"", health, refused):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", served.port)))
            if answered:
                client.sendall(answered)
                assert client.recv(2**16).startswith(b"HTTP/1.1")
            client.sendall(b"GET /hea")
            clients.append(client)
        assert all(is_dropped(client) for client in clients)
        gate.release(9)
        assert waiting.getresponse().status == 200


def test_a_client_that_never_reads_gives_its_handle_back(model, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
    body = json.dumps({**LONG, "n": 2, "logprobs": 20}).encode()
    with listening_with(model, send_buffer=4096) as (served, server), socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", served.port))
        slow.sendall(b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (TEXT.encode(), len(body), body))
        wait_until(lambda: server.server_state.connections)
        wait_until(lambda: not server.server_state.connections)


def test_bad_requests_cannot_fill_the_log(model, log):
    with listening_with(model) as (served, _):
        records = log().records
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", served.port)) as client:
                client.sendall(b"not HTTP\r\n\r\n")
                assert client.recv(99).startswith(b"HTTP/1.1 400")
    assert len(records) == 1


@pytest.mark.parametrize("impatient", [False, True])
def test_replies_that_stopping_cuts_end_with_an_error_and_no_traceback(model, log, impatient):
    with gated(model) as gate, listening_with(model, drain_seconds=50 if impatient else 0) as (served, server):
        records = log().records
        with closing(served.send(TEXT, LONG)) as whole, closing(served.send(TEXT, {**LONG, "stream": True})) as stream:
            wait_until(lambda: served.metric("completions_in_progress") == 2)
            events = stream.getresponse()
            gate.release(2)
            server.should_exit, server.force_exit = True, impatient
            refusal = whole.getresponse()
            assert (refusal.status, json.load(refusal)["error"]["type"]) == (503, "server_error")
            *_, error, done, _ = events.read().decode().split("\n\n")
    assert "stopped before" in json.loads(error.removeprefix("data: "))["error"]["message"] and done == "data: [DONE]"
    assert not records
    wait_until(lambda: is_idle(model))


def test_a_stream_that_another_server_cancels_ends_with_an_error(model):
    app, requests = create_app(model), []

    async def noting(scope, receive, send):
        requests.append(asyncio.current_task())
        await app(scope, receive, send)

    with serving(noting) as served, gated(model), closing(served.send(TEXT, {**LONG, "stream": True})) as stream:
        events = stream.getresponse()
        wait_until(lambda: loop_of(model).scheduler.sequences)
        requests[-1].get_loop().call_soon_threadsafe(requests[-1].cancel)
        assert "stopped before" in events.read().decode()
    wait_until(lambda: is_idle(model))
