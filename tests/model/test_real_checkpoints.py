import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import unstall

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_float32_gives_transformers_greedy_text(name):
    prompt, tokenizer = "Once upon a time, in a café by the sea,", AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = oracle.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
    for backend in ("native", "torch"):
        with unstall.load(name, dtype="float32", backend=backend, device="cpu") as model:
            completion = model.generate(prompt, max_new_tokens=32)
        assert completion.token_ids == expected
        assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_every_precision_answers_and_fewer_bits_take_fewer_bytes():
    sizes = []
    for quantize in (None, "int8", "int4"):
        with unstall.load(SMOL, quantize=quantize, device="cpu") as model:
            assert "Paris" in model.generate(QUESTION, max_new_tokens=16).text
            sizes.append(model.placement.weight_bytes)
    assert sizes[0] > 1.9 * sizes[1] > 2.7 * sizes[2]
