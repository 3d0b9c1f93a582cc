"""The logic of `python -m benchmarks.gpu`, at toy sizes on the CPU."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import stages
from benchmarks.gpu.models import REAL
from benchmarks.gpu.results import render
from unstall.passes.lower import weight_shapes


@pytest.mark.parametrize("name", REAL)
def test_the_baseline_has_the_same_matrices(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**REAL[name].config))
    ours = sum(shape[0] * shape[1] for shape in weight_shapes(REAL[name].spec).values() if len(shape) == 2)
    assert sum(weight.numel() for weight in model.parameters() if weight.ndim == 2) == ours


def test_stages_add_to_one_report_and_a_failure_stops_no_other(tmp_path, monkeypatch):
    def run_here(arguments, log):
        return "failed with status 1" if arguments[0] == "pytest" else stages.record(*arguments[1:])

    monkeypatch.setattr(command, "_run", run_here)
    monkeypatch.setattr(stages, "measure_bandwidth", lambda device: 1e10)
    options = ["--toy", "--out", str(tmp_path)]
    assert command.main(["tests", "Llama-7B", *options]) == 1
    assert "| Llama-7B over compiled transformers | - |" in (tmp_path / "report.md").read_text()
    assert command.main([*command.STAGES[2:], *options]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "| tests | failed with status 1 |" in report and "not measured" not in report
    assert all(f"| {name} | {REAL[name].batch} | {e} |" in report for name in REAL for e in ("int4", "transformers"))


def test_a_stage_that_fails_in_its_process_is_reported(tmp_path):
    assert command._run(["benchmarks.gpu.absent"], tmp_path / "a.log") == "failed with status 1; see a.log"
    assert "No module named" in (tmp_path / "a.log").read_text()


def test_targets_are_judged_on_bytes_over_time():
    common = {"model": "Llama-7B", "batch": 1, "gpu": "gpu", "software": "", "bandwidth": 1e12}
    report = render(
        [
            common | {"engine": "bfloat16", "bytes": 8e9, "step_ms": 10},
            common | {"engine": "int8", "bytes": 4e9, "step_ms": 8},
            common | {"engine": "transformers, compiled", "step_ms": 11},
        ]
    )
    for row in ("80% | at least 78% | met", "50% | at least 68% | **missed**", "1.10x | at least 1.15x | **missed**"):
        assert row in report
