"""Finds the quickest way to split a model that no one GPU holds.

The candidates, and the time of each, do not depend on the devices' memory. More memory can only admit more of them, so
a larger budget is never planned to be slower.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from unstall.ir.ops import Op, stores_of
from unstall.ir.program import Program
from unstall.ir.spec import ModelSpec
from unstall.ir.step import Limits
from unstall.ir.stores import SlotStore
from unstall.passes.hot_and_cold import Divided, divide
from unstall.passes.lower import lower_embedding, lower_head, lower_layers
from unstall.passes.part_experts import Parted, mixture_layers, part_experts
from unstall.placement import costs, streaming
from unstall.placement.hardware import Device
from unstall.placement.knapsack import Option, cheapest_upgrades, frontier
from unstall.placement.layout import Partition
from unstall.placement.neurons import Counts, Ranking
from unstall.placement.settings import BackendSettings
from unstall.placement.slots import with_slots
from unstall.placement.splitting import CPU, Assignment, split_limits

FIRST_GPU = 1


class Candidate(NamedTuple):
    seconds: float
    assignment: Assignment


class _Cost(NamedTuple):
    bytes: int
    seconds: float


class _Parted(NamedTuple):
    """A layer on a GPU, with its experts in RAM."""

    gpu_bytes: int
    cpu_bytes: int
    seconds: float
    staging_bytes: int
    streaming_saves: float  # seconds, of the longest step
    staging_costs: float  # seconds, of such a prompt and its reply, as one more layer's experts are left in RAM


class Search:
    """`devices` has the CPU, then the GPUs from the fastest down. The KV cache holds at least `tokens`."""

    def __init__(
        self, spec: ModelSpec, settings: BackendSettings, devices: Sequence[Device], tokens: int, counts: Counts | None
    ) -> None:
        self._spec, self._settings, self._devices = spec, settings, devices
        self._precisions = [device.precision(settings) for device in devices]
        self._lowered = [lower_layers(spec, precision) for precision in self._precisions]
        self._limits = [self._limits_for(at, tokens) for at in range(len(devices))]
        self._ranking = Ranking(counts)
        self._layers = [
            [self._cost(ops, at, self._ranking.active(index)) for index, ops in enumerate(layers)]
            for at, layers in enumerate(self._lowered)
        ]
        self._mixtures = mixture_layers(spec)
        self._hand_over = costs.hand_over_seconds(devices[FIRST_GPU])
        self._divisible = all(layer.dense_mlp and layer.dense_mlp.predictor for layer in spec.layers)

    def best(self, most_layers: Sequence[int] | None = None) -> Candidate | None:
        """Of those with a layer on a GPU. `most_layers` limits each device."""
        # The embedding is never read whole, so the CPU keeps it, unless it is the head's matrix or the CPU is idle.
        places = [(FIRST_GPU, FIRST_GPU), (CPU, FIRST_GPU), (CPU, CPU)]
        # The layers' own embeddings are so large that it pays to have a tied matrix twice.
        if self._spec.head.tied and not self._spec.layers[0].embedding:
            places.remove((CPU, FIRST_GPU))
        candidates: list[Candidate] = []
        for embedding, head in places:
            ends = Assignment(embedding, (), head)
            if self._mixtures:
                candidates += self._parted_layers(ends, most_layers)
            else:
                candidates += self._fill(ends, self._rooms(ends), most_layers)
            if self._divisible and most_layers is None:
                candidates += self._divided_layers(ends)
        return min(candidates, key=lambda candidate: candidate.seconds, default=None)

    def least_gpu_bytes(self) -> int:
        """What the first GPU needs to take any part."""
        if self._divisible:
            layer, ops = self._frontiers[-1][0].gpu_bytes, self._all_cold[FIRST_GPU]
        elif (last := len(self._spec.layers) - 1) in self._mixtures:
            layer, ops = self._parted[FIRST_GPU, last].gpu_bytes, self._ops(FIRST_GPU)
        else:
            layer, ops = self._layers[FIRST_GPU][-1].bytes, self._ops(FIRST_GPU)
        return self._devices[FIRST_GPU].memory - self._room(Assignment(CPU, (), CPU), FIRST_GPU, ops) + layer

    def _limits_for(self, at: int, tokens: int) -> Limits:
        device, settings = self._devices[at], self._settings
        limits = split_limits(device, self._devices[CPU]).with_cache(tokens, stores_of(self._ops(at)), settings.context)
        return with_slots(limits, self._spec, settings, tokens, device.backend.is_host)

    def _rooms(self, ends: Assignment, streams: bool = False) -> list[int]:
        ops = [self._ops(at) for at in range(len(self._devices))]
        ops[CPU] += [self._parts(FIRST_GPU, index).on_cpu for index in self._mixtures[:1]]  # for the buffer of its sum
        return [self._room(ends, at, each, streams) for at, each in enumerate(ops)]

    def _fill(
        self, ends: Assignment, rooms: Sequence[int], most_layers: Sequence[int] | None, all_layers: bool = False
    ) -> Iterator[Candidate]:
        """The last layers go to the fastest GPU, and those before them to the next.

        Those that are `ends.parted` leave their experts behind. With `all_layers`, the CPU keeps no whole one.
        """
        if rooms[FIRST_GPU] < 0 and ends.head == FIRST_GPU:
            return
        places, at, rooms, staging = [CPU] * len(self._spec.layers), FIRST_GPU, list(rooms), 0
        rooms[CPU] -= sum(cost.bytes for cost in self._layers[CPU])
        seconds = self._end_seconds(ends) + sum(cost.seconds for cost in self._layers[CPU])
        for index in reversed(range(len(places))):
            while True:
                held = self._held(at, index, ends)
                needed = held.gpu_bytes + max(0, held.staging_bytes - staging)
                if needed <= rooms[at] and not (most_layers and places.count(at) >= most_layers[at]):
                    break
                at, staging = at + 1, 0
                if at == len(rooms):
                    return
            on_cpu = self._layers[CPU][index]
            places[index], staging = at, max(staging, held.staging_bytes)
            rooms[at] -= needed
            rooms[CPU] += on_cpu.bytes - held.cpu_bytes - held.staging_bytes
            seconds += held.seconds - on_cpu.seconds
            if all_layers and index:
                continue
            if rooms[CPU] >= 0 or not (ends.parted or CPU in (ends.embedding, *places, ends.head)):
                parted = frozenset(layer for layer in ends.parted if layer >= index)
                yield self._candidate(replace(ends, layers=tuple(places), parted=parted), seconds)

    def _held(self, at: int, index: int, ends: Assignment) -> _Parted:
        if index in ends.streamed:
            return self._parted[at, index]
        if index in ends.parted:
            return self._parted[at, index]._replace(staging_bytes=0)
        whole = self._layers[at][index]
        return _Parted(whole.bytes, 0, whole.seconds, 0, 0, 0)

    def _parted_layers(self, ends: Assignment, most_layers: Sequence[int] | None) -> Iterator[Candidate]:
        """A token reads all of a layer but its experts, so they go to a GPU last, from the last layer's back."""
        rooms, long_rooms = self._rooms(ends), self._rooms(ends, streams=True)
        asked = sum(index < self._settings.n_cpu_moe for index in self._mixtures)
        for count in range(asked, len(self._mixtures) + 1):
            parted = replace(ends, parted=frozenset(self._mixtures[:count]))
            if streamed := self._streamed(self._mixtures[:count], long_rooms[CPU]):
                yield from self._fill(replace(parted, streamed=streamed), long_rooms, most_layers, all_layers=True)
            # Of two equals the first is taken. Staging memory is given up only where no more experts may make way.
            if not streamed or count in (asked, len(self._mixtures)):
                yield from self._fill(parted, rooms, most_layers, all_layers=count < len(self._mixtures))

    def _streamed(self, parted: Sequence[int], cpu_room: int) -> Collection[int]:
        """As many of these layers as RAM has room to hold twice, if that saves more time than it costs."""
        layers = {index: self._parted[FIRST_GPU, index] for index in parted}
        cpu_room -= sum(layer.cpu_bytes for layer in layers.values())
        cpu_room -= int(streaming.FREE_RAM * self._devices[CPU].memory)
        streamed = {}
        for index, layer in layers.items():
            if layer.streaming_saves > 0 and layer.staging_bytes <= cpu_room:
                streamed[index] = layer
                cpu_room -= layer.staging_bytes
        saved = sum(layer.streaming_saves for layer in streamed.values())
        return frozenset(streamed) if all(saved > layer.staging_costs for layer in streamed.values()) else ()

    @cached_property
    def _parted(self) -> dict[tuple[int, int], _Parted]:
        """By GPU and layer."""
        found = {}
        for at, index in product(range(FIRST_GPU, len(self._devices)), self._mixtures):
            layer = self._parts(at, index)
            in_ram = streaming.InRam(layer, self._devices[CPU], self._devices[at])
            alone, beside = self._cost([*layer.before, *layer.after], at, {}), self._cost(layer.beside, at, {})
            on_cpu, biases = self._cost([layer.on_cpu], CPU, {}), self._cost([layer.streamed], at, {}).bytes
            seconds = alone.seconds + max(beside.seconds, on_cpu.seconds + 2 * self._hand_over)
            slower = max(0, seconds - self._layers[at][index].seconds)
            found[at, index] = _Parted(
                alone.bytes + beside.bytes + biases,
                on_cpu.bytes,
                self._layers[at][index].seconds + slower,
                in_ram.copy_bytes,
                in_ram.saved_seconds(streaming.STEP_TOKENS),
                streaming.REPLY_TOKENS * slower + costs.bus_seconds(in_ram.copy_bytes),
            )
        return found

    def _parts(self, at: int, index: int) -> Parted:
        return part_experts(self._lowered[at][index], self._lowered[CPU][index])

    def _divided_layers(self, ends: Assignment) -> Iterator[Candidate]:
        """The last layers' attention goes to the first GPU, then the neurons that save most time for their bytes."""
        cpu_room = self._room(ends, CPU, [*self._ops(CPU), *self._all_cold[CPU]])
        upgrades, end_seconds = cheapest_upgrades(self._frontiers), self._end_seconds(ends)
        gpu_rooms = {hot: self._gpu_room(ends, hot) for hot in {one.hot for layer in self._frontiers for one in layer}}
        for first in range(len(self._frontiers)):
            chosen = {index: layer[0] for index, layer in enumerate(self._frontiers) if index >= first}
            on_cpu = self._layers[CPU][:first]
            gpu_bytes = sum(option.gpu_bytes for option in chosen.values())
            cpu_bytes = sum(option.cpu_bytes for option in chosen.values()) + sum(cost.bytes for cost in on_cpu)
            gpu_room = gpu_rooms[0]
            if gpu_bytes > gpu_room:
                continue
            for index, option in upgrades:
                if index < first:
                    continue
                gpu_room = min(gpu_room, gpu_rooms[option.hot])
                gpu_bytes += option.gpu_bytes - chosen[index].gpu_bytes
                if gpu_bytes > gpu_room:
                    break
                cpu_bytes += option.cpu_bytes - chosen[index].cpu_bytes
                chosen[index] = option
            if cpu_bytes <= cpu_room:
                hot = {index: option.hot for index, option in chosen.items() if option.hot is not None}
                places = (CPU,) * first + (FIRST_GPU,) * len(chosen)
                seconds = sum(cost.seconds for cost in on_cpu) + sum(option.seconds for option in chosen.values())
                yield self._candidate(replace(ends, layers=places, hot=hot), end_seconds + seconds)

    def _gpu_room(self, ends: Assignment, hot: int | None) -> int:
        """The GPU's buffers grow with the most neurons that any layer has there."""
        widths = [layer.neurons for layer in self._spec.layers]
        widest = widths.index(max(widths))
        ops = self._ops(FIRST_GPU) if hot is None else self._divide(widest, hot).hot
        return self._room(ends, FIRST_GPU, [*ops, *self._all_cold[FIRST_GPU]])

    def _candidate(self, assignment: Assignment, seconds: float) -> Candidate:
        places = (assignment.embedding, *assignment.layers, assignment.head)
        seconds += self._hand_over * sum(a != b for a, b in pairwise(places))
        if CPU in places or assignment.hot or assignment.parted:
            seconds += self._devices[CPU].costs.step_seconds
        return Candidate(seconds, assignment)

    def _end_seconds(self, ends: Assignment) -> float:
        return sum(self._cost(self._end_ops(ends, at), at, {}).seconds for at in (CPU, FIRST_GPU))

    @cached_property
    def _frontiers(self) -> list[list[Option]]:
        """For each layer, the ways to hold it with its attention on the GPU."""
        frontiers = []
        for index, layer in enumerate(self._spec.layers):
            whole = self._layers[FIRST_GPU][index]
            divided = [self._option(index, hot) for hot in self._ranking.hot_counts(layer.neurons)]
            frontiers.append(frontier([*divided, Option(None, whole.bytes, 0, whole.seconds)]))
        return frontiers

    def _option(self, index: int, hot: int) -> Option:
        layer = self._divide(index, hot)
        alone = self._cost([*layer.before, *layer.after], FIRST_GPU, {})
        on_gpu = self._cost(layer.hot, FIRST_GPU, self._ranking.active(index, 0, hot))
        on_cpu = self._cost(layer.cold, CPU, self._ranking.active(index, hot))
        seconds = alone.seconds + max(on_gpu.seconds, on_cpu.seconds + 2 * self._hand_over)
        # The little that the CPU could add to a GPU's speed is not counted on.
        seconds = max(seconds, self._layers[FIRST_GPU][index].seconds)
        return Option(hot, alone.bytes + on_gpu.bytes, on_cpu.bytes, seconds)

    @cached_property
    def _all_cold(self) -> dict[int, list[Op]]:
        """The CPU's and the first GPU's ops when every neuron is cold."""
        layers = [self._divide(index, 0) for index in range(len(self._spec.layers))]
        return {
            CPU: [op for layer in layers for op in layer.cold],
            FIRST_GPU: [op for layer in layers for op in (*layer.before, *layer.hot, *layer.after)],
        }

    def _divide(self, index: int, hot: int) -> Divided:
        return divide(self._spec, index, hot, self._precisions[FIRST_GPU], self._precisions[CPU])

    def _ops(self, at: int) -> list[Op]:
        return [op for layer in self._lowered[at] for op in layer]

    def _end_ops(self, ends: Assignment, at: int) -> list[Op]:
        ops = lower_embedding(self._spec, self._precisions[at]) if at == ends.embedding else []
        return ops + lower_head(self._spec, self._precisions[at]) if at == ends.head else ops

    def _room(self, ends: Assignment, at: int, ops: Sequence[Op], streams: bool = False) -> int:
        """For layers' weights and KV cache, beside the two ends and the working space that these ops need."""
        device, end_ops = self._devices[at], self._end_ops(ends, at)
        program = Program(self._spec, (*ops, *end_ops))
        limits = replace(self._limits[at], step_tokens=split_limits(device, self._devices[CPU], streams).step_tokens)
        working = device.backend.working_bytes(program, device, self._settings, limits)
        pages = sum(self._pages(at, pool) for pool in self._limits[at].pools)
        overhead = pages * device.backend.most_page_overhead()
        # A layer that shares keys and values is not charged for them, so any device must have room for a copy.
        shared = set(stores_of(op for op in ops if not op.writes_stores))
        repeated = [op for op in ops if op.writes_stores and shared.intersection(op.stores)]
        if at == ends.head and self._settings.draft_head:
            head = Partition(device, Program(self._spec, tuple(end_ops)), self._settings, limits).draft_head
            overhead += head.footprint.total if head else 0
        return device.memory - working - overhead - self._cost([*end_ops, *repeated], at, {}).bytes

    def _cost(self, ops: Sequence[Op], at: int, active: costs.Active) -> _Cost:
        device = self._devices[at]
        written = stores_of(op for op in ops if op.writes_stores)
        pages = {store: self._pages(at, store.window) for store in written if not isinstance(store, SlotStore)}
        cache = self._limits[at].page_size * sum(pages[store] * device.backend.token_bytes(store) for store in pages)
        cache += device.state_bytes(stores_of(ops), self._limits[at].slots + device.backend.spare_slots)
        held = device.weight_bytes(ops) + device.backend.rounding_bytes(ops, device) + cache
        return _Cost(held, costs.seconds(ops, device, active))

    def _pages(self, at: int, window: int | None) -> int:
        limits = self._limits[at]
        return limits.pools[limits.pool_of(window)] + self._devices[at].backend.spare_pages
