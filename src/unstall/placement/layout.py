"""`Layout`: what each device holds and runs, and what that is expected to cost. Loading follows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from unstall.ir.program import Buffer, Program
from unstall.ir.step import Limits
from unstall.ir.weights import Weights
from unstall.placement import costs
from unstall.placement.footprint import rounding_bytes, token_bytes, weights_bytes, working_bytes
from unstall.placement.hardware import Device
from unstall.placement.report import Footprint
from unstall.placement.settings import BackendSettings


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
    device: Device
    program: Program
    settings: BackendSettings
    limits: Limits
    cut: Callable[[Weights], Weights] = uncut  # from the checkpoint's weights to this share's
    cut_name: str = ""  # tells apart the cuts that give one shape
    active: Mapping[str, float] = field(default_factory=dict)  # as in `costs.read_bytes`
    details: Mapping[str, str] = field(default_factory=dict)  # for each part of which this share has only a piece

    @property
    def cache_tokens(self) -> int:
        return self.limits.pages * self.limits.page_size

    @cached_property
    def footprint(self) -> Footprint:
        ops, device = self.program.ops, self.device
        spare = self.limits.page_size * (device.kernels == "torch")  # the page that padding is stored in
        cache = (self.cache_tokens + spare) * token_bytes(ops, device, self.settings)
        working = working_bytes(self.program, device, self.settings, self.limits) + rounding_bytes(ops, device)
        return Footprint(device.name, weights_bytes(ops, device), cache, working, device.memory, self.read_bytes)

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
        busy = [partition.seconds for partition in self.partitions]
        spreads = [costs.spread(partition.device) for partition in self.partitions]
        low, high = (
            self.seconds * sum(time * spread[end] for time, spread in zip(busy, spreads, strict=True)) / sum(busy)
            for end in (0, 1)
        )
        return max(low, self.floor_seconds), high

    @property
    def bottleneck(self) -> Partition:
        return max(self.partitions, key=lambda partition: partition.seconds)

    @property
    def on_gpus(self) -> float:
        """The part of the weights' bytes that the native back end is spared."""
        sizes = [(partition.footprint.weights, partition.device.kernels) for partition in self.partitions]
        return sum(size for size, kernels in sizes if kernels == "torch") / sum(size for size, _ in sizes)
