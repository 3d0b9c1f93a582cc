"""The drop-in on a GPU: results agree with transformers', and outputs go where the inputs are."""

import pytest
import torch

from tests.hf.pairs import QUIET, assert_same_output, load, padded, skip_what_transformers_has_changed
from tests.support.checkpoints import random_model
from unstall.hf import accelerate

pytestmark = [pytest.mark.gpu, QUIET]
PROMPTS = [[5, 9, 4, 30, 11], [8, 3]]
COMMON = {"max_new_tokens": 12, "pad_token_id": 0, "return_dict_in_generate": True, "output_scores": True}


@pytest.fixture(scope="module")
def model():
    return load(device_map="auto", threads=None)


@pytest.mark.parametrize("inputs_on", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.15, "output_logits": True},
        {"no_repeat_ngram_size": 2, "renormalize_logits": True, "eos_token_id": list(range(1, 320, 5))},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0], "eos_token_id": 2},
        {"logits_processor": [lambda ids, scores: scores.scatter(1, ids[:, -1:], -9.0)], "suppress_tokens": [3]},
        {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate(model, inputs_on, options):
    assert model.hf_device_map == {"": 0} and model.device == torch.device("cuda:0")
    call = {**padded(PROMPTS, 0, inputs_on), **COMMON, **options}
    skip_what_transformers_has_changed(call)
    assert_same_output(model.generate(**call), random_model("llama").to(inputs_on).generate(**call))


def test_seeded_sampling_and_logits(model):
    ids, samples = torch.tensor(PROMPTS[:1], device="cuda"), []
    for _ in range(2):
        torch.manual_seed(0)
        samples.append(model.generate(ids, do_sample=True, top_p=0.9, num_return_sequences=3, max_new_tokens=16))
    assert samples[0].is_cuda and samples[0].equal(samples[1]) and not samples[0][0].equal(samples[0][1])
    torch.testing.assert_close(model(ids).logits, random_model("llama").cuda()(ids).logits, atol=2e-4, rtol=1e-4)


def test_moving_between_the_cpu_and_the_gpu():
    pytest.importorskip("unstall._native", reason="a plain checkout has no compiled core")
    model, ids = load(), torch.tensor(PROMPTS[:1])
    expected = model.generate(ids, max_new_tokens=8).tolist()
    assert model.cuda().generate(ids.cuda(), max_new_tokens=8).tolist() == expected
    assert model.hf_device_map == {"": 0}
    assert model.to(device="cuda:0", dtype=torch.float16).dtype == torch.float16
    assert model.to("cpu", torch.float32).generate(ids.cuda(), max_new_tokens=8).tolist() == expected
    assert model.hf_device_map == {"": "cpu"}


def test_accelerate_and_drafts():
    model, ids = random_model("llama").cuda(), torch.tensor(PROMPTS[:1], device="cuda")
    expected = model.generate(ids, max_new_tokens=24)
    accelerate(model)
    assert model.unstall_model.placement.parts[0].device == "cuda:0"
    for draft in ({}, {"assistant_model": random_model("llama")}, {"prompt_lookup_num_tokens": 3}, {}):
        assert model.generate(ids, max_new_tokens=24, **draft).equal(expected)
