"""Downloads, through the hub's real client and a stand-in for the hub on loopback."""

import shutil
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, errors, hf_hub_download

import unstall
from tests.support.checkpoints import checkpoint_of, copy_of, edit_json, oracle_logits, random_model, tiny
from tests.support.hub import NAME, serving
from tests.support.tokenizers import write_byte_level
from unstall.core.errors import ArgumentError, CapacityError, CheckpointError, UnsupportedError
from unstall.files import hub as hub_module
from unstall.formats.opening import read_config


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_byte_level(copy_of("llama", tmp_path / "repository"))
    for unneeded in ("pytorch_model.bin", "vocab.json", "modeling.py", "model.onnx"):
        (folder / unneeded).write_text("unneeded")
    with serving(folder, tmp_path / "cache", monkeypatch) as served:
        yield served


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    checkpoint = checkpoint_of(NAME)
    assert set(hub.downloads) == {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert checkpoint.identity() is None
    checkpoint.open_weights()
    assert hub.downloads[4:] == ["model.safetensors"]
    hub.requests.clear()
    again = checkpoint_of(f"https://huggingface.co/{NAME}/")
    again.open_weights()
    assert hub.requests == [] and again.identity()
    checkpoint_of(NAME, hub={"force_download": True}).open_weights()
    assert len(hub.downloads) == 10


def test_a_download_that_was_interrupted_is_completed(hub):
    (hub.folder / "model.safetensors").unlink()
    tiny("llama").model.save_pretrained(hub.folder, max_shard_size="100KB")
    read_config(NAME)
    checkpoint_of(NAME).open_weights()
    shard = next(hub.folder.parent.glob("cache/*/snapshots/*/model-00002-*"))
    shard.resolve().unlink()
    hub.downloads.clear()
    with pytest.raises(CheckpointError, match=f"{shard.name} is not in the cache"):
        checkpoint_of(NAME, hub={"local_files_only": True}).open_weights()
    assert checkpoint_of(NAME).open_weights()
    assert hub.downloads == [shard.name]


def test_an_override_on_the_first_load_does_not_spoil_the_second(hub):
    (hub.folder / "chat_template.jinja").write_text("saved")
    checkpoint_of(NAME, chat_template="{{ 1 }}").open_weights()
    assert checkpoint_of(NAME).tokenizer.templates.sources == {"default": "saved"}


def test_a_subfolder(hub):
    copy_of("gpt2", hub.folder / "inner")
    checkpoint = checkpoint_of(NAME, hub={"subfolder": "inner"})
    assert "positions" in checkpoint.open_weights()


def test_an_unsupported_model_costs_one_small_file(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(UnsupportedError, match="hqq"):
        checkpoint_of(NAME)
    assert hub.downloads == ["config.json"]


def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    checkpoint = checkpoint_of(NAME)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(CapacityError, match=r"KiB.*1000 B free.*HF_HUB_CACHE"):
        checkpoint.open_weights()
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
        checkpoint_of("owner/other")
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        checkpoint_of(NAME, revision="v9")
    with pytest.raises(ArgumentError, match="revision"):
        checkpoint_of(NAME, revision="../x")
    with pytest.raises(CheckpointError, match="local_files_only"):
        checkpoint_of(NAME, hub={"local_files_only": True})
    hub.gated = True
    with pytest.raises(CheckpointError, match=r"gated\. Ask for access.*hf auth login"):
        checkpoint_of(NAME)


def fill_cache(*names):
    """As another program does, which asks for only some files."""
    for name in names:
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(NAME, name, cache_dir=constants.HF_HUB_CACHE)


BARE = ("config.json", "model.safetensors", "tokenizer.json")


def test_a_half_filled_cache_is_completed_once(hub):
    edit_json(hub.folder / "generation_config.json", eos_token_id=[7, 9])
    (hub.folder / "chat_template.jinja").write_text("saved")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    fill_cache("config.json", "model.safetensors", "vocab.json")
    for _ in range(2):
        hub.requests.clear()
        loaded = checkpoint_of(NAME)
        assert loaded.end_tokens[:2] == (7, 9)
        assert loaded.tokenizer.templates.sources == {"default": "saved", "tool_use": "tools"}
    assert hub.requests == []
    assert {"tokenizer.json", "tokenizer_config.json"} < set(hub.downloads)
    assert hub.downloads.count("model.safetensors") == 1


def test_files_that_transformers_found_absent_cost_no_request(hub):
    fill_cache(*BARE, *hub_module._OPTIONAL_FILES)
    hub.requests.clear()
    checkpoint_of(NAME).open_weights()
    assert hub.requests == []


def test_a_half_filled_cache_serves_when_the_hub_does_not(hub, waits, recwarn):
    fill_cache(*BARE)
    hub.requests.clear()
    assert checkpoint_of(NAME, hub={"local_files_only": True}).open_weights()
    assert hub.requests == [] and not [w for w in recwarn if w.category is unstall.UnstallWarning]
    for statuses in ([401], [503] * 3):
        hub.busy = statuses
        with pytest.warns(unstall.UnstallWarning, match="did not say whether the cached copy.*HF_HUB_OFFLINE"):
            assert checkpoint_of(NAME).open_weights()
    read_config(NAME)
    with pytest.warns(unstall.UnstallWarning) as caught:
        checkpoint_of(NAME, hub={"local_files_only": True})
    assert any("lacks generation_config.json" in str(warning.message) for warning in caught)


@pytest.fixture
def waits(monkeypatch):
    """Ours, and those of the hub's client."""
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_at_every_request(hub, waits, status, tmp_path):
    checkpoint_of(NAME).open_weights()
    for served in range(len(hub.requests)):
        hub.busy = [*[None] * served, status]
        assert checkpoint_of(NAME, hub={"cache_dir": tmp_path / str(served)}).open_weights()
        assert not hub.busy


def test_a_hub_that_stays_busy_is_given_up(hub, waits):
    hub.busy = [503] * 50
    with pytest.raises(CheckpointError, match="503"):
        checkpoint_of(NAME)
    assert waits == [1, 2, 4, 8, 8]
    hub.busy, hub.busy_headers = [429], {"Retry-After": "20"}
    checkpoint_of(NAME)
    assert waits[5:] == [20]
    hub.busy, hub.busy_headers = [429], {"Retry-After": "3000"}
    with pytest.raises(CheckpointError, match="try again later"):
        checkpoint_of(NAME, hub={"force_download": True})
