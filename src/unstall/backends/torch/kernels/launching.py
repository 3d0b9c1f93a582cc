"""Every launch goes through a `Launcher`, so that a rehearsal can note the kernels and compile them before any step."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton

from unstall.core.errors import warn
from unstall.core.progress import progress

_MOST_THREADS = 16  # part of each compilation holds the GIL, so more would only take memory


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]  # more arguments, and the compiler's options

    @property
    def variant(self) -> Hashable:
        """Launches of one variant run the same compiled code."""
        given = dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.keywords
        for parameter in self.kernel.params:
            if not parameter.is_constexpr and parameter.name in given:
                value = given[parameter.name]
                is_free = parameter.do_not_specialize and type(value) is int
                given[parameter.name] = int if is_free else _specialised(value)
        return self.kernel, frozenset(given.items())

    @property
    def outline(self) -> Hashable:
        """All but the addresses. Each layer of one kind makes launches with the same outlines."""
        return self.kernel, _outline(self.arguments), tuple(self.keywords), _outline(tuple(self.keywords.values()))


class Launcher:
    def __init__(self) -> None:
        self._noted: list[Launch] | None = None
        self._compiled: set[str] | None = None  # the kernels' hashes, once `compile` has run

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> None:
        if self._noted is not None:
            self._noted.append(Launch(kernel, arguments, keywords))
            return
        ran = kernel[grid](*arguments, **keywords)
        if self._compiled is not None and ran.hash not in self._compiled:
            self._compiled.add(ran.hash)
            warn(f"The kernel {ran.name} was not foreseen at load, so a reply waited for it. Please report this.")

    def noting(self, work: Callable[[], None]) -> list[Launch]:
        """The launches that the work would make. Its torch ops do run."""
        noted: list[Launch] = []
        self._noted = noted
        try:
            work()
        finally:
            self._noted = None
        return noted

    def compile(
        self, launches: Iterable[Launch], threads: int, on_device: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Compile each variant, or read it from Triton's cache on disk, and load it onto the GPU."""

        def build(launch: Launch) -> str:
            with on_device():
                compiled = launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.keywords)
                compiled[1, 1, 1]  # builds its launcher and loads it, which would otherwise wait for the first launch
            return compiled.hash

        def build_patiently(launch: Launch) -> str:
            try:
                return build(launch)
            except SystemError:  # early Python 3.11 and 3.12 can fail when two threads are in `ast.parse`
                return build(launch)

        variants = list({launch.variant: launch for launch in launches}.values())
        with on_device():
            for kernel in {launch.kernel for launch in variants}:
                _prepare(kernel)
        pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), "unstall-compile")
        try:
            with progress(f"Compiling {len(variants)} GPU kernels", len(variants)) as advance:
                hashes = set()
                for future in as_completed([pool.submit(build_patiently, launch) for launch in variants]):
                    hashes.add(future.result())
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        self._compiled = hashes


def _prepare(kernel: Any) -> None:
    """Triton makes a kernel's table of variants at first use. Two threads would make two, and one would be lost."""
    kernel.device_caches[triton.runtime.driver.active.get_current_device()]


def _specialised(value: Any) -> Hashable:
    """What Triton takes from an argument that is no constant."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_specialised, value))
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return value if isinstance(value, str) else type(value).__name__


def _outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return _specialised(value), value.shape
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value
