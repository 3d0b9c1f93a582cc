"""Large requests and replies: what they cost, and that nobody else waits for them."""

import asyncio
import json
import threading
import time
import tracemalloc
from contextlib import closing
from unittest import mock

import pytest

from tests.server.harness import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, gated, serving, wait_until
from unstall.model import runtime_of
from unstall.protocols import body, job
from unstall.server import connection, create_app, routes, service

pytestmark = pytest.mark.timeout(120)
LARGE = json.dumps({"prompt": "a", "max_tokens": 1}).ljust(2 * service.LARGE_BODY_BYTES).encode()


@pytest.mark.parametrize(
    "value",
    ['[{"role":"user","content":""}', '["\\\\",[]', '["\\"",{}'],
    ids=["messages", "after a backslash", "after a quote"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_of_very_many_values_is_refused_unparsed(server, monkeypatch, value, encoding):
    monkeypatch.setattr(body, "MAX_CONTAINERS_AND_KEYS", 1000)
    monkeypatch.setattr(body, "parse_json", None)
    text = '{"messages":[' + ",".join([value[1:]] * 1001) + "]}"
    status, reply = server.ask(CHAT, text.encode(encoding))
    assert (status, reply["error"]["code"]) == (400, "request_too_large")


def test_brackets_inside_strings_are_not_values(server, monkeypatch):
    monkeypatch.setattr(body, "MAX_CONTAINERS_AND_KEYS", 1000)
    assert server.ask(TEXT, {"prompt": "a", "max_tokens": 1, "user": '\\"[{"a":' * 1000 + "\\"})[0] == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": "a " * 4_000_000}),
        (TEXT, {"prompt": [1] * 2_000_000}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "a " * 4_000_000}]}]}),
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 25_000}),
    ],
    ids=["text", "ids", "parts", "messages"],
)
def test_what_cannot_fit_is_refused_with_only_its_start_tokenized(model, server, path, fields):
    codec = runtime_of(model).prompter.tokenizer.codec
    with mock.patch.object(codec, "encode", wraps=codec.encode) as encode:
        status, reply = server.ask(path, fields)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 300_000
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_large_bodies_take_turns_and_small_ones_pass_them(model, monkeypatch):
    reading, go_on, read_body = [], threading.Event(), routes.read_body

    def slowly(kind, data, *others):
        if data == LARGE:
            reading.append(data)
            go_on.wait(60)
        return read_body(kind, data, *others)

    monkeypatch.setattr(routes, "read_body", slowly)
    monkeypatch.setattr(service, "MAX_HELD_BODY_BYTES", 40 * len(LARGE))
    with serving(create_app(model)) as server:
        waiting = [server.send(TEXT, LARGE) for _ in range(40)]  # more than asyncio has threads
        wait_until(lambda: server.metric("completions_in_progress") == 40)
        assert [server.ask(TEXT, sent)[0] for sent in (LARGE, {"prompt": "a"})] == [429, 200]
        assert len(reading) == 1
        for leaving in waiting[20:]:
            leaving.close()
        wait_until(lambda: server.metric("completions_in_progress") == 20)
        go_on.set()
        for staying in waiting[:20]:
            with closing(staying):
                assert staying.getresponse().status == 200
        assert len(reading) <= 21
        assert server.ask(TEXT, LARGE)[0] == 200


def test_a_body_that_trickles_is_given_up(server, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
    with closing(server.send(TEXT, b"{", {"Content-Length": "9999"})) as trickling:
        before = server.metric(f'requests_total{{route="{TEXT}",status="408"}}')
        for _ in range(300):
            trickling.send(b" ")
            time.sleep(0.05)
            if server.metric(f'requests_total{{route="{TEXT}",status="408"}}') > before:
                return
    pytest.fail("the server went on waiting")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_many_logprobs_take_less_memory_than_their_json_and_give_way_between_slices(model, path, stream):
    fields = (
        {"messages": HELLO, "logprobs": True, "top_logprobs": 20} if path == CHAT else {"prompt": "a", "logprobs": 20}
    )
    fields |= {"n": 8, "max_tokens": 100, "ignore_eos": True, "stream": stream}
    app, sent, turns = create_app(model), [], [0]

    async def request():
        messages = [{"type": "http.request", "body": json.dumps(fields).encode()}]

        async def receive():
            return messages.pop() if messages else await asyncio.Future()

        async def send(message):
            sent.append((turns[0], len(message.get("body", b"")), tracemalloc.get_traced_memory()[0]))
            asyncio.get_running_loop().call_soon(count_turn)

        def count_turn():
            turns[0] += 1

        await app({"type": "http", "method": "POST", "path": path, "headers": []}, receive, send)

    asyncio.run(request())  # what is cached at first use is not the reply's
    sent.clear()
    tracemalloc.start()
    try:
        asyncio.run(request())
    finally:
        tracemalloc.stop()
    bytes_by_turn = {}
    for turn, size, _ in sent:
        bytes_by_turn[turn] = bytes_by_turn.get(turn, 0) + size
    assert sum(bytes_by_turn.values()) > 400_000
    assert max(bytes_by_turn.values()) <= 3 * 2**16
    if not stream:
        assert max(held for _, _, held in sent) < 800 * 1000  # a kilobyte for each token


def test_logprobs_past_the_limit_on_memory_are_refused_before_any_work(model, server, monkeypatch):
    monkeypatch.setattr(job, "MAX_LOGPROBS_BYTES", job.MAX_LOGPROBS_BYTES // 256)
    fields = {"prompt": "a", "n": 128, "logprobs": 20}
    with gated(model):
        status, reply = server.ask(TEXT, {**fields, "max_tokens": 200})
    assert (status, reply["error"]["param"]) == (400, "logprobs")
    assert "limit of 2 MiB. Lower max_tokens or n" in reply["error"]["message"]
    assert server.ask(TEXT, {**fields, "max_tokens": 2})[0] == 200


@pytest.mark.parametrize(("path", "name"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")])
@pytest.mark.parametrize("messages", [1, 60_000])
def test_a_history_of_very_many_blocks_is_refused_unread(server, monkeypatch, path, name, messages):
    monkeypatch.setattr(body.Body, "model_validate", None)
    history = [{"role": "user", "content": [{"type": "text"}] * (60_000 // messages)}] * messages
    status, reply = server.ask(path, {name: history})
    assert status == 400 and "limit of 30,000 messages and blocks" in reply["error"]["message"]
