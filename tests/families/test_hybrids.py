"""What is particular to hybrids' checkpoints. `test_parity.py` has each family's logits."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unstall
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_qwens_drafting_layer_is_left_out(tmp_path):
    path = copy_of("qwen3.5", tmp_path, mtp_num_hidden_layers=1) / "model.safetensors"
    save_file({**load_file(path), "mtp.fc.weight": np.ones((48, 96), np.float32)}, path)
    expected = oracle_logits(tiny("qwen3.5").model, some_ids(8))
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), some_ids(8)), expected)


def test_qwens_layers_follow_the_interval_where_none_are_listed(tmp_path):
    folder = copy_of("qwen3.5", tmp_path, layer_types=..., full_attention_interval=2)
    assert checkpoint_of(folder).spec == checkpoint_of(tiny("qwen3.5").folder).spec


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen3.5", {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("lfm2", {"hidden_size": 128, "num_key_value_heads": 1}),
        ("lfm3", {"hidden_size": 136, "head_dim": 64, "sliding_window": 40}),
        ("granite-hybrid", {"hidden_size": 64, "mamba_n_heads": 2, "mamba_d_state": 128}),
        ("granite-hybrid", {"layer_types": ["mamba", "mamba"]}),
    ],
)
def test_wide_heads_match_over_a_prompt_of_several_steps(variant, changes, tmp_path):
    model, ids = random_model(variant, max_position_embeddings=1024, **changes), some_ids(600)
    model.save_pretrained(tmp_path)
    expected = oracle_logits(model, ids)
    for backend in ("native", "torch"):
        with unstall.load(tmp_path, dtype="float32", backend=backend, device="cpu", threads=1) as loaded:
            assert_same_logits(loaded.logits(ids), expected)


@pytest.mark.parametrize("variant", ["qwen3.5-multimodal", "lfm3", "granite-hybrid"])
def test_the_drop_in_generates_what_transformers_does(variant):
    import torch

    from unstall.hf import AutoModelForCausalLM

    folder, theirs = tiny(variant)
    ours = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([some_ids(12)])
    settings = {"max_new_tokens": 6, "do_sample": False, "num_beams": 2}
    assert torch.equal(ours.generate(ids, **settings), theirs.generate(ids, **settings))
