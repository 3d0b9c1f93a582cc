"""`json_schema` in the library."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import unstall
from tests.server.tiny import END, write_tiny_model
from unstall.api import grammars
from unstall.model import runtime_of
from unstall.text import json_schema as schema

pytestmark = pytest.mark.timeout(120)

PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": [1, "two", None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
PETS = {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 3, "maxItems": 4, "$defs": {"pet": PET}}


def assert_pets(completion):
    pets = json.loads(completion.text)
    assert (completion.finish_reason, completion.token_ids[-1]) == ("stop", END)
    assert 3 <= len(pets) <= 4
    for pet in pets:
        assert list(pet) == ["name", "size"] and len(pet["name"]) <= 8 and pet["size"] in (1, "two", None)


def nested(depth, inner, key="items"):
    return inner if depth == 0 else {key: nested(depth - 1, inner, key)}


def chain(links, depth):
    steps = {str(link): nested(depth, {"$ref": f"#/d/{link + 1}"}, "additionalProperties") for link in range(links)}
    return {"$ref": "#/d/0", "d": {**steps, str(links): {}}}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_text_fits_and_is_the_same_with_any_drafts(load, folder, backend, request):
    if backend == "torch":
        import torch

        # On a busy machine, a second thread makes each tiny op wait for a core.
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
    compact = {**PETS, "maxItems": 3, "x-guidance": {"whitespace_flexible": False}}
    prompts = ['[{"name":"tea","size":1},{"name":"tea","size":null}]</s>', "a"]
    results = {}
    for draft in (None, "lookup", folder)[: 3 if backend == "native" else 2]:
        with load(backend=backend, draft=draft, context=256, cache_tokens=512) as model:
            results[draft] = model.generate_batch(prompts, json_schema=compact, temperature=1, seed=5)
    for completion in results[None]:
        assert_pets(completion)
    assert len({str([completion.token_ids for completion in batch]) for batch in results.values()}) == 1
    timings = [completion.timings for batch in results.values() for completion in batch]
    assert sum(each.drafted_tokens for each in timings) > sum(each.accepted_tokens for each in timings) > 0


def test_a_mask_is_the_same_after_drafts_are_taken_back(model):
    prompter = runtime_of(model).prompter
    options = prompter.options({"json_schema": PETS})
    straight, wandering = (prompter.prepare([5], options)[0].request.rule for _ in range(2))
    tokens = [5, *model.generate([5], json_schema=PETS, temperature=1, seed=0).token_ids]
    for length in range(1, len(tokens)):
        wanted = straight.mask(tokens[:length], [])
        last_allowed = max(token for token in range(32 * len(wanted)) if wanted[token // 32] >> token % 32 & 1)
        wandering.mask(tokens[:length], tokens[length : length + 4])
        wandering.mask(tokens[:length], [last_allowed])
        assert (wandering.mask(tokens[:length], []) == wanted).all()
        wandering.mask(tokens[:length], tokens[length : length + 2])  # drafts that will hold


def test_text_and_dict_agree_and_threads_do_not_mix(model):
    forms = [PETS, json.dumps(PETS), "\ufeff" + json.dumps(PETS, indent=2).replace("\n", "\r\n")] * 2
    with ThreadPoolExecutor(6) as pool:
        completions = list(pool.map(lambda form: model.generate("a", json_schema=form), forms))
    assert_pets(completions[0])
    assert len({completion.text for completion in completions}) == 1


def test_the_end_token_and_special_tokens_cannot_cut_the_json_short(model):
    assert_pets(model.generate("a", json_schema=PETS, logit_bias={END: 100, 0: 100, 319: 100}))


def test_white_space_cannot_go_on_for_ever(model):
    bias = {model.tokenize(space)[0]: 100 for space in " \n\t"}
    assert model.generate("a", json_schema={"const": [1]}, logit_bias=bias).finish_reason == "stop"


def test_the_length_limit_still_holds(model):
    assert model.generate("a", json_schema=PETS, max_new_tokens=3).finish_reason == "length"


def test_the_checkpoints_minimum_length_gives_way(tmp_path):
    (write_tiny_model(tmp_path) / "generation_config.json").write_text('{"min_new_tokens": 50}')
    with unstall.load(tmp_path, device="cpu", threads=1) as model:
        assert model.generate("a", json_schema={"const": 7}).text == "7"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"json_schema": 5}, "a dict or JSON text"),
        ({"json_schema": "{'type': 'object'}"}, "not valid JSON"),
        ({"json_schema": "[]"}, "a JSON object"),
        ({"json_schema": {"enum": {1, 2}}}, "only what JSON can"),
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "no text can go on"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": nested(64, {})}, "64 levels"),
        ({"json_schema": {"title": "a" * 2**18}}, "262,144"),
        ({"json_schema": chain(3000, 1)}, "$refs"),
        ({"json_schema": {"required": list(map(str, range(2001)))}}, "2,001 properties"),
        ({"json_schema": {"patternProperties": dict.fromkeys(map(str, range(65)), True)}}, "65 patternProperties"),
        ({"json_schema": PET, "ignore_eos": True}, "ignore_eos cannot"),
        ({"json_schema": PET, "min_new_tokens": 5}, "min_new_tokens cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_before_generating(model, options, said):
    with pytest.raises(unstall.UnstallError, match=re.escape(said)) as caught:
        model.stream("a", **options)
    assert isinstance(caught.value, ValueError)


def test_schemas_at_the_limits_fit_in_a_threads_stack(model):
    longest = [
        nested(63, {}),
        chain(schema.MAX_REFERENCE_DEPTH // 63, 60),
        chain(schema.MAX_REFERENCE_DEPTH // 4 - 1, 1),
    ]
    longest.append({"required": list(map(str, range(schema.MAX_PROPERTIES)))})
    with ThreadPoolExecutor(1) as pool:
        assert all(pool.map(lambda each: model.generate("a", json_schema=each, max_new_tokens=2).token_ids, longest))


def test_the_vocabulary_is_indexed_once(load, monkeypatch):
    tables, make = [], grammars._TokenTable
    monkeypatch.setattr(grammars, "_TokenTable", lambda *arguments: tables.append(1) or make(*arguments))
    with load() as model, ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda number: model.generate("a", json_schema={"const": number}).text, range(8))
        assert (list(texts), len(tables)) == (list("01234567"), 1)
