"""Downloads, through the hub's real client and a stand-in for the hub on loopback."""

import shutil
from types import SimpleNamespace

import pytest

import unstall
from tests.support.checkpoints import copy_of, edit_json, oracle_logits, random_model, tiny
from tests.support.hub import NAME, serving
from tests.support.tokenizers import write_byte_level
from unstall.core.errors import ArgumentError, CapacityError, CheckpointError, UnsupportedError
from unstall.formats.description import describe, read_config


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_byte_level(copy_of("llama", tmp_path / "repository"))
    for unneeded in ("pytorch_model.bin", "vocab.json", "modeling.py", "model.onnx"):
        (folder / unneeded).write_text("unneeded")
    with serving(folder, tmp_path / "cache", monkeypatch) as served:
        yield served


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    description = describe(NAME)
    assert set(hub.downloads) == {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert description.identity() is None
    description.open_weights()
    assert hub.downloads[4:] == ["model.safetensors"]
    hub.requests.clear()
    again = describe(f"https://huggingface.co/{NAME}/")
    again.open_weights()
    assert (hub.requests, again.identity()) == ([], description.identity())
    describe(NAME, hub={"force_download": True}).open_weights()
    assert len(hub.downloads) == 10


def test_a_download_that_was_interrupted_is_completed(hub):
    (hub.folder / "model.safetensors").unlink()
    tiny("llama").model.save_pretrained(hub.folder, max_shard_size="100KB")
    read_config(NAME)
    describe(NAME).open_weights()
    shard = next(hub.folder.parent.glob("cache/*/snapshots/*/model-00002-*"))
    shard.resolve().unlink()
    hub.downloads.clear()
    with pytest.raises(CheckpointError, match=f"{shard.name} is not in the cache"):
        describe(NAME, hub={"local_files_only": True}).open_weights()
    assert describe(NAME).open_weights()
    assert hub.downloads == [shard.name]


def test_an_override_on_the_first_load_does_not_spoil_the_second(hub):
    (hub.folder / "chat_template.jinja").write_text("saved")
    describe(NAME, chat_template="{{ 1 }}").open_weights()
    assert describe(NAME).tokenizer.templates.sources == {"default": "saved"}


def test_a_subfolder(hub):
    copy_of("gpt2", hub.folder / "inner")
    description = describe(NAME, hub={"subfolder": "inner"})
    assert "positions" in description.open_weights()


def test_an_unsupported_model_costs_one_small_file(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(UnsupportedError, match="AWQ"):
        describe(NAME)
    assert hub.downloads == ["config.json"]


def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    description = describe(NAME)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(CapacityError, match=r"KiB.*1000 B free.*HF_HUB_CACHE"):
        description.open_weights()
    assert "model.safetensors" not in hub.downloads


def test_the_first_load_uses_the_head_and_the_dtype_that_only_the_weights_tell(hub):
    random_model("llama").half().save_pretrained(hub.folder)
    edit_json(hub.folder / "config.json", tie_word_embeddings=True, dtype=...)
    with unstall.load(NAME, device="cpu") as first, unstall.load(NAME, device="cpu") as second:
        assert {part.encoding for part in first.placement.parts} == {"float16"}
        logits = first.logits([5, 9])
        assert (logits == second.logits([5, 9])).all()
        assert abs(logits - oracle_logits(tiny("llama").model, [5, 9])).max() < 0.05


def test_repositories_that_cannot_be_had(hub):
    with pytest.raises(CheckpointError, match=r"owner/other was not found.*hf auth login"):
        describe("owner/other")
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        describe(NAME, revision="v9")
    with pytest.raises(ArgumentError, match="revision"):
        describe(NAME, revision="../x")
    with pytest.raises(CheckpointError, match="local_files_only"):
        describe(NAME, hub={"local_files_only": True})
    hub.gated = True
    with pytest.raises(CheckpointError, match=r"gated\. Ask for access.*hf auth login"):
        describe(NAME)
