"""Turns an assignment of a model's parts to devices into a program for each, and the route that a step takes."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.operands import Buffer
from unstall.ir.ops import Op, SparseUp
from unstall.ir.program import Program, layer_inputs_of, stream_of
from unstall.ir.spec import Attention, ModelSpec
from unstall.ir.step import Limits
from unstall.ir.views import Picked
from unstall.ir.weights import Weights
from unstall.passes.hot_and_cold import Divided, divide
from unstall.passes.lower import lower_embedding, lower_head, lower_layers
from unstall.passes.part_experts import Parted, part_experts
from unstall.placement import streaming
from unstall.placement.hardware import Device
from unstall.placement.layout import Partition, Receive, Route, Run, Send, Streaming
from unstall.placement.neurons import Counts, Ranking
from unstall.placement.settings import BackendSettings

CPU = 0  # its index among the devices
EXPERTS, ALL_BUT_EXPERTS = "experts", "all but the experts"  # the details of a layer that is parted from them


@frozen
class Assignment:
    """Devices go by their index."""

    embedding: int
    layers: tuple[int, ...]
    head: int
    # For each layer on a GPU that leaves its other neurons to the CPU: how many it keeps.
    hot: Mapping[int, int] = field(default_factory=dict)
    parted: Collection[int] = ()  # the layers on a GPU that leave their experts to the CPU
    streamed: Collection[int] = ()  # those of them that take their experts back for a long step


class Pieces(NamedTuple):
    partitions: list[Partition]  # one for each device that is used, with no KV cache yet
    route: Route
    streaming: Streaming | None


_Legs = list[Run | Send | Receive]


class _Rows(NamedTuple):
    """Some rows of one of the checkpoint's weights."""

    weight: str
    rows: np.ndarray


@dataclass
class _Holdings:
    """What one device has been given so far. See `Partition`."""

    ops: list[Op] = field(default_factory=list)
    layer_starts: list[tuple[int, int]] = field(default_factory=list)
    picks: dict[str, _Rows] = field(default_factory=dict)  # by the name of the weight that they make
    active: dict[int | None, float] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)

    def pick_neurons(self, ops: Sequence[Op], neurons: np.ndarray) -> None:
        for op in ops:
            for weight in op.weights:
                if weight.split and weight.split.dimensions == ("neurons",):
                    self.picks[weight.name] = _Rows(weight.name, neurons)


def split_limits(device: Device, cpu: Device, streams: bool = False) -> Limits:
    """A GPU needs no room for longer steps than the CPU takes, and the CPU needs each token before it can start."""
    tokens = streaming.STEP_TOKENS if streams else cpu.backend.limits(cpu).step_tokens
    return replace(device.backend.limits(device), step_tokens=tokens, runs_ahead=False)


def split(
    spec: ModelSpec,
    settings: BackendSettings,
    devices: Sequence[Device],
    assignment: Assignment,
    counts: Counts | None,
) -> Pieces:
    precisions = [device.precision(settings) for device in devices]
    layers = [lower_layers(spec, precision) for precision in precisions]
    ranking, router = Ranking(counts), _Router(stream_of(spec), assignment.embedding)
    readers = defaultdict(set)  # by layer: the devices whose layers share its keys and values
    for layer_spec, at in zip(spec.layers, assignment.layers, strict=True):
        if isinstance(layer_spec.mixer, Attention) and layer_spec.mixer.shares is not None:
            readers[layer_spec.mixer.shares].add(at)
    streamed: list[streaming.InRam] = []
    router.run(assignment.embedding, lower_embedding(spec, precisions[assignment.embedding]))
    for index, at in enumerate(assignment.layers):
        hot = assignment.hot.get(index)
        router.holdings[at].layer_starts.append((index, len(router.holdings[at].ops)))
        router.holdings[at].active.update(ranking.active(index, 0, hot))
        if hot is None:
            router.enter(at, layer_inputs_of(spec.layers[index]))
            by_device: dict[int, Sequence[Op]] = {one: layers[one][index] for one in (at, *sorted(readers[index]))}
            if index not in assignment.parted:
                router.run_layer(at, by_device)
                continue
            parted = part_experts(layers[at][index], layers[CPU][index])
            router.run_layer(at, by_device | {at: parted.before})
            router.run_parted(at, parted, index in assignment.streamed)
            if index in assignment.streamed:
                streamed.append(streaming.InRam(parted, devices[CPU], devices[at]))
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
        program = Program(spec, tuple(held.ops), whole=False, layer_starts=tuple(held.layer_starts))
        device.backend.check(program)
        limits, cut = split_limits(device, devices[CPU], bool(streamed)), partial(_pick_rows, held.picks)
        cut_name = f"neurons {zlib.crc32(b''.join(pick.rows.tobytes() for pick in held.picks.values()))}"
        partitions.append(Partition(device, program, settings, limits, cut, cut_name, held.active, held.details))
    route, long_route = (
        tuple(leg._replace(partition=used.index(leg.partition)) for leg in legs) for legs in router.routes
    )
    if not streamed:
        return Pieces(partitions, route, None)
    partitions[CPU] = replace(partitions[CPU], copies=sum(layer.copy_bytes for layer in streamed))
    least = streaming.least_streamed_tokens(streamed)
    return Pieces(partitions, route, Streaming(tuple(sorted(assignment.streamed)), least, long_route))


def _pick_rows(picks: Mapping[str, _Rows], weights: Weights) -> Weights:
    return {**weights, **{name: Picked(weights[pick.weight], pick.rows) for name, pick in picks.items()}}


class _Router:
    """Lays two routes: that of a short step, and that of a long one, which differs where experts are streamed."""

    def __init__(self, stream: Buffer, first: int) -> None:
        self.holdings: dict[int, _Holdings] = defaultdict(_Holdings)
        self.routes: tuple[_Legs, _Legs] = ([], [])
        self._laying: Sequence[_Legs] = self.routes
        self._stream, self._holder = stream, first

    def enter(self, at: int, others: Sequence[Buffer] = ()) -> None:
        """Hand the residual stream to this device, with these other buffers."""
        if at != self._holder:
            for buffer in (self._stream, *others):
                self._lay(Send(self._holder, buffer), Receive(at, buffer))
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
                self._lay(Send(at, own[mixer].inputs[0]), Receive(device, repeated.inputs[0]))
                self._append(device, [repeated])
                done = mixer
        self._append(at, own[done:])

    def run_divided(self, gpu: int, layer: Divided) -> None:
        first = layer.cold[0]
        assert isinstance(first, SparseUp)
        self.run(gpu, layer.before)
        self._lay(Send(gpu, self._stream), Send(gpu, layer.before[-1].out))
        self._append(gpu, layer.hot)  # queued before the host waits for what was sent, so both work at once
        self._lay(Receive(CPU, self._stream), Receive(CPU, first.selector))
        self._append(CPU, layer.cold)
        self._lay(Send(CPU, layer.cold[-1].out), Receive(gpu, layer.total, layer.adds))
        self._append(gpu, layer.after)

    def run_parted(self, gpu: int, layer: Parted, streams: bool) -> None:
        """All that follows `layer.before`."""
        short, long = self.routes
        part, on_gpu, on_cpu = layer.on_cpu.up.part, layer.streamed, layer.on_cpu
        self.holdings[gpu].details[part], self.holdings[CPU].details[part] = ALL_BUT_EXPERTS, EXPERTS
        self._laying = [short] if streams else self.routes
        self._lay(*(Send(gpu, buffer) for buffer in on_gpu.inputs))
        beside = self._append(gpu, layer.beside)  # queued before the host waits for what was sent
        self._lay(*(Receive(CPU, buffer) for buffer in on_cpu.inputs))
        self._append(CPU, [on_cpu])
        self._lay(Send(CPU, on_cpu.out), Receive(gpu, on_gpu.out, on_gpu.accumulate))
        if streams:
            self._laying = [long]
            self._lay(*beside)
            long += self._hold(gpu, [on_gpu])  # it starts a run, as its matrices are fetched outside any graph
        self._laying = self.routes
        self._append(gpu, layer.after)

    def _append(self, at: int, ops: Sequence[Op]) -> list[Run]:
        runs = self._hold(at, ops)
        self._lay(*runs)
        return runs

    def _hold(self, at: int, ops: Sequence[Op]) -> list[Run]:
        """Add them to the device's program. Returns their run, unless there are none."""
        if not ops:
            return []
        held = self.holdings[at].ops
        held += ops
        return [Run(at, len(held) - len(ops), len(held))]

    def _lay(self, *legs: Run | Send | Receive) -> None:
        for route in self._laying:
            for leg in legs:
                last = route[-1] if route else None
                if isinstance(leg, Run) and isinstance(last, Run) and last.partition == leg.partition:
                    route[-1] = last._replace(stop=leg.stop)
                else:
                    route.append(leg)
