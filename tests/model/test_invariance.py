"""On the native back end, nothing but the prompt, the options and the seed decides the tokens."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstall
from tests.engine.test_scheduler import EagerSpeculation
from tests.support.checkpoints import assert_same_logits, some_ids, tiny
from unstall.api import loading

PRECISIONS = [{"dtype": name} for name in ("float32", "bfloat16", "float16")] + [
    {"quantize": name} for name in ("int8", "int4")
]
ONE_THREAD = {"device": "cpu", "threads": 1}  # on a busy machine, PyTorch's threads wait for each other at every op
GREEDY = {"max_new_tokens": 40, "ignore_eos": True}
SAMPLED = {**GREEDY, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.1, "repetition_penalty": 1.05, "seed": 7}


def prompts(count):
    """They share beginnings that end before, at and after a page's end."""
    rng, shared = random.Random(0), some_ids(80)
    return [
        shared[: rng.choice([0, 31, 32, 33, 64])] + [rng.randrange(3, 9)] * rng.randint(1, 20) for _ in range(count)
    ]


@pytest.mark.parametrize("precision", PRECISIONS, ids=lambda precision: next(iter(precision.values())))
def test_sixteen_callers_get_their_own_bits_though_batched_cached_and_preempted(folder, precision):
    def run(model, index, prompt):
        completion = model.generate(prompt, logprobs=2, **(SAMPLED if index % 2 else GREEDY))
        return completion.token_ids, completion.logprobs, completion.timings.cached_tokens

    with unstall.load(folder, backend="native", threads=1, prefix_cache=False, draft=None, **precision) as plain:
        alone = [run(plain, *job) for job in enumerate(prompts(16))]
        logits = plain.logits(some_ids(100))
    for cache_tokens in (None, 256):
        crowded = unstall.load(folder, backend="native", threads=3, cache_tokens=cache_tokens, **precision)
        with crowded, ThreadPoolExecutor(16) as pool:
            together = list(pool.map(run, [crowded] * 16, range(16), prompts(16)))
            assert np.array_equal(crowded.logits(some_ids(100)), logits)
        assert [result[:2] for result in together] == [result[:2] for result in alone]
        assert sum(result[2] for result in together) > 0 == sum(result[2] for result in alone)


def test_a_turn_that_goes_on_from_inside_a_page_gets_the_bits_of_a_fresh_one(folder):
    def turns(**keywords):
        ids = some_ids(40)
        with unstall.load(folder, backend="native", threads=1, **keywords) as model:
            for _ in range(4):
                reply = model.generate(ids, max_new_tokens=5, ignore_eos=True, logprobs=2)
                yield reply.logprobs, reply.timings.cached_tokens
                ids = [*ids, *reply.token_ids, 7, 8]

    (cached, counts), (fresh, _) = (zip(*turns(prefix_cache=on), strict=True) for on in (True, False))
    assert cached == fresh and counts == (0, 44, 51, 58)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("options", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_drafts_never_change_the_tokens(folder, backend, options, monkeypatch):
    def one_drafter(model, growth, lookup):
        return EagerSpeculation(model, growth, None if model else lookup)

    monkeypatch.setattr(loading, "Speculation", one_drafter)
    results = {}
    for name, draft in {"none": None, "lookup": "lookup", "itself": folder, "other": tiny("gpt2").folder}.items():
        with unstall.load(folder, backend=backend, draft=draft, **ONE_THREAD) as model:
            results[name] = [model.generate(prompts(1)[0], **options), *model.generate_batch(prompts(3), **options)]
    for name, completions in results.items():
        assert [c.token_ids for c in completions] == [c.token_ids for c in results["none"]]
        assert any(c.timings.drafted_tokens for c in completions) == (name != "none")
    assert all(c.timings.accepted_tokens == c.timings.drafted_tokens > 20 for c in results["itself"])


@pytest.mark.parametrize("variant", ["falcon-alibi", "mpt", "gemma2"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_prompt_and_token_by_token_decoding_agree(variant, backend):
    with unstall.load(tiny(variant).folder, backend=backend, draft=None, **ONE_THREAD) as model:
        completion = model.generate([5], max_new_tokens=40, logprobs=0)
        logits = model.logits([5, *completion.token_ids[:-1]])
    assert logits.argmax(1).tolist() == completion.token_ids
    peaks = -np.log(np.exp(logits - logits.max(1, keepdims=True)).sum(1))
    assert_same_logits(np.array([entry.logprob for entry in completion.logprobs]), peaks)


def test_callers_share_the_torch_back_end_too(folder, model):
    with unstall.load(folder, backend="torch", cache_tokens=256, **ONE_THREAD) as shared, ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda prompt: shared.generate(prompt, **GREEDY).token_ids, prompts(6)))
    assert together == [model.generate(prompt, **GREEDY).token_ids for prompt in prompts(6)]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_reply_is_drafted_from_an_earlier_one_only_with_the_prefix_cache(folder, prefix_cache, monkeypatch):
    monkeypatch.setattr(loading, "Speculation", EagerSpeculation)
    with unstall.load(folder, backend="native", prefix_cache=prefix_cache, **ONE_THREAD) as model:
        options = {"max_new_tokens": 40, "temperature": 50, "top_k": 0, "seed": 1, "ignore_eos": True}
        first, second = (model.generate(some_ids(9), **options) for _ in range(2))
    assert first.token_ids == second.token_ids and first.timings.accepted_tokens < 5
    assert (second.timings.accepted_tokens > 25) == prefix_cache
