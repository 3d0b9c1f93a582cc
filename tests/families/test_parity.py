"""Every family and variant against transformers' logits."""

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import (
    VARIANTS,
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from unstall.families import FAMILIES
from unstall.families.positions import alibi
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.weights import ArraySource


def test_every_family_has_a_variant():
    inner = {settings.get("text_config", {}).get("model_type") for _, settings in VARIANTS.values()}
    assert set(FAMILIES) <= {kind for kind, _ in VARIANTS.values()} | inner


@pytest.mark.parametrize("backend", ["reference", "native", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, backend):
    (folder, model), ids = tiny(variant), some_ids()
    if backend == "reference":
        logits = reference_logits(checkpoint_of(folder), ids)
    else:
        with unstall.load(folder, dtype="float32", backend=backend, device="cpu", threads=1) as loaded:
            logits = loaded.logits(ids)
    assert_same_logits(logits, oracle_logits(model, ids))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_memory_matches_and_leaves_no_tensor_unused(variant, recwarn):
    model, ids = tiny(variant).model, some_ids(8)
    tensors = {name: ArraySource(tensor.numpy()) for name, tensor in model.state_dict().items()}
    checkpoint = MemoryCheckpoint.from_state_dict(variant, model.config.to_dict(), tensors)
    assert checkpoint.spec == checkpoint_of(tiny(variant).folder).spec
    assert_same_logits(reference_logits(checkpoint, ids), oracle_logits(model, ids))
    assert not [warning for warning in recwarn if "no use" in str(warning.message)]


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_longrope_takes_its_factors_from_the_context():
    (folder, model), ids = tiny("phi3-longrope"), some_ids(80)
    assert checkpoint_of(folder).spec.context == 64
    assert checkpoint_of(folder, context=64).spec == checkpoint_of(folder).spec
    with pytest.warns(unstall.UnstallWarning, match=r"LongRoPE.*up to 64 tokens get other logits.*up to 64\."):
        long = checkpoint_of(folder, context=65)
    assert long.spec.context == 256
    assert_same_logits(reference_logits(long, ids), oracle_logits(model, ids))


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
@pytest.mark.parametrize("variant", ["llama", "qwen2", "gpt-neox", "falcon-7b"])
@pytest.mark.parametrize("context", [48, 64])
def test_dynamic_rope_reaches_its_factor_with_a_warning(variant, context, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 2.0}
    model, ids = random_model(variant, max_position_embeddings=32, rope_parameters=rope), some_ids(context)
    model.save_pretrained(tmp_path)
    assert_same_logits(reference_logits(checkpoint_of(tmp_path, context=32), ids[:32]), oracle_logits(model, ids[:32]))
    with pytest.warns(unstall.UnstallWarning, match=r"dynamic RoPE.*other logits.*up to 32\.") as caught:
        loaded = unstall.load(tmp_path, context=context, dtype="float32", device="cpu", threads=1)
    with loaded:
        assert len(caught) == 1
        assert_same_logits(loaded.logits(ids), oracle_logits(model, ids))


@pytest.mark.filterwarnings("ignore:With context")
def test_a_context_past_the_scaling_is_refused_with_the_longest():
    with pytest.raises(ValueError, match="positions for 1024 tokens"):
        unstall.load(tiny("llama-dynamic").folder, context=1025, device="cpu")


def test_the_first_gemma_configs_mean_the_tanh_gelu(tmp_path):
    assert checkpoint_of(copy_of("gemma", tmp_path, hidden_act="gelu")).spec == checkpoint_of(tiny("gemma").folder).spec


def test_scaled_rotary_reaches_past_the_config_only_on_request():
    folder = tiny("llama-linear").folder
    assert [checkpoint_of(folder, context=n).spec.context for n in (None, 100, 500, 5000)] == [256, 256, 500, 1024]


@pytest.mark.parametrize(
    ("variant", "old_keys"),
    [
        ("llama", {"rope_theta": 300, "rope_scaling": None}),
        ("llama-linear", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("llama-linear", {"rope_theta": 7.0, "rope_scaling": {"rope_type": "linear", "factor": 4, "rope_theta": 300}}),
        ("gpt-neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("qwen2-window", {"layer_types": ...}),
        ("gemma2", {"layer_types": ...}),
        ("lfm2", {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": 7, "block_ff_dim": 130}),
        ("granite-hybrid", {"layer_types": ["mamba", "attention"], "time_step_limit": [0.0, float("inf")]}),
        ("smollm3", {"layer_types": ..., "no_rope_layers": ...}),
        (
            "olmo3",
            {
                "rope_theta": 300,
                "rope_scaling": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 8},
            },
        ),
        (
            "phi3-longrope",
            {
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su", "short_factor": [1, 1.5, 2], "long_factor": [2, 4, 9]},
            },
        ),
        (
            "gemma3",
            {
                "layer_types": ...,
                "sliding_window_pattern": 2,
                "rope_theta": 500.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_a_config_from_transformers_4_gives_the_same_spec(variant, old_keys, tmp_path):
    old = copy_of(variant, tmp_path, rope_parameters=..., dtype=..., torch_dtype="float32", **old_keys)
    assert checkpoint_of(old).spec == checkpoint_of(tiny(variant).folder).spec


@pytest.mark.parametrize("variant", ["gpt2", "llama-biased-tied", "opt-350m", "falcon-7b"])
def test_weights_saved_from_the_base_model_load(variant, tmp_path):
    model, ids = tiny(variant).model, some_ids()
    model.base_model.save_pretrained(tmp_path)
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), ids), oracle_logits(model, ids))


def test_a_stored_head_that_differs_wins_over_the_configs_tying(tmp_path):
    model, ids = tiny("llama").model, some_ids()
    checkpoint = checkpoint_of(copy_of("llama", tmp_path, tie_word_embeddings=True))
    assert_same_logits(reference_logits(checkpoint, ids), oracle_logits(model, ids))


@pytest.mark.parametrize(("setting", "scale"), [(0.3, 0.3), ("inv_sqrt_d_model", 160**-0.5)])
def test_mpt_logit_scale(setting, scale, tmp_path):
    checkpoint, ids = checkpoint_of(copy_of("mpt", tmp_path, logit_scale=setting)), some_ids()
    assert_same_logits(reference_logits(checkpoint, ids), scale * oracle_logits(tiny("mpt").model, ids))


def test_mpt_with_biases_learned_positions_and_one_kv_head_is_starcoder():
    """transformers' MPT ignores these settings, but its GPTBigCode is the same computation."""
    model, ids = random_model("starcoder", activation_function="gelu", n_inner=96), some_ids()
    names = {
        ".h.": ".blocks.",
        "c_attn": "Wqkv",
        "attn.c_proj": "attn.out_proj",
        "c_fc": "up_proj",
        "c_proj": "down_proj",
    }
    tensors = {name: ArraySource(tensor.numpy()) for name, tensor in model.state_dict().items()}
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    config = {"model_type": "mpt", "d_model": 48, "n_heads": 4, "n_layers": 2, "max_seq_len": 256, "vocab_size": 320}
    config |= {
        "expansion_ratio": 2,
        "no_bias": False,
        "attn_config": {"alibi": False, "attn_type": "multiquery_attention"},
    }
    assert_same_logits(
        reference_logits(MemoryCheckpoint.from_state_dict("mpt", config, tensors), ids), oracle_logits(model, ids)
    )


@pytest.mark.parametrize(
    ("heads", "bias_max", "exponents"),
    [(6, 8, [2, 4, 6, 8, 1, 3]), (12, 8, [*range(1, 9), 0.5, 1.5, 2.5, 3.5]), (4, 16, [4, 8, 12, 16]), (1, 8, [8])],
)
def test_alibi_slopes(heads, bias_max, exponents):
    assert np.allclose(alibi(heads, bias_max).slopes, 0.5 ** np.array(exponents))
