import asyncio
import gc
import itertools
import pickle
import threading
import weakref
from contextlib import suppress

import pytest

import unstall
from tests.server.tiny import write_tiny_model
from tests.support.checkpoints import copy_of, tiny
from tests.support.tokenizers import write_byte_level
from unstall.model import runtime_of


def refused(match):
    return pytest.raises(ValueError, match=match, check=lambda error: isinstance(error, unstall.UnstallError))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        ({"zzz": None}, "Unknown option 'zzz'"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"max_new_tokens": True}, "whole number"),
        ({"max_new_tokens": -(10**5000)}, "whole number"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens is larger"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "0.7"}, "temperature"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {320: 1}}, "id 320"),
        ({"logit_bias": {-1: 1}}, "id -1"),
        ({"logit_bias": {3: float("inf")}}, "logit_bias"),
        ({"logit_bias": [3]}, "logit_bias"),
        ({"stop": [""]}, "none of them empty"),
        ({"stop": ["x"] * 1000}, "up to 256"),
        ({"seed": "1"}, "seed"),
        ({"logprobs": 1000}, "logprobs"),
        ({"ignore_eos": "no"}, "True or False"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_before_a_stream_begins(model, options, message):
    with refused(message):
        model.stream("Hello", **options)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([5, 320], "id 320"),
        ([-1], "id -1"),
        ([1.5], "token ids"),
        ([[1, 2]], "flat list"),
        (["a", "b"], "generate_batch"),
        (b"Hello", "A prompt must be"),
        (None, "A prompt must be"),
        ({"role": "user", "content": "Hello"}, "A prompt must be"),
        ([3] * 300, "300 tokens.*context of 256"),
        ("x" * 100_000, "100000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_prompt_is_refused_and_the_model_stays_usable(model, prompt, message):
    with refused(message):
        model.generate(prompt)
    assert model.generate("Hello", max_new_tokens=1).token_ids


def test_extreme_values_that_make_sense_work(model):
    greedy = model.generate("Hello", max_new_tokens=5).token_ids
    for options in ({"temperature": 1e-30}, {"temperature": 1, "top_p": 0}, {"temperature": 1, "min_p": 1}):
        assert model.generate("Hello", max_new_tokens=5, **options).token_ids == greedy
    assert model.generate("Hello", max_new_tokens=1, logit_bias={greedy[0]: -(10**400)}).token_ids != greedy[:1]
    assert model.generate([3] * 250, max_new_tokens=10**30, top_k=10**30, temperature=1).token_ids
    assert model.generate_batch([]) == []


def test_banning_every_token_is_an_error_not_a_guess(model):
    with pytest.raises(unstall.UnstallError, match="No token could be drawn"):
        model.generate("Hello", logit_bias=dict.fromkeys(range(320), float("-inf")))


def test_generation_ends_at_the_context_and_never_fails_midway(folder):
    with unstall.load(folder, context=32, device="cpu") as model:
        for length in (30, 31):
            completion = model.generate([5] * length, max_new_tokens=8, ignore_eos=True)
            assert (len(completion.token_ids), completion.finish_reason) == (32 - length, "length")
        with refused("32 tokens.*context of 32 tokens.*context of up to 256"):
            model.generate([5] * 32)
        assert model.logits([5] * 32).shape == (32, 320)


@pytest.mark.timeout(60)
def test_what_can_never_fit_the_cache_is_refused_and_what_fits_in_turn_finishes(folder, model):
    prompts = [[first] * 20 for first in range(4, 8)]
    options = {"max_new_tokens": 40, "ignore_eos": True}
    with unstall.load(folder, cache_tokens=64, device="cpu") as small:
        with refused("100 tokens.*64 tokens.*cache_tokens"):
            small.generate([5] * 100)
        together = small.generate_batch(prompts, **options)
    assert [c.token_ids for c in together] == [model.generate(prompt, **options).token_ids for prompt in prompts]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quantise": "int4"}, "Did you mean 'quantize'"),
        ({"quantize": "int3"}, "'int8', 'int4'"),
        ({"dtype": "float64"}, "dtype"),
        ({"backend": "native", "device": "cuda"}, "runs on the CPU"),
        ({"device": "tpu"}, "device"),
        ({"threads": 0}, "threads"),
        ({"threads": 10**6}, "threads"),
        ({"context": 257}, "positions for 256"),
        ({"cache_tokens": -1}, "cache_tokens"),
        ({"prefix_cache": "no"}, "True or False"),
        ({"draft": 3}, "draft"),
    ],
)
def test_a_bad_keyword_is_refused(folder, keywords, message):
    with refused(message):
        unstall.load(folder, **keywords)


def test_keywords_are_read_as_people_type_them(folder):
    with unstall.load(
        str(folder), quantize=" INT8", dtype="BF16", device="CPU", backend="Native", draft="None"
    ) as model:
        assert {part.encoding for part in model.placement.parts} == {"int8"}


def test_a_draft_with_another_vocabulary_is_refused(folder, tmp_path):
    with refused("another vocabulary"):
        unstall.load(folder, draft=write_byte_level(copy_of("llama", tmp_path)))


def test_a_checkpoint_with_no_tokenizer_takes_ids_only():
    with unstall.load(tiny("gpt2").folder, device="cpu") as model:
        completion = model.generate([4, 5], max_new_tokens=3)
        assert (completion.text, len(completion.token_ids)) == ("", 3)
        for use in (lambda: model.generate("Hi"), lambda: model.generate([4], stop="x"), lambda: model.detokenize([4])):
            with refused("no tokenizer"):
                use()


def test_a_closed_model_says_so_and_none_can_be_pickled(folder):
    with unstall.load(folder, device="cpu") as model, refused("cannot be pickled"):
        pickle.dumps(model)
    for use in (lambda: model.generate("Hello"), lambda: model.stream("Hello"), lambda: model.logits([4])):
        with pytest.raises(unstall.UnstallError, match="closed"):
            use()


def test_a_refusal_names_the_prompt_of_a_batch_or_the_key_that_is_at_fault(model):
    with pytest.raises(unstall.UnstallError, match=r"At index 2 of the batch: .* token id -1"):
        model.generate_batch([[5], [6], [-1]])
    with pytest.raises(unstall.UnstallError, match="logit_bias key must be a token id from 0 to 319, not 'cat'"):
        model.generate([5], logit_bias={"cat": 1})


@pytest.mark.parametrize("prompt", [{5, 6}, bytearray(b"ab"), [10**5000]], ids=["set", "bytearray", "huge"])
def test_what_only_looks_like_a_list_of_ids_is_refused(model, prompt):
    with pytest.raises(unstall.UnstallError, match="The prompt"):
        model.generate(prompt)


def test_none_means_auto_and_a_size_beyond_every_float_is_refused(folder):
    with pytest.raises(unstall.UnstallError, match="cache_tokens must be"):
        unstall.load(folder, device=None, backend=None, cache_tokens=10**400)


def test_a_model_that_is_dropped_after_an_error_closes_without_the_cycle_collector(folder):
    model = unstall.load(folder, device="cpu")
    alive = weakref.ref(model)
    gc.disable()
    try:
        with suppress(unstall.UnstallError):
            model.generate([5], logit_bias=dict.fromkeys(range(320), float("-inf")))
            pytest.fail("every token is banned")
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: "a b " * 2_000_000,
        lambda: [{"role": "user", "content": "a b " * 2_000_000}],
        lambda: [{"role": "user", "content": [{"type": "text", "text": "a b " * 200_000}]}],
        lambda: [{"role": "user", "content": ""}] * 250_000,
        lambda: range(10**12),
        lambda: itertools.repeat(5),
    ],
    ids=["text", "message", "parts", "messages", "ids", "endless"],
)
def test_what_cannot_fit_is_refused_with_little_of_it_tokenized(model, prompt, monkeypatch):
    codec, lengths = runtime_of(model).prompter.tokenizer.codec, []
    encode = codec.encode
    monkeypatch.setattr(codec, "encode", lambda text: lengths.append(len(text)) or encode(text))
    for generate in (model.generate, lambda given: asyncio.run(model.agenerate(given))):
        with refused("context of 256") as caught:
            generate(prompt())
        assert (caught.value.parameter, caught.value.code) == ("prompt", "context_length_exceeded")
    assert sum(lengths) < 100_000


def test_no_caller_waits_while_anothers_prompt_is_tokenized(model, monkeypatch):
    codec, begun, may_end = runtime_of(model).prompter.tokenizer.codec, threading.Event(), threading.Event()
    encode = codec.encode

    def slow(text):
        if "slow" in text:
            begun.set()
            assert may_end.wait(20)
        return encode(text)

    async def both():
        held = asyncio.create_task(model.agenerate("slow", max_new_tokens=1))
        await asyncio.to_thread(begun.wait, 20)
        replies = [await model.agenerate("Hello", max_new_tokens=1), model.generate("Hello", max_new_tokens=1)]
        assert not held.done()
        may_end.set()
        return [*replies, await held]

    monkeypatch.setattr(codec, "encode", slow)
    assert [len(reply.token_ids) for reply in asyncio.run(both())] == [1, 1, 1]


def test_a_long_text_or_chat_that_fits_is_not_refused(tmp_path):
    folder = write_tiny_model(tmp_path, context=20_000)
    last_only = "{{ messages[-1].content }}"
    with unstall.load(folder, device="cpu", chat_template=last_only) as model:
        fitting = " llama" * 19_999
        assert len(model.tokenize(fitting)) == 19_999
        model.stream(fitting).close()
        model.stream([{"role": "user", "content": "a" * 200}] * 25_000).close()
        with refused("20000 tokens, which leaves no room"):
            model.stream(fitting + " llama")


def test_an_error_says_which_parameter_is_at_fault(model):
    for options in ({"top_p": 2}, {"logit_bias": {"cat": 1}}, {"zzz": 1}, {"max_new_tokens": 1, "min_new_tokens": 2}):
        with pytest.raises(unstall.UnstallError) as caught:
            model.generate("Hello", **options)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.parameter, copy.code) == (list(options)[-1], "unknown_parameter" if "zzz" in options else None)
