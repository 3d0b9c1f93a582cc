"""gpt-oss as it is published, with experts in MXFP4. `test_parity.py` has the logits of its unquantised form."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import unstall
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    edit_json,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.gguf_files import converted, write_gguf
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.doctor import outlook
from unstall.hf import AutoModelForCausalLM
from unstall.ir.encodings import MXFP4

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

IDS = some_ids(12)
MXFP4_KEYS = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}
DOWN = "model.layers.1.mlp.experts.down_proj"


def write_published(folder, width=96, neurons=96):
    """Returns the model that transformers decodes the file to. As in the real ones, `down` is square."""
    model, random = random_model("gpt-oss", hidden_size=width, intermediate_size=neurons), np.random.default_rng(0)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim < 3:
            tensors[name] = tensor.numpy()
            continue
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks, scales = random.integers(0, 256, (*shape, 16), np.uint8), random.integers(120, 124, shape, np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensor.copy_(convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales)))
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", **MXFP4_KEYS, dtype=...)
    save_file(tensors, folder / "model.safetensors")
    return model


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    return folder, write_published(folder)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_float32_matches_transformers(published, backend):
    folder, model = published
    with unstall.load(folder, dtype="float32", backend=backend, device="cpu", threads=1) as loaded:
        assert_same_logits(loaded.logits(IDS), oracle_logits(model, IDS))


def test_experts_need_not_be_square(tmp_path):
    model = write_published(tmp_path, width=64, neurons=32)
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_experts_keep_their_codes_whatever_the_rest_becomes(published, backend, quantize):
    folder, model = published
    warnings.filterwarnings("ignore", ".*leaves its mxfp4 matrices as they are")
    with unstall.load(folder, quantize=quantize, backend=backend, device="cpu", threads=1) as loaded:
        assert f"{quantize or 'bfloat16'}+mxfp4" in str(loaded.placement)
        alike = [np.corrcoef(*pair)[0, 1] for pair in zip(loaded.logits(IDS), oracle_logits(model, IDS), strict=True)]
    assert np.median(alike) > (0.95 if quantize == "int4" else 0.998)  # rounding may change a token's experts


def test_a_gguf_file_has_the_same_codes(published, tmp_path):
    folder, model = published
    kinds = {f"{part}_exps.weight": "MXFP4" for part in ("gate", "up", "down")}
    theirs, ours = checkpoint_of(write_gguf(tmp_path / "a.gguf", converted(model), kinds=kinds)), checkpoint_of(folder)
    assert {name for name, encoding in theirs.stored.items() if encoding == MXFP4} == set(ours.stored)
    assert_same_logits(reference_logits(theirs, IDS), reference_logits(ours, IDS))


def test_a_gguf_file_splits_words_by_case_and_ends_a_turn_only_at_a_return_or_a_call(tmp_path):
    tokens = ["<|end|>", "<|return|>", "<|call|>", "a", "B", "aB", "Ba"]
    vocabulary = {"model": "gpt2", "pre": "gpt-4o", "tokens": tokens, "merges": ["a B", "B a"], "eos_token_id": 1}
    contents = converted(tiny("gpt-oss").model)
    contents.settings = {key: value for key, value in contents.settings.items() if not key.startswith("tokenizer.")}
    contents.settings |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    checkpoint = checkpoint_of(write_gguf(tmp_path / "a.gguf", contents))
    assert (checkpoint.tokenizer.encode("aBa"), set(checkpoint.end_tokens)) == ([3, 6], {1, 2})


def test_a_config_alone_is_planned_as_the_file_is(published, tmp_path):
    shutil.copy(published[0] / "config.json", tmp_path)
    planned, whole = checkpoint_of(tmp_path), checkpoint_of(published[0])
    assert (planned.stored, planned.stored_dtype) == (whole.stored, whole.stored_dtype) and len(whole.stored) == 6


def test_the_doctor_expects_a_transformers_model_to_stay_in_mxfp4(published, monkeypatch):
    monkeypatch.setattr(outlook, "from_checkpoint", lambda checkpoint, machine, as_stored: checkpoint.stored)
    config = published[1].config.to_dict() | {"quantization_config": Mxfp4Config().to_dict()}
    assert outlook.from_config(config, None) == checkpoint_of(published[0]).stored


def test_floats_saved_under_the_published_config_are_read_as_floats(tmp_path):
    checkpoint = checkpoint_of(copy_of("gpt-oss", tmp_path, **MXFP4_KEYS))
    assert not checkpoint.stored
    assert_same_logits(reference_logits(checkpoint, IDS), oracle_logits(tiny("gpt-oss").model, IDS))


@pytest.mark.parametrize(
    "keywords", [{}, {"quantization_config": Mxfp4Config(dequantize=True)}], ids=["plain", "decoded"]
)
def test_the_drop_in_generates_transformers_tokens(published, keywords):
    folder, theirs = published
    ids, how = torch.tensor([IDS]), {"max_new_tokens": 4, "do_sample": False}
    ours = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, threads=1, **keywords)
    assert torch.equal(ours.generate(ids, **how), theirs.generate(ids, **how))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda blocks, scales: {"_blocks": blocks}, "named .*down_proj_scales"),
        (lambda blocks, scales: {"_scales": scales}, "named .*down_proj_blocks"),
        (lambda blocks, scales: {"_blocks": blocks, "_scales": scales.astype("f4")}, "bytes named .*down_proj_scales"),
        (lambda blocks, scales: {"_blocks": blocks, "_scales": scales[..., 1:]}, r"down_proj_blocks has shape"),
        (lambda blocks, scales: {"_blocks": blocks[0], "_scales": scales[0]}, r"down_proj_blocks has shape"),
        (lambda blocks, scales: {"_blocks": blocks[1:], "_scales": scales[1:]}, r"down_proj.* has shape \(5, 96, 96\)"),
        (lambda blocks, scales: {"": np.ones((6, 96, 96), "f4")}, "named .*down_proj_blocks"),
    ],
    ids=["no scales", "no blocks", "float scales", "few scales", "one expert", "an expert short", "half in floats"],
)
def test_a_bad_tensor_is_named(published, change, message, tmp_path):
    shutil.copy(published[0] / "config.json", tmp_path)
    tensors = load_file(published[0] / "model.safetensors")
    changed = change(tensors.pop(f"{DOWN}_blocks"), tensors.pop(f"{DOWN}_scales"))
    tensors |= {DOWN + ending: np.ascontiguousarray(values) for ending, values in changed.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(tmp_path).open_weights()


def test_bytes_that_do_not_fill_their_shape_are_refused(published, tmp_path):
    shutil.copy(published[0] / "config.json", tmp_path)
    content = (published[0] / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[f"{DOWN}_blocks"]["data_offsets"][1] -= 16
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    with pytest.raises(CheckpointError, match=r"down_proj_blocks' does not match its shape"):
        checkpoint_of(tmp_path).open_weights()


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt-oss", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("qwen3-moe", MXFP4_KEYS, "mxfp4"),
    ],
)
def test_what_is_not_implemented_is_refused(variant, changes, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        checkpoint_of(copy_of(variant, tmp_path, **changes))


@pytest.mark.parametrize("unset", [..., None])
def test_an_unset_rotation_is_transformers_yarn(unset, tmp_path):
    model = random_model("gpt-oss", rope_parameters=None)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=unset)
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), IDS), oracle_logits(model, IDS))
