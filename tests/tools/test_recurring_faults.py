"""The ways in which other engines' tool calls keep going wrong."""

import json

import pytest

from tests.support.scripts import saying
from tests.support.tool_templates import CLOSES_REASONING, OPENS_REASONING, TEMPLATES, names_only
from tests.tools.talking import ASK, calls_of, reply_saying, spelling, tool, written
from unstall.model import runtime_of

pytestmark = pytest.mark.timeout(120)

WRITE = [tool(text="string")]
HELLO = ("write", {"text": "Hello"})
PARALLEL = ["json", "list", "tagged", "python", "quoted"]


@pytest.mark.parametrize("shape", ["json", "tagged", "list"])
def test_a_call_with_no_opener_is_still_a_call(model_with, shape):
    model = model_with(shape)
    text = written(model, WRITE, HELLO).removeprefix("<tool_call>\n").removeprefix("<|calls|>")
    reply = reply_saying(model, text, tools=WRITE)
    assert (reply.text, calls_of(reply)) == ("", [HELLO])


@pytest.mark.parametrize(("template", "opener"), [("json", "<think>\n"), ("tagged", "<think>"), (OPENS_REASONING, "")])
def test_a_call_inside_unclosed_reasoning_is_returned(model_with, template, opener):
    call = written(model_with("tagged" if template == "tagged" else "json"), WRITE, HELLO)
    reply = reply_saying(model_with(template), f"{opener}I will write.\n{call}", tools=WRITE)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("I will write.", "", [HELLO])


@pytest.mark.parametrize("options", [{"tools": WRITE}, {"split_reasoning": True}])
def test_the_answer_is_text_when_the_prompt_has_closed_the_reasoning(model_with, options):
    closed = reply_saying(model_with(CLOSES_REASONING), "Yes.", **options)
    opened = reply_saying(model_with(OPENS_REASONING), "Hm.</think>Yes.", **options)
    assert [(reply.reasoning, reply.text) for reply in (closed, opened)] == [(None, "Yes."), ("Hm.", "Yes.")]


@pytest.mark.parametrize("shape", ["json", "tagged"])
def test_a_call_survives_steps_that_give_several_tokens(model_with, shape):
    model, call = model_with(shape, draft="lookup"), ("write", {"text": "Once upon a time there was a llama. " * 4})
    text = written(model, WRITE, call, call)
    reply = reply_saying(model, text, tools=WRITE)
    assert calls_of(reply) == [call, call] and runtime_of(model).loop.steps < len(reply.token_ids)


@pytest.mark.parametrize("shape", TEMPLATES)
def test_a_closer_inside_an_argument_does_not_end_the_call(model_with, shape):
    model, call = model_with(shape), ("write", {"text": "a\n</function>\n</tool_call> '}}] \")] </think><tool_call>"})
    assert calls_of(reply_saying(model, written(model, WRITE, call), tools=WRITE)) == [call]


@pytest.mark.parametrize("shape", TEMPLATES)
def test_values_keep_their_white_space_and_their_type(model_with, shape):
    strings = {"a": "\n  two\n\n", "b": "123", "c": "true", "d": "null", "e": '{"x": 1}', "f": "", "g": '"q\\n"'}
    others = {"h": 123, "i": True, "j": None, "k": [" x ", 1.5], "m": {"y": " 1"}}
    kinds = dict(zip(others, ["integer", "boolean", {"type": ["string", "null"]}, "array", "object"], strict=True))
    model, tools = model_with(shape), [tool(**dict.fromkeys(strings, "string"), **kinds)]
    reply = reply_saying(model, written(model, tools, ("write", strings | others)), tools=tools)
    assert json.dumps(reply.tool_calls[0].arguments) == json.dumps(strings | others)


@pytest.mark.parametrize("shape", TEMPLATES)
def test_a_call_that_the_token_limit_cuts_short_is_dropped(model_with, shape):
    model = model_with(shape)
    text = written(model, WRITE, ("write", {"text": "#" * 20}))
    tokens = reply_saying(model, text, tools=WRITE).token_ids
    inside = next(count for count in range(len(tokens)) if spelling(model, tokens[:count]).endswith("#"))
    for limit in (inside - 6, inside, inside + 19):
        reply = reply_saying(model, text, tools=WRITE, max_new_tokens=limit)
        assert (reply.finish_reason, reply.text, reply.tool_calls) == ("length", "", [])


@pytest.mark.parametrize("shape", PARALLEL)
def test_parallel_calls_stay_apart_even_when_they_are_alike(model_with, shape):
    model = model_with(shape)
    text = written(model, WRITE, HELLO, HELLO, HELLO).replace("call00001", "call00000")
    with saying(model, text):
        calls = [call for chunk in model.stream(ASK, tools=WRITE) for call in chunk.tool_calls]
    assert [(call.name, call.arguments) for call in calls] == [HELLO] * 3
    assert len({call.id for call in calls}) == 3


@pytest.mark.parametrize("shape", ["json", "tagged", "quoted"])
def test_many_tools_and_reordered_arguments_are_accepted(model_with, shape):
    keys = [f"key{number}" for number in range(64)]
    tools = [tool(f"t{number}", a="string") for number in range(100)]
    tools.append(tool("wide", required=keys[:3], **dict.fromkeys(keys, "integer")))
    model = model_with(names_only(shape))
    call = ("wide", dict.fromkeys([keys[63], keys[2], keys[9], keys[0], keys[1]], 1))
    assert calls_of(reply_saying(model, written(model, tools, call), tools=tools)) == [call]


@pytest.mark.parametrize("shape", TEMPLATES)
def test_the_second_turn_takes_argument_strings_and_foreign_ids(model_with, shape):
    fussy = (
        "{% for message in messages if message.role == 'tool' and message.tool_call_id | length != 9 %}"
        "{{ raise_exception('An id has nine characters') }}{% endfor %}"
    )
    model, call_id = model_with(fussy + TEMPLATES[shape]), "call_0123456789abcdef"

    def prompt(arguments):
        call = {"id": call_id, "type": "function", "function": {"name": "write", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call_id, "content": "Done."}
        return model.tokenize([*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result], tools=WRITE)

    assert prompt('{"text": "Oslo"}') == prompt({"text": "Oslo"})
    assert "Oslo" in spelling(model, prompt('{"text": "Oslo"}')) and "\\" not in spelling(model, prompt('{"a": "b"}'))
