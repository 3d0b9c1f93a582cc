"""Whatever a model writes, every call that is returned names an offered tool and fits its schema."""

import random

import jsonschema
import pytest

from tests.support.tool_templates import TEMPLATES, WITHOUT_TOOLS, tokenizer_with
from tests.tools.talking import ASK
from tests.tools.walking import SCHEMAS, TOOLS, Walker
from unstall.tools import TurnFormat, read_tool_use


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize("shape", [*TEMPLATES, "fixed"])
def test_every_call_that_the_grammar_allows_is_read_and_valid(shape):
    tokenizer = tokenizer_with(TEMPLATES.get(shape, WITHOUT_TOOLS))
    formats = TurnFormat(tokenizer, frozenset([tokenizer.eos_id]))
    walker, chance, names = Walker(tokenizer, formats), random.Random(0), set()
    for choice, parallel, counts in [("required", False, [1]), ("auto", True, range(99)), ("none", True, [0])]:
        use = read_tool_use(TOOLS, choice, parallel)
        messages, variables = formats.for_template(ASK, use)
        turn = formats.turn(tokenizer.encode_chat(messages, **variables), use, split_reasoning=True)
        for _ in range(40):
            (tokens, is_whole), parser = walker.reply(turn, chance), turn.parser()
            calls = [call for token in tokens for call in parser.push(token).tool_calls]
            assert not is_whole or len(calls) in counts, walker.spell(tokens)
            for call in calls:
                jsonschema.validate(call.arguments, SCHEMAS[call.name], format_checker=jsonschema.FormatChecker())
                names.add(call.name)
    assert names == SCHEMAS.keys()
