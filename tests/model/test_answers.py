"""The options that bind the answer: pydantic models, `choices`, `regex` and `grammar`, and the tokens they force."""

import itertools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest

import unstall
from tests.server.tiny import write_tiny_model
from unstall.api import answers, grammars, rules
from unstall.model import runtime_of

pytestmark = pytest.mark.timeout(120)

SENTENCE = "the llama ran over a hill and saw the llama"


@pytest.fixture(scope="module")
def byte_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def byte_model(byte_folder):
    with unstall.load(byte_folder, device="cpu", threads=1, draft=None) as loaded:
        yield loaded


@pytest.fixture(params=["model", "byte_model"])
def either(request):
    """One with SentencePiece's vocabulary, and one with a byte-level one."""
    return request.getfixturevalue(request.param)


def steps_taken(model, *arguments, **options):
    loop = runtime_of(model).loop
    before = loop.steps
    return model.generate(*arguments, **options), loop.steps - before


class Order(pydantic.BaseModel):
    id: pydantic.UUID4
    size: Literal["small", "large"]


@pytest.mark.filterwarnings("error")
def test_a_pydantic_model_comes_back_parsed(byte_model):
    replies = byte_model.generate_batch(["a", "b", "c"], json_schema=Order, temperature=2, seed=1)
    for reply in replies:
        assert reply.parsed == Order(**json.loads(reply.text)) and reply.parsed.id.version == 4
    assert byte_model.generate("a", json_schema=Order, max_new_tokens=3).parsed is None


def test_json_that_a_validator_refuses_is_kept(byte_model):
    class Never(pydantic.BaseModel, extra="forbid"):
        flag: bool

        @pydantic.field_validator("flag")
        @classmethod
        def refuse(cls, value):
            raise ValueError("not today")

    with pytest.warns(unstall.UnstallWarning, match="(?s)parsed is None.*not today"):
        reply = byte_model.generate("a", json_schema=Never)
    assert reply.parsed is None and list(json.loads(reply.text)) == ["flag"]


WIDE = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(700)}, "additionalProperties": False}


class Tags(pydantic.BaseModel, extra="forbid"):
    tags: set[bool] = pydantic.Field(max_length=2)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (Tags, "uniqueItems"),
        ({"enum": [1, 2], "not": {"const": 3}}, '"not"'),
        ({"type": "string", "maxLength": 3, "format": "password"}, "password"),
        ({"type": "string", "maxLength": 3, "pattern": "^(?!a)"}, "pattern ^(?!a)"),
        ({"oneOf": [{"type": "boolean"}, {"const": True}]}, "oneOf"),
        ({"anyOf": [WIDE | {"minProperties": 1, "maxProperties": 1}]}, "minProperties"),
        ({"const": {}, "patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"$ref": "#/x/y", "x": {"y": {"type": "string", "maxLength": 1, "pattern": r"(a)\1"}}}, r"pattern (a)\1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_a_warning_or_under_strict_an_error(byte_model, schema, named):
    with pytest.warns(unstall.UnstallWarning, match=re.escape(named)) as caught:
        json.loads(byte_model.generate("a", json_schema=schema).text)
    with pytest.raises(unstall.UnstallError, match=re.escape(named)) as refusal:
        runtime_of(byte_model).prompter.options({"json_schema": schema}, strict_schema=True)
    assert len(caught) == 1 and refusal.value.parameter == "json_schema"
    assert not re.search("%json|start:|x-guidance", f"{caught[0].message} {refusal.value}")


def test_keywords_that_rule_nothing_out_and_properties_named_like_keywords_pass(byte_model):
    properties = {"uniqueItems": {"const": {"uniqueItems": False}}, "not": {"const": [], "uniqueItems": False}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False, "type": "object"}
    schema["propertyNames"] = {"type": "string"}
    runtime_of(byte_model).prompter.options({"json_schema": schema}, strict_schema=True)
    reply = byte_model.generate("a", json_schema=schema)
    assert json.loads(reply.text) == {"uniqueItems": {"uniqueItems": False}, "not": []}


@pytest.mark.parametrize("count", [700, 2000])
def test_as_many_optional_properties_as_the_limit_allows_run(byte_model, count):
    properties = {f"p{number}": {"type": "null"} for number in range(count)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    bias = {byte_model.tokenize(text)[0]: -50 for text in ("}", " ", "\n")}
    reply = byte_model.generate("a", json_schema=schema, logit_bias=bias, max_new_tokens=24)
    assert re.match(r'\{\s*"p\d+"\s*:\s*null', reply.text)


def test_a_mask_reads_only_the_newest_tokens(byte_model):
    class Counting(list):
        read = 0

        def __getitem__(self, index):
            taken = super().__getitem__(index)
            self.read += len(taken) if isinstance(index, slice) else 1
            return taken

        def __iter__(self):
            self.read += len(self)
            return super().__iter__()

    prompter = runtime_of(byte_model).prompter
    [generation] = prompter.prepare([5], prompter.options({"json_schema": {"type": "string"}}))
    tokens, [letter] = Counting([5, *byte_model.tokenize('"')]), byte_model.tokenize("z")
    for _ in range(1000):
        generation.request.rule.mask(tokens, [])
        generation.request.rule.mask(tokens, [letter])
        tokens.append(letter)
    assert 1000 <= tokens.read <= 2000


def test_choices_regex_and_grammar_are_kept_to(either):
    prompts, options = ["a", "b", "the", "Hello"] * 2, {"temperature": 5}
    choices = ["yes", "yes, please", 'né "x"\\\n', "😀", "</s>"]
    assert {reply.text for reply in either.generate_batch(prompts, choices=choices, **options)} <= set(choices)
    for pattern in (r"\d{2}/[a-c]{1,3}", re.compile("^ a{3} $", re.IGNORECASE | re.VERBOSE)):
        for reply in either.generate_batch(prompts, regex=pattern, **options):
            assert re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop"
    assert all(reply.text.isascii() for reply in either.generate_batch(prompts, regex=r"\d{8}", **options))
    grammar = '\ufeffstart: WORD "=" value\r\nWORD: /[a-z]{2}/\r\nvalue: %json {"enum": [1, null]}\r\n'
    for reply in either.generate_batch(prompts, grammar=grammar, **options):
        assert re.fullmatch("[a-z]{2}=(1|null)", reply.text)


def test_forced_text_has_the_tokenizers_own_tokens_and_takes_one_step(either):
    reply, steps = steps_taken(either, "a", choices=[" " + SENTENCE], temperature=5)
    assert either.tokenize("a") + reply.token_ids[:-1] == either.tokenize("a " + SENTENCE)
    assert steps == 1


def test_forcing_leaves_the_last_token_free_to_run_on(byte_model):
    [whole] = byte_model.tokenize(" llama")
    assert byte_model.generate("a", regex=" ll[a-z]{3}", logit_bias={whole: 100}).token_ids[0] == whole


def test_forcing_goes_round_a_banned_token(byte_model):
    [whole] = byte_model.tokenize(" llama")
    reply = byte_model.generate("a", choices=[" llama"], logit_bias={whole: float("-inf")})
    assert reply.text == " llama" and whole not in reply.token_ids


def test_json_schema_is_not_forced(byte_model):
    spelt = [byte_model.tokenize(letter)[0] for letter in '"the llama"']
    reply = byte_model.generate("a", json_schema={"const": "the llama"}, logit_bias=dict.fromkeys(spelt, 100))
    assert reply.token_ids[:-1] == spelt


def test_forced_text_is_the_same_with_drafts_logprobs_limits_and_a_small_cache(byte_model, byte_folder):
    prompts = [f"{SENTENCE}: {letter}" for letter in "abcdef"]
    options = {"regex": f"([a-z]{{3}}: {SENTENCE}; ){{3}}", "temperature": 1, "seed": 3}
    expected = [reply.token_ids for reply in byte_model.generate_batch(prompts, **options)]
    with unstall.load(byte_folder, device="cpu", threads=1, draft="lookup", cache_tokens=128) as small:
        assert [reply.token_ids for reply in small.generate_batch(prompts, **options)] == expected
        for limit in range(1, 20):
            assert small.generate(prompts[0], max_new_tokens=limit, **options).token_ids == expected[0][:limit]
        scored = small.generate(prompts[0], logprobs=0, **options)
    ids = byte_model.tokenize(prompts[0])
    logits = byte_model.logits(ids + expected[0])[len(ids) - 1 : -1]
    wanted = [row[token] - np.logaddexp.reduce(row) for row, token in zip(logits, expected[0], strict=True)]
    assert [entry.logprob for entry in scored.logprobs] == pytest.approx(wanted, abs=1e-4)


def test_an_interrupt_at_any_line_of_a_rule_spoils_no_other_callers_text(byte_folder):
    """The interrupted caller drives the steps of two streams, whose rules and cached grammar it works on."""
    options = {"json_schema": {"type": "string", "pattern": "^[a-z]{6}$"}, "temperature": 1, "seed": 0}

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename in (rules.__file__, grammars.__file__) else None

        return trace

    with unstall.load(byte_folder, device="cpu", threads=1, draft="lookup") as model:
        expected = model.generate("a", **options).text
        for line in itertools.count():
            others = [model.stream("a", **options) for _ in range(2)]
            begun = [next(other).text for other in others]
            tracer = sys.gettrace()
            sys.settrace(interrupt_at(line))
            try:
                own = model.generate("a", **options)
            except KeyboardInterrupt:
                own = None
            finally:
                sys.settrace(tracer)
            for text, other in zip(begun, others, strict=True):
                try:
                    assert text + "".join(chunk.text for chunk in other) == expected
                except unstall.UnstallError as error:
                    assert "interrupted" in str(error)
            if own:
                break
    assert own.text == expected and line > 100


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"choices": "ab"}, "a list of one or more strings"),
        ({"choices": []}, "a list of one or more strings"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"choices": ["a" * 2**18, "b"]}, "262,144"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "valid Unicode"),
        ({"regex": "a?" * 9000}, "16,384"),
        ({"grammar": 'start: a\na: "x" b'}, 'at line 2: unknown name: "b"'),
        ({"grammar": 'root ::= "a"'}, "GBNF"),
        ({"grammar": "start: %json {"}, "valid JSON"),
        ({"grammar": "start: %json " + json.dumps({"required": list(map(str, range(2001)))})}, "2,001 properties"),
        ({"grammar": "start: " + '("a")' * 2000}, "2,001 definitions and brackets"),
        ({"choices": ["a"], "regex": "a"}, "Give one of them"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with regex"),
        ({"json_schema": int}, "a pydantic model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_by_name(byte_model, options, said):
    with pytest.raises(unstall.UnstallError, match=re.escape(said)) as caught:
        byte_model.stream("a", **options)
    assert caught.value.parameter == list(options)[-1]


@pytest.mark.parametrize("rule", ["r", "R"])
@pytest.mark.parametrize("depth", [0, 25])
def test_grammars_at_the_limit_fit_in_a_threads_stack(byte_model, rule, depth):
    links = (answers.MAX_GRAMMAR_PARTS - 2) // (depth + 1)
    chain = [f"{rule}{link}: " + '("a" ' * depth + f'"b" {rule}{link + 1}' + ")?" * depth for link in range(links)]
    grammar = "\n".join([f"start: {rule}0", *chain, f'{rule}{links}: "c"'])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(byte_model.generate, "a", grammar=grammar, max_new_tokens=2).result().token_ids
