"""Real servers on loopback, and ways to steer the model behind them."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest import mock

import numpy as np
import uvicorn

from tests.server.tiny import ROWS
from unstall.model import runtime_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
HELLO = [{"role": "user", "content": "the llama ran"}]


class Served:
    def __init__(self, port, root="", key=None):
        self.port, self.root, self.key = port, root, key

    def openai(self, key=None):
        from openai import DefaultHttpxClient, OpenAI

        return OpenAI(
            base_url=f"http://127.0.0.1:{self.port}{self.root}/v1",
            api_key=key or self.key or "none",
            max_retries=0,
            http_client=DefaultHttpxClient(trust_env=False),
        )

    def anthropic(self, key=None):
        from anthropic import Anthropic, DefaultHttpxClient

        return Anthropic(
            base_url=f"http://127.0.0.1:{self.port}{self.root}",
            api_key=key or self.key or "none",
            max_retries=0,
            http_client=DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, headers=None):
        """The connection, with its reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=20)
        if headers is None:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", self.root + path, data, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        """The status, and the reply as JSON, as a list of events or as text."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            kind, text = response.getheader("content-type"), response.read().decode()
        if kind.startswith("text/event-stream"):
            return response.status, events_in(text, path)
        return response.status, json.loads(text) if kind == "application/json" else text

    def metric(self, name):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"unstall_{name} "))


def events_in(text, path):
    *events, nothing = (event for event in text.split("\n\n") if not event.startswith(":"))
    assert nothing == ""
    if path in (CHAT, TEXT):
        assert events.pop() == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]
    names, texts = zip(*(event.split("\ndata: ") for event in events), strict=True)
    events = [json.loads(text) for text in texts]
    assert list(names) == [f"event: {event['type']}" for event in events]
    return events


@contextmanager
def serving(app, root="", key=None, send_buffer=None):
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],))
        served = Served(listener.getsockname()[1], root, key)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield served
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def loop_of(model):
    return runtime_of(model).loop


def is_idle(model):
    scheduler = loop_of(model).scheduler
    return not scheduler.sequences and scheduler.cache.held_tokens == 0


@contextmanager
def before_each_step(model, change):
    """`change` is given each step, and may return another."""
    backend = loop_of(model).backend
    submit = backend.submit
    backend.submit = lambda step: submit(change(step) or step)
    try:
        yield
    finally:
        del backend.submit


def scripted(model, tokens):
    def force(step, draw):
        if not draw.prompt_length:  # it scores a token of the prompt
            return draw
        token = tokens[min(step.positions[draw.row] + 1 - draw.prompt_length, len(tokens) - 1)]
        mask = np.zeros(ROWS // 32, np.uint32)
        mask[token // 32] = 1 << token % 32
        return draw._replace(mask=mask)

    return before_each_step(model, lambda step: step._replace(draws=tuple(force(step, draw) for draw in step.draws)))


@contextmanager
def prompts_of(model):
    """The text of each prompt that the model is given."""
    runtime, prompts = runtime_of(model), []
    submit = runtime.engine.submit

    def note(call, request, *others, **keywords):
        prompts.append(b"".join(map(runtime.prompter.tokenizer.token_bytes, request.prompt)).decode())
        return submit(call, request, *others, **keywords)

    with mock.patch.object(runtime.engine, "submit", note):
        yield prompts


@contextmanager
def gated(model):
    """Steps run only as the semaphore lets them, until the block ends."""
    gate = threading.Semaphore(0)

    def wait(step):
        gate.acquire()

    with before_each_step(model, wait):
        try:
            yield gate
        finally:
            gate.release(10_000)
