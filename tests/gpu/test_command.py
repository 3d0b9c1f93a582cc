"""`python -m benchmarks.gpu`: its parts, and all of it at toy sizes on the CPU."""

import json
import subprocess
import sys
import time
import zipfile
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import kit, pocket
from benchmarks.gpu.jobs import Job, Setting, Stage, Target
from benchmarks.gpu.models import REAL
from benchmarks.gpu.results import STOPPED, Results, write_row
from benchmarks.gpu.rounding import IMPORTED, rounded
from benchmarks.gpu.stages import stages_for
from benchmarks.report import ROOT
from unstall.passes.lower import weight_shapes


@pytest.mark.parametrize("name", REAL)
def test_the_baseline_has_the_same_matrices(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**REAL[name].config))
    ours = sum(shape[0] * shape[1] for shape in weight_shapes(REAL[name].spec).values() if len(shape) == 2)
    assert sum(weight.numel() for weight in model.parameters() if weight.ndim == 2) == ours


def test_rounding_keeps_the_values_as_well_as_the_bits_allow():
    values = np.random.default_rng(0).standard_normal((8, 512), np.float32) / 10
    for name, encoding in IMPORTED.items():
        error = np.linalg.norm(rounded(values, encoding).decode() - values) / np.linalg.norm(values)
        assert error < (0.04 if name.startswith("fp8") else 2.6 / 2**encoding.bits), name


def test_the_trained_weights_are_rounded_only_as_far_as_the_limit_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    original, file = kit._toy_checkpoint(), tmp_path / "packed.zip"

    def error(most_bytes):
        pocket.pack(original, file, most_bytes)
        pocket.unpack(file, tmp_path / "copy")
        assert file.stat().st_size <= (most_bytes or np.inf)
        first, second = (pocket.load_file(folder / "model.safetensors") for folder in (original, tmp_path / "copy"))
        return max(((first[name] - second[name]).norm() / first[name].norm()).item() for name in first)

    assert 0 == error(None) < error(80_000) < error(55_000) < 0.4
    with pytest.raises(ValueError, match="Raise --mebibytes"):
        error(10_000)


def test_only_the_wheels_that_are_lacking_are_unpacked(tmp_path):
    setting = Setting(tmp_path)
    setting.kit.mkdir()
    for name in ("numpy", "absent_here"):
        with zipfile.ZipFile(setting.kit / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    assert [path.name for path in kit.unpack_wheels(setting).iterdir()] == ["absent_here"]


def test_each_job_has_files_of_its_own(tmp_path):
    stages = stages_for(Setting(tmp_path))
    files = [Results(Setting(tmp_path), stages).rows_file(job) for stage in stages.values() for job in stage.jobs]
    assert len(set(files)) == len(files)


@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [
        (0.1, 0, "passed"),
        (0.3, 0, "**failed**: job: Error is 0.30x, not at most 0.20x"),
        (float("nan"), 0, "**failed**: job: Error is nanx"),
        (0.1, -11, "**failed** with status -11: its last words"),
        (0.1, STOPPED, STOPPED),
    ],
)
def test_a_wrong_result_fails_its_job_and_a_slow_one_is_only_reported(tmp_path, error, status, outcome):
    job = Job("job", "", targets=(Target("Speed", 1), Target("Error", 0.2, at_most=True, fails=True)))
    results = Results(Setting(tmp_path), {"stage": Stage([job, replace(job, name="other")])})
    write_row(results.rows_file(job), {"table": "Figures", "Speed": 0.5, "Error": error})
    results.log_file(job).write_text("a traceback\nits last words\n")
    assert results.end(job, status, 1).startswith(outcome)
    assert (results.has_passed(job), results.has_ended(job)) == (outcome == "passed", status != STOPPED)
    report = (tmp_path / "report.md").read_text()
    assert "| job: Speed | 0.50x | at least 1.00x | **missed** |" in report
    assert "| other: Speed | - | at least 1.00x | not measured |" in report


def command(out, *arguments):
    words = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--out", out, *arguments]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_stage_passes_on_toys(tmp_path):
    pytest.importorskip("triton")
    done = command(tmp_path, "--mebibytes", "0.08")
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()[-6000:]
    report = (tmp_path / "report.md").read_text()
    unmeasured = [line for line in report.splitlines() if "not measured" in line]
    assert len(unmeasured) == 4 and all(line.startswith("| tests of") for line in unmeasured)
    assert "The CPU stood in for the GPU" in report and "## For the manual" in report

    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    replying = {row["Job"]: row["KL, replying"] for row in rows if "KL, replying" in row}
    assert replying["trained, q4_0, 8-bit prefill"] > 2 * replying["trained, q4_0"], "the switch did not arrive"
    assert not [row for row in rows if "Fault" in row]
    assert {path.name for path in (tmp_path / "work").iterdir()} == {"wheels", "trained", "llama-source", "llama-build"}
    assert "==" not in command(tmp_path, "--resume").stdout


@pytest.mark.slow
def test_a_failure_stops_no_other_job_and_the_limit_ends_a_job_with_its_children(tmp_path):
    started, program = tmp_path / "started", tmp_path / "llama-bench"
    program.write_text(f"#!/bin/sh\necho $$ > {started}\nexec sleep 600\n")
    program.chmod(0o755)
    script = f"""
import time
from pathlib import Path
from benchmarks.gpu import running
from benchmarks.gpu.__main__ import main

started, clock, wait = Path({str(started)!r}), time.monotonic, running.wait
running._PRELOADED = running._PRELOADED_FOR_CPU = []
running.wait = lambda jobs, seconds: wait(jobs, 0.05)
time.monotonic = lambda: clock() + 3600 * (started.exists() and bool(started.read_text()))
jobs = [running.Job("is broken", "kit.absent"), running.Job("hangs", "kit.build_llama"), running.Job("last", "")]
import benchmarks.gpu.stages as stages
stages.stages_for = lambda setting: {{"stage": stages.Stage(jobs)}}
raise SystemExit(main(["--out", {str(tmp_path)!r}, "--llama", {str(tmp_path)!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "is broken: **failed** with status 1: AttributeError" in done.stdout, done.stderr
    assert f"hangs: {STOPPED}" in done.stdout and "2 jobs left" in done.stdout
    for _ in range(100):
        if not is_running(int(started.read_text())):
            return
        time.sleep(0.1)
    pytest.fail("the job's child outlived it")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
