"""Random combinations of options and padded batches must give transformers' sequences and scores."""

import random

import pytest
import torch
import transformers

from tests.hf.pairs import (
    BACKENDS,
    QUIET,
    assert_idle,
    assert_same_output,
    padded,
    pair,
    skip_what_transformers_has_changed,
)
from tests.support.checkpoints import VOCABULARY

pytestmark = QUIET
VARIANTS = ("llama", "starcoder", "mpt")  # rotary, learned positions and ALiBi


class Favour(transformers.LogitsProcessor):
    """Depends on the padded ids, and on the row."""

    def __call__(self, input_ids, scores):
        bonus = torch.arange(len(scores))[:, None] * 0.25 + 1.5
        return scores.scatter_add(1, (input_ids.sum(1, keepdim=True) * 7) % VOCABULARY, bonus)


class StopAtMultiples(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 7 == 0


def draw_call(rng, oracle):
    """Bans and end tokens are taken from what the model would say, so that they act."""
    prompts = [rng.choices(range(3, 40), k=rng.choice((1, 2, 5, 18))) for _ in range(rng.choice((1, 1, 2, 3)))]
    pad = rng.choice((0, 2, 301))
    call = {**padded(prompts, pad), "pad_token_id": pad}
    width = call["input_ids"].shape[1]
    said = rng.choice(oracle.generate(**call, max_new_tokens=6)[:, width:].tolist())
    call |= rng.choice(({"max_new_tokens": rng.randint(1, 9)}, {"max_length": width + rng.randint(4, 9)}))
    if rng.random() < 0.7:
        call["eos_token_id"] = rng.choice((rng.choice(said), rng.sample(said, 2), [said[1], pad]))
    usual = {
        "repetition_penalty": rng.choice((0.7, 1.15, 2.0)),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "bad_words_ids": [said[:2], said[1:4], [rng.choice(said)], [7]][rng.randrange(3) :],
        "min_new_tokens": rng.randint(1, 5),
        "min_length": width + rng.randint(-1, 4),
        "suppress_tokens": [said[2], 11],
        "begin_suppress_tokens": [said[0]],
        "sequence_bias": [[[said[3]], -1.5], [[17], 2.0]],
        "renormalize_logits": True,
        "use_cache": False,
        "stopping_criteria": [StopAtMultiples()],
    }
    rare = {
        "logits_processor": [Favour()],
        "sequence_bias": [[said[:2], -1.5], [[17], 2.0]],
        "forced_eos_token_id": 5,
        "forced_bos_token_id": 6,
        "encoder_repetition_penalty": 1.5,
        "encoder_no_repeat_ngram_size": 2,
        "prefix_allowed_tokens_fn": lambda row, ids: list(range((row + len(ids)) % 3, VOCABULARY, 3)),
    }
    call |= {name: value for name, value in usual.items() if rng.random() < 0.25}
    call |= {name: value for name, value in rare.items() if rng.random() < 0.06}
    if "eos_token_id" in call and rng.random() < 0.06:
        call["exponential_decay_length_penalty"] = (1, 1.3)
        call = {name: value for name, value in call.items() if not name.startswith(("min_", "no_rep", "encoder_no"))}
    if "eos_token_id" in call and rng.random() < 0.2:  # the mask is then inferred, unless the pad id ends a text
        del call["attention_mask"]
    flags = {"output_scores": rng.random() < 0.7, "output_logits": rng.random() < 0.3}
    return {**call, **flags, "return_dict_in_generate": True}


def draw_sampling(rng):
    options = {
        "temperature": rng.choice((0.6, 1.4)),
        "top_k": rng.choice((None, 0, 12, 1000)),
        "top_p": rng.choice((0.8, 0.95)),
        "min_p": 0.05,
        "typical_p": 0.9,
    }
    return {"do_sample": True, **{name: value for name, value in options.items() if rng.random() < 0.5}}


def cases(seeds):
    """The plain torch ops are slow, and share all of the drop-in's code with the native back end."""
    return [*((seed, "native") for seed in seeds), *((seed, "torch") for seed in seeds[::5])]


def models_for(seed, backend):
    return *pair(VARIANTS[seed % len(VARIANTS)], backend), random.Random(seed)


@pytest.mark.parametrize(("seed", "backend"), cases(range(60)))
def test_greedy_decoding(seed, backend):
    model, oracle, rng = models_for(seed, backend)
    call = draw_call(rng, oracle)
    skip_what_transformers_has_changed(call)
    assert_same_output(model.generate(**call), oracle.generate(**call))
    assert_idle(model)


@pytest.mark.parametrize(("seed", "backend"), cases(range(100, 145)))
def test_beam_search(seed, backend):
    """Sampled beams draw from torch's generator as transformers' do, so they agree too."""
    model, oracle, rng = models_for(seed, backend)
    beams = rng.randint(2, 4)
    call = draw_call(rng, oracle) | {
        "num_beams": beams,
        "num_return_sequences": rng.randint(1, beams),
        "length_penalty": rng.choice((1.0, 0.0, 2.0, -0.5)),
        "early_stopping": rng.choice((False, True, "never")),
    }
    if rng.random() < 0.25:
        call |= {"do_sample": True, "temperature": 0.8}
    skip_what_transformers_has_changed(call)
    outputs = []
    for one in (model, oracle):
        torch.manual_seed(seed)
        outputs.append(one.generate(**call))
    # With no end token, transformers fills short beams with -1, which no tokenizer can decode.
    outputs[1].sequences.masked_fill_(outputs[1].sequences < 0, call["pad_token_id"])
    assert_same_output(*outputs)
    assert_idle(model)
    if call["output_scores"]:
        transitions = [
            one.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
            for one, output in zip((model, oracle), outputs, strict=True)
        ]
        torch.testing.assert_close(*transitions, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("seed", "backend"), cases(range(200, 240)))
def test_sampling_scores(seed, backend, monkeypatch):
    """transformers is made to draw our tokens, and must then have had the same scores to draw them from."""
    model, oracle, rng = models_for(seed, backend)
    call = draw_call(rng, oracle) | draw_sampling(rng)
    call |= {"num_return_sequences": rng.choice((1, 3)), "output_scores": True}
    skip_what_transformers_has_changed(call)
    torch.manual_seed(seed)
    ours = model.generate(**call)
    columns = iter(ours.sequences[:, call["input_ids"].shape[1] :].T)
    monkeypatch.setattr(torch, "multinomial", lambda probabilities, num_samples: next(columns)[:, None])
    assert_same_output(ours, oracle.generate(**call))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("extra", [{}, {"epsilon_cutoff": 0.01}], ids=["in the engine", "in Python"])
def test_each_row_draws_by_itself_from_the_scores(backend, extra):
    model, oracle = pair("llama", backend)
    call = {"inputs": torch.tensor([[5, 9, 4]]), "max_new_tokens": 1, "do_sample": True, "top_k": 12, **extra}
    call |= {"temperature": 0.5, "top_p": 0.9}
    expected = oracle.generate(**call, return_dict_in_generate=True, output_scores=True).scores[0][0].softmax(0) * 1500
    torch.manual_seed(0)
    counts = model.generate(**call, num_return_sequences=1500)[:, -1].bincount(minlength=VOCABULARY)
    possible = expected > 0
    assert possible.sum() > 5 and counts[~possible].sum() == 0
    chi_square = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < 35  # one chance in 4,000 at 11 degrees of freedom, and the seed is fixed
