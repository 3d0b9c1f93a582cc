"""One graph for each shape of step. A shape's first step runs eagerly, which also warms it up for capture."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from unstall.backends.torch.faults import has_fallback

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records work without running it, and returns what replays it

_MOST_SHAPES = 192
CAPTURING = threading.RLock()  # torch allows one capture at a time in a process


class Graphs:
    def __init__(self, capture: Capture, on_failure: Callable[[Exception], None]) -> None:
        self._capture: Capture | None = capture
        self._on_failure = on_failure
        self._replays: OrderedDict[Hashable, dict[Hashable, Work | None]] = OrderedDict()

    def run(self, shape: Hashable, work: Work, stretch: Hashable = 0) -> None:
        """A share of a split has a graph for each stretch of ops between two hand-overs."""
        replays = self._replays.setdefault(shape, {})
        if self._capture is not None and stretch in replays and replays[stretch] is None:
            try:
                replays[stretch] = self._capture(work)
            except Exception as error:
                if not has_fallback(error):
                    raise
                self._capture = None
                self._on_failure(error)
        (replays.get(stretch) or work)()
        replays.setdefault(stretch)
        self._replays.move_to_end(shape)
        if len(self._replays) > _MOST_SHAPES:
            self._replays.popitem(last=False)

    def clear(self) -> None:
        self._replays.clear()


class CudaCapture:
    """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties torch's cache, so steps keep flowing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # The graphs share their temporaries, as only one runs at a time. A pool lives as long as some graph uses it.
        self._pool = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Work) -> Work:
        # A thread's first cuBLAS handle cannot be made during a capture. The capture stream's workspace must be, so
        # that it lies in the graphs' pool: torch frees workspaces without asking whether a graph still uses them.
        torch.cuda.current_blas_handle()
        with CAPTURING, torch.cuda.stream(self._stream):
            try:
                graph = _record(work, self._pool)
            except BaseException:
                self._clean_up()
                raise
        self._first = self._first or graph
        return partial(_replay, graph)

    def _clean_up(self) -> None:
        """After a broken capture, torch's allocator and random generator both believe that it is still going on."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
        self._pool, self._first = torch.cuda.graph_pool_handle(), None
        with suppress(RuntimeError):
            _record(lambda: torch.zeros(1, device=self._stream.device), None)


def _record(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    collecting = gc.isenabled()
    gc.disable()  # a destructor that called CUDA would break the capture
    try:
        graph = _begin(pool)
        try:
            work()
        finally:
            graph.capture_end()
    finally:
        if collecting:
            gc.enable()
    return graph


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
    except RuntimeError as error:
        if "inference tensor" not in str(error) or torch.is_inference_mode_enabled():
            raise
        # Every capture writes to the random generator's tensors, and a graph of the user's made them in that mode.
        with torch.inference_mode():
            return _begin(pool)
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> None:
    with CAPTURING:  # a replay touches the random generator, which another model's capture may be holding
        graph.replay()
