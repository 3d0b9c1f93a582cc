"""`Model.embed`, on checkpoints that say nothing of embedding."""

import re

import numpy as np
import pytest

import unstall
from tests.server.harness import before_each_step, is_idle
from tests.support.checkpoints import VARIANTS, random_model, some_ids, tiny
from tests.support.embeddings import assert_same_vectors, oracle_states, unit
from tests.support.matrix import cases
from unstall.engine.sequence import Request
from unstall.engine.state.cache import Cache
from unstall.model import runtime_of

USUAL = ["qwen3", "gpt2", "opt-350m", "gemma4", "qwen3.5", "granite-moe"]


@pytest.mark.parametrize("variant", cases(USUAL, VARIANTS))
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_both_poolings_are_those_of_transformers_hidden_states(variant, backend):
    folder, theirs = tiny(variant)
    texts = [some_ids(24), some_ids(7)[::-1], [9]]
    states = [oracle_states(theirs, ids) for ids in texts]
    last, mean = np.array([each[-1] for each in states]), np.array([each.mean(0) for each in states])
    with unstall.load(folder, backend=backend, device="cpu", dtype="float32", threads=1) as model:
        assert_same_vectors(model.embed(texts, "last", False), last)
        assert_same_vectors(model.embed(texts, "mean", False), mean)
        assert_same_vectors(model.embed(texts), unit(last))
        assert_same_vectors(model.embed(texts, " Mean", dimensions=5), unit(mean[:, :5]))


@pytest.mark.filterwarnings("ignore:Some sequences must wait")
@pytest.mark.parametrize(("variant", "quantize"), [("llama", "int8"), ("mistral", None), ("qwen3.5", None)])
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_the_bits_do_not_depend_on_the_batch_the_chunks_the_cache_or_preemption(
    variant, quantize, pooling, tmp_path, monkeypatch
):
    random_model(variant, max_position_embeddings=1024).save_pretrained(tmp_path)
    ids = some_ids(600)
    texts = [ids[:70], ids, ids[:300] + ids[:9], [5], ids[100:133], ids[:70]]
    with unstall.load(tmp_path, device="cpu", quantize=quantize, threads=1, prefix_cache=False) as model:
        alone = np.concatenate([model.embed([text], pooling) for text in texts])
    preempted, preempt = [], Cache.preempt
    monkeypatch.setattr(Cache, "preempt", lambda cache, one: (preempted.append(one.stored), preempt(cache, one)))
    with unstall.load(tmp_path, device="cpu", quantize=quantize, threads=2, cache_tokens=672) as model:
        for _ in range(2):
            assert model.embed(texts, pooling).tobytes() == alone.tobytes()
        assert is_idle(model)

        # An older sequence is given more tokens in the middle of the text, and takes the text's pages.
        runtime, steps = runtime_of(model), []
        with runtime.submission(every_token=True) as submission:
            (older,) = submission.start([Request([7], 300, steered=True)])
            submission.next_draw(older)

            def interrupt(step):
                steps.append(step)
                if len(steps) == 1:
                    runtime.loop.scheduler.steer(older, ids[::-1][:250])

            with before_each_step(model, interrupt):
                reversed_text = model.embed([ids[::-1]], pooling)
        assert any(preempted)
    with unstall.load(tmp_path, device="cpu", quantize=quantize, threads=1) as model:
        assert reversed_text.tobytes() == model.embed([ids[::-1]], pooling).tobytes()


def test_texts_share_steps_no_head_runs_and_the_last_token_reuses_a_prefix(model):
    steps, shared = [], some_ids(128)[::-1]
    with before_each_step(model, steps.append):
        model.embed([[5 + index] * 10 for index in range(50)])
        assert [len(step.tokens) for step in steps] == [256, 244]
        model.embed([[*shared, 4]])
        model.embed([[*shared, 5, 6]])
    assert len(steps[-1].tokens) == 2
    assert not any(step.draws for step in steps)


def test_a_long_list_goes_in_a_few_steps_at_a_time(model):
    waiting, scheduler = [], runtime_of(model).loop.scheduler
    with before_each_step(model, lambda step: waiting.append(len(scheduler.sequences))):
        vectors = model.embed(([3 + index] * 64 for index in range(100)), "mean")
    assert len(np.unique(vectors, axis=0)) == 100 and max(waiting) <= 17


def test_text_is_its_ids_and_a_prompt_goes_before_it(model):
    expected = model.embed([model.tokenize("the llama ran")])
    assert np.array_equal(model.embed(["the llama ran"]), expected)
    assert np.array_equal(model.embed("the llama ran"), expected)
    assert np.array_equal(model.embed(np.array(["llama ran"]), prompt="the "), expected)
    assert np.array_equal(model.embed(np.array([model.tokenize("the llama ran")])), expected)
    assert model.embed([]).shape == (0, 48)


def test_a_bar_counts_the_texts(model, capsys):
    model.embed(["a", "b", "c"])
    assert not capsys.readouterr().err
    model.embed(["a", "b", "c"], progress=True)
    assert re.search(r"Embedding.*3/3.*tokens/s", capsys.readouterr().err)


def test_a_text_may_fill_the_context_or_be_cut_to_it(model, monkeypatch):
    text = "the llama ran " * 2000
    start = model.tokenize(text)[:256]
    codec, read = runtime_of(model).prompter.tokenizer.codec, []
    encode = codec.encode
    monkeypatch.setattr(codec, "encode", lambda part: (read.append(len(part)), encode(part))[1])
    cut = model.embed([text * 1000, start + start], truncate=True)
    assert np.array_equal(cut, model.embed([start, start]))
    assert sum(read) < 20_000


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (["a", ""], {}, "At index 1: The text is empty"),
        ([""], {"prompt": "query: "}, "The text is empty"),
        ([[]], {}, "The text is empty"),
        (
            ["a", "b", "llama " * 300],
            {},
            r"At index 2: The text has \d+ tokens.* up to 256\. Split it, or set truncate",
        ),
        (["llama " * 10**6], {}, "has more than"),
        ([[5] * 257], {}, "more than 256 tokens"),
        ([[5, 320]], {}, "holds token id 320"),
        ([None], {}, "must be a string or a list of token ids, not None"),
        ([5, 6], {}, "must be a string or a list of token ids, not 5"),
        ([[{"role": "user", "content": "a"}]], {}, "flat list of token ids"),
        (["\ud800"], {}, "lone surrogate"),
        (None, {}, "texts must be a list"),
        ({"a", "b"}, {}, "texts must be a list"),
        (["a"], {"pooling": "cls"}, "one of 'last', 'mean'"),
        (["a"], {"normalize": "no"}, "True or False"),
        (["a"], {"dimensions": 49}, "from 1 to 48"),
        (["a"], {"prompt_name": "query"}, "names no prompts"),
        (["a"], {"prompt_name": "query", "prompt": "b"}, "not both"),
        (["a"], {"prompt": "llama " * 300, "truncate": True}, "The prompt alone fills"),
        ([np.array(5)], {}, "must be a string or a list of token ids"),
        ([[5]], {"prompt": "a"}, "cannot go before token ids"),
    ],
)
def test_bad_input_is_refused_before_any_step(model, texts, options, words):
    with before_each_step(model, pytest.fail), pytest.raises(unstall.UnstallError, match=words) as refusal:
        model.embed(texts, **options)
    assert isinstance(refusal.value, ValueError)


def test_hidden_states_that_are_not_numbers_are_an_error(tmp_path):
    damaged = random_model("llama")
    damaged.model.norm.weight[3] = np.nan
    damaged.save_pretrained(tmp_path)
    with unstall.load(tmp_path, device="cpu", threads=1) as model:
        with pytest.raises(unstall.UnstallError, match="not numbers"):
            model.embed([[5], [6] * 200, [7] * 200])
        assert is_idle(model)
