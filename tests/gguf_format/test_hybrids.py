"""Hybrids as GGUF files, against transformers running the model that each file was made from."""

import re

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.gguf_files import BLOCK_SIZES, write_gguf
from tests.support.hybrid_files import converted_hybrid, merge
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.ir.encodings import FLOAT32, Q4_K, Q5_K, Q6_K, Q8_0

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

HYBRIDS = (
    "qwen3.5",
    "qwen3.5-multimodal",
    "lfm2",
    "lfm2-biased",
    "lfm3",
    "lfm3-bare",
    "granite-hybrid",
    "granite-hybrid-grouped",
)


def assert_gives_logits_of(model, contents, folder):
    checkpoint = checkpoint_of(write_gguf(folder / "model.gguf", contents))
    assert_same_logits(reference_logits(checkpoint, some_ids()), oracle_logits(model, some_ids()))


def merge_qwen(contents):
    for layer in (0, 2):
        merge(contents, layer, "attn_qkv_gate", "attn_qkv", "attn_gate")
        merge(contents, layer, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    return contents


@pytest.mark.parametrize("variant", HYBRIDS)
def test_a_file_gives_the_logits_of_its_original(variant, tmp_path):
    assert_gives_logits_of(tiny(variant).model, converted_hybrid(tiny(variant).model), tmp_path)


def test_merged_tensors_give_the_same(tmp_path):
    model = tiny("qwen3.5").model
    contents = merge_qwen(converted_hybrid(model))
    merge(contents, 1, "attn_qkv", "attn_q", "attn_k", "attn_v")
    assert_gives_logits_of(model, contents, tmp_path)


def test_an_older_file_gives_only_the_interval_of_its_attention(tmp_path):
    model = tiny("qwen3.5").model
    contents = converted_hybrid(model).set(attention__recurrent_layers=None, full_attention_interval=2)
    assert_gives_logits_of(model, contents, tmp_path)


def test_granites_attention_is_found_where_the_converter_counted_no_kv_heads(tmp_path):
    model = tiny("granite-hybrid").model
    assert_gives_logits_of(model, converted_hybrid(model).set(attention__head_count_kv=[0, 0]), tmp_path)
    attending = converted_hybrid(random_model("granite-hybrid", layer_types=["attention"] * 2))
    with pytest.raises(UnsupportedError, match="took its attention for Mamba"):
        checkpoint_of(write_gguf(tmp_path / "lost.gguf", attending.set(attention__head_count_kv=[0, 0])))


def test_a_layer_that_only_drafts_is_left_out(tmp_path):
    model = tiny("qwen3.5").model
    contents = converted_hybrid(model)
    contents.set(block_count=4, nextn_predict_layers=1, attention__recurrent_layers=[True, False, True, False])
    contents.tensors |= {f"blk.3.{name}.weight": np.ones((48, 96)) for name in ("nextn.eh_proj", "ffn_down")}
    assert_gives_logits_of(model, contents, tmp_path)


def test_each_quantised_part_stays_packed(tmp_path):
    contents = merge_qwen(converted_hybrid(random_model("qwen3.5", **BLOCK_SIZES)))
    kinds = {"attn_qkv_gate": "Q5_K", "attn_v.": "Q6_K", "ssm_out": "Q8_0", "attn_output": "Q8_0"}
    path = write_gguf(tmp_path / "model.gguf", contents, "Q4_K", {**kinds, "conv1d": "F32", "ssm_beta_alpha": "F32"})
    checkpoint = checkpoint_of(path)
    assert [checkpoint.stored[f"layers.0.{part}"] for part in (*"qkvzba", "out")] == [*[Q5_K] * 4, *[FLOAT32] * 2, Q8_0]
    assert [checkpoint.stored[f"layers.1.{part}"] for part in "qkvg"] == [Q4_K, Q4_K, Q6_K, Q4_K]
    expected = reference_logits(checkpoint, some_ids(8))
    with unstall.load(path, device="cpu", threads=1) as loaded:
        assert loaded.placement.weight_bytes < 1.5 * path.stat().st_size
        assert np.corrcoef(loaded.logits(some_ids(8)).ravel(), expected.ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("variant", "tensor"),
    [
        *(("qwen3.5", f"blk.0.{name}") for name in ("ssm_conv1d.weight", "ssm_a", "ssm_alpha.weight")),
        ("qwen3.5", "blk.1.attn_q.weight"),
        ("lfm2", "blk.2.shortconv.in_proj.weight"),
        ("granite-hybrid", "blk.0.ssm_d"),
        ("lfm3", "rope_freqs.weight"),
    ],
)
def test_a_tensor_that_is_cut_or_missing_is_named(variant, tensor, tmp_path):
    contents = converted_hybrid(tiny(variant).model)
    contents.tensors[tensor] = contents.tensors[tensor][:-1]
    with pytest.raises(CheckpointError, match=re.escape(tensor)):
        checkpoint_of(write_gguf(tmp_path / "cut.gguf", contents))
    del contents.tensors[tensor]
    with pytest.raises(CheckpointError, match=f"no tensor {re.escape(tensor)}"):
        checkpoint_of(write_gguf(tmp_path / "missing.gguf", contents))


@pytest.mark.parametrize(
    ("variant", "settings", "error", "message"),
    [
        ("qwen3.5", {"qwen35.attention.recurrent_layers": [True]}, CheckpointError, "recurrent_layers"),
        ("qwen3.5", {"qwen35.nextn_predict_layers": 3}, CheckpointError, "nextn_predict_layers"),
        ("qwen3.5", {"prism.hadamard.version": 1}, UnsupportedError, "prism.hadamard"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2]}, CheckpointError, "head_count_kv"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, UnsupportedError, "sliding_window"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(variant, settings, error, message, tmp_path):
    contents = converted_hybrid(tiny(variant).model)
    contents.settings |= settings
    with pytest.raises(error, match=message):
        checkpoint_of(write_gguf(tmp_path / "model.gguf", contents))
