"""Each shape of format is found by probing, and a reply in it is allowed, read back and rendered again."""

import pytest

from tests.support.tool_templates import TEMPLATES, WITHOUT_TOOLS, tokenizer_with
from unstall.core.errors import UnstallWarning
from unstall.tools import TurnFormat, read_tool_use

QUESTION = {"role": "user", "content": "Hello"}


def weather(city: str, days: int = 1):
    """The forecast."""


@pytest.mark.parametrize("shape", TEMPLATES)
def test_a_call_in_the_templates_own_format_is_read_back(shape):
    tokenizer = tokenizer_with(TEMPLATES[shape])
    formats, use = TurnFormat(tokenizer, frozenset([tokenizer.eos_id])), read_tool_use([weather])
    call = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    messages, variables = formats.for_template([QUESTION, {"role": "assistant", "tool_calls": [call]}], use)
    prompt = tokenizer.encode_chat(messages[:1], **variables)
    reply = tokenizer.encode_chat(messages, **variables, add_generation_prompt=False)[len(prompt) : -1]
    parser = formats.turn(prompt, use, split_reasoning=True).parser()
    (read,) = [call for token in reply for call in parser.push(token).tool_calls]
    assert (read.name, read.arguments) == ("weather", call["arguments"])


def test_a_template_without_tools_warns_and_gets_a_system_prompt():
    tokenizer = tokenizer_with(WITHOUT_TOOLS)
    with pytest.warns(UnstallWarning, match="has no place for tools"):
        messages, _ = TurnFormat(tokenizer, frozenset([0])).for_template([QUESTION], read_tool_use([weather]))
    assert "The forecast." in messages[0]["content"]
