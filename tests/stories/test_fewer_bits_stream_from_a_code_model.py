"""StarCoder with `load_in_8bit=True`: no conversion, one true report of where the layers are, and streamed text.

That fewer bits are also faster is measured by the benchmark's `precisions` stage. Here they must read fewer bytes.
"""

from threading import Thread

import pytest
import torch

from tests.support.checkpoints import random_model
from tests.support.old_checkpoints import write_starcoder
from unstall.hf import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TextIteratorStreamer

PROMPTS = ["def f():", "def f():\n    return", "<fim_prefix>def <fim_suffix>return 1<fim_middle>", "Hello"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starcoder")
    return folder, write_starcoder(folder)


def test_a_batch_of_four_runs_in_8_bits_from_the_files_as_they_are(checkpoint):
    folder, original = checkpoint
    files = sorted(folder.iterdir())

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_8bit=True, device_map="auto")
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(model.device)
    call = {"max_new_tokens": 16, "min_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, **call, pad_token_id=tokenizer.eos_token_id)

    assert output.sequences.shape == (4, inputs.input_ids.shape[1] + 16)
    expected = original.generate(**inputs.to("cpu"), **call).logits[0]
    assert (output.logits[0].cpu() - expected).norm() < 0.05 * expected.norm()
    assert sorted(folder.iterdir()) == files


def test_fewer_bits_are_fewer_bytes_and_every_report_agrees_on_where_they_are(tmp_path):
    random_model("starcoder", n_embd=256).save_pretrained(tmp_path)  # wide enough that kernels pad nothing
    widths = [{"torch_dtype": torch.float16}, {"load_in_8bit": True}]
    widths.append({"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)})
    sizes = []
    for width in widths:
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", **width)
        parts = model.unstall_model.placement.parts
        assert {torch.device(place) for place in model.hf_device_map.values()} == {model.device}
        assert {torch.device(part.device) for part in parts} == {model.device}
        sizes.append(sum(part.bytes for part in parts if part.name.startswith("layers")))
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.timeout(60)
def test_text_streams(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint[0])
    model = AutoModelForCausalLM.from_pretrained(checkpoint[0], load_in_8bit=True, device_map="auto")
    inputs = tokenizer(PROMPTS[0], return_tensors="pt").to(model.device)
    call = {**inputs, "max_new_tokens": 40, "min_new_tokens": 40, "repetition_penalty": 2.0}
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)

    thread = Thread(target=model.generate, kwargs={**call, "streamer": streamer})
    thread.start()
    pieces = list(streamer)
    thread.join()

    assert sum(map(bool, pieces)) > 1
    assert "".join(pieces) == tokenizer.decode(model.generate(**call)[0, -40:])
