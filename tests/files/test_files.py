"""Local checkpoints: both formats, and files that are not what the user thinks."""

import json
import os
import pickle
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    edit_json,
    oracle_logits,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.old_checkpoints import write_bin
from tests.support.tokenizers import write_byte_level
from unstall.core.errors import ArgumentError, CheckpointError, UnstallError
from unstall.files.shards import open_shards

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def load(source):
    return checkpoint_of(source).open_weights()


def without_weights(folder):
    (copy_of("llama", folder) / "model.safetensors").unlink()
    return folder


def save(path, state, zipped=True):
    import torch
    from safetensors.torch import save_file

    if path.suffix == ".bin":
        torch.save(state, path, _use_new_zipfile_serialization=zipped)
    else:
        save_file(state, path)
    return path


def test_shards_and_a_missing_one(tmp_path):
    model, ids = tiny("llama").model, some_ids()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_logits(reference_logits(checkpoint_of(tmp_path), ids), oracle_logits(model, ids))
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"1 of . files are missing .{shard.name}"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match="shards but not their index"):
        load(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_gives_the_values_that_torch_saved(zipped, tmp_path):
    import torch

    base = torch.randn(7, 5)
    state = {"plain": base, "transposed": base.T, "slice": base[2:, 1:3], "parameter": torch.nn.Parameter(base[0] + 1)}
    state |= {str(dtype): base.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)}
    tensors = open_shards([save(tmp_path / "a.bin", {"mask": base > 0, "scalar": base.sum(), **state}, zipped)])
    for name, tensor in state.items():
        rows = tensors[name].read(1, 4)
        assert rows.flags.c_contiguous and rows.flags.aligned
        assert np.array_equal(rows.astype(np.float32), tensor.detach().float().numpy()[1:4])


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("form", ["zipped", "legacy", "bare"])
def test_a_pickle_with_code_is_refused_unrun(form, tmp_path):
    path, state = without_weights(tmp_path) / "pytorch_model.bin", {"a": MakesAFolder(tmp_path / "ran")}
    if form == "bare":
        path.write_bytes(pickle.dumps(state))
    else:
        save(path, state, zipped=form == "zipped")
    with pytest.raises(CheckpointError, match=r"more than tensors.*mkdir"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_training_checkpoint_is_not_a_model(tmp_path):
    write_bin(without_weights(tmp_path), {"epoch": 3})
    with pytest.raises(CheckpointError, match="more than tensors"):
        load(tmp_path)


@pytest.mark.parametrize(("name", "zipped"), [("a.safetensors", None), ("a.bin", True), ("a.bin", False)])
def test_damage_anywhere_gives_a_clear_error_or_readable_tensors(name, zipped, tmp_path):
    import torch

    whole = save(tmp_path / name, {"a": torch.ones(3, 4), "b": torch.ones(5).half()}, zipped).read_bytes()
    rng = random.Random(0)
    for trial in range(200):
        path, position = tmp_path / f"{trial}{name}", rng.randrange(len(whole))
        if trial % 4 == 0:
            path.write_bytes(whole[:position])
            with pytest.raises(CheckpointError, match="truncated or damaged"):
                open_shards([path])
            continue
        path.write_bytes(whole[:position] + bytes([rng.randrange(256)]) + whole[position + 1 :])
        with suppress(UnstallError):
            for tensor in open_shards([path]).values():
                assert tensor.read(0, tensor.shape[0]).shape == tensor.shape


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        ("model.safetensors", b"<!DOCTYPE html>", "web page"),
        ("pytorch_model.bin", b"tjgg\1\0\0\0", "old GGML"),
        ("model.q4.gguf", b"GGUF", "truncated"),
        ("quantize_config.json", b'{"bits": 3}', "bits to 3"),
        ("README.md", b"", "has no weights"),
        ("config.json", b'{"model_type": "llama",}', "not valid JSON.*line 1"),
        ("config.json", b"[" * 100000, "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors.index.json", b"{}", "weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b.safetensors"}}', "outside the checkpoint"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_folder_that_is_not_what_it_seems(name, content, message, tmp_path):
    (without_weights(tmp_path) / name).write_bytes(content)
    with pytest.raises(UnstallError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ggml-model.bin", b"tjgg", "old GGML"),
        ("model.gguf", b"GGUF", "truncated"),
        ("model.gguf", LFS_POINTER, "Git LFS"),
        ("model.safetensors", b"", "Give the folder"),
    ],
)
def test_a_single_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnstallError, match=message):
        checkpoint_of(tmp_path / name)


def test_sources_that_are_not_models(tmp_path):
    with pytest.raises(CheckpointError, match="no folder"):
        checkpoint_of(tmp_path / "absent")
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        checkpoint_of(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/no/such/base")
    with pytest.raises(CheckpointError, match=r"adapter for '/no/such/base'.*Load the base model with adapter="):
        checkpoint_of(tmp_path)
    for source in (None, "", 7):
        with pytest.raises(ArgumentError):
            checkpoint_of(source)


@pytest.mark.parametrize(
    ("suffix", "dtype", "message"), [("weight", "float8_e4m3fn", "no weight_scale"), ("qweight", "int32", "no scales")]
)
def test_quantised_tensors_under_an_ordinary_config(suffix, dtype, message, tmp_path):
    import torch

    state, module = dict(tiny("llama").model.state_dict()), "model.layers.1.mlp.up_proj"
    state[f"{module}.{suffix}"] = state.pop(f"{module}.weight").to(getattr(torch, dtype))
    save(without_weights(tmp_path) / "model.safetensors", state)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_the_stored_type_comes_from_the_tensors_when_the_config_is_silent(tmp_path):
    edit_json(without_weights(tmp_path) / "config.json", dtype=...)
    write_bin(tmp_path, {name: tensor.half() for name, tensor in tiny("llama").model.state_dict().items()})
    assert checkpoint_of(tmp_path).stored_dtype == "float16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, tmp_path):
    path = copy_of("llama", tmp_path) / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert checkpoint_of(tmp_path).spec == checkpoint_of(tiny("llama").folder).spec


def test_identity_follows_the_weights_and_the_config(tmp_path):
    first = checkpoint_of(copy_of("llama", tmp_path)).identity()
    assert first == checkpoint_of(tmp_path).identity()
    config = json.loads((tmp_path / "config.json").read_text()) | {"rms_norm_eps": 0.5}
    assert first != checkpoint_of(tmp_path, config=config).identity()
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert first != checkpoint_of(tmp_path).identity()


def test_loading_imports_nothing_heavy(tmp_path):
    write_bin(write_byte_level(without_weights(tmp_path), chat_template="{{ 1 }}"), tiny("llama").model.state_dict())
    script = (
        "import sys, unstall.formats.opening as o; "
        "o.open_checkpoint(sys.argv[1], o.LoadOptions()).open_weights(); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "transformers", "huggingface_hub", "jinja2", "sentencepiece"} & set(modules.split())
