"""A program written against a release keeps working. Lines are added to `interface.txt`, and never changed."""

import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import unstall
from tests.released import surface
from unstall.cli import app

HERE = Path(__file__).parent


def test_all_that_was_released_is_still_there(model, folder):
    released = set((HERE / "interface.txt").read_text(encoding="utf-8").splitlines())
    now = {
        *surface.names(),
        *surface.fields(model),
        *surface.flags(),
        *surface.json_keys(folder),
        *surface.server(model),
    }
    assert len(released) > 400
    assert sorted(released - now) == []


@pytest.fixture
def old_entry(tmp_path, monkeypatch):
    """An entry of the packed-weight cache's format 1, written by ab442dc. It holds 64 counting bytes."""
    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path))
    [written] = HERE.glob("*.unstall")
    entry = Path(shutil.copy(written, tmp_path))
    os.utime(entry, (1e9, 1e9))
    return entry


def test_an_old_cache_entry_is_listed_and_cleared(old_entry):
    assert "an older model, int4, avx2" in CliRunner().invoke(app, ["cache", "list"]).stdout
    assert "Removed 1 file" in CliRunner().invoke(app, ["cache", "clear"]).stdout
    assert not old_entry.exists()


def test_an_old_cache_entry_stays_until_its_room_is_needed(old_entry, folder, monkeypatch):
    unstall.load(folder, quantize="int8", device="cpu").close()
    [new_entry] = set(old_entry.parent.iterdir()) - {old_entry}
    assert old_entry.exists()

    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", str(new_entry.stat().st_size))
    new_entry.unlink()
    unstall.load(folder, quantize="int8", device="cpu").close()
    assert list(old_entry.parent.iterdir()) == [new_entry]
