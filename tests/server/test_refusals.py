import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from openai.types import ErrorObject

import unstall
from tests.server.harness import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEXT,
    before_each_step,
    gated,
    is_idle,
    serving,
    wait_until,
)
from tests.server.tiny import ROWS
from unstall.protocols.body import MAX_BODY_BYTES
from unstall.server import create_app

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
TOOL = {"type": "function", "function": {"name": "f"}}


def refusal(reply):
    status, body = reply
    return status, ErrorObject.model_validate(body["error"], strict=True)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("path", "field", "value", "said"),
    [
        (TEXT, "tools", [TOOL], "not supported"),
        (CHAT, "functions", [TOOL["function"]], "not supported"),
        (CHAT, "tool_choice", "required", "tools"),
        (CHAT, "reasoning_effort", "great", "'high'"),
        (CHAT, "modalities", ["text", "audio"], "not supported"),
        (TEXT, "suffix", "end", "not supported"),
        (TEXT, "best_of", 3, "not supported"),
        (CHAT, "temprature", 1, "Did you mean 'temperature'"),
        (CHAT, "messages", None, "one or more"),
        (CHAT, "messages", ["hello"], "role and content"),
        (CHAT, "messages", [{"role": ["user"], "content": "a"}], "messages[0].role"),
        (CHAT, "messages", [{"role": "function", "content": "a"}], "Use tools"),
        (CHAT, "messages", user(None), "messages[0].content"),
        (CHAT, "messages", user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "only text"),
        (CHAT, "messages", user([{"type": "text"}]), "content[0]"),
        (CHAT, "messages", user("\ud800"), "surrogate"),
        (CHAT, "chat_template_kwargs", {"messages": []}, "other than messages"),
        (CHAT, "top_logprobs", 2, "needs logprobs"),
        (CHAT, "logprobs", 2, "True or False"),
        (CHAT, "max_tokens", 0, "at least 1"),
        (CHAT, "max_completion_tokens", 2.5, "whole number"),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"name": "a"}}, "schema"),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}, "Invalid type"),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": 5}}, "a dict or JSON text"),
        (TEXT, "prompt", "", "empty"),
        (TEXT, "prompt", [], "empty"),
        (TEXT, "prompt", [ROWS], f"token id {ROWS}"),
        (TEXT, "prompt", [-1], "token id -1"),
        (TEXT, "prompt", [1, "a"], "list of token ids"),
        (TEXT, "prompt", HELLO, "list of token ids"),
        (TEXT, "logit_bias", {str(ROWS): 1}, f"token id {ROWS}"),
        (TEXT, "logit_bias", {"-1": 1}, "token id"),
        (TEXT, "logit_bias", {"1": "a"}, "a number"),
        (TEXT, "logprobs", 21, "0 to 20"),
        (TEXT, "n", 129, "1 to 128"),
        (TEXT, "stop", ["a"] * 257, "up to 256"),
        (TEXT, "stop", "a" * 1025, "1024 characters"),
        (TEXT, "temperature", -1, "from 0"),
        (TEXT, "seed", "1", "whole number"),
        (TEXT, "stream_options", True, "an object"),
        (TEXT, "model", 4, "a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named_before_any_stream_begins(server, path, field, value, said):
    good = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    status, error = refusal(server.ask(path, {**good, "stream": True, field: value}))
    assert (status, error.type, error.param) == (400, "invalid_request_error", field)
    assert said in error.message
    assert server.ask(path, {**good, "max_tokens": 1})[0] == 200


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b"[" * 100_000, "100 levels"),
        (b'{"prompt": "a", "metadata": ' + b"[" * 100 + b"]" * 100 + b"}", "100 levels"),
        ({"prompt": ["a"] * 65, "n": 2}, "limit is 128"),
        ({"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        ({"prompt": "a", "json_schema": {}, "response_format": {"type": "json_object"}}, "not both"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused(server, body, said):
    status, error = refusal(server.ask(TEXT, body))
    assert status == 400 and said in error.message


def test_fields_that_change_nothing_are_accepted(server):
    plain = {"messages": HELLO, "max_tokens": 8}
    idle = {"tools": [], "tool_choice": "none", "user": "me", "store": False, "audio": None, "stop": [], "n": None}
    idle |= {"response_format": {"type": "text"}, "logprobs": False, "logit_bias": {}, "top_logprobs": 0}
    saved_on_windows = json.dumps(plain | idle, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert server.ask(CHAT, saved_on_windows, headers={})[1]["choices"] == server.ask(CHAT, plain)[1]["choices"]


@pytest.mark.parametrize(("strict", "status"), [({}, 400), ({"strict": True}, 400), ({"strict": False}, 200)])
@pytest.mark.filterwarnings("ignore:.*uniqueItems")
def test_a_schema_that_cannot_be_enforced_passes_only_when_not_strict(server, strict, status):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}
    answered, reply = server.ask(CHAT, {"messages": HELLO, "response_format": format})
    assert answered == status
    if status == 200:
        assert set(json.loads(reply["choices"][0]["message"]["content"])) <= {1, 2}
    else:
        assert reply["error"]["param"] == "response_format" and "uniqueItems" in reply["error"]["message"]
        assert "%json" not in reply["error"]["message"]


def test_only_the_named_origins_may_call_from_a_page(model, server):
    def allowed(server, origin, method):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
            connection.request(method, CHAT, headers={"Origin": origin, **asking})
            response = connection.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    app = create_app(model, api_key="key", allow_origin=["HTTP://localhost:3000/", "https://localhost:443"])
    with serving(app) as open_server:
        for origin in ("http://localhost:3000", "https://localhost"):
            assert allowed(open_server, origin, "OPTIONS") == (200, origin)
            assert allowed(open_server, origin, "POST") == (401, origin)
        assert allowed(open_server, "http://localhost:3001", "OPTIONS") == (400, None)
    assert allowed(server, "http://localhost:3000", "OPTIONS") == (405, None)


def test_a_large_body_is_refused_whether_or_not_it_says_so(server):
    assert refusal(server.ask(TEXT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}))[0] == 413
    assert refusal(server.ask(TEXT, iter([b" " * MAX_BODY_BYTES, b"{}"])))[0] == 413
    assert server.ask(TEXT, b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES))[0] == 200


def test_wrong_routes_get_error_objects(server):
    assert refusal(server.ask("/v1/moderations", {}))[0] == 404
    assert refusal(server.ask(CHAT))[0] == 405


@pytest.mark.parametrize("keywords", [{"context": 64}, {"cache_tokens": 64}])
def test_a_prompt_is_never_cut_and_requests_that_outgrow_the_cache_all_finish(load, keywords):
    with load(**keywords) as model, serving(create_app(model)) as server, server.openai() as client:
        long = user("x" * 70)
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match=f"{len(model.tokenize(long))} tokens.* 64 ") as caught:
                client.chat.completions.create(model="any", messages=long, stream=stream)
            assert caught.value.code == "context_length_exceeded"
        prompts = [[number] * 20 for number in range(10, 14)]
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda p: server.ask(TEXT, {"prompt": p, "max_tokens": 99, "ignore_eos": True}), prompts)
        for prompt, (_, reply) in zip(prompts, replies, strict=True):
            assert reply["choices"][0]["text"] == model.generate(prompt, ignore_eos=True).text
            assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 64)


def test_a_full_queue_refuses_at_once_and_then_recovers(model):
    with serving(create_app(model, max_queue=3)) as server:
        assert refusal(server.ask(TEXT, {"prompt": "a", "n": 4}))[0] == 400
        with gated(model):
            waiting = server.send(TEXT, {"prompt": "a", "n": 2})
            wait_until(lambda: server.metric("completions_in_progress") == 2)
            status, error = refusal(server.ask(TEXT, {"prompt": "a", "n": 2, "stream": True}))
            assert (status, error.type, server.ask("/health")[0]) == (429, "rate_limit_error", 200)
        with closing(waiting):
            assert waiting.getresponse().status == 200
        assert server.ask(TEXT, {"prompt": "a", "n": 3})[0] == 200


def test_the_key_guards_everything_but_health(model):
    with serving(create_app(model, api_key="secret\r\n"), key="secret") as server:
        for path, body in ((TEXT, {}), (CHAT, {}), ("/v1/models", None), ("/metrics", None), ("/a/health", None)):
            for header in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret"):
                assert refusal(server.ask(path, body, {"Authorization": header}))[1].code == "invalid_api_key"
        assert server.ask("/health", headers={}) == (200, {"status": "ok"})
        assert server.ask("/v1/models", headers={"Authorization": "bearer secret"})[0] == 200
        with server.openai("wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()


@pytest.mark.parametrize(
    "keywords",
    [{"api_key": ""}, {"api_key": "é"}, {"max_queue": 0}, {"model": "a name"}, {"allow_origin": "localhost:3000"}],
)
def test_bad_settings_are_refused(model, keywords):
    with pytest.raises(unstall.UnstallError):
        create_app(**{"model": model, **keywords})


def test_a_failing_step_touches_one_request_and_logs_no_prompt(model, server, client, caplog):
    def fail(step):
        if any(draw.prompt_length == len(poison) for draw in step.draws):
            raise RuntimeError(private)

    poison, private = [5, 6, 7], "the user's words"
    wanted = model.generate("a", max_new_tokens=200, ignore_eos=True).text
    caplog.set_level(logging.DEBUG, "unstall")
    bystander = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    with before_each_step(model, fail), closing(server.send(TEXT, bystander)) as other:
        status, error = refusal(server.ask(TEXT, {"prompt": poison}))
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(client.completions.create(model="any", prompt=poison, stream=True))
        assert json.load(other.getresponse())["choices"][0]["text"] == wanted
    assert (status, error.type) == (500, "server_error")
    assert "RuntimeError" in caplog.text and private not in caplog.text + error.message
    wait_until(lambda: is_idle(model))


def test_a_model_closed_during_a_request_gives_a_503(load):
    model = load()
    with serving(create_app(model)) as server, before_each_step(model, lambda step: model.close()):
        assert server.ask(TEXT, {"prompt": "the llama", "max_tokens": 9, "ignore_eos": True})[0] == 503


def test_a_closed_model_is_unhealthy(load):
    model = load()
    with serving(create_app(model)) as server:
        model.close()
        assert refusal(server.ask("/health"))[0] == refusal(server.ask(TEXT, {"prompt": "a"}))[0] == 503


FUNCTION = {"name": "write", "parameters": {"type": "object"}}
UNOFFERED = {"mode": "auto", "tools": [{"type": "function", "name": "teapot"}]}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0] is of type 'function'"),
        (RESPONSES, {"tools": [{"type": "functon", **FUNCTION}]}, "tools[0] is of type 'functon'"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", **UNOFFERED}}, "teapot"),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": UNOFFERED}}, "teapot"),
        (CHAT, {"messages": [*HELLO, {"role": "tool", "tool_call_id": "unasked", "content": "fog"}]}, "unasked"),
    ],
)
def test_a_tool_or_a_result_that_would_be_passed_over_is_refused(server, path, fields, named):
    status, reply = server.ask(path, {"input" if path == RESPONSES else "messages": HELLO, **fields})
    assert status == 400 and named in reply["error"]["message"]
