import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import unstall
from tests.support.matrix import FULL_MATRIX

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # a mixture of experts
LARGE = pytest.mark.skipif(not FULL_MATRIX, reason="downloads 2.7 GB; set UNSTALL_FULL_MATRIX=1")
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
    for precision in ({"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}):
        with unstall.load(SMOL, **precision, device="cpu") as model:
            assert "Paris" in model.generate(QUESTION, max_new_tokens=16).text
            sizes.append(model.placement.weight_bytes)
    assert sizes[0] > 1.9 * sizes[1] > 2.7 * sizes[2]


@pytest.mark.slow
@LARGE
def test_granite_gives_the_same_bits_alone_and_in_a_batch():
    prompts, how = ["The sea is", "def add(a, b):", QUESTION], {"max_new_tokens": 8, "logprobs": 2}
    with unstall.load(GRANITE, backend="native", prefix_cache=False) as model:
        alone, together = [model.generate(prompt, **how) for prompt in prompts], model.generate_batch(prompts, **how)
    assert [reply.logprobs for reply in together] == [reply.logprobs for reply in alone]


@pytest.mark.slow
@LARGE
@pytest.mark.filterwarnings("error:The chat template")
def test_granite_calls_a_tool_in_its_own_format_and_reads_the_result():
    def get_weather(city: str):
        """Get the current weather in a city."""

    chat = [{"role": "user", "content": "What is the weather in Paris?"}]
    with unstall.load(GRANITE, device="cpu") as model:
        reply = model.generate(chat, tools=[get_weather], max_new_tokens=48)
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", {"city": "Paris"})]
        chat += [reply.message, {"role": "tool", "content": "18 degrees, with rain"}]
        assert "18" in model.generate(chat, tools=[get_weather], max_new_tokens=32).text
