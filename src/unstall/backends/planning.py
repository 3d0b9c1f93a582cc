"""Describes this machine to the planner. What is slow to find out is found out only if the plan depends on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import psutil

from unstall.backends import cards
from unstall.core.backend import BackendSettings
from unstall.core.errors import ArgumentError
from unstall.core.spec import ModelSpec
from unstall.placement.advice import plan_model
from unstall.placement.hardware import Device, Hardware, stand_in
from unstall.placement.neurons import Counts
from unstall.placement.plan import Plan
from unstall.placement.planner import find_plan
from unstall.placement.sharding import obstacle
from unstall.placement.sizing import fit_whole

_NOMINAL_BANDWIDTH = 30e9  # where there is only one device, the plan does not depend on its speed
_SPLIT_SHARE = 0.95  # of a card's free memory. A split would fill it, and the user's own tensors need a little


@dataclass(frozen=True)
class Request:
    """The devices that a model may use."""

    backend: str
    device: str = "cpu"
    spills: bool = False  # to the other cards, if that one is too small
    budget: int | None = None  # for each card
    allowances: Mapping[str, int] = field(default_factory=dict)  # if any: the only devices, and the most for each
    ranks: int = 1
    taken: Mapping[str, int] = field(default_factory=dict)  # of each card's budget, by a draft model or its target
    reserved: Mapping[str, int] = field(default_factory=dict)  # on each card, for a target that loads after its draft

    def limit(self, device: Device) -> Device:
        limits = [self.allowances.get(device.name), self.budget if device.kernels == "torch" else None]
        budget = min((limit for limit in limits if limit is not None), default=None)
        if device.kernels == "native":
            return device.within(budget)
        memory = device.within(budget and budget - self.taken.get(device.name, 0)).memory
        return replace(device, memory=max(0, memory - self.reserved.get(device.name, 0)))


def plan_here(
    spec: ModelSpec, settings: BackendSettings, request: Request, counts: Callable[[], Counts | None] = lambda: None
) -> Plan:
    if request.ranks > 1 and under_torchrun(request.ranks):
        return _plan_for_torchrun(spec, settings, request)
    if request.device == "cpu":
        hardware = _cpu_only(settings, request)
    elif request.ranks > 1:
        hardware = _for_ranks(spec, settings, request)
    elif share := fit_whole(spec, request.limit(live_card(request.device)), settings):
        return Plan("whole", (share,))
    else:
        hardware = _for_split(spec, settings, request)
    return plan_model(spec, settings, hardware, request.ranks, counts() if hardware.cards else None)


def local_rank() -> tuple[int, int]:
    """Under torchrun: this process's place among those on its machine, and their count."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def under_torchrun(ranks: int) -> bool:
    size = os.environ.get("WORLD_SIZE", "1") if "RANK" in os.environ and "MASTER_ADDR" in os.environ else "1"
    if size not in ("1", str(ranks)):
        raise ArgumentError(f"tensor_parallel is {ranks}, but torchrun has started {size} processes. Make them equal.")
    return size != "1"


def rank_device(settings: BackendSettings, request: Request, local_ranks: int, overhead: int = 0) -> Device:
    """What a rank finds, in its own process. `overhead` has already been taken on its card, as the context has."""
    if request.device != "cpu":
        card = live_card(request.device)
        return request.limit(replace(card, memory=card.memory + overhead, context_bytes=card.context_bytes + overhead))
    cpu = native_cpu(settings.threads)
    share = replace(cpu, memory=cpu.memory // local_ranks, threads=max(1, (cpu.threads or 1) // local_ranks))
    return request.limit(share if request.backend == "native" else replace(share, kernels="torch"))


def native_cpu(threads: int | None) -> Device:
    from unstall.backends import native

    native.instruction_set()  # a wrong UNSTALL_ISA should not wait for a download
    return Device(
        "cpu", "native", native.available_memory(), _NOMINAL_BANDWIDTH, threads=threads or native.usable_cores()
    )


def measured_cpu(threads: int | None) -> Device:
    cpu = native_cpu(threads)
    return replace(cpu, bandwidth=_bandwidth(cpu.threads), measured=True)


def live_card(name: str) -> Device:
    """With the memory that is free now. This process's own context is there already, and counts towards a budget."""
    from unstall.backends import torch

    driver = cards.find_driver()
    if driver is None or card_index(name) >= len(driver.cards):
        raise ArgumentError(f"There is no card {name}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    card = driver.cards[card_index(name)]
    return replace(card, memory=torch.free_bytes(name) + card.context_bytes)


@cache
def _bandwidth(threads: int) -> float:
    from unstall.backends import native

    return native.measure_bandwidth(threads, undisturbed=True)


def _cpu_only(settings: BackendSettings, request: Request) -> Hardware:
    if request.backend == "native":
        return Hardware(native_cpu(settings.threads))
    plain = Device("cpu", "torch", psutil.virtual_memory().available, _NOMINAL_BANDWIDTH, threads=settings.threads)
    if request.budget is None and request.ranks == 1:
        return Hardware(plain)
    cpu = native_cpu(settings.threads)
    return Hardware(cpu, (request.limit(stand_in(cpu, cpu.memory // request.ranks)),) * request.ranks)


def _for_split(spec: ModelSpec, settings: BackendSettings, request: Request) -> Hardware:
    """Cards are taken on one at a time, until they hold the model."""

    def usable(name: str) -> Device:
        card = live_card(name)
        return request.limit(replace(card, memory=int(card.memory * _SPLIT_SHARE)))

    def wanted(name: str) -> bool:
        return request.spills and name != request.device and name in (request.allowances or [name])

    hardware = Hardware(request.limit(measured_cpu(settings.threads)), (usable(request.device),))
    for name in cards.usable_cards(wanted):
        hardware = replace(hardware, cards=(*hardware.cards, usable(name)))
        plan = find_plan(spec, settings, hardware)
        if plan and plan.on_cards == 1:
            break
    return hardware


def _for_ranks(spec: ModelSpec, settings: BackendSettings, request: Request) -> Hardware:
    driver = cards.find_driver()
    idle: Sequence[Device] = driver.cards[card_index(request.device) :][: request.ranks] if driver else ()
    if len(idle) < request.ranks:
        raise ArgumentError(
            f"tensor_parallel={request.ranks} needs that many cards from {request.device} on, and there are "
            f"{len(idle)}. Lower it, check CUDA_VISIBLE_DEVICES, or start one process a card with torchrun."
        )
    if obstacle(spec, settings, request.ranks) is None and len({card.label for card in idle}) == 1:
        # Each rank will see what is free on its own card, so this process takes no memory on them.
        return Hardware(Device("cpu", "native", 0, _NOMINAL_BANDWIDTH), tuple(map(request.limit, idle)))
    return Hardware(measured_cpu(settings.threads), tuple(request.limit(live_card(card.name)) for card in idle))


def _plan_for_torchrun(spec: ModelSpec, settings: BackendSettings, request: Request) -> Plan:
    """As if every rank's device were like this one's. They compare notes before any of them loads."""
    if why := obstacle(spec, settings, request.ranks):
        raise ArgumentError(f"The model cannot be sharded: {why}. Run it in one process, without torchrun.")
    device = rank_device(settings, request, local_rank()[1])
    return plan_model(spec, settings, Hardware(replace(device, memory=0), (device,) * request.ranks), request.ranks)


def card_index(card: str) -> int:
    return int(card.partition(":")[2])
