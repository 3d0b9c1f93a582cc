"""A multimodal checkpoint runs as its text model, and nothing else of it is read."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import (
    VARIANTS,
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.tokenizers import write_llama_pieces
from unstall.core.errors import UnsupportedError
from unstall.files.tensor_file import StoredTensor

pytestmark = pytest.mark.filterwarnings("error:.*no use of")

MULTIMODAL = [name for name, (_, settings) in VARIANTS.items() if "vision_config" in settings]


def is_text(tensor):
    return "language_model." in tensor or "lm_head." in tensor


@pytest.mark.parametrize("variant", MULTIMODAL)
def test_no_tensor_of_a_tower_is_read(variant, monkeypatch):
    read, original = set(), StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self, *rows: read.add(self.name) or original(self, *rows))
    reference_logits(checkpoint_of(tiny(variant).folder), some_ids(4))
    assert not all(map(is_text, load_file(tiny(variant).folder / "model.safetensors")))
    assert read and all(map(is_text, read))


@pytest.mark.parametrize("variant", MULTIMODAL)
def test_a_shard_with_only_towers_need_not_be_there(variant, tmp_path):
    whole = copy_of(variant, tmp_path) / "model.safetensors"
    tensors = load_file(whole)
    whole.unlink()
    save_file({name: tensor for name, tensor in tensors.items() if is_text(name)}, tmp_path / "text.safetensors")
    shards = {name: "text.safetensors" if is_text(name) else "towers.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    ids = some_ids(4)
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), ids), oracle_logits(tiny(variant).model, ids))


@pytest.mark.parametrize("variant", MULTIMODAL)
def test_the_drop_in_generates_transformers_tokens(variant):
    import torch

    from unstall.hf import AutoConfig, AutoModelForCausalLM

    folder, theirs = tiny(variant)
    ours = AutoModelForCausalLM.from_pretrained(folder, config=AutoConfig.from_pretrained(folder), threads=1)
    ids, how = torch.tensor([some_ids(12)]), {"max_new_tokens": 3, "do_sample": False}
    with ours.unstall_model:
        assert ours.generate(ids, **how).tolist() == theirs.generate(input_ids=ids, **how).tolist()
        for name in ("pixel_values", "pixel_values_videos", "input_features"):
            with pytest.raises(UnsupportedError, match=name):
                ours.generate(ids, **how, **{name: torch.zeros(1, 3)})


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "image", "url": "cat.png"}, {"type": "text", "text": "What is it?"}]},
        {"content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]},
        {"content": "What is it?", "images": ["cat.png"]},
    ],
)
def test_images_and_audio_are_refused(message, tmp_path):
    from unstall.hf import pipeline

    write_llama_pieces(copy_of("mistral3", tmp_path), chat_template="{{ messages[0].content }}")
    pipe, chat = pipeline(model=str(tmp_path), threads=1), [{"role": "user", **message}]
    with pipe.model.unstall_model as model:
        for generate in (model.generate, pipe):
            with pytest.raises(UnsupportedError, match=r"(image|audio).*only text"):
                generate(chat, max_new_tokens=1)
            assert generate([{"role": "user", "content": "Hello"}], max_new_tokens=1)
