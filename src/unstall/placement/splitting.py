"""Turns an assignment of a model's parts to devices into a program for each, and the route that a step takes."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from unstall.ir.operands import Buffer
from unstall.ir.ops import Op, SparseUp
from unstall.ir.program import Program, layer_inputs_of, stream_of
from unstall.ir.spec import Attention, ModelSpec
from unstall.ir.step import Limits
from unstall.ir.views import Picked
from unstall.ir.weights import Weights
from unstall.passes.hot_and_cold import Divided, divide
from unstall.passes.lower import lower_embedding, lower_head, lower_layers
from unstall.placement.hardware import Device
from unstall.placement.layout import Partition, Receive, Route, Run, Send
from unstall.placement.neurons import Counts, Ranking
from unstall.placement.settings import BackendSettings

CPU = 0  # its index among the devices


@dataclass(frozen=True)
class Assignment:
    """Devices go by their index."""

    embedding: int
    layers: tuple[int, ...]
    head: int
    # For each layer on a GPU that leaves its other neurons to the CPU: how many it keeps.
    hot: Mapping[int, int] = field(default_factory=dict)


class _Rows(NamedTuple):
    """Some rows of one of the checkpoint's weights."""

    weight: str
    rows: np.ndarray


@dataclass
class _Holdings:
    """What one device has been given so far. See `Partition`."""

    ops: list[Op] = field(default_factory=list)
    picks: dict[str, _Rows] = field(default_factory=dict)  # by the name of the weight that they make
    active: dict[int | None, float] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)

    def pick_neurons(self, ops: Sequence[Op], neurons: np.ndarray) -> None:
        for op in ops:
            for weight in op.weights:
                if weight.split and weight.split.dimensions == ("neurons",):
                    self.picks[weight.name] = _Rows(weight.name, neurons)


def split_limits(device: Device, cpu: Device) -> Limits:
    """A GPU needs no room for longer steps than the CPU takes, and the CPU needs each token before it can start."""
    return replace(device.backend.limits(device), step_tokens=cpu.backend.limits(cpu).step_tokens, runs_ahead=False)


def split(
    spec: ModelSpec,
    settings: BackendSettings,
    devices: Sequence[Device],
    assignment: Assignment,
    counts: Counts | None,
) -> tuple[list[Partition], Route]:
    """A partition for each device that is used, with no KV cache yet."""
    precisions = [device.precision(settings) for device in devices]
    layers = [lower_layers(spec, precision) for precision in precisions]
    ranking, router = Ranking(counts), _Router(stream_of(spec), assignment.embedding)
    readers = defaultdict(set)  # by layer: the devices whose layers share its keys and values
    for layer_spec, at in zip(spec.layers, assignment.layers, strict=True):
        if isinstance(layer_spec.mixer, Attention) and layer_spec.mixer.shares is not None:
            readers[layer_spec.mixer.shares].add(at)
    router.run(assignment.embedding, lower_embedding(spec, precisions[assignment.embedding]))
    for index, at in enumerate(assignment.layers):
        hot = assignment.hot.get(index)
        router.holdings[at].active.update(ranking.active(index, 0, hot))
        if hot is None:
            router.enter(at, layer_inputs_of(spec.layers[index]))
            router.run_layer(at, {device: layers[device][index] for device in (at, *sorted(readers[index]))})
            continue
        layer = divide(spec, index, hot, precisions[at], precisions[CPU])
        router.run_divided(at, layer)
        gpu, cpu = router.holdings[at], router.holdings[CPU]
        cpu.active.update(ranking.active(index, hot))
        scoring = layer.before[-1].matrices[0]
        gpu.details[scoring.part] = "hot neurons" if hot else "all but the neurons"
        cpu.details[scoring.part] = "cold neurons" if hot else "neurons"
        order = ranking.hottest_first(index, spec.layers[index].neurons)
        hottest, coldest = np.sort(order[:hot]), np.sort(order[hot:])
        gpu.picks[scoring.name] = _Rows(layer.predictor, coldest)
        if hot:
            gpu.pick_neurons(layer.hot, hottest)
            cpu.pick_neurons(layer.cold, coldest)
    router.run(assignment.head, lower_head(spec, precisions[assignment.head]))

    used, partitions = sorted(router.holdings), []
    for at in used:
        held, device = router.holdings[at], devices[at]
        program = Program(spec, tuple(held.ops), whole=False)
        device.backend.check(program)
        limits, cut = split_limits(device, devices[CPU]), partial(_pick_rows, held.picks)
        cut_name = f"neurons {zlib.crc32(b''.join(pick.rows.tobytes() for pick in held.picks.values()))}"
        partitions.append(Partition(device, program, settings, limits, cut, cut_name, held.active, held.details))
    return partitions, tuple(leg._replace(partition=used.index(leg.partition)) for leg in router.route)


def _pick_rows(picks: Mapping[str, _Rows], weights: Weights) -> Weights:
    return {**weights, **{name: Picked(weights[pick.weight], pick.rows) for name, pick in picks.items()}}


class _Router:
    def __init__(self, stream: Buffer, first: int) -> None:
        self.holdings: dict[int, _Holdings] = defaultdict(_Holdings)
        self.route: list[Run | Send | Receive] = []
        self._stream, self._holder = stream, first

    def enter(self, at: int, others: Sequence[Buffer] = ()) -> None:
        """Hand the residual stream to this device, with these other buffers."""
        if at != self._holder:
            for buffer in (self._stream, *others):
                self.route += [Send(self._holder, buffer), Receive(at, buffer)]
            self._holder = at

    def run(self, at: int, ops: Sequence[Op]) -> None:
        self.enter(at)
        self._append(at, ops)

    def run_layer(self, at: int, by_device: Mapping[int, Sequence[Op]]) -> None:
        """`by_device` has the layer as lowered for its device, and for each that needs its keys and values.

        Those repeat its attention, which leaves them a copy of the store.
        """
        own, done = by_device[at], 0
        for device, ops in by_device.items():
            if device != at:
                mixer = next(index for index, op in enumerate(own) if op.writes_stores)
                repeated = next(op for op in ops if op.writes_stores)
                self._append(at, own[done:mixer])
                self.route += [Send(at, own[mixer].inputs[0]), Receive(device, repeated.inputs[0])]
                self._append(device, [repeated])
                done = mixer
        self._append(at, own[done:])

    def run_divided(self, gpu: int, layer: Divided) -> None:
        first = layer.cold[0]
        assert isinstance(first, SparseUp)
        self.run(gpu, layer.before)
        self.route += [Send(gpu, self._stream), Send(gpu, layer.before[-1].out)]
        self._append(gpu, layer.hot)  # queued before the host waits for what was sent, so both work at once
        self.route += [Receive(CPU, self._stream), Receive(CPU, first.selector)]
        self._append(CPU, layer.cold)
        self.route += [Send(CPU, layer.cold[-1].out), Receive(gpu, layer.total, layer.adds)]
        self._append(gpu, layer.after)

    def _append(self, at: int, ops: Sequence[Op]) -> None:
        if not ops:
            return
        held = self.holdings[at].ops
        first, last = len(held), self.route[-1] if self.route else None
        if isinstance(last, Run) and last.partition == at:
            first = last.first
            self.route.pop()
        held += ops
        self.route.append(Run(at, first, len(held)))
