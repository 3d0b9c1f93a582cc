"""Graphs, streams and threads beside the user's own."""

import gc
import random
import threading
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.specs import random_weights
from unstall.api.loading import start
from unstall.backends.torch import graphs, measure_bandwidth
from unstall.backends.torch.graphs import CudaGraph, Graphs
from unstall.backends.torch.plain import PlainOps
from unstall.formats.memory import MemoryCheckpoint
from unstall.load_options import LoadOptions


@pytest.fixture
def calls(monkeypatch):
    """What is asked of torch's CUDA side, which a CPU build lacks."""
    calls = []

    @contextmanager
    def current(stream, index):
        calls.append("our stream")
        try:
            yield
        finally:
            calls.append("their stream")

    monkeypatch.setattr(graphs, "_current", current)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: calls.append("cuBLAS"))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    for name, call in {"beginAllocateCurrentThreadToPool": "our pool", "endAllocateToPool": "their pool"}.items():
        monkeypatch.setattr(torch._C, f"_cuda_{name}", lambda index, pool, call=call: calls.append(call), raising=False)
    return calls


def test_a_graph_is_captured_on_our_own_stream_and_destroyed_with_its_owner(cuda, calls):
    graph = CudaGraph(cuda.driver, lambda: calls.append((cuda.capturing, gc.isenabled())))
    assert calls == ["cuBLAS", "our stream", "our pool", (1, True), "their pool", "their stream"]
    thread = threading.Thread(target=graph)  # which has no CUDA context
    thread.start()
    thread.join()
    assert (cuda.launches, cuda.graphs, cuda.executables) == (1, 0, 1)
    del graph, thread
    assert cuda.executables == 0


def test_a_torch_before_2_8_captures_too(cuda, calls, monkeypatch):
    older = {"beginAllocateCurrentThreadToPool": "beginAllocateCurrentStreamToPool"}
    for new, old in (older | {"endAllocateToPool": "endAllocateCurrentStreamToPool"}).items():
        monkeypatch.setattr(torch._C, f"_cuda_{old}", getattr(torch._C, f"_cuda_{new}"), raising=False)
        monkeypatch.delattr(torch._C, f"_cuda_{new}")
    CudaGraph(cuda.driver, lambda: None)
    assert calls[2:4] == ["our pool", "their pool"]


@pytest.mark.parametrize(("switch", "captures"), [("1", 1), ("0", 0)])
def test_capturing_can_be_turned_off(switch, captures, monkeypatch):
    monkeypatch.setenv("UNSTALL_CUDA_GRAPHS", switch)
    captured = []
    compare_replays("cpu", lambda work: captured.append(work) or work, steps((5,), (1,) * 3))
    assert len(captured) == captures


def test_an_interrupted_capture_is_ended(cuda, calls):
    def work():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CudaGraph(cuda.driver, work)
    assert (cuda.capturing, cuda.graphs, cuda.executables) == (0, 0, 0) and calls[-2:] == ["their pool", "their stream"]


@pytest.mark.parametrize(("breaks", "eager", "failures"), [(0, 1, 0), (2, 3, 0), (9, 8, 1)])
def test_a_capture_that_another_thread_breaks_is_tried_again(cuda, calls, breaks, eager, failures):
    ran, failed, left = [], [], iter(range(breaks))

    def work():
        if cuda.capturing:
            cuda.broken = next(left, None) is not None
        else:
            ran.append(None)

    replays = Graphs(partial(CudaGraph, cuda.driver), failed.append)
    for _ in range(8):
        replays.run("shape", work)
    assert (len(ran), cuda.launches, len(failed)) == (eager, 8 - eager, failures)


def settings():
    """As a thread that the user starts now would find them."""
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    precision = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    return found, generators, precision, gc.isenabled(), list(warnings.filters)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_setting_of_the_process_changes_even_for_a_moment(cuda, monkeypatch, quantize):
    checkpoint, seen, run = MemoryCheckpoint("tiny", SPEC, "float32", random_weights(SPEC)), [], PlainOps.run

    def watched(self, op, inputs):
        seen.append((settings(), torch.get_num_threads(), cuda.library.thread_is_relaxed()))
        run(self, op, inputs)

    monkeypatch.setattr(PlainOps, "run", watched)
    before = settings()
    with start(checkpoint, LoadOptions(backend="torch", device="cpu", threads=3, quantize=quantize)) as model:
        for mode in (nullcontext, torch.inference_mode):
            with mode():
                model.generate([1, 2, 3], max_new_tokens=2, temperature=1.0, seed=1)
    assert seen and all(each == (before, 3, 1) for each in seen)
    assert (settings(), torch.get_num_threads(), cuda.library.thread_is_relaxed()) == (before, 1, 0)


def test_measuring_the_bandwidth_draws_none_of_the_users_random_numbers(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, device: torch.zeros(16))
    before = torch.get_rng_state()
    measure_bandwidth("cpu")
    assert torch.equal(torch.get_rng_state(), before)
