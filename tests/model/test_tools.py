"""Tools and reasoning, through each way of calling a model."""

import asyncio
import json
import re
from contextlib import contextmanager
from typing import Literal

import pydantic
import pytest

import unstall
from tests.server.tiny import write_tiny_model
from tests.support import tool_templates
from tests.support.scripts import saying
from unstall.model import runtime_of

pytestmark = pytest.mark.timeout(60)

ASK = [{"role": "user", "content": "the llama ran"}]
PARIS = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
LAMP = '<tool_call>\n{"name": "Lamp", "arguments": {"on": true}}\n</tool_call>'
THOUGHT = "<think>\nthe llama ran over a hill\n</think>\n\n"


def weather(city: str, unit: Literal["C", "F"] = "C") -> str:
    """Today's weather in a city."""


class Lamp(pydantic.BaseModel):
    on: bool


CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [weather, Lamp, CLOCK]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("agent"), context=4096)

    @contextmanager
    def load(template=tool_templates.TEMPLATES["json"], draft=None):
        template = template.replace(tool_templates.END, "</s>").replace("<|turn|>", "<s>")
        with unstall.load(folder, device="cpu", threads=1, draft=draft, chat_template=template) as model:
            yield model

    return load


@pytest.fixture(scope="module")
def agent(load):
    with load() as model:
        yield model


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def joined(chunks):
    return unstall.Chunk(
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.token_ids],
        finish_reason=chunks[-1].finish_reason,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
    )


async def gathered(chunks):
    return [chunk async for chunk in chunks]


WAYS = {
    "whole": lambda model, **options: model.generate(ASK, **options),
    "batched": lambda model, **options: model.generate_batch([ASK * 3, ASK], **options)[1],
    "streamed": lambda model, **options: joined(list(model.stream(ASK, **options))),
    "async": lambda model, **options: asyncio.run(model.agenerate(ASK, **options)),
    "async stream": lambda model, **options: joined(asyncio.run(gathered(model.astream(ASK, **options)))),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS)
def test_reasoning_text_and_parallel_calls_come_apart(agent, way):
    with saying(agent, f"{THOUGHT}One moment.\n{PARIS}\n{LAMP}"):
        reply = WAYS[way](agent, tools=TOOLS)
    assert (reply.reasoning, reply.text) == ("the llama ran over a hill", "One moment.")
    assert calls_of(reply) == [("weather", {"city": "Paris"}), ("Lamp", {"on": True})]
    assert reply.finish_reason == "tool_calls" and len({call.id for call in reply.tool_calls}) == 2


def test_a_reply_without_a_call_stops_as_usual(agent):
    with saying(agent, "No need."):
        reply = agent.generate(ASK, tools=TOOLS)
    assert (reply.finish_reason, reply.reasoning, reply.tool_calls) == ("stop", None, [])
    assert reply.message == {"role": "assistant", "content": "No need."}


def test_tool_choice_and_parallel_tool_calls_are_kept_to(agent):
    options = {"tools": [Lamp, CLOCK], "max_reasoning_tokens": 0, "temperature": 5}
    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    replies = [agent.generate(ASK, seed=seed, **one_call, **options) for seed in range(12)]
    assert {tuple(call.name for call in reply.tool_calls) for reply in replies} == {("Lamp",), ("clock",)}
    assert calls_of(agent.generate(ASK, tool_choice="clock", seed=0, **options)) == [("clock", {})]
    with saying(agent, PARIS):
        reply = agent.generate(ASK, tools=TOOLS, tool_choice="none", max_new_tokens=30)
    assert not reply.tool_calls and reply.text.startswith("<tool_call") and "<tool_call>" not in reply.text


def test_a_call_cut_short_is_dropped_and_those_before_it_are_kept(agent):
    with saying(agent, f"{PARIS}\n{LAMP}"):
        whole = agent.generate(ASK, tools=TOOLS)
        reply = agent.generate(ASK, tools=TOOLS, max_new_tokens=len(whole.token_ids) - 20)
    assert (reply.finish_reason, reply.text, calls_of(reply)) == ("length", "", calls_of(whole)[:1])


def test_a_stop_string_applies_only_to_the_text(agent):
    with saying(agent, f"{THOUGHT}{PARIS}"):
        assert agent.generate(ASK, tools=TOOLS, stop=["llama", "Paris"]).finish_reason == "tool_calls"
    with saying(agent, f"Off to Paris.\n{PARIS}"):
        reply = agent.generate(ASK, tools=TOOLS, stop="Paris")
    assert (reply.text, reply.finish_reason, reply.tool_calls) == ("Off to ", "stop", [])


def test_reasoning_stays_in_the_text_unless_it_is_asked_for(agent):
    with saying(agent, THOUGHT + "Yes."):
        for options in ({}, {"tools": TOOLS, "split_reasoning": False}):
            reply = agent.generate(ASK, **options)
            assert (reply.reasoning, reply.text) == (None, THOUGHT + "Yes.")
        for options in ({"split_reasoning": True}, {"max_reasoning_tokens": 99}):
            reply = agent.generate(ASK, **options)
            assert (reply.reasoning, reply.text) == ("the llama ran over a hill", "Yes.")
    assert reply.message["reasoning_content"] == reply.reasoning


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_reasoning_is_closed_when_its_budget_is_spent(load, draft, budget):
    with load(tool_templates.OPENS_REASONING, draft) as model:
        words, closer = " llama" * 50, model.tokenize("\n</think>")
        with saying(model, words):
            for options in ({}, {"split_reasoning": False}, {"choices": ["yes"]}, {"tools": TOOLS}):
                reply = model.generate(ASK, max_reasoning_tokens=budget, max_new_tokens=30, **options)
                assert reply.token_ids[: budget + len(closer)] == model.tokenize(words)[:budget] + closer
        reply = model.generate(ASK, max_reasoning_tokens=budget, json_schema={"enum": [True]})
    assert reply.text == "true"


def test_an_answer_follows_reasoning_or_gives_way_to_a_call(agent):
    with saying(agent, THOUGHT + '{"on": false}'):
        reply = agent.generate(ASK, json_schema=Lamp, split_reasoning=True)
    assert (reply.reasoning, reply.parsed) == ("the llama ran over a hill", Lamp(on=False))
    with saying(agent, PARIS):
        reply = agent.generate(ASK, json_schema=Lamp, tools=[weather])
    assert (reply.parsed, calls_of(reply)) == (None, [("weather", {"city": "Paris"})])


def test_a_calls_fixed_text_takes_no_steps_of_its_own(load):
    with load(tool_templates.CLOSES_REASONING) as model:
        loop = runtime_of(model).loop
        model.generate(ASK, tools=[Lamp], max_new_tokens=1)  # leaves the prompt in the cache
        before = loop.steps
        reply = model.generate(ASK, tools=[Lamp], tool_choice="Lamp")
    assert [call.name for call in reply.tool_calls] == ["Lamp"]
    assert len(reply.token_ids) > 40 and loop.steps - before <= 10


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize(
    ("template", "said"),
    [
        (tool_templates.TEMPLATES["json"], f"{THOUGHT}One moment.\n{PARIS}\n{LAMP}"),
        (
            tool_templates.TEMPLATES["tagged"],
            "<tool_call>\n<function=weather>\n<parameter=unit>\nF\n</parameter>\n"
            "<parameter=city>\nSão Paulo\n</parameter>\n</function>\n</tool_call>",
        ),
        (tool_templates.TEMPLATES["no opener"], '{"name": "weather", "parameters": {"unit": "F", "city": "Zürich"}}'),
        (tool_templates.WITHOUT_TOOLS, '<tool_call>[{"name": "weather", "arguments": {"city": "Łódź"}}]</tool_call>'),
    ],
    ids=["json", "tagged", "no opener", "no tools"],
)
def test_each_turn_of_a_loop_reuses_the_one_before(load, template, said):
    messages, previous = list(ASK), []
    with load(template) as model, saying(model, said):
        for _ in range(5):
            prompt = model.tokenize(messages, tools=TOOLS)
            reply = model.generate(messages, tools=TOOLS)
            assert prompt[: len(previous)] == previous and reply.finish_reason == "tool_calls"
            assert reply.timings.cached_tokens >= max(0.9 * len(previous), len(previous) - 1)
            previous = prompt + reply.token_ids
            messages.append(json.loads(json.dumps(reply.message)))
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("prompt", "options", "parameter", "said"),
    [
        (ASK, {"tools": [{"name": "a b"}]}, "tools", "The name of tools[0]"),
        (ASK, {"tools": TOOLS, "tool_choice": "wether"}, "tool_choice", "weather, Lamp, clock"),
        (ASK, {"tool_choice": "required"}, "tool_choice", "there are no tools"),
        (ASK, {"tools": TOOLS, "ignore_eos": True}, "ignore_eos", "cannot go with tools"),
        (ASK, {"max_reasoning_tokens": -1}, "max_reasoning_tokens", "max_reasoning_tokens"),
        (ASK, {"split_reasoning": "yes"}, "split_reasoning", "split_reasoning"),
        ("Hello", {"tools": TOOLS}, "prompt", "must be chat messages"),
        ([*ASK, {"role": "tool", "tool_call_id": "x", "content": ""}], {"tools": TOOLS}, "prompt", "messages[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(agent, prompt, options, parameter, said):
    with pytest.raises(unstall.UnstallError, match=re.escape(said)) as caught:
        agent.stream(prompt, **options)
    assert caught.value.parameter == parameter
