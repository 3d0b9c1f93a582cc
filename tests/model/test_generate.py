import asyncio
import itertools
import json
import shutil

import numpy as np
import pytest

import unstall
from tests.support.reference import log_softmax
from unstall.model import runtime_of

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def script(model, monkeypatch):
    """Makes the model draw these tokens in turn, for ever."""

    def use(*tokens):
        loop = runtime_of(model).loop
        commit, turns = loop.scheduler.commit, itertools.cycle(tokens)
        monkeypatch.setattr(loop, "speculation", None)
        monkeypatch.setattr(
            loop.scheduler, "commit", lambda plan, drawn: commit(plan, [d._replace(token=next(turns)) for d in drawn])
        )

    return use


def byte_tokens(text):
    return [3 + byte for byte in text.encode()]


def test_greedy_tokens_are_the_largest_logits_and_logprobs_are_the_models_own(model):
    prompt = model.tokenize("Hello big world")
    completion = model.generate(prompt, max_new_tokens=12, ignore_eos=True, logprobs=3)
    rows = log_softmax(model.logits(prompt + completion.token_ids)[len(prompt) - 1 : -1])
    assert completion.token_ids == rows.argmax(1).tolist()
    assert (completion.finish_reason, completion.timings.new_tokens) == ("length", 12)
    for row, entry in zip(rows, completion.logprobs, strict=True):
        assert list(entry.top) == np.argsort(-row)[:3].tolist()
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-4)


def test_every_way_to_generate_gives_the_same_completion(model):
    options = {"max_new_tokens": 20, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 0}
    whole = model.generate(CHAT, **options)

    async def both():
        return await model.agenerate(CHAT, **options), [chunk async for chunk in model.astream(CHAT, **options)]

    awaited, awaited_chunks = asyncio.run(both())
    batch = model.generate_batch(["Once upon a time", CHAT, model.tokenize(CHAT)], **options)
    assert all((other.text, other.token_ids) == (whole.text, whole.token_ids) for other in (awaited, *batch[1:]))
    for chunks in (list(model.stream(CHAT, **options)), awaited_chunks):
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
        assert [bool(chunk.finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        assert chunks[-1].timings.new_tokens == len(whole.token_ids)


def test_seeds_differ_and_so_do_unseeded_calls(model):
    def sample(seed):
        return tuple(model.generate("Hello", max_new_tokens=32, temperature=1, ignore_eos=True, seed=seed).token_ids)

    assert len({sample(seed) for seed in (0, 0, 42, 42, -1, 2**70 + 5, None, None)}) == 6


def test_a_character_split_across_tokens_comes_whole_or_not_at_all(model, script):
    script(*byte_tokens("🦙"))
    assert [chunk.text for chunk in model.stream("Hello", max_new_tokens=4)] == ["", "", "", "🦙"]
    assert model.generate("Hello", max_new_tokens=6).text == "🦙"


def test_the_first_space_of_a_completion_is_kept(model, script):
    ids = model.tokenize("Hello big world")[len(model.tokenize("Hello")) :]
    script(*ids)
    assert model.generate("Hello", max_new_tokens=len(ids)).text == " big world"


@pytest.mark.parametrize(
    ("drawn", "text", "reason", "tokens"),
    [("aENDb", "a", "stop", 4), ("aENx", "aENx", "length", 4), ("aE", "aE", "length", 2)],
)
def test_a_stop_string_across_tokens(model, script, drawn, text, reason, tokens):
    script(*byte_tokens(drawn))
    chunks = list(model.stream("Hello", stop="END", max_new_tokens=len(drawn)))
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason, len(chunks)) == (text, reason, tokens)


def test_an_end_token_or_its_text_stops_and_is_not_shown(model, script):
    script(*byte_tokens("a"), 2)
    for options in ({}, {"ignore_eos": True, "stop": ["</s>"]}):
        completion = model.generate("Hello", **options)
        assert (completion.text, completion.token_ids[1:], completion.finish_reason) == ("a", [2], "stop")


def test_a_row_that_the_tokenizer_lacks_decodes_to_nothing(model):
    completion = model.generate("Hello", max_new_tokens=2, logit_bias={"319": 100})
    assert (completion.text, completion.token_ids) == ("", [319, 319])


def test_min_new_tokens_holds_the_end_token_back(model):
    assert model.generate("Hello", logit_bias={2: 100}).token_ids == [2]
    assert model.generate("Hello", logit_bias={2: 100}, min_new_tokens=5).token_ids.index(2) == 5


def test_a_large_presence_penalty_forbids_repeats_but_not_the_prompts_tokens(model):
    tokens = model.generate(
        [7, 8], max_new_tokens=40, presence_penalty=100, logit_bias={7: 50}, ignore_eos=True
    ).token_ids
    assert tokens[0] == 7
    assert len(set(tokens)) == 40


def test_a_chat_and_a_text_each_start_with_one_bos_and_ids_are_left_alone(model):
    assert model.tokenize(CHAT).count(1) == model.tokenize("Hello").count(1) == 1
    assert model.tokenize(np.array([5, 6])) == [5, 6]
    assert model.detokenize(model.tokenize("Hello big world")) == "Hello big world"


def test_unset_options_follow_the_checkpoint(folder, tmp_path, model):
    settings = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 5}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for do_sample, explicit in ((True, settings), (False, {"max_new_tokens": 9})):
        (tmp_path / "generation_config.json").write_text(json.dumps({**settings, "do_sample": do_sample}))
        with unstall.load(tmp_path, device="cpu") as loaded:
            assert loaded.generate("Hello", seed=1).token_ids == model.generate("Hello", seed=1, **explicit).token_ids


def test_a_filter_without_a_temperature_is_pointed_out(model):
    with pytest.warns(unstall.UnstallWarning, match="top_p will do nothing"):
        model.generate("Hello", top_p=0.5, max_new_tokens=1)


def test_closing_a_stream_frees_its_pages(model):
    cache = runtime_of(model).loop.scheduler.cache
    stream = model.stream("Hello", ignore_eos=True)
    next(stream)
    assert cache.held_tokens > 0
    stream.close()
    assert cache.held_tokens == 0


def test_a_stream_keeps_its_model_open(folder):
    stream = unstall.load(folder, device="cpu").stream("Hello", max_new_tokens=3, ignore_eos=True)
    assert len(list(stream)) == 3
