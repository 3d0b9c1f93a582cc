"""Adapters saved by PEFT, against PEFT's own unmerged forward pass."""

import pytest

from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    edit_json,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from unstall.core.errors import CheckpointError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL = {"target_modules": "all-linear"}
CASES = {
    "default": ("llama", {}),
    "rslora": ("llama", {**ALL, "use_rslora": True}),
    "patterns": ("llama", {**ALL, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"^model\.layers\.1\..*": 30}}),
    "conv1d": ("gpt2-scaled-by-layer", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "fused": ("falcon-40b", ALL),
    "split": ("phi3", ALL),
    "dora": ("llama", {**ALL, "use_dora": True}),
    "dora-conv1d": ("gpt2", {"use_dora": True}),
    "biases": ("starcoder", {"target_modules": ["c_attn"], "bias": "all"}),
    "lora-bias": ("gpt-neox", {"lora_bias": True}),
    "tied-embedding": ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": ("qwen2", {"target_modules": ["lm_head"]}),
    "saved-modules": ("qwen2", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-and-tied": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


def adapted(base, folder, safe_serialization=True, **settings):
    import peft
    import torch

    torch.manual_seed(0)  # peft draws its first weights from the global generator
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, safe_serialization=safe_serialization, save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_merged_logits_match_peft(case, tmp_path):
    (variant, settings), ids = CASES[case], some_ids()
    model = adapted(random_model(variant), tmp_path, safe_serialization=case != "default", **settings)
    checkpoint = checkpoint_of(tiny(variant).folder, adapter=tmp_path)
    assert_same_logits(reference_logits(checkpoint, ids), oracle_logits(model, ids))
    assert checkpoint.identity() != checkpoint_of(tiny(variant).folder).identity()


def test_an_adapter_that_brings_a_larger_vocabulary(tmp_path):
    base, ids = random_model("llama"), [*some_ids(), 322]
    base.resize_token_embeddings(323, mean_resizing=False)
    model = adapted(base, tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    assert_same_logits(
        reference_logits(checkpoint_of(tiny("llama").folder, adapter=tmp_path), ids), oracle_logits(model, ids)
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
    ],
)
def test_unsupported_adapters(setting, tmp_path):
    edit_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(UnsupportedError, match=f"IA3|{next(iter(setting))}"):
        checkpoint_of(tiny("llama").folder, adapter=tmp_path)


def test_an_adapter_for_another_model(tmp_path):
    with pytest.raises(CheckpointError, match="not a PEFT adapter"):
        checkpoint_of(tiny("llama").folder, adapter=tmp_path)
    adapted(random_model("llama"), tmp_path)
    with pytest.raises(CheckpointError, match="does not fit"):
        checkpoint_of(tiny("llama-relu").folder, adapter=tmp_path).open_weights()
    with pytest.raises(CheckpointError, match=r"q_proj.*does not have"):
        checkpoint_of(tiny("gpt2").folder, adapter=tmp_path).open_weights()
