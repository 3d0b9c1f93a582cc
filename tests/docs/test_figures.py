import pytest

pytest.importorskip("tomllib", reason="the figures are written with Python 3.11 or later")

from benchmarks import figures
from benchmarks.report import ROOT

RESULTS = """
machine = "{machine}"
hardware = "Two cores of a {machine}"
commit = "{commit}"
outdated = "the kernels changed."
[tables.cpu]
command = "run"
markdown = '''
| Model | Speed |
|---|---|
| tiny | 12 |
'''
"""


def test_the_pages_hold_what_was_measured():
    stale = [path.name for path, text in figures.pages(ROOT).items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Edit benchmarks/measured/, and run: python -m benchmarks.figures"


def test_machines_share_a_table_and_each_names_its_commit(tmp_path):
    for machine, commit in (("Zen", "abc"), ("Xeon", "def")):
        (tmp_path / f"{commit}.toml").write_text(RESULTS.format(machine=machine, commit=commit))
    text = figures.joined("cpu", figures.read_tables(tmp_path))
    assert "| Zen | tiny | 12 |\n| Xeon | tiny | 12 |" in text
    assert "Two cores of a Xeon, at commit def. **Older than the code:** the kernels changed. From `run`." in text


def test_a_table_that_was_measured_again_must_replace_the_old_one(tmp_path):
    for commit in ("abc", "def"):
        (tmp_path / f"{commit}.toml").write_text(RESULTS.format(machine="Zen", commit=commit))
    with pytest.raises(ValueError, match="Zen has cpu at abc too"):
        figures.read_tables(tmp_path)
