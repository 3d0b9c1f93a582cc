"""One graph for each shape of step. A shape's first step runs eagerly, which also warms it up for capture."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch

from unstall.backends.torch.driver import Driver
from unstall.backends.torch.faults import has_fallback

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records work without running it, and returns what replays it

_MOST_SHAPES = 192
_MOST_FAILURES = 3  # in a row. Another thread can break a capture, by waiting for the whole GPU just then
_CAPTURING = threading.RLock()  # the models on a GPU share the stream that they capture on
# What `torch.cuda.use_mem_pool` calls, and what torch had in their place before 2.8.
_TO_POOL = "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool"
_OLD_TO_POOL = "_cuda_beginAllocateCurrentStreamToPool", "_cuda_endAllocateCurrentStreamToPool"


class Graphs:
    def __init__(self, capture: Capture, on_failure: Callable[[Exception], None]) -> None:
        self._capture, self._on_failure = capture, on_failure
        self._failures = 0
        self._replays: OrderedDict[Hashable, dict[Hashable, Work | None]] = OrderedDict()

    def run(self, shape: Hashable, work: Work, stretch: Hashable = 0) -> None:
        """A share of a split has a graph for each stretch of ops between two hand-overs."""
        replays = self._replays.setdefault(shape, {})
        if stretch in replays and replays[stretch] is None and self._failures < _MOST_FAILURES:
            replays[stretch] = self._try_to_capture(work)
        (replays.get(stretch) or work)()
        replays.setdefault(stretch)
        self._replays.move_to_end(shape)
        if len(self._replays) > _MOST_SHAPES:
            self._replays.popitem(last=False)

    def clear(self) -> None:
        self._replays.clear()

    def _try_to_capture(self, work: Work) -> Work | None:
        try:
            replay = self._capture(work)
        except Exception as error:
            if not has_fallback(error):
                raise
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                self._on_failure(error)
            return None
        self._failures = 0
        return replay


class CudaGraph:
    """Not `torch.cuda.CUDAGraph`, whose capture keeps other threads from drawing random numbers before torch 2.13."""

    def __init__(self, driver: Driver, work: Work) -> None:
        with _CAPTURING, _capture_stream(driver) as stream:
            self._driver, self._graph = driver, driver.capture(stream, work)
        weakref.finalize(self, driver.destroy, self._graph).atexit = False

    def __call__(self) -> None:
        self._driver.launch(self._graph)


def empty_torchs_cache() -> None:
    with _CAPTURING:  # freeing would break another model's capture
        torch.cuda.empty_cache()


@contextmanager
def _capture_stream(driver: Driver) -> Iterator[int]:
    """Makes it this thread's stream, and keeps what torch allocates meanwhile for the graphs alone."""
    stream, pool = _stream_and_pool(driver)
    # A thread's first cuBLAS handle cannot be made during a capture. The capture stream's workspace must be, so
    # that it lies in the graphs' pool: torch frees workspaces without asking whether a graph still uses them.
    torch.cuda.current_blas_handle()
    begin, end = (getattr(torch._C, name) for name in (_TO_POOL if hasattr(torch._C, _TO_POOL[0]) else _OLD_TO_POOL))
    with _current(stream, driver.index):
        begin(driver.index, pool)
        try:
            yield stream
        finally:
            end(driver.index, pool)


def _current(stream: int, index: int) -> AbstractContextManager[None]:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device=index))


@cache
def _stream_and_pool(driver: Driver) -> tuple[int, tuple[int, int]]:
    """They last as long as the process. All graphs share their temporaries, as they run in turn on one stream."""
    return driver.new_stream(), torch.cuda.graph_pool_handle()
