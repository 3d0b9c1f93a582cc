"""What is particular to each protocol, and what all routes must share."""

import warnings
from contextlib import closing

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest

from tests.server.harness import (
    CHAT,
    COUNT,
    HELLO,
    MESSAGES,
    RESPONSES,
    before_each_step,
    events_in,
    gated,
    is_idle,
    loop_of,
    prompts_of,
    serving,
    wait_until,
)
from tests.server.test_agents import CITY, SIZE, call
from tests.server.tiny import ROWS, START
from tests.support.scripts import saying
from unstall.model import runtime_of
from unstall.protocols.body import MAX_BODY_BYTES
from unstall.server import connection, create_app
from unstall.text.tokenizer import Framing

pytestmark = pytest.mark.timeout(120)

ASKING = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "the llama ran"}, MESSAGES: {"messages": HELLO}}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
    RESPONSES: [{"type": "function", "name": "weather", "parameters": CITY}],
    MESSAGES: [{"name": "weather", "input_schema": CITY}],
}
SHAPES = {  # of a reply, and of an event
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
NEW_ROUTES = [RESPONSES, MESSAGES, COUNT, "/tokenize", "/detokenize"]
each_protocol = pytest.mark.parametrize("path", list(ASKING))


def check_shape(shape, *values):
    adapter = pydantic.TypeAdapter(shape)
    for value in values:
        adapter.validate_python(value, strict=True)


def error_in(path, reply):
    check_shape(anthropic.types.ErrorResponse if path in (MESSAGES, COUNT) else dict, reply)
    check_shape(dict if path in (MESSAGES, COUNT) else openai.types.ErrorObject, reply["error"])
    return reply["error"]


def user(*content):
    return [{"role": "user", "content": list(content)}]


@each_protocol
def test_replies_and_events_validate_strictly_as_the_clients_types(agent, agent_server, path):
    fields = {**ASKING[path], "tools": TOOLS[path]}
    with saying(agent, "<think>a hill</think>tea" + call("weather", city="a")):
        reply, events = (agent_server.ask(path, fields | {"stream": stream})[1] for stream in (False, True))
    check_shape(SHAPES[path][0], reply)
    check_shape(SHAPES[path][1], *events)
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [item["type"] for item in reply["output"]] == ["reasoning", "message", "function_call"]
    if path != MESSAGES:
        details = reply["usage"]["completion_tokens_details" if path == CHAT else "output_tokens_details"]
        assert 0 < details["reasoning_tokens"] <= len("<think>a hill</think>")


def test_all_protocols_give_the_model_the_same_prompt_and_count_it_alike(agent, agent_server):
    chat = {"messages": [{"role": "system", "content": "tea"}, *HELLO], "tools": TOOLS[CHAT]}
    stamp = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=9f3a1;"}
    system = [stamp, {"type": "text", "text": "tea", "cache_control": {"type": "ephemeral"}}]
    message = {"system": system, "messages": HELLO, "tools": TOOLS[MESSAGES]}
    with prompts_of(agent) as prompts:
        agent_server.ask(CHAT, {**chat, "max_tokens": 1})
        agent_server.ask(
            RESPONSES, {"instructions": "tea", "input": HELLO, "tools": TOOLS[RESPONSES], "max_output_tokens": 1}
        )
        agent_server.ask(MESSAGES, {**message, "max_tokens": 1})
        added = {"type": "additional_tools", "role": "developer", "tools": TOOLS[RESPONSES]}
        agent_server.ask(RESPONSES, {"instructions": "tea", "input": [added, *HELLO], "max_output_tokens": 1})
    assert prompts == [prompts[0]] * 4 and "weather" in prompts[0]
    assert agent_server.ask("/tokenize", chat)[1]["tokens"] == agent.tokenize(prompts[0])
    with agent_server.anthropic() as client:
        assert client.messages.count_tokens(model="any", **message).input_tokens == len(agent.tokenize(prompts[0]))


def test_chat_splits_reasoning_only_when_asked(agent, agent_server):
    def message(server, **fields):
        reply = server.ask(CHAT, {"messages": HELLO, **fields})[1]["choices"][0]["message"]
        return reply.get("reasoning_content"), reply["content"]

    with saying(agent, "<think>a</think>b"), serving(create_app(agent, split_reasoning=True)) as splitting:
        assert message(agent_server) == message(agent_server, tools=[]) == (None, "<think>a</think>b")
        assert message(agent_server, reasoning_effort="high") == message(splitting) == ("a", "b")
        assert message(agent_server, tools=TOOLS[CHAT], tool_choice="none") == ("a", "b")


@pytest.mark.filterwarnings("ignore:.*no place for tools")
def test_a_model_with_no_tools_or_reasoning_takes_requests_for_none(server):
    plain = {"messages": HELLO, "max_tokens": 4}
    assert server.ask(CHAT, plain | {"reasoning_effort": "none"})[1]["choices"] == server.ask(CHAT, plain)[1]["choices"]
    status, reply = server.ask(CHAT, plain | {"tools": TOOLS[CHAT], "tool_choice": "none"})
    assert status == 200 and "tool_calls" not in reply["choices"][0]["message"]


def test_each_choice_numbers_its_own_calls(agent_server):
    tools = [{"type": "function", "function": {"name": "cup", "parameters": SIZE}}, *TOOLS[CHAT]]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "cup"}}]}
    fields = {"messages": HELLO, "tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    fields |= {"n": 3, "temperature": 1, "seed": 0, "parallel_tool_calls": False, "reasoning_effort": "none"}
    choices = [event["choices"][0] for event in agent_server.ask(CHAT, fields | {"stream": True})[1]]
    calls = [(choice["index"], each) for choice in choices for each in choice["delta"].get("tool_calls", [])]
    assert sorted((n, each["index"], each["function"]["name"]) for n, each in calls) == [
        (n, 0, "cup") for n in range(3)
    ]


def test_a_coding_agents_tools_come_back_as_they_were_offered(agent, agent_server):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"}}
    maps = {"type": "namespace", "name": "maps", "description": "", "tools": TOOLS[RESPONSES]}
    opening = [
        {"role": "developer", "content": "tea"},
        {"type": "message", **user({"type": "input_text", "text": "a"})[0]},
    ]
    fields = {"instructions": "be", "input": opening, "tools": [patch, maps, {"type": "web_search"}], "store": False}
    fields |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}, "client_metadata": {}}
    said = call("patch", input="+ a\n") + call("maps__weather", city="b")
    with saying(agent, said), prompts_of(agent) as prompts, pytest.warns(UserWarning, match="web_search"):
        events = agent_server.ask(RESPONSES, fields | {"stream": True})[1]
        custom, function = output = events[-1]["response"]["output"]
        results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
        agent_server.ask(RESPONSES, fields | {"input": opening + output + results, "max_output_tokens": 1})
    check_shape(SHAPES[RESPONSES][1], *events)
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "+ a\n")
    assert (function["namespace"], function["name"], function["arguments"]) == ("maps", "weather", '{"city": "b"}')
    assert "system: be\ntea</s>" in prompts[0] and prompts[1].startswith(prompts[0] + said)


def test_both_new_routes_give_typed_output_after_reasoning(agent, agent_server):
    class Cup(pydantic.BaseModel):
        size: int

    with saying(agent, '<think>a</think>{"size": 2}'), agent_server.openai() as one, agent_server.anthropic() as other:
        assert one.responses.parse(model="any", input="a", text_format=Cup).output_parsed == Cup(size=2)
        message = other.messages.parse(model="any", messages=HELLO, max_tokens=99, output_format=Cup)
        assert message.parsed_output == Cup(size=2)


def test_messages_stop_think_and_continue_as_asked(agent, agent_server):
    with saying(agent, "tea END more"), prompts_of(agent) as prompts:
        begun = [*HELLO, {"role": "assistant", "content": "Green"}]
        reply = agent_server.ask(MESSAGES, {"messages": begun, "stop_sequences": ["no", " END"]})[1]
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "tea",
        "stop_sequence",
        " END",
    )
    assert prompts[0].endswith("assistant: Green")
    with saying(agent, "<think>" + "x" * 99):
        thinking = {"type": "enabled", "budget_tokens": 12}
        reply = agent_server.ask(MESSAGES, {"messages": HELLO, "thinking": thinking, "max_tokens": 60})[1]
    assert 0 < len(reply["content"][0]["thinking"]) <= 12


def test_a_message_that_fills_the_context_says_so(model, server):
    with saying(model, "x" * 600):
        reply = server.ask(MESSAGES, {"messages": HELLO, "max_tokens": 32_000})[1]
    assert reply["stop_reason"] == "model_context_window_exceeded"
    long = {"messages": [{"role": "user", "content": "x" * 5000}]}
    assert error_in(MESSAGES, server.ask(MESSAGES, long)[1])["message"].startswith("prompt is too long")
    assert server.ask(COUNT, long)[1] == {"input_tokens": len(model.tokenize(long["messages"]))}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALL = {"type": "function_call", "call_id": "a", "name": "weather"}
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("path", "field", "value", "said"),
    [
        (CHAT, "tools", [{"type": "function", "function": {}}], "tools[0]"),
        (CHAT, "tools", [{"function": {"name": "a", "parameters": UNENFORCEABLE, "strict": True}}], "uniqueItems"),
        (RESPONSES, "input", None, "input is missing"),
        (RESPONSES, "input", user({"type": "input_image", "image_url": "data:,"}), "only text"),
        (RESPONSES, "input", [{"type": "item_reference", "id": "a"}], "Set store to false"),
        (RESPONSES, "input", [{"type": "compaction"}], "input[0] is of type 'compaction'"),
        (RESPONSES, "input", [{"type": "function_call_output", "call_id": "a", "output": ""}], "no such call"),
        (RESPONSES, "input", [{**CALL, "arguments": "{"}], "input[0].arguments must be the text of a JSON object"),
        (RESPONSES, "input", [{**CALL, "arguments": "[]"}], "input[0].arguments must be the text of a JSON object"),
        (RESPONSES, "input", [{"type": "function_call", "name": "a", "arguments": ""}], "input[0].call_id is missing"),
        (RESPONSES, "input", "x" * 5000, "context"),
        (RESPONSES, "previous_response_id", "resp_1", "stores nothing"),
        (RESPONSES, "background", True, "not supported"),
        (RESPONSES, "tools", [{"type": "function", "name": 5}], "tools[0].name must be a string"),
        (RESPONSES, "tool_choice", "sometimes", "'required'"),
        (RESPONSES, "max_output_tokens", 0, "at least 1"),
        (RESPONSES, "temperature", "hot", "a number"),
        (RESPONSES, "text", {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}, "uniqueItems"),
        (
            MESSAGES,
            "messages",
            user(IMAGE),
            "messages[0].content[0] is of type 'image', and unstall takes only text",
        ),
        (MESSAGES, "messages", user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "only text"),
        (MESSAGES, "messages", user(), "messages is empty"),
        (MESSAGES, "messages", [{"role": "tool", "content": "a"}], "messages[0].role must be 'user'"),
        (MESSAGES, "system", 5, "system must be a string or a list of text blocks"),
        (MESSAGES, "tools", [{"name": "a"}], "tools[0].input_schema is missing"),
        (MESSAGES, "tool_choice", {"type": "some"}, "'any'"),
        (MESSAGES, "stop_sequences", [""], "none of them empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named_before_any_stream_begins(agent_server, path, field, value, said):
    status, reply = agent_server.ask(path, {**ASKING[path], "stream": True, field: value})
    error = error_in(path, reply)
    assert (status, error["type"], error.get("param", field)) == (400, "invalid_request_error", field)
    assert said in error["message"]


@each_protocol
@pytest.mark.filterwarnings("ignore:.*uniqueItems")
def test_a_tool_that_cannot_be_enforced_passes_unless_it_is_strict(agent_server, path):
    for strict, wanted in ((None, 200), (False, 200), (True, 400)):
        tool = {"name": "a", "input_schema" if path == MESSAGES else "parameters": UNENFORCEABLE, "strict": strict}
        tool = {CHAT: {"type": "function", "function": tool}, RESPONSES: {"type": "function", **tool}}.get(path, tool)
        limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
        status, reply = agent_server.ask(path, {**ASKING[path], "tools": [tool], limit: 1})
        assert status == wanted, reply
    assert "uniqueItems" in reply["error"]["message"] and "%json" not in reply["error"]["message"]


def test_a_coding_agents_message_is_taken_as_it_comes(agent, agent_server):
    cached = {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "hm", "signature": "a"}
    used = {"type": "tool_use", "id": "toolu_01", "name": "weather", "input": {"city": "a"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_01", "content": [{"type": "text", "text": "fog"}]}
    messages = [
        *HELLO,
        {"role": "system", "content": "tea"},
        {"role": "assistant", "content": [thought, used]},
        *user({"type": "text", "text": "go on", **cached}, {**result, "is_error": True}),
    ]
    tools = [{**TOOLS[MESSAGES][0], **cached}, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"messages": messages, "tools": tools, "max_tokens": 32_000, "metadata": {"user_id": "a"}}
    fields |= {
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": []},
    }
    with saying(agent, "ok"), prompts_of(agent) as prompts, pytest.warns(UserWarning, match="web_search"):
        reply = agent_server.ask(f"{MESSAGES}?beta=true", fields)[1]
    assert reply["content"] == [{"type": "text", "text": "ok"}]
    said = f"<think>hm</think>{call('weather', city='a')}"
    assert prompts[0].endswith(f"tea</s>assistant: {said}</s>tool: Error: fog</s>user: go on</s>assistant: ")


def test_unknown_fields_are_ignored_with_one_warning_each_up_to_a_limit(model, monkeypatch):
    monkeypatch.setattr("unstall.protocols.body.MAX_WARNINGS", 3)
    with serving(create_app(model)) as server, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for path in (RESPONSES, MESSAGES):
            fields = {**ASKING[path], "max_tokens" if path == MESSAGES else "max_output_tokens": 1}
            assert server.ask(path, fields | {"mood": 1, "metadata": {}})[0] == 200
        assert [str(each.message) for each in caught] == ["Ignoring the unknown field 'mood' in requests."]
        assert server.ask(MESSAGES, fields | dict.fromkeys("abcdef", 1))[0] == 200
        assert len(caught) == 3


@pytest.mark.parametrize("path", NEW_ROUTES)
def test_keys_limits_and_metrics_cover_each_route(agent_server, path):
    for headers in ({}, {"x-api-key": "wrong"}):
        status, reply = agent_server.ask(path, {}, headers)
        assert (status, error_in(path, reply)["type"]) == (401, "authentication_error")
    before = agent_server.metric(counter := f'requests_total{{route="{path}",status="400"}}')
    # A client may send a stale key in one header, and the right one in the other.
    for headers in (
        {"x-api-key": "key", "Authorization": "Bearer a"},
        {"x-api-key": "a", "Authorization": "Bearer key"},
    ):
        assert agent_server.ask(path, {}, headers)[0] == 400
    wait_until(lambda: agent_server.metric(counter) == before + 2)
    limit = MAX_BODY_BYTES if path in ASKING else 2**20
    for status, reply in (
        agent_server.ask(path, b"", {"x-api-key": "key", "Content-Length": str(limit + 1)}),
        agent_server.ask(path),
    ):
        assert status in (413, 405) and error_in(path, reply)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(agent, path, stream):
    fields = {**ASKING[path], "stream": stream}
    with serving(create_app(agent, max_queue=1)) as server:
        start = loop_of(agent).steps
        with gated(agent):
            with closing(server.send(path, fields)):
                wait_until(lambda: loop_of(agent).scheduler.sequences)
                status, reply = server.ask(path, fields)
                assert (status, error_in(path, reply)["type"]) == (429, "rate_limit_error")
            wait_until(lambda: server.metric(f'requests_total{{route="{path}",status="499"}}') == 1)
        wait_until(lambda: is_idle(agent))
        assert loop_of(agent).steps <= start + 2 and server.metric("completions_in_progress") == 0


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, b": keep-alive\n"), (RESPONSES, b"event: response.in_progress\n"), (MESSAGES, b"event: ping\n")],
)
def test_a_quiet_stream_is_kept_alive(agent, agent_server, monkeypatch, path, sign):
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.01)
    fields = {**ASKING[path], "tools": TOOLS[path], "stream": True}
    fields["max_output_tokens" if path == RESPONSES else "max_tokens"] = 3
    with gated(agent) as gate, closing(agent_server.send(path, fields)) as stream:
        response, lines = stream.getresponse(), []
        while lines.count(sign) < 3:
            lines.append(response.readline())
        gate.release(99)
        events = events_in(b"".join([*lines, response.read()]).decode(), path)
    check_shape(SHAPES[path][1], *(event for event in events if event != {"type": "ping"}))


def test_a_failure_in_a_stream_reaches_each_client_as_an_error(agent, agent_server):
    def fail(step):
        raise RuntimeError

    with before_each_step(agent, fail), agent_server.openai() as one, agent_server.anthropic() as other:
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(one.responses.create(model="any", input="a", stream=True))
        with pytest.raises(anthropic.APIError, match="RuntimeError"):
            list(other.messages.create(model="any", messages=HELLO, max_tokens=9, stream=True))
        events = agent_server.ask(RESPONSES, {"input": "a", "stream": True})[1]
    check_shape(SHAPES[RESPONSES][1], *events)
    assert events[-1]["type"] == "response.failed"


def test_tokenize_and_detokenize_speak_both_dialects(model, server):
    text = "<s>the llama é"
    ids = model.tokenize(text)
    wanted = {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert server.ask("/tokenize", {"model": "any", "prompt": text})[1] == wanted
    assert server.ask("/tokenize", {"content": text})[1] == wanted
    assert server.ask("/tokenize", {"content": ""})[1]["tokens"] == []
    pieces = server.ask("/tokenize", {"content": text, "with_pieces": True})[1]["tokens"]
    assert (pieces[0], pieces[-1]) == ({"id": ids[0], "piece": "<s>"}, {"id": ids[-1], "piece": [0xA9]})
    assert server.ask("/tokenize", {"prompt": "<s>é", "return_token_strs": True})[1]["token_strs"] == [
        "<s>",
        "bytes:\\xc3",
        "bytes:\\xa9",
    ]
    assert server.ask("/detokenize", {"tokens": ids})[1] == {"prompt": text, "content": text}
    for path, fields in [
        ("/tokenize", {"prompt": "a", "content": "a"}),
        ("/tokenize", {"content": "\ud800"}),
        ("/tokenize", {"content": "a", "parse_special": False}),
        ("/detokenize", {"tokens": [ROWS]}),
        ("/detokenize", {"tokens": ["a"]}),
    ]:
        assert server.ask(path, fields)[0] == 400


def test_each_dialect_has_its_own_default_for_the_start_token(model, server, monkeypatch):
    monkeypatch.setattr(runtime_of(model).prompter.tokenizer, "framing", Framing(before=(START,)))
    asked = [
        {"prompt": ""},
        {"prompt": "", "add_special_tokens": False},
        {"content": ""},
        {"content": "", "add_special": True},
    ]
    assert [server.ask("/tokenize", fields)[1]["tokens"] for fields in asked] == [[START], [], [], [START]]
