"""What Gemma 4's checkpoints need beyond the parity that every family is tested for."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unstall
from tests.support.checkpoints import (
    VOCABULARY,
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.gemma4 import converted_gemma4
from tests.support.gguf_files import write_gguf
from unstall.core.errors import CheckpointError, UnstallError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

UNREAD = {"k_proj": (32, 48), "v_proj": (32, 48), "k_norm": (16,)}  # of the third layer, which shares the first's


def opened(source, **keywords):
    return unstall.load(source, device="cpu", threads=1, **keywords)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_prompt_longer_than_a_step_and_its_reply_match_transformers(backend, tmp_path):
    model, ids = random_model("gemma4", max_position_embeddings=1024, sliding_window=40), some_ids(600)
    model.save_pretrained(tmp_path)
    with opened(tmp_path, dtype="float32", backend=backend) as loaded:
        first, again = (loaded.generate(ids, max_new_tokens=6, temperature=0) for _ in range(2))
    assert first.token_ids == again.token_ids and again.timings.cached_tokens > 500
    assert list(first.token_ids) == oracle_logits(model, [*ids, *first.token_ids])[599:-1].argmax(1).tolist()


def test_the_published_form_of_the_config_and_of_the_tensors(tmp_path):
    sizes = {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": None}
    weights = copy_of("gemma4", tmp_path, **sizes) / "model.safetensors"
    unread = {f"model.layers.2.self_attn.{name}.weight": np.ones(shape, "f4") for name, shape in UNREAD.items()}
    save_file(load_file(weights) | unread | {"model.audio_tower.output_proj.weight": np.ones(3, "f4")}, weights)
    assert_same_logits(
        reference_logits(checkpoint_of(tmp_path), some_ids()), oracle_logits(tiny("gemma4").model, some_ids())
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_moe_block": True}, "num_experts is missing"),
        ({"enable_moe_block": True, "num_experts": 8, "top_k_experts": 9}, "top_k_experts is 9"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config"),
        ({"per_layer_config": {key: {"intermediate_size": 8} for key in "13"}}, "per_layer_config"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3"),
    ],
)
def test_refusals(changes, message, tmp_path):
    config = json.loads((tiny("gemma4").folder / "config.json").read_text())
    with pytest.raises(UnstallError, match=message):
        checkpoint_of(tmp_path, config=config | changes)


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-unified"])
def test_a_gguf_file_gives_the_logits_of_its_original(variant, tmp_path):
    model = tiny(variant).model
    contents = converted_gemma4(model)
    if variant == "gemma4":
        contents.tensors["blk.2.attn_k.weight"] = np.ones(UNREAD["k_proj"])
    with opened(write_gguf(tmp_path / "model.gguf", contents), dtype="float32") as loaded:
        assert_same_logits(loaded.logits(some_ids()), oracle_logits(model, some_ids()))


def test_so_does_one_with_merged_projections_and_it_bans_the_suppressed_tokens(tmp_path):
    model = tiny("gemma4").model
    contents = converted_gemma4(model)
    contents.settings["tokenizer.ggml.suppress_tokens"] = [7, 9]
    for layer in range(4):
        query = contents.tensors.pop(f"blk.{layer}.attn_q.weight")
        others = [contents.tensors.pop(f"blk.{layer}.attn_{part}.weight", query[::2]) for part in "kv"]
        contents.tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate([query, *others])
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents))
    assert_same_logits(reference_logits(checkpoint, some_ids()), oracle_logits(model, some_ids()))
    assert list(checkpoint.generation["suppress_tokens"]) == [7, 9]


def test_a_gguf_file_that_does_not_fit_names_the_tensor(tmp_path):
    contents = converted_gemma4(tiny("gemma4").model)
    del contents.tensors["blk.3.inp_gate.weight"]
    with pytest.raises(CheckpointError, match=r"blk\.3\.inp_gate\.weight"):
        checkpoint_of(write_gguf(tmp_path / "lacking.gguf", contents))
    contents.tensors["rope_freqs.weight"][1] = 2
    with pytest.raises(UnsupportedError, match=r"rope_freqs\.weight"):
        checkpoint_of(write_gguf(tmp_path / "scaled.gguf", contents))


def test_a_quantised_table_keeps_its_values(tmp_path):
    contents = converted_gemma4(random_model("gemma4", hidden_size_per_layer_input=64))
    path = write_gguf(tmp_path / "model.gguf", contents, kinds={"per_layer_token_embd": "Q6_K"})
    expected = reference_logits(checkpoint_of(path), some_ids(4))
    with opened(path) as loaded:  # not in float32, which would decode it. Keys and values are then rounded
        assert np.abs(loaded.logits(some_ids(4)) - expected).max() < 0.01 * np.ptp(expected)


def test_the_gguf_tokenizer_follows_its_merges_and_adds_no_space(tmp_path):
    tokens = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<turn|>",
        "▁",
        "a",
        "b",
        "ab",
        "▁a",
        "\n",
        "\n\n",
        "<0xC3>",
        "<0xA9>",
    ]
    vocabulary = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [3, 1, 3, 3, 3] + [1] * 7 + [6] * 2,
        "scores": [float(token == "▁a") for token in tokens],
        "merges": ["a b", "▁ a", "\n \n"],
        "bos_token_id": 2,
        "eos_token_id": 4,  # as in many published files, which then mark <eos> as plain text
        "unknown_token_id": 3,
        "add_bos_token": False,
    }
    contents = converted_gemma4(tiny("gemma4").model)
    contents.settings |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    checkpoint, text = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents)), "a ab\n\né"
    ids = checkpoint.tokenizer.encode(text)
    assert [tokens[each] for each in ids] == ["<bos>", "a", "▁", "ab", "\n\n", "<0xC3>", "<0xA9>"]
    assert checkpoint.tokenizer.decode(ids[1:]) == text and set(checkpoint.end_tokens) == {1, 4}


def test_the_table_is_read_from_the_file_that_was_opened(tmp_path):
    folder = copy_of("gemma4", tmp_path / "model")
    with opened(folder) as loaded:
        expected = loaded.logits([VOCABULARY - 1])
        shutil.rmtree(folder)
        assert np.array_equal(loaded.logits([VOCABULARY - 1]), expected)
    with opened(copy_of("gemma4", folder)) as loaded:
        (folder / "model.safetensors").write_bytes(b"overwritten")
        with pytest.raises(CheckpointError, match="was changed after it was opened"):
            loaded.logits([1])
