import sys
from xml.etree import ElementTree

import pytest

from benchmarks.cpu import chart
from benchmarks.report import Report, table, target
from benchmarks.turns import Ratio


@pytest.mark.parametrize(
    ("measured", "at_most", "verdict"),
    [
        (Ratio(1.5, 1, 2), False, "met"),
        (Ratio(1.49, 1, 9), False, "**missed**"),
        (1.4, True, "met"),
        (1.6, True, "**missed**"),
        (0.0, False, "**missed**"),
        (None, True, "not measured"),
    ],
)
def test_verdicts(measured, at_most, verdict):
    assert target("check", measured, 1.5, at_most=at_most)[-1] == verdict


def test_a_peers_message_stays_in_its_cell():
    assert table("abc", [("x | y\nz", None)]).splitlines()[-1] == r"| x \| y z | - |  |"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_stage_run_alone_replaces_only_its_own_section(tmp_path):
    first = Report(tmp_path, 2, 5)
    first.section("one", "kept")
    first.section("two", "stale")
    Report(tmp_path, 2, 5).section("two", "fresh")
    text = (tmp_path / "report.md").read_text()
    assert "kept" in text and "fresh" in text and "stale" not in text


def test_bars_are_in_proportion_to_the_medians():
    rows = [chart.Row("a & b", True, ([10, 40, 90],)), chart.Row("<c>", False, ([10],))]
    picture = ElementTree.fromstring(chart.draw("title", "machine", ["Decode"], rows))
    _background, ours, theirs = (float(bar.get("width")) for bar in picture.findall("{*}rect"))
    assert ours == pytest.approx(4 * theirs, rel=0.01)
    assert {"a & b", "<c>"} <= {text.text for text in picture.findall("{*}text")}
