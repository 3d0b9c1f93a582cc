"""What cannot be run is refused by name, from the config alone, and no config causes anything but a clear error."""

import json
import random
from contextlib import suppress

import pytest

from tests.support.checkpoints import VARIANTS, checkpoint_of, copy_of, tiny
from unstall.core.errors import CheckpointError, UnstallError, UnstallWarning, UnsupportedError


def saved_config(variant):
    return json.loads((tiny(variant).folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {"num_local_experts": 8}, "mixture-of-experts.*num_local_experts"),
        ("llama", {"model_type": "phimoe"}, "mixture-of-experts"),
        (
            "qwen3.5-moe",
            {"model_type": "qwen4_exp", "text_config": {"model_type": "qwen4_exp_text", "num_experts": 8}},
            "'qwen4_exp' around 'qwen4_exp_text', which unstall does not support",
        ),
        ("minimax-m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("granite-moe", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("llama", {"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ("llama", {"model_type": "bert"}, "encoder-only"),
        ("llama", {"model_type": "mamba"}, "'mamba'.*llama, mistral"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq.*original"),
        ("llama", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ("gemma3-multimodal", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "rope_scaling.type to 'mrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"head_dim": 514}, "head size 514"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("mistral3", {"text_config": {"model_type": "olmo"}}, "'mistral3' around 'olmo'"),
        ("ministral3", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1, 2]}, "no_rope_layers"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("lfm2", {"layer_types": ["conv", "conv", "sliding_attention"]}, "layer_types"),
        ("lfm3", {"attention_bias": True}, "attention_bias"),
        ("granite-hybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "attn_config.qk_ln"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "attn_config.prefix_lm"),
        ("mpt", {"ffn_config": {"ffn_type": "mptglu"}}, "ffn_config.ffn_type"),
    ],
)
def test_unsupported(variant, changes, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        checkpoint_of(tmp_path, config=saved_config(variant) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "48"}, "hidden_size is '48'"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"num_key_value_heads": 3}, "multiple of the 3 KV heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": None, "architectures": None}, "model_type is missing"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_invalid(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(tmp_path, config=saved_config("llama") | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 64}, r"has shape \(88, 48\), but the config calls for \(64, 48\)"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
    ],
)
def test_weights_that_do_not_match_the_config(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(copy_of("llama", tmp_path, **changes)).open_weights()


def test_tensors_that_the_config_drops_are_reported(tmp_path):
    with pytest.warns(UnstallWarning, match="no use of: 'layers.0.mlp.down_proj.bias'"):
        checkpoint_of(copy_of("llama-biased-tied", tmp_path, mlp_bias=False)).open_weights()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_value_for_any_key_gives_a_model_or_a_clear_error(variant, tmp_path):
    junk = [None, 0, -1, 1, 1.5, 1e-300, 10**400, float("inf"), True, "", "x", [], [[]], {}, {"a": {}}]
    config, rng, refused = saved_config(variant), random.Random(0), 0
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, kept in list(section.items()):
            for section[key] in rng.sample(junk, 5):
                refused += 1
                with suppress(UnstallError):
                    checkpoint_of(tmp_path, config=config)
                    refused -= 1
            section[key] = kept
    assert refused
