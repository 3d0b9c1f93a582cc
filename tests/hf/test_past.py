"""Loops written by hand over `past_key_values`: transformers' results, for the cost of only the new tokens."""

import copy
import gc
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.hf.pairs import QUIET, TRANSFORMERS, assert_idle, load, loop_of, padded, pair, record_steps
from tests.support.checkpoints import random_model, tiny
from unstall import UnstallError, UnstallWarning
from unstall.hf import accelerate
from unstall.hf.batch import read_batch

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# Version 4 has no Qwen3.5.
DENSE, WINDOWED, HYBRID = "llama", "gemma3", "qwen3.5" if TRANSFORMERS >= (5, 0) else "lfm2"
kinds = pytest.mark.parametrize("variant", [DENSE, WINDOWED, HYBRID])
TEXT = torch.randint(5, 300, (1, 90), generator=torch.Generator().manual_seed(0))
IDS = TEXT[:, :5]
ROWS = padded([TEXT[0, :19].tolist(), TEXT[0, 30:33].tolist(), TEXT[0, 40:52].tolist()], 0)
NO_END = {"eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def computed(monkeypatch):
    """`computed(model)` gives a function that counts the tokens computed since it was last called."""

    def watch(model):
        steps = record_steps(model, monkeypatch)

        def count():
            total = sum(len(step.tokens) for step in steps)
            steps.clear()
            return total

        return count

    return watch


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=1e-4)


def greedy(logits):
    return logits.argmax(-1, keepdim=True)


def sample(logits):
    return torch.multinomial((logits / 0.8).softmax(-1), 1)


def decode(model, ids, count, choose=greedy, past=None):
    tokens = []
    for _ in range(count):
        output = model(input_ids=ids, past_key_values=past, use_cache=True)
        past, ids = output.past_key_values, choose(output.logits[:, -1])
        tokens.append(ids)
    return torch.cat(tokens, 1).tolist()


@kinds
@pytest.mark.parametrize(("backend", "choose"), [("native", greedy), ("native", sample), ("torch", greedy)])
def test_a_loop_gives_transformers_tokens_and_computes_each_once(variant, backend, choose, computed):
    model, oracle = pair(variant, backend)
    count, results = computed(model), []
    for one in (model, oracle):
        torch.manual_seed(1)
        results.append(decode(one, IDS, 30, choose))
    assert results[0] == results[1]
    assert count() == 5 + 29
    assert_idle(model)


@kinds
def test_a_loop_needs_no_prefix_cache_and_has_the_bits_of_the_whole_text(variant, computed):
    model = load(variant, prefix_cache=False, dtype=torch.bfloat16)
    count, cache = computed(model), DynamicCache()
    pieces = [model(piece, past_key_values=cache).logits for piece in TEXT.split([1, 1, 20, 1, 9, 17, 1, 40], 1)]
    assert (count(), cache.get_seq_length()) == (90, 90)
    assert torch.equal(torch.cat(pieces, 1), model(TEXT).logits)


@pytest.mark.parametrize("variant", [DENSE, WINDOWED, HYBRID, "gpt2"])
def test_a_left_padded_batch_with_a_growing_mask_and_positions(variant, computed):
    def run(model):
        ids, mask, past, kept = ROWS["input_ids"], ROWS["attention_mask"], None, []
        for _ in range(16):
            columns = torch.arange(mask.shape[1] - ids.shape[1], mask.shape[1])
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, columns]
            output = model(
                ids, attention_mask=mask, position_ids=positions, cache_position=columns, past_key_values=past
            )
            kept.append(output.logits[:, -1])
            past, ids, mask = output.past_key_values, greedy(kept[-1]), torch.cat([mask, mask[:, -1:]], 1)
        return torch.stack(kept)

    if variant == "lfm2":
        pytest.skip("version 4 lets padding into this model's convolutions")
    model, oracle = pair(variant)
    count = computed(model)
    assert_close(run(model), run(oracle))
    assert count() == ROWS["attention_mask"].sum() + 3 * 15


@kinds
def test_a_padded_batch_is_read_in_chunks_and_a_finished_row_costs_nothing(variant, computed):
    model, cache = pair(variant)[0], DynamicCache()
    ids, mask = torch.cat([ROWS["input_ids"], IDS.repeat(3, 1)], 1), torch.ones(3, 24, dtype=torch.long)
    mask[:, :19], mask[0, 20:] = ROWS["attention_mask"], 0
    expected, count = model(ids, mask).logits, computed(model)
    chunks = [model(ids[:, at : at + 4], mask[:, : at + 4], past_key_values=cache).logits for at in range(0, 24, 4)]
    assert count() == mask.sum()
    assert torch.equal(torch.cat(chunks, 1), expected)


@kinds
def test_a_copied_prefix_is_computed_once(variant, computed):
    model, oracle = pair(variant)
    prefix = model(TEXT[:, :21], use_cache=True).past_key_values
    count = computed(model)
    for question in (TEXT[:, 30:33], TEXT[:, 40:41], TEXT[:, 50:70]):
        expected = decode(oracle, torch.cat([TEXT[:, :21], question], 1), 20)
        assert decode(model, question, 20, past=copy.deepcopy(prefix)) == expected
        assert count() == question.shape[1] + 19
    assert prefix.get_seq_length() == 21
    assert decode(model, question, 20, past=pickle.loads(pickle.dumps(prefix))) == expected


@kinds
def test_crop(variant, computed):
    model, oracle = load(variant), tiny(variant).model
    cache, expected = DynamicCache(), oracle(TEXT).logits
    model(TEXT[:, :37], past_key_values=cache)
    count = computed(model)
    # The guesses that did not hold, then all of them, then back to before the last call.
    for crop, length, cost_if_hybrid in [(-2, 39, 3), (-4, 40, 1), (torch.tensor(20), 20, 21)]:
        at = cache.get_seq_length()
        model(torch.cat([TEXT[:, at : at + 2], IDS[:, :2]], 1), past_key_values=cache)
        assert count() == 4
        cache.crop(crop)
        assert cache.get_seq_length() == length
        assert_close(model(TEXT[:, length, None], past_key_values=cache).logits[:, 0], expected[:, length])
        assert count() == (cost_if_hybrid if variant == HYBRID else 1)


def test_crop_0_and_reset_mean_what_they_do_in_this_transformers():
    lengths = []
    for model in pair():
        cache = model(IDS, use_cache=True).past_key_values
        cache.crop(0)
        lengths.append((cache.get_seq_length(), cache.get_seq_length(1), len(cache), type(cache)))
    assert lengths[0] == lengths[1]
    model, cache = pair()[0], StaticCache(config=pair()[1].config, max_cache_len=32)
    first = decode(model, IDS, 3, past=cache)
    assert cache.get_seq_length() == 7
    cache.reset()
    assert decode(model, IDS, 3, past=cache) == first


@kinds
def test_beams_by_hand(variant, computed):
    model, oracle = pair(variant)
    count, cache, texts = computed(model), DynamicCache(), TEXT[:, :13].repeat(3, 1)
    totals = model(texts[:1], past_key_values=cache).logits[:, -1].log_softmax(-1)
    cache.batch_repeat_interleave(3)
    for _ in range(8):
        best, picks = totals.flatten().topk(3)
        parents, tokens = picks // totals.shape[1], picks[:, None] % totals.shape[1]
        cache.reorder_cache(parents)
        texts, logits = torch.cat([texts[parents], tokens], 1), model(tokens, past_key_values=cache).logits[:, 0]
        assert_close(logits, oracle(texts).logits[:, -1])
        totals = best[:, None] + logits.log_softmax(-1)
    assert count() == 13 + 3 * 8
    cache.batch_select_indices(torch.tensor([False, False, True]))
    whole = torch.cat([texts[2:], IDS], 1)
    assert_close(model(IDS, past_key_values=cache).logits, oracle(whole).logits[:, -5:])
    assert count() == 5


def test_a_mask_takes_back_a_rows_last_tokens():
    model, cache = pair()[0], DynamicCache()
    ids, mask = TEXT[:, :12].view(2, 6), torch.tensor([[1, 1, 1, 0, 0, 1], [1] * 6])
    model(ids[:, :5], past_key_values=cache)
    assert torch.equal(model(ids[:, 5:], mask, past_key_values=cache).logits, model(ids, mask).logits[:, 5:])


@QUIET
@kinds
@pytest.mark.parametrize(
    "how",
    [{}, {"stopping_criteria": [lambda ids, _: ids.shape[1] % 9 == 0]}, {"logits_processor": [lambda _, row: -row]}],
)
def test_generate_goes_on_from_a_cache_and_updates_it(variant, how, computed):
    model, oracle = load(variant, prefix_cache=False, draft=None), tiny(variant).model
    call = {"max_new_tokens": 12, **NO_END, **how}
    count, cache, text = computed(model), DynamicCache(), TEXT[:, :7]
    model(text, past_key_values=cache)
    for turn in range(3):
        text = torch.cat([text, TEXT[:, 20 + turn : 23 + turn]], 1)
        expected, text = oracle.generate(text, **call), model.generate(text, past_key_values=cache, **call)
        assert text.tolist() == expected.tolist()
        assert cache.get_seq_length() == text.shape[1] - 1
    assert_close(model(text[:, -1:], past_key_values=cache).logits[:, 0], oracle(text).logits[:, -1])
    assert count() == text.shape[1]
    assert_idle(model)


@QUIET
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_returns_the_cache_of_a_padded_batch(beams):
    results = []
    for model in pair():
        call = {"max_new_tokens": 5, "num_beams": beams, "use_cache": True, "return_dict_in_generate": True}
        past = model.generate(**ROWS, **call, **NO_END)["past_key_values"]
        mask = torch.cat([ROWS["attention_mask"], torch.ones(3, 5, dtype=torch.long)], 1).repeat_interleave(beams, 0)
        ids, positions = IDS[:, :1].repeat(3 * beams, 1), mask.sum(1, keepdim=True) - 1
        results.append(model(ids, mask, positions, past_key_values=past).logits)
    assert_close(*results)


@QUIET
@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="older releases want the whole text")
def test_generate_takes_only_the_new_tokens_with_a_mask_for_all():
    results = []
    for model in pair():
        past = model(TEXT[:, :60], use_cache=True).past_key_values
        call = {"attention_mask": torch.ones(1, 65), "max_new_tokens": 20, "repetition_penalty": 3.0, **NO_END}
        results.append((model.generate(IDS, past_key_values=past, **call).tolist(), past.get_seq_length()))
    assert results[0] == results[1]


def test_generate_says_when_the_cache_is_of_another_text():
    model, call = pair()[0], {"max_new_tokens": 4, **NO_END}
    past = model(TEXT[:, 10:13], use_cache=True).past_key_values
    with pytest.warns(UnstallWarning, match="does not begin with the tokens in the cache"):
        assert torch.equal(model.generate(IDS, past_key_values=past, **call), model.generate(IDS, **call))


def test_outputs_grow_only_when_asked_but_always_have_a_cache_to_go_on_from():
    model, oracle = pair()
    generated = model.generate(IDS[:, :4], max_new_tokens=2, return_dict_in_generate=True, **NO_END)
    for output, text in [(model(IDS), IDS), (model(IDS, past_key_values=None), IDS), (generated, generated[0][:, :5])]:
        assert len(output.to_tuple()) == 1
        logits = model(IDS, past_key_values=output.past_key_values).logits
        assert_close(logits, oracle(torch.cat([text, IDS], 1)).logits[:, 5:])
    assert model(IDS, use_cache=False).past_key_values is None
    assert len(model(IDS, labels=IDS, return_dict=False)) == 2
    call = {"labels": IDS, "use_cache": True, "output_hidden_states": True}
    assert list(model(IDS, **call)) == list(oracle(IDS, **call))


@pytest.mark.parametrize("variant", [DENSE, HYBRID])
def test_a_held_cache_pins_nothing_and_is_computed_again_once_evicted(variant):
    model, oracle = load(variant, cache_tokens=64), tiny(variant).model
    past = model(TEXT[:, :50], use_cache=True).past_key_values
    assert_idle(model)
    model(TEXT[:, 26:])
    with pytest.warns(UnstallWarning, match="computed again"):
        assert_close(model(TEXT[:, 50:52], past_key_values=past).logits, oracle(TEXT).logits[:, 50:52])


def test_a_dropped_cache_is_forgotten_without_the_garbage_collector():
    model = load(prefix_cache=False)
    pool = loop_of(model).scheduler.cache.managers[0].pool
    gc.disable()
    try:
        past = model(TEXT, use_cache=True).past_key_values
        model(IDS)
        assert pool.remembered
        model.generate(torch.cat([TEXT, IDS], 1), past_key_values=past, max_new_tokens=2, **NO_END)
        del past
        model(IDS)
        assert not pool.remembered
    finally:
        gc.enable()


@pytest.mark.parametrize("variant", [DENSE, WINDOWED, HYBRID, "opt-350m"])
def test_hidden_states_are_those_of_the_new_tokens(variant, computed):
    model, oracle = pair(variant)
    call = {"use_cache": True, "output_hidden_states": True}
    ours, real = model(**ROWS, **call), ROWS["attention_mask"].bool()
    count, mask = computed(model), torch.cat([real, real[:, -2:]], 1)
    more = model(IDS[:, :2].repeat(3, 1), mask, past_key_values=ours.past_key_values, logits_to_keep=1, **call)
    assert count() == 6
    for row in range(3):
        text = torch.cat([ROWS["input_ids"][row, real[row]], IDS[0, :2]])[None]
        expected = oracle(text, output_hidden_states=True).hidden_states
        for first, second, state in zip(ours.hidden_states, more.hidden_states, expected, strict=True):
            assert_close(torch.cat([first[row, real[row]], second[row]]), state[0])
            assert not first[row, ~real[row]].any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"attention_mask": torch.ones(1, 5)}, r"must have \(1, 7\)"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]])}, "hides tokens"),
        ({"attention_mask": torch.ones(1, 1, 2, 7)}, "attention_mask has the shape"),
        ({"position_ids": torch.tensor([[0, 1]])}, "position_ids that do not count"),
        ({"position_ids": torch.arange(7)[None]}, "position_ids has the shape"),
        ({"cache_position": torch.tensor([3, 4])}, "5 to 6.*crop"),
        ({"input_ids": IDS.repeat(2, 1)}, "batch_repeat_interleave"),
        ({"input_ids": IDS[:, :0]}, "empty"),
        ({"input_ids": TEXT.repeat(1, 50)}, "context"),
        ({"labels": IDS}, "labels"),
        ({"cache": DynamicCache()}, "Both"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_cache_as_it_was(mistake, message):
    model = pair()[0]
    past = model(IDS, use_cache=True).past_key_values
    with pytest.raises(UnstallError, match=message):
        model(**{"input_ids": TEXT[:, 5:7], "past_key_values": past, **mistake})
    assert torch.equal(model(TEXT[:, 5:7], past_key_values=past).logits, model(TEXT[:, :7]).logits[:, 5:])


@QUIET
def test_keys_and_values_pass_neither_in_nor_out():
    model, oracle = pair()
    ours, theirs = (one(IDS, use_cache=True).past_key_values for one in pair())
    keys = ours.layers[1].keys
    for mistake in (
        lambda: keys[:, :, :3],
        lambda: keys.clone(),
        lambda: torch.cat([keys, keys]),
        lambda: setattr(ours.layers[1], "keys", torch.ones(1)),
        lambda: oracle(IDS, past_key_values=ours),
    ):
        with pytest.raises(UnstallError, match="keys and values"):
            mistake()
    for foreign in (theirs, tuple(theirs)):
        for call in (model, accelerate(random_model("llama")).generate):
            with pytest.raises(UnstallError, match="not filled itself"):
                call(TEXT, past_key_values=foreign)


def test_a_loop_can_read_the_length_from_the_shape_of_the_keys():
    shapes = []
    for model in pair():
        past = model(**ROWS, use_cache=True).past_key_values
        past.crop(-2)
        shapes.append([past.layers[-1].keys.shape, *((layer[0].size(2), layer[1].size()) for layer in past)])
    assert shapes[0] == shapes[1]


def test_between_two_calls_the_models_threads_leave_the_cores_to_the_script(monkeypatch):
    model = load(threads=2)
    backend = loop_of(model).backend
    machine = Mock(wraps=backend.pool.machine)
    monkeypatch.setattr(backend, "pool", backend.pool._replace(machine=machine))
    for ids in (IDS, TEXT[:, 50:]):
        assert torch.equal(model(ids).logits, pair()[0](ids).logits)
    assert machine.method_calls == [("rouse", (), {}), ("rest", (), {})] * 2


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (0, 1), (1,)])
def test_a_steps_logits_are_copied_only_if_they_must_be_rearranged(order):
    results = np.arange(12, dtype=np.float32)
    rows = [results[4 * at : 4 * at + 4] for at in order]
    stacked = read_batch(IDS, None, 300).stack(rows).numpy()
    assert np.array_equal(stacked, np.stack(rows))
    assert np.shares_memory(stacked, results) == (order in [(0, 1, 2), (1,)])
