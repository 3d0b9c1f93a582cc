"""A description of the hardware: all that the planner knows of it. It need not be this machine's."""

from dataclasses import dataclass, replace
from typing import Literal

_MIB = 2**20


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:N"
    kernels: Literal["native", "torch"]
    memory: int  # all that the model may take there, the CUDA context included
    bandwidth: float  # bytes a second
    label: str = "the CPU"
    capability: tuple[int, int] | None = None  # a GPU's
    context_bytes: int = 0
    measured: bool = False  # the bandwidth was; otherwise it is published or assumed
    threads: int | None = None
    stands_in: bool = False  # the torch back end on the CPU, in the place of a GPU

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def best_effort(self) -> bool:
        """Triton uses no tensor cores on these."""
        return self.capability is not None and self.capability < (8, 0)

    def within(self, budget: int | None) -> "Device":
        return self if budget is None else replace(self, memory=min(self.memory, budget))


@dataclass(frozen=True)
class Hardware:
    cpu: Device
    gpus: tuple[Device, ...] = ()  # or their stand-ins


def stand_in(cpu: Device, memory: int) -> Device:
    """With this any machine can run a split. It is taken to be faster than the CPU, so that it is filled."""
    return Device("cpu", "torch", memory, 10 * cpu.bandwidth, "the torch back end", threads=cpu.threads, stands_in=True)


def gpu(index: int, label: str, total: int, bandwidth: float, capability: tuple[int, int]) -> Device:
    """An idle GPU. The driver's own share is an estimate: it grows with the number of multiprocessors."""
    return Device(f"cuda:{index}", "torch", total, bandwidth, label, capability, 256 * _MIB + total // 256)
