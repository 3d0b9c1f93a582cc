"""Tools and reasoning over all three protocols, through the real clients."""

import json
from contextlib import closing
from typing import NamedTuple

import anthropic
import openai
import pytest

from tests.server.harness import prompts_of
from tests.support.scripts import saying

pytestmark = pytest.mark.timeout(120)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SIZE = {"type": "object", "properties": {"size": {"enum": [1, 2]}}, "required": ["size"], "additionalProperties": False}
AWKWARD = ' Pâris\n"</call>" '


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</call>"


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of (id, name, arguments)
    ending: str  # "stop", "calls" or "length"
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


class Client:
    """Keeps a conversation as its protocol's users do: what came back is sent again as it came."""

    def __init__(self, server, stream):
        self.client, self.stream = self.connect(server), stream
        self.history = [{"role": "user", "content": "the llama ran"}]
        self.tools = {"weather": CITY, "cup": SIZE}

    def connect(self, server):
        return server.openai()

    def close(self):
        self.client.close()


class Chat(Client):
    error = openai.BadRequestError
    no_reasoning, one_call = {"reasoning_effort": "none"}, {"parallel_tool_calls": False}

    def choice(self, name):
        return name if name in ("none", "required") else {"type": "function", "function": {"name": name}}

    def ask(self, limit=400, **fields):
        tools = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in self.tools.items()]
        fields |= {"model": "any", "messages": self.history, "tools": tools, "max_tokens": limit}
        if self.stream:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**fields)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message)
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(each.id, each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or []],
            {"stop": "stop", "tool_calls": "calls", "length": "length"}[reply.choices[0].finish_reason],
            *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
        )

    def add_call(self, id, name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": id, "type": "function", "function": function}]
        self.history.append({"role": "assistant", "content": None, "tool_calls": calls})

    def add_results(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results.items()]


class Responses(Client):
    error = openai.BadRequestError
    no_reasoning, one_call = {"reasoning": {"effort": "none"}}, {"parallel_tool_calls": False}

    def choice(self, name):
        return name if name in ("none", "required") else {"type": "function", "name": name}

    def ask(self, limit=400, **fields):
        tools = [{"type": "function", "name": name, "parameters": schema} for name, schema in self.tools.items()]
        fields |= {"model": "any", "input": self.history, "tools": tools, "max_output_tokens": limit}
        if self.stream:
            with self.client.responses.stream(**fields) as stream:
                events = list(stream)
            reply = events[-1].response
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in reply.output]
        else:
            reply = self.client.responses.create(**fields)
        self.history += reply.output
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
        return Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            calls,
            {"completed": "calls" if calls else "stop", "incomplete": "length"}[reply.status],
            *(reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens),
        )

    def add_call(self, id, name, arguments):
        self.history.append({"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)})

    def add_results(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": text} for id, text in results.items()
        ]


class Messages(Client):
    error = anthropic.BadRequestError
    no_reasoning = {"thinking": {"type": "disabled"}}  # noqa: RUF012
    one_call = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}  # noqa: RUF012

    def connect(self, server):
        return server.anthropic()

    def choice(self, name):
        return {"none": {"type": "none"}, "required": {"type": "any"}}.get(name, {"type": "tool", "name": name})

    def ask(self, limit=400, **fields):
        tools = [{"name": name, "input_schema": schema} for name, schema in self.tools.items()]
        fields |= {"model": "any", "messages": self.history, "tools": tools, "max_tokens": limit}
        if self.stream:
            with self.client.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**fields)
        self.history.append({"role": "assistant", "content": reply.content})
        cached = reply.usage.cache_read_input_tokens
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking" and block.signature),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"],
            {"end_turn": "stop", "tool_use": "calls", "max_tokens": "length"}[reply.stop_reason],
            *(reply.usage.input_tokens + cached, cached, reply.usage.output_tokens),
        )

    def add_call(self, id, name, arguments):
        block = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        self.history.append({"role": "assistant", "content": [block]})

    def add_results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results.items()]
        self.history.append({"role": "user", "content": blocks})


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[Chat, Responses, Messages])
def client(request, agent_server, stream):
    with closing(request.param(agent_server, stream)) as client:
        yield client


def test_a_task_with_a_tool_takes_two_turns_and_the_second_reuses_the_first(agent, client):
    said = "<think>a hill</think>I will look." + call("weather", city=AWKWARD)
    with prompts_of(agent) as prompts:
        with saying(agent, said):
            first = client.ask()
        ((id, *called),) = first.calls
        assert (first.reasoning, first.text, first.ending) == ("a hill", "I will look.", "calls")
        assert called == ["weather", {"city": AWKWARD}]
        client.add_results({id: "17 degrees"})
        with saying(agent, "It is 17."):
            second = client.ask()
    assert second[:4] == ("", "It is 17.", [], "stop")
    assert prompts[1] == f"{prompts[0]}{said}</s>tool: 17 degrees</s>assistant: "
    assert second.prompt_tokens == len(agent.tokenize(prompts[1]))
    assert second.cached_tokens >= first.prompt_tokens - 32


def test_parallel_calls_stay_apart(agent, client):
    with saying(agent, call("weather", city="a") + call("cup", size=2) + call("weather", city="a")):
        turn = client.ask()
    ids, *called = zip(*turn.calls, strict=True)
    assert called == [("weather", "cup", "weather"), ({"city": "a"}, {"size": 2}, {"city": "a"})]
    assert len(set(ids)) == 3
    client.add_results(dict(zip(ids, "xyz", strict=True)))
    with prompts_of(agent) as prompts:
        client.ask(limit=1)
    assert prompts[0].endswith("</call></s>tool: x</s>tool: y</s>tool: z</s>assistant: ")


@pytest.mark.parametrize("whole_calls", [0, 1])
def test_a_call_that_the_limit_cuts_short_is_dropped(agent, client, whole_calls):
    with saying(agent, call("cup", size=1) * whole_calls + call("weather", city="x" * 200)):
        turn = client.ask(limit=150)
    assert (turn.text, turn.ending, turn.new_tokens) == ("", "length", 150)
    assert [name for _, name, _ in turn.calls] == ["cup"] * whole_calls


def test_history_from_another_server_renders_its_arguments_once(agent, client):
    id = "toolu_01A09q90qw90lq917835lq9|call-α"  # noqa: RUF001
    client.add_call(id, "weather", {"city": 'a "b"'})
    client.add_results({id: "fog"})
    with prompts_of(agent) as prompts:
        client.ask(limit=1)
    assert prompts[0].endswith("assistant: " + call("weather", city='a "b"') + "</s>tool: fog</s>assistant: ")


def test_a_random_model_that_must_call_gives_a_valid_call(client):
    client.tools = {"cup": SIZE}
    turn = client.ask(**{"tool_choice": client.choice("required"), **client.one_call, **client.no_reasoning})
    ((_, name, arguments),) = turn.calls
    assert (name, turn.ending, turn.reasoning) == ("cup", "calls", "") and arguments in ({"size": 1}, {"size": 2})


def test_a_named_tool_is_the_only_one_and_none_allows_none(agent, client):
    with saying(agent, call("weather", city="a")):
        named = client.ask(limit=80, tool_choice=client.choice("cup"), **client.no_reasoning)
        del client.history[1:]
        banned = client.ask(limit=80, tool_choice=client.choice("none"))
    assert {name for _, name, _ in named.calls} == {"cup"}
    assert banned.text and not banned.calls


def test_what_is_wrong_is_named_in_the_protocols_own_error(client):
    with pytest.raises(client.error, match="teapot"):
        client.ask(tool_choice=client.choice("teapot"))
    client.add_results({"unasked": "fog"})
    with pytest.raises(client.error, match="unasked"):
        client.ask()
    del client.history[1:]
    client.tools = {"broken": {"type": "object", "properties": {"a": {"type": "text"}}}}
    with pytest.raises(client.error, match="broken"):
        client.ask()
