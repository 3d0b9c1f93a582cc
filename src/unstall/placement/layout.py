"""`Layout`: what each device holds and runs, and what that is expected to cost. Loading follows it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from unstall.core.frozen import frozen
from unstall.ir.operands import Buffer
from unstall.ir.ops import Experts
from unstall.ir.program import Program
from unstall.ir.step import MAX_PAGES, SLOTS, Limits
from unstall.ir.stores import History
from unstall.ir.weights import Weights
from unstall.passes.part_experts import routed_experts
from unstall.placement import costs
from unstall.placement.draft_head import head_limits, head_program
from unstall.placement.hardware import Device
from unstall.placement.report import Footprint, divides_neurons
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


class Streaming(NamedTuple):
    """How a long step runs: with these layers' experts copied from RAM to their GPU."""

    layers: tuple[int, ...]
    least_tokens: int
    route: Route


def uncut(weights: Weights) -> Weights:
    return weights


@frozen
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
    copies: int = 0  # the CPU's: bytes of the streamed matrices that GPUs keep in its memory

    @property
    def cache_tokens(self) -> int:
        return self.limits.pages * self.limits.page_size

    def with_cache(self, tokens: int) -> "Partition":
        program, settings = self.program, self.settings
        limits = self.limits.with_cache(tokens, program.stores, settings.context)
        return replace(self, limits=with_slots(limits, program.spec, settings, tokens, self.device.backend.is_host))

    @cached_property
    def draft_head(self) -> "Partition | None":
        """If there is one beside it. The sizes below count it too."""
        head = self.settings.draft_head
        if head is None or not self.program.samples:
            return None
        settings = replace(self.settings, stored=head.stored, draft_head=None)
        program = head_program(head.spec, self.device.precision(settings), self.program)
        return Partition(replace(self.device, context_bytes=0), program, settings, head_limits(self.limits))

    @property
    def state_bytes(self) -> int:
        return self.device.state_bytes(self.program.stores, self.limits.slots + self.device.backend.spare_slots)

    @property
    def cache_bytes(self) -> int:
        """The pages and the slots."""
        backend, limits = self.device.backend, self.limits
        size = self.state_bytes + (self.draft_head.cache_bytes if self.draft_head else 0)
        return size + sum(
            (pages + backend.spare_pages) * backend.page_bytes(limits.stores_in(pool, self.program.stores))
            for pool, pages in limits.pools.items()
        )

    @property
    def growth_bytes(self) -> int:
        """The part of `cache_bytes` that a GPU takes only once it is needed."""
        backend, limits, stores = self.device.backend, self.limits, self.program.stores
        if not self.device.is_gpu:
            return 0
        to_come = {pool: units - limits.at_start[pool] for pool, units in limits.ceilings.items()}
        size = self.device.state_bytes(stores, to_come.get(SLOTS, 0))
        size += sum(to_come[pool] * backend.page_bytes(limits.stores_in(pool, stores)) for pool in limits.pools)
        # The history is whole from the start.
        size -= to_come[None] * backend.page_bytes([store for store in stores if isinstance(store, History)])
        size += self.draft_head.growth_bytes if self.draft_head else 0
        return max(0, size - backend.mapping_bytes(stores, self.device))

    def tokens_within(self, size: int) -> int:
        """The largest KV cache that takes no more bytes, in whole pages. Negative if even an empty one takes more."""
        page = self.limits.page_size
        sizes = range(0, (MAX_PAGES + 1) * page, page)
        return (bisect_right(sizes, size, key=lambda tokens: self.with_cache(tokens).cache_bytes) - 1) * page

    @cached_property
    def footprint(self) -> Footprint:
        ops, device, backend = self.program.ops, self.device, self.device.backend
        working = backend.working_bytes(self.program, device, self.settings, self.limits)
        streaming = self.copies + backend.staging_bytes(ops)
        working += backend.rounding_bytes(ops, device) + streaming
        weights = device.weight_bytes(ops)
        if self.draft_head:
            weights += self.draft_head.footprint.weights
            working += self.draft_head.footprint.working
        return Footprint(
            device.name,
            weights,
            self.cache_bytes,
            working,
            device.memory,
            self.read_bytes,
            self.state_bytes,
            streaming,
            self.growth_bytes,
        )

    @property
    def experts(self) -> list[Experts]:
        return routed_experts(self.program.ops)

    @property
    def whole_layers(self) -> set[str]:
        matrices = self.program.matrices  # not vectors, as a device may need a few of another's layer
        return {matrix.part for matrix in matrices if matrix.layer is not None} - set(self.details)

    @cached_property
    def seconds(self) -> float:
        """For which a token keeps this device busy."""
        return costs.seconds(self.program.ops, self.device, self.active)

    @cached_property
    def read_bytes(self) -> float:
        return costs.read_bytes(self.program.ops, self.device, self.active)


@frozen
class Layout:
    kind: Literal["whole", "split", "ranks"]
    partitions: tuple[Partition, ...]
    route: Route = ()  # a split's step
    # From the start of a token to its end, less the time of the busy devices: the host's, and hand-overs, less the
    # work that is done side by side.
    added_seconds: float = 0.0
    notes: tuple[str, ...] = ()  # each slower path that it takes, and the cure
    streaming: Streaming | None = None

    def route_for(self, tokens: int) -> Route:
        return self.streaming.route if self.streaming and tokens >= self.streaming.least_tokens else self.route

    @property
    def seconds(self) -> float:
        busy = [partition.seconds for partition in self.partitions]
        return (max(busy) if self.kind == "ranks" else sum(busy)) + self.added_seconds

    @property
    def floor_seconds(self) -> float:
        """Reading the weights at the devices' full bandwidth. Ranks, and hot and cold neurons, read side by side."""
        reading = [partition.read_bytes / partition.device.bandwidth for partition in self.partitions]
        together = self.kind == "ranks" or any(map(divides_neurons, self.partitions[0].details.values()))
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

    def growth(self) -> Callable[[int], float]:
        """How many times as long as one token a step of a few takes, counting only their further experts."""
        alike: dict[float, Experts] = {}  # by the share that one token reads
        parts: dict[float, float] = defaultdict(float)  # of a token's time
        for partition in self.partitions[:1] if self.kind == "ranks" else self.partitions:
            for op in partition.experts:
                alike[op.share_read(1)] = op
                parts[op.share_read(1)] += costs.reading_seconds([op], partition.device, {})
        whole = self.seconds
        return lambda tokens: (
            1 + sum(parts[one] / whole * (op.share_read(tokens) / one - 1) for one, op in alike.items())
        )

    @property
    def experts_in_ram(self) -> tuple[int, ...]:
        """The layers whose experts a split leaves to the CPU."""
        cpu = self.partitions[0]
        on_cpu = cpu.experts if self.kind == "split" and cpu.device.backend.is_host else []
        return tuple(op.up.layer or 0 for op in on_cpu)

    @property
    def layers_on_cpu(self) -> int:
        """Those that it runs whole."""
        return sum(len(partition.whole_layers) for partition in self.partitions if partition.device.backend.is_host)

    @property
    def cache_tokens(self) -> int:
        return min(partition.cache_tokens for partition in self.partitions)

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
