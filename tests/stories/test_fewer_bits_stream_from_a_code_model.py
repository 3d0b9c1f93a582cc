"""StarCoder with `load_in_8bit=True`: no conversion, one true report of where the layers are, and streamed text.

That fewer bits are also faster is measured by the benchmark's `precisions` stage. Here they must read fewer bytes.
"""

import json
from threading import Thread

import pytest
import torch
import transformers
from typer.testing import CliRunner

import unstall
from tests.doctor.cases import DecodedEachTime, faults, finding
from tests.support.checkpoints import random_model
from tests.support.old_checkpoints import write_starcoder
from unstall.cli import app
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


@pytest.mark.usefixtures("machine")
def test_the_doctor_says_why_8_bits_were_slow_and_where_the_layers_are_and_its_fix_works(tmp_path):
    random_model("starcoder", n_embd=256).save_pretrained(tmp_path)
    slow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    for layer in slow.transformer.h:  # as a library would that makes floats of its 8-bit weights for each product
        for module, name in ((layer.attn, "c_attn"), (layer.mlp, "c_fc"), (layer.mlp, "c_proj")):
            setattr(module, name, DecodedEachTime(getattr(module, name)))
    batch = torch.arange(3, 35).view(4, 8)

    report = unstall.diagnose(slow, batch, max_new_tokens=6)
    assert "slow-quantization" in faults(report) and "layers-on-cpu" not in faults(report)
    assert {part["device"] for part in report.to_dict()["model"]["weights"]} == {"cpu"}

    scope = {"model": slow}
    exec(finding(report, "slow-quantization").fix, scope)
    assert scope["model"].is_loaded_in_8bit
    assert faults(unstall.diagnose(scope["model"], batch)) == set()
    told = CliRunner().invoke(app, ["doctor", str(tmp_path), "-q", "int8", "--json"], catch_exceptions=False).stdout
    assert [(part["name"], part["device"], part["bytes"]) for part in json.loads(told)["model"]["weights"]] == [
        (part.name, part.device, part.bytes) for part in scope["model"].unstall_model.placement.parts
    ]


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
