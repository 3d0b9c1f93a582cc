"""Finds the quickest way to split a model that no one GPU holds.

The candidates, and the time of each, do not depend on the devices' memory. More memory can only admit more of them, so
a larger budget is never planned to be slower.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from unstall.ir.program import Op, Program
from unstall.ir.spec import ModelSpec
from unstall.passes.lower import lower_embedding, lower_head, lower_layers
from unstall.placement import costs, neurons
from unstall.placement.footprint import TORCH_LIMITS, rounding_bytes, token_bytes, weights_bytes, working_bytes
from unstall.placement.hardware import Device
from unstall.placement.precision import precision_for
from unstall.placement.settings import BackendSettings
from unstall.placement.splitting import CPU, Assignment, split_limits

FIRST_GPU = 1


class Candidate(NamedTuple):
    seconds: float
    assignment: Assignment


class _Cost(NamedTuple):
    bytes: int
    seconds: float


class _Rung(NamedTuple):
    """One way to hold a layer whose attention is on the GPU."""

    hot: int | None  # None: all of its neurons
    gpu_bytes: int
    cpu_bytes: int
    seconds: float


class Search:
    """`devices` has the CPU, then the GPUs from the fastest down."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: BackendSettings,
        devices: Sequence[Device],
        tokens: int,
        counts: neurons.Counts | None,
    ) -> None:
        self._spec, self._settings, self._devices, self._tokens = spec, settings, devices, tokens
        self._precisions = [precision_for(device, settings) for device in devices]
        self._chances = neurons.rank_neurons(counts)[1] if counts else None
        self._layers = [
            [self._cost(ops, at, index) for index, ops in enumerate(lower_layers(spec, precision))]
            for at, precision in enumerate(self._precisions)
        ]
        self._hand_over = costs.hand_over_seconds(devices[FIRST_GPU])

    def best(self, most_layers: Sequence[int] | None = None) -> Candidate | None:
        """Of those with a layer on a GPU. `most_layers` limits each device."""
        # The embedding is never read whole, so the CPU keeps it, unless it is the head's matrix or the CPU is idle.
        places = [(FIRST_GPU, FIRST_GPU), *[(CPU, FIRST_GPU)] * (not self._spec.head.tied), (CPU, CPU)]
        indices = range(len(self._spec.layers))
        ladders = list(map(self._ladder, indices)) if self._bare_layers and most_layers is None else []
        candidates: list[Candidate] = []
        for ends in (Assignment(embedding, (), head) for embedding, head in places):
            candidates += self._whole_layers(ends, most_layers)
            candidates += self._divided_layers(ends, ladders) if ladders else ()
        return min(candidates, key=lambda candidate: candidate.seconds, default=None)

    def least_gpu_bytes(self) -> int:
        """What the first GPU needs to take any part."""
        last = len(self._spec.layers) - 1
        layer = self._rung(last, 0).gpu_bytes if self._bare_layers else self._layers[FIRST_GPU][last].bytes
        ops = self._bare_layers[FIRST_GPU] if self._bare_layers else self._ops(FIRST_GPU)
        return self._devices[FIRST_GPU].memory - self._room(Assignment(CPU, (), CPU), FIRST_GPU, ops) + layer

    def _whole_layers(self, ends: Assignment, most_layers: Sequence[int] | None) -> Iterator[Candidate]:
        """The last layers go to the fastest GPU, and those before them to the next."""
        rooms = [self._room(ends, at, self._ops(at)) for at in range(len(self._devices))]
        places, at, fixed = [CPU] * len(self._spec.layers), FIRST_GPU, self._end_seconds(ends)
        if rooms[FIRST_GPU] < 0 and ends.head == FIRST_GPU:
            return
        rooms[CPU] -= sum(cost.bytes for cost in self._layers[CPU])
        seconds = fixed + sum(cost.seconds for cost in self._layers[CPU])
        for index in reversed(range(len(places))):
            while self._layers[at][index].bytes > rooms[at] or (most_layers and places.count(at) >= most_layers[at]):
                at += 1
                if at == len(rooms):
                    return
            places[index], here, there = at, self._layers[at][index], self._layers[CPU][index]
            rooms[at], rooms[CPU] = rooms[at] - here.bytes, rooms[CPU] + there.bytes
            seconds += here.seconds - there.seconds
            if rooms[CPU] >= 0 or CPU not in (ends.embedding, *places, ends.head):
                yield self._candidate(replace(ends, layers=tuple(places)), seconds)

    def _divided_layers(self, ends: Assignment, ladders: list[list[_Rung]]) -> Iterator[Candidate]:
        """The last layers' attention goes to the first GPU, then the neurons that save most time for their bytes."""
        cpu_room, gpu_room = (self._room(ends, at, [*self._ops(at), *self._bare_layers[at]]) for at in (CPU, FIRST_GPU))
        # The GPU's buffers grow with the most neurons that any layer has there.
        spared = self._room(ends, FIRST_GPU, self._bare_layers[FIRST_GPU]) - gpu_room
        widest = max(layer.mlp.width for layer in self._spec.layers)
        climbs = [
            (index, (upper.hot or widest) / widest, *np.subtract(upper[1:], lower[1:]))
            for index, ladder in enumerate(ladders)
            for lower, upper in pairwise(ladder)
        ]
        table, fixed = np.array(sorted(climbs, key=lambda climb: climb[4] / climb[2])), self._end_seconds(ends)
        for first in range(len(ladders)):
            steps = table[table[:, 0] >= first]
            start = np.sum([ladder[0][1:] for ladder in ladders[first:]], 0)
            start += np.sum([(0, *cost) for cost in self._layers[CPU][:first]], 0)
            gpu, cpu, seconds = np.cumsum([start, *steps[:, 2:]], 0).T
            room = gpu_room + spared * (1 - np.maximum.accumulate([0, *steps[:, 1]]))
            if (fitting := np.flatnonzero((gpu <= room) & (cpu <= cpu_room))).size:
                heights = np.bincount(steps[: fitting[-1], 0].astype(int), minlength=len(ladders))
                rungs = {index: ladders[index][heights[index]] for index in range(first, len(ladders))}
                hot = {index: rung.hot for index, rung in rungs.items() if rung.hot is not None}
                places = (CPU,) * first + (FIRST_GPU,) * len(rungs)
                yield self._candidate(replace(ends, layers=places, hot=hot), fixed + seconds[fitting[-1]])

    def _candidate(self, assignment: Assignment, seconds: float) -> Candidate:
        places = (assignment.embedding, *assignment.layers, assignment.head)
        seconds += self._hand_over * sum(a != b for a, b in pairwise(places))
        return Candidate(
            seconds + costs.step_seconds(self._devices[CPU]) * bool(CPU in places or assignment.hot), assignment
        )

    def _end_seconds(self, ends: Assignment) -> float:
        return sum(self._cost(ops, at).seconds for at in (CPU, FIRST_GPU) for ops in self._ends(ends, at))

    def _ladder(self, index: int) -> list[_Rung]:
        """Each rung saves less time for its bytes than the one below, so that the best climbs can be taken first."""
        whole = self._layers[FIRST_GPU][index]
        counts = neurons.hot_counts(self._spec.layers[index].mlp.width, self._chances is not None)
        ladder: list[_Rung] = []
        for rung in (*(self._rung(index, hot) for hot in counts), _Rung(None, whole.bytes, 0, whole.seconds)):
            while len(ladder) > 1 and _slope(ladder[-2], ladder[-1]) > _slope(ladder[-1], rung):
                ladder.pop()
            ladder.append(rung)
        return ladder

    def _rung(self, index: int, hot: int) -> _Rung:
        layer = self._divide(index, hot)
        alone = self._cost([*layer.before, *layer.after], FIRST_GPU)
        beside, cold = (
            self._cost(layer.hot, FIRST_GPU, index, slice(hot)),
            self._cost(layer.cold, CPU, index, slice(hot, None)),
        )
        seconds = alone.seconds + max(beside.seconds, cold.seconds + 2 * self._hand_over)
        # The little that the CPU could add to a GPU's speed is not counted on.
        return _Rung(hot, alone.bytes + beside.bytes, cold.bytes, max(seconds, self._layers[FIRST_GPU][index].seconds))

    @cached_property
    def _bare_layers(self) -> list[list[Op]]:
        """The CPU's and the first GPU's ops when every neuron is cold. Empty unless all layers have a predictor."""
        if not all(layer.mlp.predictor for layer in self._spec.layers):
            return []
        layers = [self._divide(index, 0) for index in range(len(self._spec.layers))]
        on_gpu = [op for layer in layers for op in (*layer.before, *layer.hot, *layer.after)]
        return [[op for layer in layers for op in layer.cold], on_gpu]

    def _divide(self, index: int, hot: int) -> neurons.Divided:
        return neurons.divide(self._spec, index, hot, self._precisions[FIRST_GPU], self._precisions[CPU])

    def _ops(self, at: int) -> list[Op]:
        return [op for layer in lower_layers(self._spec, self._precisions[at]) for op in layer]

    def _ends(self, ends: Assignment, at: int) -> tuple[list[Op], list[Op]]:
        first, last = lower_embedding(self._spec, self._precisions[at]), lower_head(self._spec, self._precisions[at])
        return first * (at == ends.embedding), last * (at == ends.head)

    def _room(self, ends: Assignment, at: int, ops: Sequence[Op]) -> int:
        """For layers' weights and KV cache, beside the two ends and the working space that these ops need."""
        (first, last), device = self._ends(ends, at), self._devices[at]
        working = working_bytes(
            Program(self._spec, (*first, *ops, *last)), device, self._settings, split_limits(device)
        )
        return device.memory - working - self._cost([*first, *last], at).bytes

    def _cost(self, ops: Sequence[Op], at: int, index: int | None = None, held: slice = slice(None)) -> _Cost:
        device, settings = self._devices[at], self._settings
        active = neurons.activity(index, self._chances[index][held]) if self._chances and index is not None else {}
        cache = (self._tokens + TORCH_LIMITS.page_size) * token_bytes(ops, device, settings)
        return _Cost(
            weights_bytes(ops, device) + rounding_bytes(ops, device) + cache,
            costs.seconds(ops, device, settings, active),
        )


def _slope(lower: _Rung, upper: _Rung) -> float:
    return (upper.seconds - lower.seconds) / (upper.gpu_bytes - lower.gpu_bytes)
