"""Tensor parallelism. Threads stand in for ranks to check the arithmetic, and real processes check the rest."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch

from tests.gpu.test_split import assert_matches_unsplit, steps
from tests.support.quantised import relative_error, with_large_inputs
from tests.support.specs import PREDICTED_SPECS, SPECS, make_step, random_weights
from unstall import UnstallError
from unstall.backends.devices import AllowedDevices
from unstall.backends.partitions import open_partition
from unstall.backends.protocol import Finished
from unstall.backends.ranks import RankConfig, config, open_ranks
from unstall.backends.traits import NATIVE, TORCH
from unstall.ir.spec import Alibi, LatentAttention
from unstall.passes.shard import head_rows, obstacle
from unstall.placement.hardware import Device
from unstall.placement.planner import plan_shards
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

TRAITS = {"native": NATIVE, "torch": TORCH}
SETTINGS = BackendSettings("float32", 128, dtype="float32", threads=2, cache_tokens=256)
COMPILED = pytest.mark.skipif(find_spec("unstall._native") is None, reason="needs the compiled core")


def with_four_heads(spec):
    def layer(old):
        if isinstance(old.mixer, LatentAttention):
            return replace(old, mixer=replace(old.mixer, heads=4))
        attention = replace(
            old.mixer,
            heads=4,
            wide_norm=None,  # which is refused
            kv_heads=4 if old.mixer.kv_heads == old.mixer.heads else old.mixer.kv_heads,
        )
        if isinstance(attention.position, Alibi):
            attention = replace(attention, position=Alibi((0.25, 0.06, 0.015, 0.004)))
        return replace(old, mixer=attention)

    return replace(spec, layers=tuple(map(layer, spec.layers)))


SHARDABLE = {name: with_four_heads(spec) for name, spec in (SPECS | PREDICTED_SPECS).items()}


class Threads:
    """A back end whose ranks are threads."""

    def __init__(self, spec, kernels, count, settings=SETTINGS, weights=None, calibration=()):
        self.layout = plan_shards(spec, settings, [Device("cpu", TRAITS[kernels], 2**32, 1e9, threads=1)] * count)
        self._pool, self._barrier, self._posted = ThreadPoolExecutor(count), threading.Barrier(count), [None] * count
        self.sums = 0

        def open_rank(rank):
            group = type("Group", (), {"collect": partial(self._collect, rank)})
            supply = WeightSupply(weights or random_weights(spec), calibration=calibration)
            return open_partition(self.layout.partitions[rank], supply, group=group)

        self._ranks = list(self._pool.map(open_rank, range(count)))
        self.limits = self._ranks[0].limits

    def submit(self, step):
        first, *others = self._pool.map(lambda rank: rank.submit(step).result(), self._ranks)
        assert not any(others)
        return Finished(first)

    def close(self):
        self._pool.shutdown()

    def _collect(self, rank, collective, rows):
        self._posted[rank] = np.array(np.asarray(rows(collective.source or collective.out)))
        self._barrier.wait(20)
        if collective.kind != "gather":
            np.asarray(rows(collective.out))[:] = sum(self._posted) if collective.kind == "sum" else self._posted[0]
            self.sums += rank == 0 and collective.kind == "sum"
        elif rank == 0:
            for index, part in enumerate(self._posted):
                np.asarray(rows(collective.out))[:, head_rows(collective.out.width, index, len(self._posted))] = part
        self._barrier.wait(20)


@pytest.mark.parametrize("name", SHARDABLE)
@pytest.mark.parametrize(("kernels", "count"), [("torch", 2), pytest.param("native", 4, marks=COMPILED)])
def test_shards_add_up_to_the_model(name, kernels, count):
    assert_matches_unsplit(SHARDABLE[name], Threads(SHARDABLE[name], kernels, count))


def test_a_norm_over_all_heads_is_not_sharded():
    assert "normalised over all heads" in obstacle(SPECS["out-norm-wide"], {}, 2)


@pytest.mark.parametrize(("name", "sums"), [("grouped-rotary", 2), ("parallel-partial-rotary", 1)])
def test_a_parallel_layer_needs_one_all_reduce(name, sums):
    backend = Threads(SHARDABLE[name], "torch", 2)
    backend.submit(make_step(([1], 0, [0])))
    assert backend.sums == sums * len(SHARDABLE[name].layers)


def test_a_rank_reads_only_its_rows_and_keeps_only_its_shard():
    spec, read = SHARDABLE["grouped-rotary"], {}

    class Counted:
        def __init__(self, name, source):
            self.name, self.source, self.shape, self.release = name, source, source.shape, source.release

        def read(self, start, stop):
            read[self.name] = read.get(self.name, 0) + stop - start
            return self.source.read(start, stop)

    backend = Threads(
        spec, "torch", 2, weights={name: Counted(name, one) for name, one in random_weights(spec).items()}
    )
    assert (read["layers.0.up"], read["layers.1.qkv"], read["embedding"], read["head"]) == (160, 128, 203, 204)
    layer = [sum(part.bytes for part in rank.placement.parts if part.name == "layers.0") for rank in backend._ranks]
    whole = sum(4 * source.array.size for name, source in random_weights(spec).items() if name.startswith("layers.0"))
    assert sum(layer) == whole + 2 * 4 * spec.width  # both have the two norms


@pytest.mark.parametrize("kernels", ["torch", pytest.param("native", marks=COMPILED)])
def test_ranks_calibrate_together(kernels):
    spec = SHARDABLE["grouped-rotary"]
    weights, settings = with_large_inputs(random_weights(spec)), replace(SETTINGS, dtype=None, quantize="int4")
    calibrated = Threads(spec, kernels, 2, settings, weights, calibration=(tuple(range(40, 120)), (5, 6)))
    assert calibrated.sums >= 4
    plain, floats = Threads(spec, kernels, 2, settings, weights), Threads(spec, kernels, 2, weights=weights)
    step = make_step((list(range(20)), 0, [0, 1]))
    error = relative_error(calibrated, floats, step)
    assert error < 0.18
    assert error < 0.75 * relative_error(plain, floats, step)


@pytest.fixture(params=[pytest.param("cpu", marks=COMPILED), pytest.param("cuda:0", marks=pytest.mark.gpu)])
def workers(request):
    if request.param != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    spec, before = SHARDABLE["parallel-partial-rotary"], set(psutil.Process().children())
    backend = open_ranks(
        RankConfig(
            spec, SETTINGS, AllowedDevices("torch", request.param, ranks=2), partial(WeightSupply, random_weights(spec))
        )
    )
    started = sorted(set(psutil.Process().children()) - before, key=lambda process: process.pid)
    assert len(started) == 2
    yield spec, backend, started
    backend.close()
    assert not any(process.is_running() for process in started)


def test_two_processes_match_the_unsplit_model_and_a_dead_one_ends_both(workers, monkeypatch):
    spec, backend, processes = workers
    assert [part.detail for part in backend.placement.parts if part.name == "layers.1"] == ["rank 0", "rank 1"]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "close", lambda: None)
        assert_matches_unsplit(spec, backend)
        assert backend.grow(None, backend.limits.pages) is True
        backend.shrink()
        assert_matches_unsplit(spec, backend)
    processes[1].kill()
    for _ in range(2):
        with pytest.raises(UnstallError, match=r"Rank \d ended with signal 9.*load the model again"):
            backend.submit(next(steps(16))).result()
    assert not any(process.is_running() for process in processes)


def test_a_frozen_rank_is_found_and_ended(workers, monkeypatch):
    _, backend, processes = workers
    monkeypatch.setattr(config, "SILENT_SECONDS", 3)
    os.kill(processes[1].pid, signal.SIGSTOP)
    with pytest.raises(UnstallError, match="has answered nothing for 3 seconds"):
        backend.submit(next(steps(16))).result()
    assert not any(process.is_running() for process in processes)
