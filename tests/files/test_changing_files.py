"""Weights that another program changes during a load: the old model or a clear error, and never a mix or a crash."""

import os
import shutil

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import copy_of, random_model, some_ids
from tests.support.gguf_files import converted, write_gguf
from tests.support.old_checkpoints import write_bin
from unstall.core.errors import CheckpointError
from unstall.files.tensor_file import TensorFile


def save(form, folder, seed):
    """Returns what to load, and the file with the weights."""
    model = random_model("llama", seed)
    copy_of("llama", folder)
    if form == "gguf":
        path = write_gguf(folder / "model.gguf", converted(model))
        return path, path
    if form == "bin":
        (folder / "model.safetensors").unlink()
        write_bin(folder, model.state_dict())
        return folder, folder / "pytorch_model.bin"
    model.save_pretrained(folder)
    return folder, folder / "model.safetensors"


@pytest.fixture(params=["safetensors", "bin", "gguf"])
def versions(request, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path / "cache"))
    return *save(request.param, tmp_path / "old", 0), save(request.param, tmp_path / "new", 1)[1]


def logits(source, **keywords):
    with unstall.load(source, device="cpu", threads=1, **keywords) as model:
        return model.logits(some_ids(4))


def before_a_read(monkeypatch, number, action):
    """Returns a list that gains an entry for each read."""
    reads, read_into = [], TensorFile._read_into

    def counted(self, buffer, offset):
        if len(reads) == number:
            action()
        reads.append(offset)
        return read_into(self, buffer, offset)

    monkeypatch.setattr(TensorFile, "_read_into", counted)
    return reads


def truncate(path, new):
    os.truncate(path, 100)


def overwrite(path, new):
    with path.open("r+b") as file:
        file.write(new.read_bytes())


def overwrite_keeping_the_time(path, new):
    before = path.stat()
    overwrite(path, new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [truncate, overwrite, *([overwrite_keeping_the_time] if os.name != "nt" else [])])
def test_a_change_in_place_is_an_error(versions, change, monkeypatch):
    source, path, new = versions
    original = path.read_bytes()
    with monkeypatch.context() as patch:
        reads = before_a_read(patch, None, None)
        logits(source)
    for number in (0, 1, 2, len(reads) // 2, len(reads) - 1):
        path.write_bytes(original)
        os.utime(path, (1, 1))
        wait_for_the_file_clock(path)
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="was changed after it was opened"):
            before_a_read(patch, number, lambda: change(path, new))
            logits(source)


def wait_for_the_file_clock(path):
    """It ticks every few milliseconds."""
    probe = path.with_name("probe")
    probe.write_bytes(b"1")
    while probe.stat().st_mtime_ns <= path.stat().st_ctime_ns:
        probe.write_bytes(b"1")


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace an open file")
def test_a_replaced_file_is_cached_as_the_one_that_was_opened(versions, monkeypatch):
    source, path, new = versions
    old_logits = logits(source, quantize="int4")
    shutil.rmtree(os.environ["UNSTALL_CACHE"])
    with monkeypatch.context() as patch:
        before_a_read(patch, 1, lambda: new.replace(path))
        assert np.array_equal(logits(source, quantize="int4"), old_logits)
    later = logits(source, quantize="int4")
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "0")
    assert np.array_equal(later, logits(source, quantize="int4"))
    assert not np.array_equal(later, old_logits)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not move an open file")
@pytest.mark.parametrize(
    "touch",
    [os.unlink, lambda path: path.chmod(0o400), lambda path: path.rename(f"{path}.1"), lambda p: os.link(p, f"{p}.1")],
)
def test_what_leaves_the_bytes_alone_is_no_error(touch, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"0123456789")
    file = TensorFile(path)
    wait_for_the_file_clock(path)
    touch(path)
    assert file.read_bytes(2, 5) == b"234"


def test_reading_where_there_is_no_preadv(versions, monkeypatch):
    expected = logits(versions[0])
    monkeypatch.delattr(os, "preadv", raising=False)
    assert np.array_equal(logits(versions[0]), expected)
