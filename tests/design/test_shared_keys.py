"""Layers that read another's keys and values, and embeddings for each layer: both reach across a cut in a program."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pytest

from tests.gpu.test_ranks import SETTINGS, Threads
from tests.gpu.test_split import CPU, GPU, OTHER, assert_matches_unsplit, opened, planned
from tests.native.probes import error, logits
from tests.support.opening import open_whole, whole_partition
from tests.support.reference import ReferenceBackend
from tests.support.specs import SHARING_SPEC as SPEC
from tests.support.specs import make_step, random_weights
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.backends.traits import stand_in
from unstall.ir.step import Limits
from unstall.ir.weights import ArraySource
from unstall.passes.pick_early import pick_early
from unstall.placement.hardware import Hardware
from unstall.placement.planner import find_layout
from unstall.placement.sizing import fit_whole
from unstall.placement.splitting import Assignment
from unstall.quant.supply import WeightSupply

IDS = np.random.default_rng(0).integers(0, SPEC.vocabulary, 300).tolist()
LONG = replace(SETTINGS, context=512, cache_tokens=512)


def drawn(backend, step):
    return np.stack([np.asarray(each.logits) for each in backend.submit(step).result()])


def test_the_sharing_layers_run_only_for_draws():
    ops = pick_early(whole_partition("native", SPEC, SETTINGS).program.ops)
    assert {weight.layer for op in ops if op.out.rows == "tokens" for weight in op.weights} == {None, 0, 1}


def test_so_they_do_on_torch(monkeypatch):
    backend, rows = open_whole("torch", SPEC, random_weights(SPEC), SETTINGS), []
    run = backend.ops.run

    def counted(op, inputs):
        rows.extend(inputs.shape.tokens for _ in op.stores)
        run(op, inputs)

    monkeypatch.setattr(backend.ops, "run", counted)
    backend.submit(make_step((IDS[:32], 0, range(4)))._replace(draws=())).result()
    backend.submit(make_step((IDS[32:48], 32, range(4)), last_only=True)).result()
    assert rows == [32, 32, 16, 16, 1, 1]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_any_rows_of_a_batch_can_be_drawn_from(backend):
    weights, ours = random_weights(SPEC), open_whole(backend, SPEC, random_weights(SPEC), SETTINGS)
    step = make_step((IDS[:50], 0, range(4)), (IDS[50:53], 0, [4]), (IDS[53:60], 0, [5]))
    step = step._replace(draws=tuple(step.draws[row] for row in (0, 20, 21, 22, 49, 53, 59)))
    reference = ReferenceBackend(SPEC, weights, Limits(ours.limits.page_size, 8, 64, 64))
    assert error(drawn(ours, step), drawn(reference, step)) < 1e-4


def test_the_bits_do_not_depend_on_chunks_draws_or_threads():
    def run(threads, *cuts, last_only):
        backend = open_whole("native", SPEC, random_weights(SPEC), replace(LONG, dtype=None, threads=threads))
        for start, stop in pairwise(cuts):
            rows = drawn(backend, make_step((IDS[start:stop], start, range(10)), last_only=last_only))
        return rows[-1]

    expected = run(1, 0, 100, 200, 300, last_only=False)
    assert np.array_equal(run(2, 0, 256, 300, last_only=True), expected)
    assert np.array_equal(run(3, 0, 150, 299, 300, last_only=True), expected)


@dataclass(frozen=True)
class Watched(ArraySource):
    rows: list = field(default_factory=list)

    def read(self, start, stop):
        self.rows.extend(range(start, stop))
        return super().read(start, stop)


def test_the_cpu_reads_only_the_tables_rows_that_it_looks_up():
    weights = random_weights(SPEC)
    table = weights["layer_table"] = Watched(weights["layer_table"].array)
    logits(open_whole("native", SPEC, weights, replace(SETTINGS, dtype=None, quantize="int8")), ([7, 3], 0, [0]))
    assert table.rows == [7, 3]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_calibration_and_the_planned_bytes(backend):
    weights, prompt = random_weights(SPEC), (IDS[:8], 0, [0, 1])
    partition = whole_partition(backend, SPEC, replace(SETTINGS, dtype=None, quantize="int4"))
    ours = open_partition(partition, WeightSupply(weights, calibration=(tuple(IDS[:40]),)))
    assert (
        np.corrcoef(np.ravel(logits(ours, prompt)), np.ravel(logits(ReferenceBackend(SPEC, weights), prompt)))[0, 1]
        > 0.9
    )
    assert ours.placement.cache_bytes == partition.footprint.cache


@pytest.mark.parametrize(
    "assignment",
    [(CPU, (CPU, CPU, GPU, GPU), GPU), (GPU, (CPU, GPU, GPU, GPU), GPU), (CPU, (CPU, CPU, OTHER, GPU), CPU)],
)
def test_a_split_may_part_a_layer_from_those_that_share_its_keys(assignment):
    cpu = native_cpu(1)
    layout, settings = planned(SPEC, (cpu, *[stand_in(cpu, 2**32)] * 2), Assignment(*assignment))
    assert_matches_unsplit(SPEC, opened(SPEC, layout, settings))


def test_the_planner_keeps_every_split_within_its_budget():
    cpu, on_gpu = replace(native_cpu(1), memory=2**32), set()
    whole = fit_whole(SPEC, stand_in(cpu, 2**32), SETTINGS).footprint.total
    for budget in range(whole // 3, whole, whole // 60):
        layout = find_layout(SPEC, SETTINGS, Hardware(cpu, (stand_in(cpu, budget),)))
        assert all(partition.footprint.total <= partition.device.memory for partition in layout.partitions)
        if layout.kind == "split":
            on_gpu.add(frozenset(matrix.layer for matrix in layout.partitions[-1].program.matrices) - {None})
    assert {frozenset({3}), frozenset({2, 3})} <= on_gpu


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ranks(backend):
    assert_matches_unsplit(SPEC, Threads(SPEC, backend, 2))
