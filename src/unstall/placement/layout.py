"""`Layout`: what each device holds and runs, and what that is expected to cost. Loading follows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from unstall.core.sizes import divide_up
from unstall.ir.operands import Buffer
from unstall.ir.program import Program
from unstall.ir.step import Limits
from unstall.ir.weights import Weights
from unstall.placement import costs
from unstall.placement.hardware import Device
from unstall.placement.report import Footprint
from unstall.placement.settings import BackendSettings

MAX_PAGES = 2**24


class Run(NamedTuple):
    partition: int
    first: int
    stop: int


class Send(NamedTuple):
    partition: int
    buffer: Buffer


class Receive(NamedTuple):
    """Takes the oldest rows that have been sent and not yet received."""

    partition: int
    buffer: Buffer
    add: bool = False


Route = tuple[Run | Send | Receive, ...]


def uncut(weights: Weights) -> Weights:
    return weights


@dataclass(frozen=True)
class Partition:
    """One device's part of a model."""

    device: Device
    program: Program
    settings: BackendSettings
    limits: Limits
    cut: Callable[[Weights], Weights] = uncut  # from the checkpoint's weights to this partition's
    cut_name: str = ""  # tells apart the cuts that give one shape
    active: costs.Active = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)  # for each part of which it has only a piece

    @property
    def cache_tokens(self) -> int:
        return self.limits.pages * self.limits.page_size

    def with_cache(self, tokens: int) -> "Partition":
        pages = min(divide_up(tokens, self.limits.page_size), MAX_PAGES)
        return replace(self, limits=replace(self.limits, pages=pages))

    @cached_property
    def page_bytes(self) -> int:
        return self.device.backend.page_bytes(self.program.ops, self.settings)

    @cached_property
    def footprint(self) -> Footprint:
        ops, device, backend = self.program.ops, self.device, self.device.backend
        cache = (self.limits.pages + backend.spare_pages) * self.page_bytes
        working = backend.working_bytes(self.program, device, self.settings, self.limits)
        working += backend.rounding_bytes(ops, device)
        return Footprint(device.name, device.weight_bytes(ops), cache, working, device.memory, self.read_bytes)

    @cached_property
    def seconds(self) -> float:
        """For which a token keeps this device busy."""
        return costs.seconds(self.program.ops, self.device, self.settings, self.active)

    @cached_property
    def read_bytes(self) -> float:
        return costs.read_bytes(self.program.ops, self.device, self.active)


@dataclass(frozen=True)
class Layout:
    kind: Literal["whole", "split", "ranks"]
    partitions: tuple[Partition, ...]
    route: Route = ()  # a split's step
    # From the start of a token to its end, less the time of the busy devices: the host's, and hand-overs, less the
    # work that is done side by side.
    added_seconds: float = 0.0
    notes: tuple[str, ...] = ()  # each slower path that it takes, and the cure

    @property
    def seconds(self) -> float:
        busy = [partition.seconds for partition in self.partitions]
        return (max(busy) if self.kind == "ranks" else sum(busy)) + self.added_seconds

    @property
    def floor_seconds(self) -> float:
        """Reading the weights at the devices' full bandwidth. Ranks, and hot and cold neurons, read side by side."""
        reading = [partition.read_bytes / partition.device.bandwidth for partition in self.partitions]
        together = self.kind == "ranks" or any(partition.details for partition in self.partitions)
        return max(reading) if together else sum(reading)

    @property
    def expected_seconds(self) -> tuple[float, float]:
        """Each device's spread counts for as much as the device is busy."""
        busy = sum(partition.seconds for partition in self.partitions)
        low = high = 0.0
        for partition in self.partitions:
            below, above = partition.device.costs.spread
            low += below * partition.seconds / busy
            high += above * partition.seconds / busy
        return max(low * self.seconds, self.floor_seconds), high * self.seconds

    @property
    def bottleneck(self) -> Partition:
        return max(self.partitions, key=lambda partition: partition.seconds)

    @property
    def on_gpus(self) -> float:
        """The part of the weights' bytes that the host is spared."""
        elsewhere = [partition for partition in self.partitions if not partition.device.backend.is_host]
        total = sum(partition.footprint.weights for partition in self.partitions)
        return sum(partition.footprint.weights for partition in elsewhere) / total
