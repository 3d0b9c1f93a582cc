"""The calls of the NVIDIA driver that torch does not offer: memory behind fixed addresses, and bare graphs.

The tests run this file against a stand-in library that is compiled with the driver's own header.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

# From cuda.h.
_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
_PINNED = _ON_DEVICE = _NON_BLOCKING = _AUTO_FREE_ON_LAUNCH = 1
_READ_WRITE = 3
_RELAXED = 2

_NO_FLAGS = c_uint64(0)
_DEFAULT_STREAM = c_void_p(0)


class _Allocation(Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "location")),
        *((name, c_uint64) for name in ("windows_metadata", "flags")),
    )


class _Access(Structure):
    """CUmemAccessDesc"""

    _fields_ = tuple((name, c_int) for name in ("location_type", "location", "flags"))


class Driver:
    """Of one GPU. Any thread may call it, whichever GPU is current there."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self._library, self.index = library, index
        self._device, self._context = c_int(), c_void_p()
        self._check("cuDeviceGet", byref(self._device), index)
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), self._device)  # the one that torch uses
        self._allocation = _Allocation(_PINNED, 0, _ON_DEVICE, index)

    def granule_bytes(self) -> int:
        """Memory is mapped in multiples of this."""
        if not self._ask(c_int, "cuDeviceGetAttribute", _VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, self._device):
            raise RuntimeError("it has no virtual memory management")
        return self._ask(c_size_t, "cuMemGetAllocationGranularity", byref(self._allocation), 0)

    def free_bytes(self) -> int:
        return self._ask(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    def reserve(self, size: int) -> int:
        """Addresses, with no memory behind them."""
        return self._ask(c_uint64, "cuMemAddressReserve", c_size_t(size), c_size_t(0), c_uint64(0), _NO_FLAGS)

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def map(self, address: int, size: int) -> None:
        span = c_uint64(address), c_size_t(size)
        memory = c_uint64(self._ask(c_uint64, "cuMemCreate", c_size_t(size), byref(self._allocation), _NO_FLAGS))
        try:
            self._call("cuMemMap", *span, c_size_t(0), memory, _NO_FLAGS)
        finally:
            self._call("cuMemRelease", memory)  # it lives on until it is unmapped
        self._call("cuMemSetAccess", *span, byref(_Access(_ON_DEVICE, self.index, _READ_WRITE)), c_size_t(1))

    def unmap(self, address: int, size: int) -> None:
        """Exactly what one call has mapped. Nothing that is queued may still use it."""
        self._call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def wait(self) -> None:
        """For the default stream. Waiting for the whole GPU would break a capture on another thread."""
        with self.beside_captures():
            self._call("cuStreamSynchronize", _DEFAULT_STREAM)

    def new_stream(self) -> int:
        """torch's own come from a pool of 32, so another thread could be given the same one."""
        return self._ask(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def capture(self, stream: int, work: Callable[[], None]) -> int:
        """The graph of what `work` queues on the stream. No other thread is restricted, but for waiting for the GPU."""
        graph = c_void_p()
        try:
            try:
                self._call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)
                work()
            finally:
                self._call("cuStreamEndCapture", c_void_p(stream), byref(graph))
            return self._ask(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(_AUTO_FREE_ON_LAUNCH))
        finally:
            if graph:
                self._call("cuGraphDestroy", graph)

    def launch(self, graph: int) -> None:
        self._call("cuGraphLaunch", c_void_p(graph), _DEFAULT_STREAM)

    def destroy(self, graph: int) -> None:
        """A launch that is queued still runs."""
        self._call("cuGraphExecDestroy", c_void_p(graph))

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """By default, a thread that waits or allocates breaks any graph that another thread is capturing."""
        mode = c_int(_RELAXED)
        self._check("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._check("cuThreadExchangeStreamCaptureMode", byref(mode))

    def _ask(self, kind: Any, function: str, *arguments: Any) -> int:
        answer = kind()
        self._call(function, byref(answer), *arguments)
        return answer.value

    def _call(self, function: str, *arguments: Any) -> None:
        self._check("cuCtxPushCurrent_v2", self._context)
        try:
            self._check(function, *arguments)
        finally:
            self._check("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _check(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = c_char_p(b"unknown")
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error in {function}: {(text.value or b'unknown').decode()}")


def driver_of(device: torch.device) -> Driver | None:
    """None if it is no GPU."""
    return _driver(device.index) if device.type == "cuda" else None


def beside_captures(device: torch.device) -> AbstractContextManager[None]:
    driver = driver_of(device)
    return driver.beside_captures() if driver else nullcontext()


@cache
def _driver(index: int) -> Driver:
    torch.cuda.init()
    return Driver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), index)
