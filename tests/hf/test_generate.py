"""`generate`: precedence, padding, callbacks, threads, drafts, and what it refuses."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import GenerationConfig

from tests.hf.pairs import (
    BACKENDS,
    TRANSFORMERS,
    assert_idle,
    assert_same_output,
    load,
    loop_of,
    padded,
    pair,
    record_steps,
)
from tests.support.checkpoints import random_model, some_ids
from tests.support.tokenizers import byte_level
from unstall import UnstallError, UnstallWarning
from unstall.hf import accelerate

IDS = torch.tensor([[5, 9, 4, 30]])
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level())


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def test_keywords_win_over_the_passed_config_and_that_over_the_models(monkeypatch):
    model, oracle = pair()
    second = oracle.generate(IDS, max_new_tokens=2)[0, -1].item()
    for one in (model, oracle):
        own = GenerationConfig(max_new_tokens=7, repetition_penalty=3.0, eos_token_id=second)
        monkeypatch.setattr(one, "generation_config", own)
    passed = GenerationConfig(max_new_tokens=5, min_new_tokens=5)
    before = copy.deepcopy(passed)
    lengths = set()
    for call in (
        {},
        {"eos_token_id": None},
        {"generation_config": passed},
        {"generation_config": passed, "max_new_tokens": 4, "repetition_penalty": None},
    ):
        ours = model.generate(IDS, **call, **WITH_SCORES)
        assert_same_output(ours, oracle.generate(IDS, **call, **WITH_SCORES))
        lengths.add(len(ours.scores))
    assert len(lengths) == 4 and passed == before


def test_with_no_length_there_are_twenty_new_tokens_and_with_no_input_a_bos():
    model, oracle = pair()
    with pytest.warns(UserWarning, match="max_new_tokens"):
        assert model.generate(bos_token_id=1).tolist() == oracle.generate(bos_token_id=1).tolist()


def test_sampling_options_without_do_sample_get_a_warning():
    model, _ = pair()
    with pytest.warns(UnstallWarning, match="do_sample=True.*temperature and top_p"):
        sampled = model.generate(IDS, GenerationConfig(temperature=0.6), top_p=0.5, max_new_tokens=5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnstallWarning)
        switched_off = GenerationConfig(do_sample=True, temperature=0.6)
        assert sampled.equal(model.generate(IDS, switched_off, do_sample=False, max_new_tokens=5))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", ["llama", "mpt", "starcoder"])
def test_padding_never_changes_a_row(variant, backend):
    model, _ = pair(variant, backend)
    prompts = [[7], [8, 2, 9], some_ids(17)]  # 2 pads, ends a text, and is inside one prompt
    call = {"max_new_tokens": 6, "min_new_tokens": 6, "eos_token_id": 2, "repetition_penalty": 1.3}
    alone = [model.generate(torch.tensor([ids]), **call)[0, -6:].tolist() for ids in prompts]
    assert model.generate(**padded(prompts, 2), **call)[:, -6:].tolist() == alone
    flipped = {name: values.flip(1) for name, values in padded([ids[::-1] for ids in prompts], 2).items()}
    with pytest.warns(UnstallWarning, match="padded on the right"):
        assert model.generate(**flipped, **call)[:, -6:].tolist() == alone
    half = load(variant, backend=backend, dtype=torch.float16)
    logits = half.generate(**padded(prompts, 2), **call, return_dict_in_generate=True, output_logits=True).logits
    assert torch.stack(logits).isfinite().all()


@pytest.mark.filterwarnings("ignore:Because of")
@pytest.mark.parametrize("extra", [{}, {"logits_processor": [lambda ids, scores: scores]}, {"num_beams": 2}])
def test_manual_seed_makes_sampling_repeatable(extra):
    model, _ = pair()

    def sample(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return model.generate(IDS.repeat(2, 1), do_sample=True, max_new_tokens=32, **extra).tolist()

    first = sample(0)
    assert first[0] != first[1]
    assert sample() != first and sample(42) != first and sample(0) == first


def test_ordinary_options_stay_in_the_engine(monkeypatch):
    model, _ = pair()
    steps = record_steps(model, monkeypatch)
    options = {"do_sample": True, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "repetition_penalty": 1.1}
    options |= {"no_repeat_ngram_size": 2, "bad_words_ids": [[3], [4, 5]], "min_new_tokens": 3, "eos_token_id": 2}
    options |= {"renormalize_logits": True, "streamer": Recorder(), "stopping_criteria": [lambda ids, scores: False]}
    model.generate(IDS, max_new_tokens=8, **options)
    assert steps and not any(draw.keep_logits or draw.keep_scores for step in steps for draw in step.draws)
    with pytest.warns(UnstallWarning, match="Because of eta_cutoff"):
        model.generate(IDS, max_new_tokens=2, do_sample=True, eta_cutoff=0.01)


@pytest.mark.parametrize("many", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}])
def test_beams_and_return_sequences_compute_their_common_past_once(many, monkeypatch):
    model = load(prefix_cache=False, draft=None)
    steps = record_steps(model, monkeypatch)
    model.generate(torch.tensor([some_ids(100)]), max_new_tokens=10, **many)
    assert sum(len(step.tokens) for step in steps) <= 100 + 4 * 10


def test_beams_survive_a_cache_too_small_for_them_all():
    model, oracle = load(cache_tokens=64), pair()[1]
    call = {**padded([some_ids(30), some_ids(9)[::-1]], 0), "num_beams": 4, "max_new_tokens": 8, **WITH_SCORES}
    assert_same_output(model.generate(**call), oracle.generate(**call))


def test_streamers_and_criteria_see_what_transformers_shows_them():
    """The prompt repeats, so that drafts bring several tokens in one step."""
    seen = []
    for one in pair():
        recorder = Recorder()

        def criterion(ids, scores, recorder=recorder):
            recorder.calls.append((ids.tolist(), len(scores), threading.get_ident()))
            return ids.shape[1] >= 40

        call = {"max_new_tokens": 40, "streamer": recorder, "stopping_criteria": [criterion], **WITH_SCORES}
        one.generate(IDS.repeat(2, 3), **call, sequence_bias=[[[9], 50.0]])
        if TRANSFORMERS < (5, 27):  # the streamer had each token before the criteria, not after
            recorder.calls.sort(key=lambda call: isinstance(call, tuple))
        seen.append(recorder.calls)
    assert seen[0] == seen[1] and len(seen[0]) == 2 + 2 * 28


def test_stop_strings_stay_in_the_output(tokenizer):
    model, oracle = pair()
    bias = {(token,): 9.0 for token in tokenizer.convert_tokens_to_ids(list("abcdefgh"))}
    call = {"inputs": IDS, "max_new_tokens": 8, "sequence_bias": bias, "repetition_penalty": 2.0}
    stop = tokenizer.decode(oracle.generate(**call)[0, 6:8])
    ours = model.generate(**call, stop_strings=[stop], tokenizer=tokenizer)
    assert ours.equal(oracle.generate(**call, stop_strings=[stop], tokenizer=tokenizer))
    assert ours.shape[1] < 12 and tokenizer.decode(ours[0]).endswith(stop)


@pytest.mark.filterwarnings("ignore:Because of")
def test_a_custom_processor_or_criterion_replaces_the_built_in_one_of_its_class():
    model, oracle = pair()
    call = {"inputs": IDS, "max_new_tokens": 3, "repetition_penalty": 5.0, **WITH_SCORES}
    call["logits_processor"] = [transformers.RepetitionPenaltyLogitsProcessor(0.5)]
    call["stopping_criteria"] = [transformers.MaxLengthCriteria(10)]
    assert_same_output(model.generate(**call), oracle.generate(**call))


def test_max_time_stops_a_call():
    assert pair()[0].generate(IDS, max_new_tokens=50, max_time=0.0).shape == (1, 5)


def fail_at_third_step(ids, scores):
    if ids.shape[1] == IDS.shape[1] + 3:
        raise KeyError("mine")
    return False if scores is None else scores


@pytest.mark.timeout(30)
@pytest.mark.filterwarnings("ignore:Because of")
@pytest.mark.parametrize(
    ("call", "error"),
    [
        ({"logits_processor": [fail_at_third_step]}, KeyError),
        ({"stopping_criteria": [fail_at_third_step]}, KeyError),
        ({"no_such_option": 1}, ValueError),
    ],
)
def test_an_error_ends_the_stream_and_frees_the_cache(call, error, tokenizer):
    model, _ = pair()
    streamer = transformers.TextIteratorStreamer(tokenizer)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.generate, IDS, max_new_tokens=10, streamer=streamer, **call)
        list(streamer)
        assert isinstance(running.exception(), error)
    assert_idle(model)


def test_threads_share_steps_and_get_their_own_results(monkeypatch):
    model, _ = pair()
    kinds = [{}, {"num_beams": 3}, {"no_repeat_ngram_size": 2}, {"prompt_lookup_num_tokens": 3}]
    calls = [{"inputs": IDS + index, "max_new_tokens": 60, **kinds[index % 4]} for index in range(8)]
    alone = [model.generate(**call).tolist() for call in calls]
    steps, together = record_steps(model, monkeypatch), threading.Barrier(8)

    def run(call):
        together.wait()
        return model.generate(**call).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, calls)) == alone
    assert max(len(step.page_tables) for step in steps) > 3
    assert_idle(model)


def test_the_callers_torch_threads_are_left_as_they_were():
    torch.set_num_threads(3)  # not the 1 that a call sets
    try:
        pair()[0].generate(IDS, max_new_tokens=2)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_generation_stops_with_a_warning_at_the_end_of_the_context():
    model = load(context=32)
    with pytest.warns(UnstallWarning, match="end of the context"):
        assert model.generate(torch.tensor([some_ids(30)]), max_new_tokens=8).shape == (1, 32)
    with pytest.raises(ValueError, match=r"40 tokens.*32"):
        model.generate(torch.tensor([some_ids(40)]), max_new_tokens=8)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["ours", "transformers", "lookup"])
def test_drafts_change_the_steps_and_never_the_text(kind, backend, monkeypatch):
    model = load(backend=backend, draft=None)
    drafts = {
        "ours": {"assistant_model": pair()[0]},
        "transformers": {"assistant_model": pair()[1]},
        "lookup": {"prompt_lookup_num_tokens": 4},
    }
    call = {"inputs": IDS, "max_new_tokens": 40, "sequence_bias": [[[9], 50.0 * (kind == "lookup")]]}
    steps = record_steps(model, monkeypatch)
    drafted = model.generate(**call, **drafts[kind])
    assert len(steps) < 40
    steps.clear()
    assert drafted.equal(model.generate(**call))
    assert len(steps) == 40 and loop_of(model).speculation is None


def test_an_assistant_with_another_vocabulary_is_refused():
    with pytest.raises(ValueError, match="another vocabulary"):
        pair()[0].generate(IDS, max_new_tokens=2, assistant_model=random_model("llama", vocab_size=100))


@pytest.mark.parametrize(
    "call",
    [
        {"no_such_option": 1},
        {"max_new_tokens": 0},
        {"max_new_tokens": "5"},
        {"max_new_tokens": None, "max_length": 4},
        {"max_new_tokens": None, "max_length": "9"},
        {"max_time": "1"},
        {"num_beams": 2, "length_penalty": "1"},
        {"streamer": True},
        {"prefix_allowed_tokens_fn": [3]},
        {"do_sample": True, "temperature": 0.0},
        {"do_sample": True, "temperature": 2},
        {"do_sample": True, "top_k": -1},
        {"do_sample": True, "top_k": 2.5},
        {"do_sample": True, "top_p": -0.1},
        {"do_sample": True, "min_p": 2.0},
        {"do_sample": True, "typical_p": 0.0},
        {"repetition_penalty": 2},
        {"repetition_penalty": -1.0},
        {"no_repeat_ngram_size": 1.5},
        {"min_new_tokens": 1.5, "eos_token_id": 2},
        {"num_return_sequences": 2},
        {"num_return_sequences": 3, "num_beams": 2},
        {"num_return_sequences": 2, "do_sample": True, "prompt_lookup_num_tokens": 2},
        {"num_beams": 2, "streamer": Recorder()},
        {"num_beams": 2, "early_stopping": "soon"},
        {"num_beams": 2, "low_memory": True},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"bad_words_ids": []},
        {"bad_words_ids": [3]},
        {"bad_words_ids": [[5000]]},
        {"sequence_bias": [[[3], 1]]},
        {"stop_strings": "a"},
        {"cache_implementation": "none"},
        {"logits_processor": transformers.TopKLogitsWarper(3)},
        {"input_ids": IDS},
        {"inputs": None},
        {"inputs": [[1, 2]]},
        {"inputs": {"input_ids": IDS}},
        {"inputs": IDS.float()},
        {"inputs": IDS[0]},
        {"inputs": IDS[:, :0]},
        {"inputs": IDS + 5000},
        {"inputs": -IDS},
        {"attention_mask": torch.ones(1, 1, 4)},
    ],
    ids=lambda call: " ".join(call),
)
def test_what_transformers_rejects_is_rejected_with_its_type(call):
    model, oracle = pair()
    call = {"inputs": IDS, "max_new_tokens": 2, **call}
    with warnings.catch_warnings(), pytest.raises(Exception) as theirs:
        warnings.simplefilter("ignore")
        oracle.generate(**call)
    with pytest.raises(theirs.type) as ours:
        model.generate(**call)
    assert isinstance(ours.value, UnstallError)
    assert_idle(model)


@pytest.mark.parametrize(
    "call",
    [
        {"inputs_embeds": torch.zeros(1, 2, 48)},
        {"guidance_scale": 2.0},
        {"token_healing": True},
        {"custom_generate": "someone/something"},
        {"output_attentions": True, "return_dict_in_generate": True},
        {"output_hidden_states": True, "return_dict_in_generate": True},
    ],
    ids=lambda call: next(iter(call)),
)
def test_what_is_not_supported_is_refused_by_name(call):
    with pytest.raises(UnstallError, match=f"does not support {next(iter(call))}"):
        pair()[0].generate(IDS, max_new_tokens=2, **call)


def test_generation_settings_on_the_models_config_are_refused(monkeypatch):
    model, _ = pair()
    monkeypatch.setattr(model.config, "temperature", 0.5, raising=False)
    with pytest.raises(ValueError, match=r"generation_config\.temperature"):
        model.generate(IDS, max_new_tokens=2)


@pytest.mark.skipif(TRANSFORMERS >= (5, 0), reason="only version 4 reads generation settings from the config")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_accelerated_model_follows_its_config_as_it_did_before():
    model = random_model("llama")
    model.config.max_length = 7
    assert accelerate(model).generate(IDS).shape == (1, 7)


def test_the_models_settings_and_a_pipelines_defaults_rank_as_in_transformers(tokenizer):
    texts = []
    for one in (load(device_map=None, device="cpu"), random_model("llama")):
        one.generation_config = GenerationConfig(do_sample=True, top_k=1)
        generator = transformers.pipeline("text-generation", one, tokenizer=tokenizer, device="cpu")
        texts.append(generator("Hello", max_new_tokens=16))
    assert texts[0] == texts[1]
