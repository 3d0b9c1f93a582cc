"""The screen, the page and the trace."""

import html
import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
from rich.cells import cell_len

import unstall
from tests.doctor.cases import ONE_CORE, WITH_GPU, layers, measured
from tests.doctor.test_findings import BROKEN, PLANTED
from unstall.doctor.records import HOST, MATRICES, Race, Trouble
from unstall.doctor.report import Report
from unstall.doctor.trace import chrome_trace
from unstall.model import runtime_of

HOSTILE = '\x1b[2J\x9b\u202e[bold]{{7*7}}"></title><img src=x onerror=alert(1)>' + "模型" * 60
EVERYTHING = Report(
    replace(WITH_GPU, processor=HOSTILE, triton_trouble=Trouble(HOSTILE, HOSTILE)),
    measured(
        {MATRICES: 900, HOST: 1100},
        name=HOSTILE,
        weights=layers(*["cpu"] * 79, "disk", encoding="float32"),
        threads=1,
        step_tokens=(17, 18),
        quantization=Race(0.9, 0.1, 1),
        notes=(HOSTILE,),
    ),
    beside=measured(interface="command"),
)
REPORTS = {
    **{name: Report(machine, m) for name, (machine, m, _) in PLANTED.items()},
    "everything": EVERYTHING,
    "a machine": Report(ONE_CORE),
    "a broken machine": Report(replace(WITH_GPU, triton_trouble=BROKEN)),
}
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
# Runs in a page that holds the report in frames, as the report itself allows no script.
INSPECT = """
onload = () => document.querySelector("output").textContent = JSON.stringify(Array.from(window, ({document: d}) => ({
  width: d.documentElement.clientWidth,
  widest: Math.max(...[...d.querySelectorAll("main *")].map(e => e.getBoundingClientRect().right)),
  scrolls: d.documentElement.scrollWidth > d.documentElement.clientWidth,
  background: getComputedStyle(d.body).backgroundColor,
  text: getComputedStyle(d.body).color,
  name: d.querySelector("#name").textContent,
  foreign: d.querySelectorAll("img, script, link, iframe, [src], [href]").length,
  findings: [...d.querySelectorAll("#findings h2")].map(e => e.firstChild.textContent.trim()),
  pictures: ["#time .stack i", "#speed .beside i", "#positions polyline", "#placement .stack i"]
    .map(selector => d.querySelector(selector).getBoundingClientRect().width),
  bars: [...d.querySelectorAll("#time .stack i")].map(e => e.getBoundingClientRect().width),
})));
"""


@pytest.mark.parametrize("name", REPORTS)
def test_the_text_fits_one_screen_and_leads_with_the_verdict(name):
    report = REPORTS[name]
    lines = str(report).split("\n")
    assert len(lines) < 24 and max(map(cell_len, lines)) <= 80
    assert lines[0] == report.to_dict()["verdict"]
    assert all(map(str.isprintable, lines))
    assert [found.id for found in report.findings if found.id not in str(report)] == []
    assert all(found.fix.splitlines()[-1].strip() in str(report) for found in report.findings[:1])


def test_the_text_is_ascii_where_the_output_is_not_unicode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert str(REPORTS["host-bound"]).isascii()


def test_every_report_makes_a_page_and_a_bad_path_is_refused(tmp_path):
    for report in REPORTS.values():
        report.save_html(tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert page.startswith("<!doctype html>") and not re.search(r"https?:|url\(|@import", page)
    with pytest.raises(unstall.UnstallError, match="Cannot write"):
        EVERYTHING.save_html(tmp_path / "missing" / "report.html")


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_in_a_browser(tmp_path):
    EVERYTHING.save_html(tmp_path / "report.html")
    page = html.escape((tmp_path / "report.html").read_text(encoding="utf-8"))
    looks = [(1100, "light"), (1100, "dark"), (340, "light")]
    frames = "".join(
        f'<iframe style="width:{w}px;color-scheme:{scheme}" srcdoc="{page}"></iframe>' for w, scheme in looks
    )
    holder = tmp_path / "holder.html"
    holder.write_text(f"<meta charset=utf-8><output></output>{frames}<script>{INSPECT}</script>", encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", holder.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    light, dark, phone = seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", shown)[1]))

    def brightness(colour):
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert brightness(light["background"]) > 200 > 60 > brightness(light["text"])
    assert brightness(dark["text"]) > 200 > 60 > brightness(dark["background"])
    assert phone["width"] <= 340
    for look in seen:
        assert look["widest"] <= look["width"] and not look["scrolls"]
        assert (look["name"], look["foreign"]) == (re.sub("[\x1b\x9b\u202e]", "?", HOSTILE), 0)
        assert look["findings"] == [found.id for found in EVERYTHING.findings]
        assert min(look["pictures"]) > 0
        assert look["bars"][0] / look["bars"][1] == pytest.approx(1100 / 900, rel=0.02)


def test_the_trace_has_each_op_inside_its_layer_and_step_and_the_host_between_steps(folder):
    with (
        unstall.load(folder, device="cpu", draft=None) as model,
        runtime_of(model).backend.tracing() as steps,
    ):
        model.generate([5, 6, 7], max_new_tokens=3, ignore_eos=True)
    spans = [event for event in json.loads(chrome_trace("a", steps))["traceEvents"] if event["ph"] == "X"]

    def inside(outer, category=None):
        start, stop = outer["ts"] - 1e-4, outer["ts"] + outer["dur"] + 1e-4
        found = [one for one in spans if one is not outer and start <= one["ts"] and one["ts"] + one["dur"] <= stop]
        return [one for one in found if one["cat"] == category or (category is None and "op" in one["args"])]

    top = [one for one in spans if one["cat"] in ("step", "host")]
    assert [one["args"].get("tokens") for one in top] == [3, None, 1, None, 1]
    assert all(after["ts"] == pytest.approx(one["ts"] + one["dur"]) for one, after in pairwise(top))
    assert [one["args"]["op"] for one in inside(top[2])] == [
        label.name if label.layer is None else f"layers.{label.layer}.{label.name}" for label, _ in steps[1].ops
    ]
    first, second = inside(top[2], "layer")
    assert (first["name"], second["name"]) == ("layers.0", "layers.1")
    assert {"qkv", "attend", "down"} <= {one["name"] for one in inside(second)}
