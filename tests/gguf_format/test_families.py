"""Each family as a GGUF file, against transformers running the model that the file was made from."""

import math

import pytest

import unstall
from tests.support.checkpoints import (
    VARIANTS,
    assert_same_logits,
    checkpoint_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
)
from tests.support.gguf_files import converted, write_gguf
from unstall.core.errors import UnsupportedError

# The changes undo what the converter does not record.
TWINS = {
    **{variant: {} for variant in ("llama", "llama-biased-tied", "llama3", "llama-linear", "llama-yarn")},
    **{variant: {} for variant in ("mistral-no-window", "gemma", "qwen2", "qwen3", "phi", "phi3", "phi3-longrope")},
    **{variant: {} for variant in ("gpt-neox", "gpt-neox-sequential", "gpt2", "starcoder", "mpt", "opt")},
    **{variant: {} for variant in ("falcon-7b", "falcon-40b", "falcon-11b")},
    **{variant: {} for variant in ("granite", "mistral3", "mistral3-small", "olmo2", "olmo3", "qwen3-vl")},
    "smollm3": {"use_sliding_window": False},
    "muse-glimmer": {"text_config": VARIANTS["muse-glimmer"][1]["text_config"] | {"post_norm_eps": 1e-8}},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {"query_pre_attn_scalar": 16},
    "starcoder2": {"sliding_window": None},
    "mpt-clipped": {"attn_config": {"clip_qkv": 1.0}},
}


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
@pytest.mark.parametrize("variant", TWINS)
def test_a_file_gives_the_logits_of_its_original(variant, tmp_path):
    model = random_model(variant, **TWINS[variant])
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", converted(model)))
    assert_same_logits(reference_logits(checkpoint, some_ids()), oracle_logits(model, some_ids()))


def test_keys_are_put_back_in_order_by_their_own_head_count(tmp_path):
    model = random_model("llama", hidden_size=64, num_attention_heads=8, num_key_value_heads=2)
    with unstall.load(write_gguf(tmp_path / "model.gguf", converted(model)), dtype="float32", device="cpu") as loaded:
        assert_same_logits(loaded.logits(some_ids(16)), oracle_logits(model, some_ids(16)))


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_a_granite_file_may_come_from_a_hybrid_config_with_no_mamba_layer(tmp_path):
    contents = converted(random_model("granite"))
    plain = checkpoint_of(write_gguf(tmp_path / "plain.gguf", contents)).spec
    contents.set(attention__head_count_kv=[2, 2], ssm__state_size=256, expert_count=0, rope__scaling__finetuned=True)
    assert checkpoint_of(write_gguf(tmp_path / "model.gguf", contents)).spec == plain


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_olmo_3s_published_files_spell_out_yarns_own_gain(tmp_path):
    model = random_model("olmo3")
    contents = converted(model)
    contents.set(rope__scaling__attn_factor=1 + 0.1 * math.log(32))
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents))
    assert_same_logits(reference_logits(checkpoint, some_ids()), oracle_logits(model, some_ids()))
    contents.set(rope__scaling__attn_factor=2.0)
    with pytest.raises(UnsupportedError, match="YaRN with other rotary factors"):
        checkpoint_of(write_gguf(tmp_path / "other.gguf", contents))


def test_a_long_context_takes_the_long_rotary_factors(tmp_path):
    model, ids = random_model("phi3-longrope"), some_ids(70)
    with pytest.warns(unstall.UnstallWarning, match="LongRoPE"):
        checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", converted(model)), context=256)
    assert_same_logits(reference_logits(checkpoint, ids), oracle_logits(model, ids))
    assert checkpoint_of(tmp_path / "model.gguf").spec.context == 64


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_llama_3s_factors_are_the_same_at_any_context(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", converted(random_model("llama3")))
    assert checkpoint_of(path, context=256).spec == checkpoint_of(path).spec


def test_gemma_27b_is_known_by_its_depth(tmp_path):
    model = random_model("gemma2", num_hidden_layers=46, query_pre_attn_scalar=12)
    spec = checkpoint_of(write_gguf(tmp_path / "model.gguf", converted(model))).spec
    assert spec.layers[0].mixer.scale == 12**-0.5
