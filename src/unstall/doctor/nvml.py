"""What NVML says of the GPUs. It starts no CUDA context, so asking costs no memory and does not spoil a later fork."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from unstall.doctor.records import GpuInfo

_SAMPLE_SECONDS = 0.05


@contextmanager
def _library() -> Iterator[Any]:
    """None without nvidia-ml-py or without a driver."""
    try:
        import pynvml
    except ImportError:
        yield None
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def list_gpus() -> tuple[str | None, list[GpuInfo]]:
    """The driver's version and every GPU, those that CUDA_VISIBLE_DEVICES hides included."""
    with _library() as nvml:
        if nvml is None:
            return None, []
        gpus = []
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # a container may list a GPU that it may not open
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                memory, capability = (
                    nvml.nvmlDeviceGetMemoryInfo(handle),
                    nvml.nvmlDeviceGetCudaComputeCapability(handle),
                )
                gpus.append(
                    GpuInfo(nvml.nvmlDeviceGetName(handle), memory.total, memory.free, "{}.{}".format(*capability))
                )
        return nvml.nvmlSystemGetDriverVersion(), gpus


@contextmanager
def sampling_utilization(uuids: list[str]) -> Iterator[list[float]]:
    """While the block runs, the list gains the share of the time that these GPUs together spent in kernels."""
    samples: list[float] = []
    if not uuids:
        yield samples
        return
    stop = threading.Event()

    def sample() -> None:
        with _library() as nvml:
            if nvml is None:
                return
            with suppress(nvml.NVMLError):  # a partitioned GPU does not report it
                handles = [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
                while not stop.wait(_SAMPLE_SECONDS):
                    samples.append(min(100, sum(nvml.nvmlDeviceGetUtilizationRates(h).gpu for h in handles)) / 100)

    thread = threading.Thread(target=sample, name="unstall NVML", daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
