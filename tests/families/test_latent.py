"""What is particular to the families with latent attention. `test_parity.py` has each one's logits."""

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    random_model,
    reference_logits,
    resized,
    some_ids,
    tiny,
)
from tests.support.deepseek import converted_deepseek
from tests.support.gguf_files import write_gguf
from tests.support.matrix import cases
from unstall.backends.traits import NATIVE, TORCH
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.families import architecture_of, modernise
from unstall.formats.gguf.choice import find
from unstall.formats.gguf.config import config_of
from unstall.ir.encodings import FLOAT16, Q8_0, Precision
from unstall.passes.lower import lower

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

IDS = some_ids(12)
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize("kind", ["deepseek_v3", "kimi_k2"])
def test_a_published_config_stores_576_values_for_a_token(kind):
    config = {"model_type": kind, "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 128, "rope_scaling": YARN, "rope_theta": 10000}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    spec = architecture_of("V3", modernise("V3", config)).spec
    assert spec.layers[0].mixer.scale == pytest.approx(0.135234, abs=1e-6)
    stores = lower(spec, Precision(FLOAT16, FLOAT16, FLOAT16)).stores[1:]
    assert [traits.token_bytes(store) for store in stores for traits in (NATIVE, TORCH)] == [2 * 576] * 8


@pytest.mark.parametrize("variant", cases(["deepseek-v3"], ["deepseek-v2", "glm4-moe-lite", "mistral4"]))
def test_a_prompt_longer_than_a_step_and_its_reply_match_transformers(variant, tmp_path):
    model, ids = resized(variant, max_position_embeddings=1024), some_ids(300)
    model.save_pretrained(tmp_path)
    for backend in ("native", "torch"):
        with unstall.load(tmp_path, dtype="float32", backend=backend, device="cpu", threads=1) as loaded:
            reply = list(loaded.generate(ids, max_new_tokens=4, temperature=0).token_ids)
            expected = oracle_logits(model, ids + reply)
            assert reply == expected[len(ids) - 1 : -1].argmax(1).tolist()
            assert_same_logits(loaded.logits(ids + reply), expected)


@pytest.mark.parametrize(
    ("variant", "changes", "error"),
    [
        ("deepseek-v2", {"scoring_func": "sigmoid"}, UnsupportedError),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, UnsupportedError),
        ("deepseek-v2", {"mlp_bias": True}, UnsupportedError),
        ("deepseek-v3", {"moe_layer_freq": 2}, UnsupportedError),
        ("deepseek-v3", {"kv_lora_rank": 1024}, CheckpointError),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, CheckpointError),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense"]}, CheckpointError),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(variant, changes, error, tmp_path):
    with pytest.raises(error, match=next(iter(changes))):
        checkpoint_of(copy_of(variant, tmp_path, **changes))


def test_deepseek_v2_says_that_it_does_not_divide_its_weights(tmp_path):
    with pytest.warns(unstall.UnstallWarning, match="norm_topk_prob"):
        spec = checkpoint_of(copy_of("deepseek-v2", tmp_path, norm_topk_prob=True)).spec
    assert spec == checkpoint_of(tiny("deepseek-v2").folder).spec


def test_a_mistral_file_without_its_query_scale_says_how_far_it_is_right(tmp_path):
    model = tiny("mistral4").model
    path = write_gguf(tmp_path / "model.gguf", converted_deepseek(model).set(attention__temperature_scale=None))
    with pytest.warns(unstall.UnstallWarning, match="after 8 tokens"):
        checkpoint = checkpoint_of(path)
    assert_same_logits(reference_logits(checkpoint, IDS[:8]), oracle_logits(model, IDS[:8]))


@pytest.mark.parametrize(
    ("variant", "layers", "experts", "recorded", "groups"),
    [
        ("deepseek-v2", 60, 160, None, (8, 3)),
        ("deepseek-v3", 61, 256, None, (8, 4)),
        ("deepseek-v3", 61, 256, 1, (1, 1)),
        ("deepseek-v3", 61, 384, None, (1, 1)),
    ],
)
def test_an_older_gguf_file_gets_the_groups_of_its_original(variant, layers, experts, recorded, groups, tmp_path):
    contents = converted_deepseek(tiny(variant).model).set(block_count=layers, expert_count=experts)
    path = write_gguf(tmp_path / "a.gguf", contents.set(expert_group_count=recorded, expert_group_used_count=recorded))
    router = architecture_of("a", config_of(find(path, []))).spec.layers[-1].mlp.router
    assert (router.groups, router.chosen_groups) == groups


def test_an_older_gguf_file_has_one_tensor_for_keys_and_values(tmp_path):
    model = tiny("deepseek-v2").model
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", converted_deepseek(model, split=False)))
    assert_same_logits(reference_logits(checkpoint, IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize(("split", "keys"), [(True, Q8_0), (False, FLOAT16)])
def test_a_gguf_files_blocks_are_kept_unless_they_must_be_transposed(split, keys, tmp_path):
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size", "kv_lora_rank", "qk_nope_head_dim")
    model = random_model("deepseek-v2", **dict.fromkeys(sizes, 32), v_head_dim=8, first_k_dense_replace=1)
    path = write_gguf(tmp_path / "model.gguf", converted_deepseek(model, split), "Q8_0")
    checkpoint = checkpoint_of(path)
    assert [checkpoint.stored[f"layers.0.{name}"] for name in ("key_up", "value_up")] == [keys, Q8_0]
    expected = reference_logits(checkpoint, IDS)
    for backend in ("native", "torch"):
        with unstall.load(path, device="cpu", backend=backend, threads=1) as loaded:
            assert np.corrcoef(loaded.logits(IDS).ravel(), expected.ravel())[0, 1] > 0.99
