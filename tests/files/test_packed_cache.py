import errno
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import unstall
from tests.support.checkpoints import copy_of, edit_json, some_ids, tiny
from tests.support.tokenizers import write_llama_pieces
from unstall.backends.native import preparing
from unstall.cli import app
from unstall.core.errors import ArgumentError, UnstallError, UnstallWarning
from unstall.quant import packed_cache

CONTENT = np.random.default_rng(0).integers(0, 256, 300_000, np.uint8)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path / "cache"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnstallWarning)
        yield tmp_path / "cache"


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], preparing.pack_weights
    monkeypatch.setattr(preparing, "pack_weights", lambda *given, **more: calls.append(1) or pack(*given, **more))
    return calls


def is_built(key="a"):
    built = []
    found = packed_cache.cached(key, key, CONTENT.size, 2, lambda: built.append(1) or CONTENT)
    np.testing.assert_array_equal(found, CONTENT)
    return bool(built)


def is_built_with_one_warning(match):
    with pytest.warns(UnstallWarning, match=match) as caught:
        built = is_built()
    return built and len(caught) == 1


def titles():
    return [entry.title() for entry in packed_cache.entries()]


def logits(source, **keywords):
    with unstall.load(source, device="cpu", **{"quantize": "int4", **keywords}) as model:
        return model.logits(some_ids())


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_a_second_load_packs_nothing_and_gives_the_same_bits(folder, packings, quantize):
    fresh = logits(folder, quantize=quantize, threads=1)
    assert packings
    packings.clear()
    np.testing.assert_array_equal(logits(folder, quantize=quantize, threads=2, context=64), fresh)
    assert not packings


def test_floats_are_cached_unless_tiny_or_huge(folder, packings, monkeypatch):
    fresh = logits(folder, quantize=None)
    assert not titles()
    monkeypatch.setattr(preparing, "_LEAST_FLOAT_BYTES", 0)
    for _ in range(2):
        np.testing.assert_array_equal(logits(folder, quantize=None), fresh)
    assert len(packings) == 2
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", str(packed_cache.entries()[0].size))
    logits(folder, quantize=None, dtype="float16")
    assert titles()[0].startswith(f"{folder}, float32")


def test_a_thread_that_outlives_the_main_one_can_load(folder):
    script = (
        "import sys, threading, unstall\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    print(unstall.load(sys.argv[1], quantize='int8', device='cpu').placement.backend)\n"
        "threading.Thread(target=work).start()"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=120)
    assert (done.stdout, len(titles())) == ("native\n", 1), done.stderr


def test_a_draft_model_is_cached_too(folder, packings, tmp_path):
    draft = shutil.copytree(folder, tmp_path / "draft")
    logits(folder, draft=draft)
    packings.clear()
    logits(folder, draft=draft)
    assert (len(titles()), packings) == (2, [])


def test_whatever_changes_the_bytes_makes_a_new_entry(tmp_path, monkeypatch):
    source = copy_of("llama", tmp_path / "model")
    weights = source / "model.safetensors"

    def rewrite_keeping_size_and_time():
        before, content = weights.stat(), bytearray(weights.read_bytes())
        content[-2] ^= 0x40
        weights.write_bytes(content)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = [
        lambda: None,
        rewrite_keeping_size_and_time,
        lambda: edit_json(source / "config.json", rms_norm_eps=0.1),
        lambda: write_llama_pieces(source),
        lambda: monkeypatch.setattr(preparing, "CODE", 0),
        lambda: monkeypatch.setattr(preparing, "LAYOUT", "another"),
        lambda: monkeypatch.setattr(packed_cache, "FORMAT", 0),
    ]
    for count, change in enumerate(changes, 1):
        change()
        logits(source)
        assert len(titles()) == count


def test_an_adapter_does_not_get_the_base_models_entry(tmp_path):
    import copy

    import peft

    made = tiny("llama")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(made.model), config).save_pretrained(tmp_path / "lora")
    assert not np.array_equal(logits(made.folder), logits(made.folder, adapter=tmp_path / "lora"))


def flip(at):
    return lambda content: content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "longer": lambda content: content + b" ",
    "first bit": flip(0),
    "last bit": flip(CONTENT.size - 1),
    "label": flip(CONTENT.size),
    "hole": lambda content: content[:8192] + bytes(4096) + content[12288:],
    "swapped": lambda content: content[2**16 : 2**17] + content[: 2**16] + content[2**17 :],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(cache, damage):
    is_built()
    (path,) = cache.iterdir()
    assert os.name == "nt" or not path.stat().st_mode & 0o222
    path.chmod(0o600)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert len(titles()) == 1
    assert is_built_with_one_warning("packed again")
    assert not is_built()


def test_another_entry_under_this_name_is_not_believed(cache):
    is_built("a")
    (path,) = cache.iterdir()
    is_built("b")
    (set(cache.iterdir()) - {path}).pop().replace(path)
    assert is_built_with_one_warning("checksum")


def test_a_cache_that_cannot_be_a_folder_costs_one_warning(cache):
    cache.write_text("mine")
    assert is_built_with_one_warning("UNSTALL_CACHE")
    assert cache.read_text() == "mine"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_write_that_stops_half_way_leaves_nothing(cache, monkeypatch, error):
    def fail(label):
        assert [entry.partial for entry in packed_cache.entries()] == [True]
        raise error

    monkeypatch.setattr(packed_cache.json, "dumps", fail)
    if isinstance(error, OSError):
        assert is_built_with_one_warning("No space left")
    else:
        with pytest.raises(KeyboardInterrupt):
            is_built()
    assert not list(cache.iterdir())


def test_a_disk_without_room_is_not_filled(cache, monkeypatch):
    usage = shutil.disk_usage(cache.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert is_built_with_one_warning("1000 B free")
    assert not list(cache.iterdir())


def test_the_least_recently_used_entry_goes_first(monkeypatch):
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "0.7 MB")
    for age, key in enumerate("ab", 1):
        is_built(key)
        os.utime(packed_cache.entries()[0].path, (age, age))
    assert not is_built("a")
    is_built("c")
    assert sorted(titles()) == ["a", "c"]


def test_limits(cache, monkeypatch):
    for text, size in {"5GB": 5 * 10**9, " 5 gib ": 5 * 2**30, "4500M": 45 * 10**8, "": 32 * 2**30, "0": 0}.items():
        monkeypatch.setenv("UNSTALL_CACHE_LIMIT", text)
        assert packed_cache.limit() == size
    assert is_built()
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "100 KiB")
    assert is_built_with_one_warning("limit is 100.0 KiB")
    assert not cache.exists()
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "plenty")
    with pytest.raises(ArgumentError, match=r"UNSTALL_CACHE_LIMIT.*plenty"):
        is_built()


def test_abandoned_files_go_and_those_being_written_stay(cache):
    is_built()
    old, new = (cache / f"{'0' * 32}.unstall.{digit * 16}.partial" for digit in "12")
    old.touch()
    new.touch()
    os.utime(old, (1, 1))
    is_built()
    assert (old.exists(), new.exists()) == (False, True)


def test_processes_may_load_at_once(folder, cache):
    line = [sys.executable, "-m", "unstall", "run", folder, "-q", "int4", "--device", "cpu", "-p", "Hi", "-n", "8"]
    running = [subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    results = [process.communicate(timeout=120) for process in running]
    assert [process.returncode for process in running] == [0, 0]
    assert not any("warning" in errors for _, errors in results)
    assert [path.suffix for path in cache.iterdir()] == [".unstall"]
    with unstall.load(folder, quantize="int4", device="cpu") as model:
        assert [text for text, _ in results] == [model.generate("Hi", max_new_tokens=8).text + "\n"] * 2


def test_the_command_lists_and_clears_only_its_own_files_even_while_they_are_in_use(folder, cache):
    def command(*arguments):
        return CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False).stdout

    assert "0 files" in command()
    wanted = logits(folder)
    is_built("\x1b[2Jname")
    others = {cache / name for name in ("notes.txt", "model.unstall", f"{'a' * 32}.unstall.bak")}
    for path in others:
        path.write_text("mine")
    (inner := cache / f"{'a' * 32}.unstall").mkdir()
    listing = command("list")
    assert all(text in listing for text in (f"{folder}, int4", "?[2Jname", "2 files", str(cache), "32.00 GiB"))
    with unstall.load(folder, quantize="int4", device="cpu") as model:
        assert "Removed 2 files" in command("clear")
        np.testing.assert_array_equal(model.logits(some_ids()), wanted)
    assert set(cache.iterdir()) == {*others, inner}
    with pytest.raises(UnstallError, match="'list', 'clear'"):
        command("purge")


def test_a_file_that_windows_will_not_delete_stops_no_other_from_being_cleared(cache, monkeypatch):
    cache.mkdir()
    paths = [cache / f"{letter * 32}.unstall" for letter in "abc"]
    for used, path in enumerate(paths):
        path.touch()
        os.utime(path, (used, used))
    unlink = Path.unlink

    def unlink_unless_mapped(path, **options):
        if path == paths[1]:
            raise PermissionError(errno.EACCES, "Access is denied")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_mapped)
    with pytest.raises(UnstallError, match=r"1 of its 3 files.*Close any program"):
        CliRunner().invoke(app, ["cache", "clear"], catch_exceptions=False)
    assert list(cache.iterdir()) == [paths[1]]


def test_the_default_folder_is_the_users_cache(monkeypatch):
    import platformdirs

    monkeypatch.delenv("UNSTALL_CACHE")
    assert packed_cache.folder().is_relative_to(Path(platformdirs.user_cache_dir()))
