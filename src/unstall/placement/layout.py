"""`Layout`: what each device holds and runs, and what that is expected to cost. Loading follows it."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from unstall.ir.operands import Buffer
from unstall.ir.program import Program
from unstall.ir.step import MAX_PAGES, Limits
from unstall.ir.weights import Weights
from unstall.placement import costs
from unstall.placement.hardware import Device
from unstall.placement.report import Footprint
from unstall.placement.settings import BackendSettings
from unstall.placement.slots import with_slots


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
        program, settings = self.program, self.settings
        limits = self.limits.with_cache(tokens, program.stores, settings.context)
        return replace(self, limits=with_slots(limits, program.spec, settings, tokens, self.device.backend.is_host))

    @property
    def state_bytes(self) -> int:
        return self.device.state_bytes(self.program.stores, self.limits.slots + self.device.backend.spare_slots)

    @property
    def cache_bytes(self) -> int:
        """The pages and the slots."""
        backend, limits = self.device.backend, self.limits
        return self.state_bytes + sum(
            (pages + backend.spare_pages) * backend.page_bytes(limits.stores_in(pool, self.program.stores))
            for pool, pages in limits.pools.items()
        )

    def tokens_within(self, size: int) -> int:
        """The largest KV cache that takes no more bytes, in whole pages. Negative if even an empty one takes more."""
        page = self.limits.page_size
        sizes = range(0, (MAX_PAGES + 1) * page, page)
        return (bisect_right(sizes, size, key=lambda tokens: self.with_cache(tokens).cache_bytes) - 1) * page

    @cached_property
    def footprint(self) -> Footprint:
        ops, device, backend = self.program.ops, self.device, self.device.backend
        working = backend.working_bytes(self.program, device, self.settings, self.limits)
        working += backend.rounding_bytes(ops, device)
        return Footprint(
            device.name,
            device.weight_bytes(ops),
            self.cache_bytes,
            working,
            device.memory,
            self.read_bytes,
            self.state_bytes,
        )

    @cached_property
    def seconds(self) -> float:
        """For which a token keeps this device busy."""
        return costs.seconds(self.program.ops, self.device, self.active)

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
    def snapshots(self) -> int:
        return min(partition.limits.snapshots for partition in self.partitions)

    @property
    def bottleneck(self) -> Partition:
        return max(self.partitions, key=lambda partition: partition.seconds)

    @property
    def on_gpus(self) -> float:
        """The part of the weights' bytes that the host is spared."""
        elsewhere = [partition for partition in self.partitions if not partition.device.backend.is_host]
        total = sum(partition.footprint.weights for partition in self.partitions)
        return sum(partition.footprint.weights for partition in elsewhere) / total
