"""The real `openai` client, and its types, against the library's own answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.harness import CHAT, HELLO, TEXT, scripted
from tests.server.tiny import END, ROWS
from tests.support.reference import log_softmax

# The package marks /v1/completions as deprecated.
pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
both_ways = pytest.mark.parametrize("stream", [False, True])


def chat(client, stream, messages=HELLO, **fields):
    """Streams are put together by the client's own code."""
    if not stream:
        return client.chat.completions.create(model="any", messages=messages, **fields)
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="any", messages=messages, stream_options=usage, **fields) as events:
        events.until_done()
        return events.current_completion_snapshot


def complete(client, stream, prompt, **fields):
    """Each choice's text, reason and log-probabilities."""
    reply = client.completions.create(model="any", prompt=prompt, stream=stream, **fields)
    choices = {}
    for choice in (choice for part in (reply if stream else [reply]) for choice in part.choices):
        whole = choices.setdefault(choice.index, {"text": ""})
        assert not whole.get("reason")
        whole.update(text=whole["text"] + choice.text, reason=choice.finish_reason)
        for name, values in choice.logprobs or ():
            whole[name] = whole.get(name, []) + values
    return [choices[index] for index in range(len(choices))]


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.2, "top_p": 0.8, "seed": 0},
        {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {"70": 5}},
        {"temperature": 1, "seed": 3, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3, "ignore_eos": True},
        {"chat_template_kwargs": {"opening": "tea:", "self": 1}},
    ],
)
def test_a_chat_gets_the_librarys_answer(model, client, stream, options):
    wanted = model.generate(HELLO, max_new_tokens=20, **options)
    reply = chat(client, stream, max_completion_tokens=20, extra_body=options)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
    assert (choice.finish_reason, reply.model) == (wanted.finish_reason, "org/tiny")
    counts = wanted.timings.prompt_tokens, len(wanted.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


@both_ways
def test_several_prompts_and_choices_come_in_order(model, client, stream):
    prompts = ["the llama", "a hill"]
    for given in (prompts, [model.tokenize(prompt) for prompt in prompts]):
        texts = [choice["text"] for choice in complete(client, stream, given, n=3, temperature=1, seed=7)]
        assert len(set(texts)) == 6
        assert texts[::3] == [model.generate(p, max_new_tokens=16, temperature=1, seed=7).text for p in prompts]


def test_choices_share_one_prompt_in_the_usage(model, client):
    reply = chat(client, False, n=4, max_tokens=5, extra_body={"ignore_eos": True})
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(model.tokenize(HELLO)), 20)


def test_unseeded_requests_differ(client):
    assert len({chat(client, False, temperature=1, max_tokens=16).choices[0].message.content for _ in range(3)}) > 1


@both_ways
def test_the_next_turn_reports_its_cached_tokens(client, stream):
    opening = [{"role": "user", "content": f"{stream} " + "x" * 100}]
    first = chat(client, stream, opening, max_tokens=2).usage
    second = chat(client, stream, [*opening, {"role": "assistant", "content": "no"}, *HELLO], max_tokens=2).usage
    assert first.prompt_tokens_details.cached_tokens == 0
    assert first.prompt_tokens - 32 <= second.prompt_tokens_details.cached_tokens <= first.prompt_tokens


def test_parts_and_the_developer_role_are_plain_messages(model, client):
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "llama"}]
    earlier = chat(client, False, max_tokens=1).choices[0].message.model_dump()
    given = [{"role": "developer", "content": "tea"}, earlier, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "tea"}, earlier, {"role": "user", "content": "the\nllama"}]
    wanted = model.generate(plain, max_new_tokens=12).text
    assert chat(client, False, given, max_tokens=12).choices[0].message.content == wanted


@both_ways
@pytest.mark.parametrize(
    ("pieces", "stop", "text", "reason"),
    [
        (["aE", "N", "Db"], "END", "a", "stop"),
        (["aE", "N", "x"], "END", "aENx", "length"),
        (["aE"], ["END"], "aE", "length"),
        (["a", "</s>", "b"], None, "a", "stop"),
        (["a", "<s>", "b"], "<s>", "a", "stop"),
        (["🦙", "\n\ndata: \u2028"], None, "🦙\n\ndata: \u2028", "length"),
    ],
)
def test_scripted_text_ends_where_it_should(model, client, stream, pieces, stop, text, reason):
    tokens = [token for piece in pieces for token in model.tokenize(piece)]
    with scripted(model, tokens):
        (choice,) = chat(client, stream, max_tokens=len(tokens), stop=stop).choices
        assert (choice.message.content, choice.finish_reason) == (text, reason)
        assert complete(client, stream, "go", max_tokens=len(tokens), stop=stop) == [{"text": text, "reason": reason}]


@both_ways
def test_chat_logprobs_spell_the_text(model, client, stream):
    tokens = [*model.tokenize("é tea"), ROWS - 1, END]
    with scripted(model, tokens):
        (choice,) = chat(client, stream, logprobs=True, top_logprobs=3).choices
    rows = log_softmax(model.logits(model.tokenize(HELLO) + tokens))[-len(tokens) - 1 : -2]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == "é tea"
    assert entries[0].token == r"bytes:\xc3"
    for entry, row, token in zip(entries, rows, tokens[:-1], strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)


@both_ways
@pytest.mark.parametrize("new", ["", " saw tea"])
def test_echo_scores_the_prompt_even_when_it_is_cached(model, client, stream, new):
    prompt = "<s>the llama ran " + "xyz" * 50  # longer than one step can score
    ids, script = model.tokenize(prompt), model.tokenize(new or "a")
    all_ids = ids + script * bool(new)
    rows = log_softmax(model.logits(all_ids))[:-1]
    with scripted(model, script):
        choices = complete(client, stream, prompt, echo=True, logprobs=2, n=2, max_tokens=len(all_ids) - len(ids))
    for choice in choices:
        assert choice["text"] == "".join(choice["tokens"]) == prompt + new
        assert choice["text_offset"] == [len("".join(choice["tokens"][:index])) for index in range(len(all_ids))]
        assert choice["token_logprobs"][0] is choice["top_logprobs"][0] is None
        assert choice["token_logprobs"][1:] == pytest.approx(rows[np.arange(len(rows)), all_ids[1:]], abs=1e-4)
        assert [max(top.values()) for top in choice["top_logprobs"][1:]] == pytest.approx(rows.max(1), abs=1e-4)
        assert all(token in top for token, top in zip(choice["tokens"][1:], choice["top_logprobs"][1:], strict=True))


@both_ways
def test_echo_of_token_ids_is_their_text(model, client, stream):
    (choice,) = complete(client, stream, model.tokenize("a hill"), echo=True)
    assert choice["text"] == "a hill" + model.generate("a hill", max_new_tokens=16).text


def test_the_client_parses_a_structured_reply(client):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=6)
        legs: int = pydantic.Field(ge=0, le=8)

    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=Pet, n=3, temperature=1, seed=1)
    assert len({choice.message.parsed.name for choice in reply.choices}) == 3


@both_ways
def test_json_object_gives_an_object(model, client, stream):
    closing = {str(model.tokenize(character)[0]): 12 for character in '}"'}
    (choice,) = chat(client, stream, response_format={"type": "json_object"}, logit_bias=closing).choices
    assert isinstance(json.loads(choice.message.content), dict)


def test_replies_validate_strictly_as_openais_types(server):
    fields = {"n": 2, "max_tokens": 6, "temperature": 1}
    for more in ({}, {"logprobs": True, "top_logprobs": 2}):
        ChatCompletion.model_validate(server.ask(CHAT, {"messages": HELLO, **fields, **more})[1], strict=True)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        events = server.ask(CHAT, {"messages": HELLO, **fields, **more, **streaming})[1]
        *chunks, last = (ChatCompletionChunk.model_validate(event, strict=True) for event in events)
        assert last.usage and not last.choices
        assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    Completion.model_validate(server.ask(TEXT, {"prompt": "a", "logprobs": 1, **fields})[1], strict=True)
    for event in server.ask(TEXT, {"prompt": "a", "stream": True, **fields})[1]:
        # The package has no type for these events, and OpenAI's own have no reason until the last.
        event["choices"][0]["finish_reason"] = event["choices"][0]["finish_reason"] or "stop"
        assert Completion.model_validate(event, strict=True).usage is None
    Model.model_validate(server.ask("/v1/models")[1]["data"][0], strict=True)


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.models.retrieve("other")


def test_sixteen_clients_each_get_their_own_answer(model, client):
    prompts = [f"{number} the llama" for number in range(16)]
    alone = [model.generate(prompt, max_new_tokens=40, temperature=1, seed=2).text for prompt in prompts]

    def ask(number):
        return complete(client, number % 2 == 0, prompts[number], max_tokens=40, temperature=1, seed=2)[0]["text"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == alone


def test_metrics_count_what_was_served(server):
    names = "prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"
    names += tuple(f'requests_total{{route="{TEXT}",status="{status}"}}' for status in (200, 400))
    before = np.array([server.metric(name) for name in names])
    server.ask(TEXT, {"prompt": [5, 6, 7], "n": 2, "max_tokens": 4, "ignore_eos": True})
    server.ask(TEXT, {})
    assert ([server.metric(name) for name in names] - before).tolist() == [3, 8, 2, 1, 1]
