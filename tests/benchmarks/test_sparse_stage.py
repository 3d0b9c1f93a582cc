"""The synthetic ReLU models have the sparsity that the benchmark says they have."""

import pytest

from benchmarks.cpu.bench import Bench
from benchmarks.cpu.stages import sparse
from benchmarks.cpu.synthetic import Shape, SyntheticModel
from benchmarks.report import Report
from unstall.backends.native.backend import ThreadPool
from unstall.backends.native.machine import instruction_set, start_machine


@pytest.mark.parametrize(
    "shape", [Shape(256, 1024, 0.1, rank=256), Shape(256, 1024, 0.3), Shape(256, 1024, 0.07, gated=False)]
)
def test_the_chosen_share_is_active_and_differs_by_token(shape):
    pool = ThreadPool(start_machine(instruction_set(), 2), instruction_set(), 2)
    active = SyntheticModel(pool, shape, 2, sparse.PRECISIONS["bfloat16"][0], True).active_neurons(list(range(32)))
    assert active.shape == (2, 32, 1024)
    assert active.mean() == pytest.approx(shape.active, rel=0.15)
    assert (active[:, 1:] & active[:, :-1]).mean() == pytest.approx(shape.active**2, rel=0.4)


def test_the_stage_labels_its_figures(tmp_path):
    sparse.run(Bench(None, Report(tmp_path, 2, 1), 2, 1, smoke=True), "sparse")
    report = (tmp_path / "report.md").read_text()
    assert "Synthetic" in report and "int4 decode, sparse over dense" in report
