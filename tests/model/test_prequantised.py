"""Running checkpoints that a quantiser wrote: on each back end, and through each of the engine's clients."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import unstall
from tests.doctor.cases import ONE_CORE
from tests.support import prequantised as files
from tests.support.checkpoints import checkpoint_of, reference_logits, some_ids
from tests.support.matrix import cases
from tests.support.prequantised import FORMATS, original, written
from tests.support.quantised import divergence
from unstall.cli import app
from unstall.core.errors import UnstallWarning
from unstall.doctor import outlook
from unstall.hf import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

IDS = some_ids(12)
_RUNS = [("llama", "awq"), ("llama", "nf4-nested"), ("qwen3-moe", "gptq-desc-act"), ("deepseek-v3", "fp8-blocks")]
_MORE_RUNS = [
    *(("llama", name) for name in FORMATS if ("llama", name) not in _RUNS),
    *(("qwen3-moe", name) for name in ("awq", "nvfp4", "fp8-blocks", "nf4", "w8a8")),
    *(("llama-relu", name) for name in ("awq", "gptq-desc-act", "w8a8", "nvfp4", "mxfp4")),
    *((variant, "gptq-desc-act") for variant in ("qwen3.5", "gpt2", "falcon-40b", "opt", "phi3")),
    *((variant, "w4a16") for variant in ("gemma4", "granite-hybrid", "lfm2", "nemotron-h")),
]


def load(made, **options):
    return unstall.load(made.folder, device="cpu", threads=1, context=64, **options)


def error_of(model, made):
    """For the median token, as rounding may change a token's experts."""
    pairs = zip(reference_logits(checkpoint_of(made.twin), IDS), model.logits(IDS), strict=True)
    return np.median([divergence(expected[None], found[None]) for expected, found in pairs])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("variant", "name"), cases(_RUNS, _MORE_RUNS))
def test_it_runs_in_its_own_codes(variant, name, backend, tmp_path):
    made = written(tmp_path, name, variant)
    with load(made, backend=backend) as model:
        assert FORMATS[name].label in str(model.placement)
        assert error_of(model, made) < 2e-3


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_quantised_embedding_and_head(backend, tmp_path):
    ends = {".*embed_tokens": files.packed, "lm_head": partial(files.packed, bits=8)}
    made = written(tmp_path, "w4a16", first=ends)
    with load(made, backend=backend) as model:
        assert [model.placement.parts[at].encoding for at in (0, -1)] == ["int4_g64", "int8_g64"]
        assert error_of(model, made) < 2e-3


def test_latent_attentions_reordered_values_are_decoded(tmp_path):
    made = written(tmp_path, "fp8-blocks", "deepseek-v3", first={".*kv_b_proj": FORMATS["gptq-desc-act"].write})
    with pytest.warns(UnstallWarning, match="2 of the quantised matrices.*an order of their own"):
        model = load(made)
    with model:
        assert error_of(model, made) < 2e-3


@pytest.mark.parametrize(
    ("name", "quantize", "said", "held"),
    [
        ("gptq-desc-act", "int4", "leaves its int4_g64 matrices as they are", "int4_g64"),
        ("awq", "int8", "leaves its uint4_g64 matrices as they are", "uint4_g64"),
        ("fp8-blocks", "int4", "rounds its fp8_g64 matrices a second time", "int4"),
    ],
)
def test_quantize_says_what_it_will_do(name, quantize, said, held, tmp_path):
    made = written(tmp_path, name)
    with pytest.warns(UnstallWarning, match=f"already quantised, so quantize='{quantize}' {said}"):
        model = load(made, quantize=quantize)
    with model:
        assert {part.encoding for part in model.placement.parts if "layers" in part.name} == {held}
        assert model.placement.parts[-1].encoding != "float32" and error_of(model, made) < 0.1


def test_the_parity_mode_decodes_it(tmp_path):
    made = written(tmp_path, "gptq-desc-act")
    with load(made, dtype="float32") as model:
        assert error_of(model, made) < 1e-6


def test_a_plan_from_the_config_alone_is_what_loading_does(tmp_path):
    made = written(tmp_path, "nvfp4")
    with unstall.load(made.folder, device="cpu", cache_tokens=128) as model:
        totals = [device.total for device in model.placement.devices]
    (made.folder / "model.safetensors").unlink()
    flags = ["plan", str(made.folder), "--cpu-bandwidth", "40", "--device", "cpu", "--cache-tokens", "128"]
    answer = json.loads(CliRunner().invoke(app, [*flags, "--json"]).stdout)
    assert [device["bytes"] for device in answer["devices"]] == totals
    assert "already quantised" in CliRunner().invoke(app, [*flags, "--quantize", "int4"]).stdout.replace("\n", " ")


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        (transformers.AwqConfig(), "uint4_g128"),
        (transformers.FineGrainedFP8Config(), "fp8_g128"),
        (transformers.BitsAndBytesConfig(load_in_8bit=True), "bfloat16"),
        ({"quant_method": "hqq"}, "bfloat16"),
    ],
    ids=["awq", "fp8", "bitsandbytes", "hqq"],
)
def test_what_the_doctor_expects_of_a_model_that_transformers_runs(settings, first):
    config = transformers.AutoConfig.from_pretrained(original("llama"))
    config.quantization_config = settings
    assert outlook.from_config(config.to_dict(), ONE_CORE)[0].precision == first


def test_the_drop_in(tmp_path):
    made = written(tmp_path, "awq")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(made.twin)
    for keywords in ({}, {"quantization_config": transformers.AwqConfig(bits=4)}):
        model = AutoModelForCausalLM.from_pretrained(made.folder, device_map="cpu", **keywords)
        with torch.no_grad():
            expected, found = (each(torch.tensor([IDS])).logits[0].float().numpy() for each in (theirs, model))
        assert divergence(expected, found) < 2e-3
        assert model.config.quantization_config["quant_method"] == "awq" and not model.is_loaded_in_4bit


def test_the_drop_in_knows_what_bitsandbytes_saved(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(written(tmp_path, "nf4").folder, device_map="cpu")
    assert model.is_loaded_in_4bit and not model.is_loaded_in_8bit


@pytest.mark.parametrize("name", cases([], ["awq", "fp8-blocks", "nvfp4"]))
def test_ranks(name, tmp_path):
    made = written(tmp_path, name)
    with load(made, tensor_parallel=2) as model:
        assert error_of(model, made) < 2e-3
