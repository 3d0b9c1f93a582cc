import importlib.metadata
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import unstall
from unstall.core import extras


@pytest.fixture
def installed(monkeypatch):
    def install(**versions):
        monkeypatch.setattr(extras, "find_spec", versions.get)
        monkeypatch.setattr(importlib.metadata, "version", versions.get)

    return install


@pytest.mark.parametrize(("name", "packages"), [("hf", extras.HF), ("cuda", extras.CUDA), ("server", extras.SERVER)])
def test_a_hint_installs_what_the_extra_would(name, packages):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = map(Requirement, project["optional-dependencies"][name])
    wanted = [f"{one.name}{one.specifier}" for one in declared if not one.marker or one.marker.evaluate()]
    assert [package.requirement for package in packages] == wanted


def test_one_message_names_all_that_is_missing_or_too_old(installed):
    installed(transformers="4.9.2")
    with pytest.raises(ImportError) as caught:
        extras.require("unstall.hf", extras.HF)
    assert isinstance(caught.value, unstall.UnstallError)
    assert str(caught.value) == (
        "unstall.hf needs torch and transformers: torch is not installed; transformers 4.9.2 is older than 4.57. "
        'Run: pip install "torch>=2.6" "transformers>=4.57"'
    )


@pytest.mark.parametrize(
    ("version", "works"),
    [("2.5.1+cu121", False), ("2.6", True), ("2.6.0a0+df5bbc0", True), ("2.10.0.dev20250901", True), ("3.0", True)],
)
def test_versions_compare_as_numbers(installed, version, works):
    installed(torch=version)
    assert (extras.shortfall(extras.TORCH) is None) == works


def test_the_drop_in_and_the_torch_back_end_check_their_floors(installed, monkeypatch, folder):
    installed(torch="2.5.1", transformers="4.57.1")
    monkeypatch.delitem(sys.modules, "unstall.hf", raising=False)
    message = r'torch 2.5.1 is older than 2.6. Run: pip install "torch>=2.6"$'
    with pytest.raises(ImportError, match=message):
        importlib.import_module("unstall.hf")
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.load(folder, device="cpu", backend="torch")
