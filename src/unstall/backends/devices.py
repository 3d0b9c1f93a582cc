"""Describes this machine to the planner. What is slow to find out is found out only if the plan depends on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import cache

import psutil

from unstall.backends import gpus
from unstall.backends.traits import NATIVE, TORCH, stand_in
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.ir.spec import ModelSpec
from unstall.load_options import LoadOptions
from unstall.passes.shard import obstacle
from unstall.placement.advice import plan_model
from unstall.placement.hardware import Device, Hardware
from unstall.placement.layout import Layout
from unstall.placement.neurons import Counts
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import fit_whole

_NOMINAL_BANDWIDTH = 30e9  # where there is only one device, the plan does not depend on its speed
_SPLIT_SHARE = 0.95  # of a GPU's free memory. A split would fill it, and the user's own tensors need a little


@frozen
class AllowedDevices:
    """The devices that a model may use."""

    backend: str
    device: str = "cpu"
    spills: bool = False  # to the other GPUs, if that one is too small
    budget: int | None = None  # for each GPU
    allowances: Mapping[str, int] = field(default_factory=dict)  # if any: the only devices, and the most for each
    ranks: int = 1
    taken: Mapping[str, int] = field(default_factory=dict)  # of each GPU's budget, by a draft model or its target
    reserved: Mapping[str, int] = field(default_factory=dict)  # on each GPU, for a target that loads after its draft

    def limit(self, device: Device) -> Device:
        if device.backend.is_host:
            return device.within(self.allowances.get(device.name))
        limits = [self.allowances.get(device.name), self.budget]
        budget = min((limit for limit in limits if limit is not None), default=None)
        memory = device.within(budget and budget - self.taken.get(device.name, 0)).memory
        return replace(device, memory=max(0, memory - self.reserved.get(device.name, 0)))


def allowed_devices(options: LoadOptions) -> AllowedDevices:
    """Settles "auto" for the device and the back end."""
    ranks, is_auto = options.tensor_parallel, options.device == "auto"
    own_gpu = local_rank()[0] if ranks > 1 and under_torchrun(ranks) else None
    asked = "cpu" if is_auto and options.backend == "native" else options.device
    device = gpus.choose_device(asked, own_gpu, launch=ranks == 1)
    backend = options.backend
    if backend == "auto":
        backend = "native" if device == "cpu" else "torch"
    spills = is_auto or bool(options.allowances)
    return AllowedDevices(backend, device, spills, options.vram_budget, options.allowances, ranks)


def plan_here(
    spec: ModelSpec,
    settings: BackendSettings,
    allowed: AllowedDevices,
    counts: Callable[[], Counts | None] = lambda: None,
) -> Layout:
    if allowed.ranks > 1 and under_torchrun(allowed.ranks):
        return _plan_for_torchrun(spec, settings, allowed)
    if allowed.device == "cpu":
        hardware = _cpu_only(settings, allowed)
    elif allowed.ranks > 1:
        hardware = _for_ranks(spec, settings, allowed)
    elif not settings.n_cpu_moe and (partition := fit_whole(spec, allowed.limit(live_gpu(allowed.device)), settings)):
        return Layout("whole", (partition,))
    else:
        hardware = _for_split(spec, settings, allowed)
    return plan_model(spec, settings, hardware, allowed.ranks, counts() if hardware.gpus else None)


def local_rank() -> tuple[int, int]:
    """Under torchrun: this process's place among those on its machine, and their count."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def under_torchrun(ranks: int) -> bool:
    size = os.environ.get("WORLD_SIZE", "1") if "RANK" in os.environ and "MASTER_ADDR" in os.environ else "1"
    if size not in ("1", str(ranks)):
        raise ArgumentError(f"tensor_parallel is {ranks}, but torchrun has started {size} processes. Make them equal.")
    return size != "1"


def rank_device(settings: BackendSettings, allowed: AllowedDevices, local_ranks: int, overhead: int = 0) -> Device:
    """What a rank finds, in its own process. `overhead` has already been taken on its GPU, as the context has."""
    if allowed.device != "cpu":
        gpu = live_gpu(allowed.device)
        return allowed.limit(replace(gpu, memory=gpu.memory + overhead, context_bytes=gpu.context_bytes + overhead))
    cpu = native_cpu(settings.threads)
    share = replace(cpu, memory=cpu.memory // local_ranks, threads=max(1, (cpu.threads or 1) // local_ranks))
    return allowed.limit(share if allowed.backend == "native" else replace(share, backend=TORCH))


def native_cpu(threads: int | None) -> Device:
    from unstall.backends import native

    native.instruction_set()  # a wrong UNSTALL_ISA should not wait for a download
    return Device(
        "cpu", NATIVE, native.available_memory(), _NOMINAL_BANDWIDTH, threads=threads or native.usable_cores()
    )


def measured_cpu(threads: int | None) -> Device:
    cpu = native_cpu(threads)
    return replace(cpu, bandwidth=_bandwidth(cpu.threads), measured=True)


def live_gpu(name: str) -> Device:
    """With the memory that is free now. This process's own context is there already, and counts towards a budget."""
    from unstall.backends import torch

    driver = gpus.find_driver()
    if driver is None or gpu_index(name) >= len(driver.gpus):
        raise ArgumentError(f"There is no GPU {name}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    gpu = driver.gpus[gpu_index(name)]
    return replace(gpu, memory=torch.free_bytes(name) + gpu.context_bytes)


@cache
def _bandwidth(threads: int) -> float:
    from unstall.backends import native

    return native.measure_bandwidth(threads, undisturbed=True)


def _cpu_only(settings: BackendSettings, allowed: AllowedDevices) -> Hardware:
    if allowed.backend == "native":
        return Hardware(native_cpu(settings.threads))
    plain = Device("cpu", TORCH, psutil.virtual_memory().available, _NOMINAL_BANDWIDTH, threads=settings.threads)
    if allowed.budget is None and allowed.ranks == 1 and not settings.n_cpu_moe:
        return Hardware(plain)
    cpu = native_cpu(settings.threads)
    return Hardware(cpu, (allowed.limit(stand_in(cpu, cpu.memory // allowed.ranks)),) * allowed.ranks)


def _for_split(spec: ModelSpec, settings: BackendSettings, allowed: AllowedDevices) -> Hardware:
    """GPUs are taken on one at a time, until they hold the model."""

    def usable(name: str) -> Device:
        gpu = live_gpu(name)
        return allowed.limit(replace(gpu, memory=int(gpu.memory * _SPLIT_SHARE)))

    def wanted(name: str) -> bool:
        return allowed.spills and name != allowed.device and name in (allowed.allowances or [name])

    def holds_the_rest(layout: Layout | None) -> bool:
        if layout and settings.n_cpu_moe:
            return layout.experts_in_ram[-1:] == (settings.n_cpu_moe - 1,) and not layout.layers_on_cpu
        return layout is not None and layout.on_gpus == 1

    hardware = Hardware(allowed.limit(measured_cpu(settings.threads)), (usable(allowed.device),))
    if settings.n_cpu_moe and holds_the_rest(find_layout(spec, settings, hardware)):
        return hardware
    for name in gpus.usable_gpus(wanted):
        hardware = replace(hardware, gpus=(*hardware.gpus, usable(name)))
        if holds_the_rest(find_layout(spec, settings, hardware)):
            break
    return hardware


def _for_ranks(spec: ModelSpec, settings: BackendSettings, allowed: AllowedDevices) -> Hardware:
    driver = gpus.find_driver()
    idle: Sequence[Device] = driver.gpus[gpu_index(allowed.device) :][: allowed.ranks] if driver else ()
    if len(idle) < allowed.ranks:
        raise ArgumentError(
            f"tensor_parallel={allowed.ranks} needs that many GPUs from {allowed.device} on, and there are "
            f"{len(idle)}. Lower it, check CUDA_VISIBLE_DEVICES, or start one process a GPU with torchrun."
        )
    if obstacle(spec, settings.stored, allowed.ranks) is None and len({gpu.label for gpu in idle}) == 1:
        # Each rank will see what is free on its own GPU, so this process takes no memory on them.
        return Hardware(Device("cpu", NATIVE, 0, _NOMINAL_BANDWIDTH), tuple(map(allowed.limit, idle)))
    return Hardware(measured_cpu(settings.threads), tuple(allowed.limit(live_gpu(gpu.name)) for gpu in idle))


def _plan_for_torchrun(spec: ModelSpec, settings: BackendSettings, allowed: AllowedDevices) -> Layout:
    """As if every rank's device were like this one's. They compare notes before any of them loads."""
    if why := obstacle(spec, settings.stored, allowed.ranks):
        raise ArgumentError(f"The model cannot be sharded: {why}. Run it in one process, without torchrun.")
    device = rank_device(settings, allowed, local_rank()[1])
    return plan_model(spec, settings, Hardware(replace(device, memory=0), (device,) * allowed.ranks), allowed.ranks)


def gpu_index(gpu: str) -> int:
    return int(gpu.partition(":")[2])
