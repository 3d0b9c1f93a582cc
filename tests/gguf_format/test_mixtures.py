"""Mixtures of experts as GGUF files, against transformers running the model that each file was made from."""

import re

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import (
    MIXTURES,
    assert_same_logits,
    checkpoint_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.deepseek import converted_deepseek
from tests.support.gemma4 import converted_gemma4
from tests.support.gguf_files import converted, write_gguf
from tests.support.hybrid_files import converted_hybrid
from tests.support.nemotron import converted_nemotron
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.ir.encodings import Q4_K, Q5_K, Q6_K

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

IDS = some_ids(12)
HYBRIDS = ("granite-hybrid-moe", "qwen3-next", "qwen3.5-moe", "lfm2-moe")
OWN_CONVERTERS = {"gemma4_text": converted_gemma4, "nemotron_h": converted_nemotron}
OWN_CONVERTERS |= dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "mistral4"), converted_deepseek)
# These undo what the converter does not record, or cannot write.
CHANGES = {
    "glm4-moe-lite": {"rope_interleave": True},
    "qwen2-moe": {"use_sliding_window": False, "mlp_only_layers": []},
    "qwen3-next": {"decoder_sparse_step": 1},
    "mixtral": {"sliding_window": None},
    "olmoe": {"clip_qkv": None},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
}


def twins(variant):
    model = random_model(variant, **CHANGES[variant]) if variant in CHANGES else tiny(variant).model
    usual = converted_hybrid if variant in HYBRIDS else converted
    return model, OWN_CONVERTERS.get(model.config.get_text_config().model_type, usual)(model)


def assert_gives_logits_of(model, contents, folder):
    checkpoint = checkpoint_of(write_gguf(folder / "model.gguf", contents))
    assert_same_logits(reference_logits(checkpoint, IDS), oracle_logits(model, IDS))


def fuse(contents):
    tensors = contents.tensors
    for gate in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = tensors.pop(gate), tensors.pop(gate.replace("gate", "up"))
        tensors[gate.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
    return contents


def separate(contents):
    """As the first Mixtral files have them."""
    for name in [name for name in contents.tensors if "_exps" in name]:
        experts = enumerate(contents.tensors.pop(name))
        contents.tensors |= {name.replace("_exps", f".{index}"): values for index, values in experts}
    return contents


@pytest.mark.parametrize("variant", MIXTURES)
def test_a_file_gives_the_logits_of_its_original(variant, tmp_path):
    assert_gives_logits_of(*twins(variant), tmp_path)


@pytest.mark.parametrize(("variant", "rearrange"), [("qwen3.5-moe", fuse), ("mixtral", separate)])
def test_fused_and_separate_experts_give_the_same(variant, rearrange, tmp_path):
    model, contents = twins(variant)
    assert_gives_logits_of(model, rearrange(contents), tmp_path)


def test_a_newer_qwen3_next_file_has_its_projection_in_order(tmp_path):
    model, contents = twins("qwen3-next")
    for layer in (0, 2):
        by_head = contents.tensors.pop(f"blk.{layer}.ssm_in.weight").reshape(2, -1, 48)
        *qkv, z = (part.reshape(-1, 48) for part in np.split(by_head, [16, 32, 80], axis=1))
        contents.tensors |= {f"blk.{layer}.attn_qkv.weight": np.concatenate(qkv), f"blk.{layer}.attn_gate.weight": z}
    assert_gives_logits_of(model, contents, tmp_path)


def test_glms_drafting_layer_is_left_out(tmp_path):
    model, contents = twins("glm4-moe")
    contents.tensors |= {f"blk.2.{name}.weight": np.ones((48, 96)) for name in ("nextn.eh_proj", "ffn_gate_inp")}
    assert_gives_logits_of(model, contents.set(block_count=3, nextn_predict_layers=1), tmp_path)


@pytest.mark.parametrize(
    ("rearrange", "kept"), [(lambda contents: contents, Q5_K), (fuse, Q4_K), (separate, Q5_K)], ids=range(3)
)
def test_experts_keep_their_files_blocks(rearrange, kept, tmp_path):
    contents = rearrange(
        converted(random_model("mixtral", hidden_size=256, intermediate_size=256, num_hidden_layers=1))
    )
    path = write_gguf(tmp_path / "model.gguf", contents, "Q4_K", {"ffn_up": "Q5_K", "ffn_down": "Q6_K"})
    checkpoint = checkpoint_of(path)
    assert [checkpoint.stored[f"layers.0.expert_{part}"] for part in ("gate", "up", "down")] == [kept, kept, Q6_K]
    expected = reference_logits(checkpoint, IDS)
    with unstall.load(path, device="cpu", threads=1) as loaded:
        assert loaded.placement.weight_bytes < 1.2 * path.stat().st_size
        assert np.corrcoef(loaded.logits(IDS).ravel(), expected.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("tensor", ["ffn_down_exps.weight", "ffn_gate_inp.weight", "exp_probs_b.bias"])
def test_a_tensor_that_lacks_an_expert_or_is_missing_is_named(tensor, tmp_path):
    contents, tensor = twins("glm4-moe")[1], f"blk.1.{tensor}"
    contents.tensors[tensor] = contents.tensors[tensor][:-1]
    with pytest.raises(CheckpointError, match=f"{re.escape(tensor)} has shape"):
        checkpoint_of(write_gguf(tmp_path / "cut.gguf", contents))
    del contents.tensors[tensor]
    with pytest.raises(CheckpointError, match=f"no tensor {re.escape(tensor)}"):
        checkpoint_of(write_gguf(tmp_path / "missing.gguf", contents))


@pytest.mark.parametrize("setting", [{"expert_gating_func": 2}, {"expert_weights_scale": 2.5}])
def test_a_router_that_the_family_lacks_is_refused(setting, tmp_path):
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        checkpoint_of(write_gguf(tmp_path / "model.gguf", twins("qwen3-moe")[1].set(**setting)))
