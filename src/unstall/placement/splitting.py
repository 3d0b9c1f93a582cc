"""Turns an assignment of a model's parts to devices into a program for each, and the route that a step takes."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from unstall.ir.program import Buffer, Op, Program, SparseUp
from unstall.ir.spec import ModelSpec
from unstall.ir.step import Limits
from unstall.ir.views import Picked
from unstall.ir.weights import Weights
from unstall.passes.lower import lower_embedding, lower_head, lower_layers, stream_of
from unstall.placement import neurons
from unstall.placement.footprint import NATIVE_LIMITS, TORCH_LIMITS
from unstall.placement.hardware import Device
from unstall.placement.layout import Partition, Receive, Route, Run, Send
from unstall.placement.precision import precision_for
from unstall.placement.settings import BackendSettings

CPU = 0  # its index among the devices


@dataclass(frozen=True)
class Assignment:
    """Devices go by their index."""

    embedding: int
    layers: tuple[int, ...]
    head: int
    hot: Mapping[int, int] = field(
        default_factory=dict
    )  # for a layer on a GPU that leaves its other neurons to the CPU


def split_limits(device: Device) -> Limits:
    """A GPU needs no room for longer steps than the CPU takes."""
    return NATIVE_LIMITS if device.kernels == "native" else replace(TORCH_LIMITS, step_tokens=NATIVE_LIMITS.step_tokens)


def split(
    spec: ModelSpec,
    settings: BackendSettings,
    devices: Sequence[Device],
    assignment: Assignment,
    counts: neurons.Counts | None,
) -> tuple[list[Partition], Route]:
    """A share for each device that is used, with no KV cache yet."""
    precisions = [precision_for(device, settings) for device in devices]
    layers = [lower_layers(spec, precision) for precision in precisions]
    orders, chances = neurons.rank_neurons(counts) if counts else (None, None)
    router = _Router(stream_of(spec), assignment.embedding)
    router.run(assignment.embedding, lower_embedding(spec, precisions[assignment.embedding]))
    picks: list[dict[str, tuple[str, np.ndarray]]] = [{} for _ in devices]
    active: list[dict[str, float]] = [{} for _ in devices]
    details: list[dict[str, str]] = [{} for _ in devices]
    for index, at in enumerate(assignment.layers):
        prefix, hot = f"layers.{index}.", assignment.hot.get(index)
        active[at] |= neurons.activity(index, chances[index][:hot] if chances else None)
        if hot is None:
            router.run(at, layers[at][index])
            continue
        router.run_divided(at, neurons.divide(spec, index, hot, precisions[at], precisions[CPU]))
        active[CPU] |= neurons.activity(index, chances[index][hot:] if chances else None)
        details[at][prefix[:-1]] = "hot neurons" if hot else "all but the neurons"
        details[CPU][prefix[:-1]] = "cold neurons" if hot else "neurons"
        order = orders[index] if orders else np.arange(spec.layers[index].mlp.width)
        hottest, coldest = np.sort(order[:hot]), np.sort(order[hot:])
        picks[at][prefix + neurons.COLD_PREDICTOR] = (prefix + "predictor_out", coldest)
        for name in (prefix + name for name in neurons.BY_NEURON if hot):
            picks[at][name], picks[CPU][name] = (name, hottest), (name, coldest)
    router.run(assignment.head, lower_head(spec, precisions[assignment.head]))

    used = sorted(router.ops)
    partitions = [
        Partition(
            devices[at],
            Program(spec, tuple(router.ops[at]), whole=False),
            settings,
            split_limits(devices[at]),
            partial(_pick_rows, picks[at]),
            f"neurons {zlib.crc32(b''.join(rows.tobytes() for _, rows in picks[at].values()))}",
            active[at],
            details[at],
        )
        for at in used
    ]
    return partitions, tuple(leg._replace(partition=used.index(leg.partition)) for leg in router.route)


def _pick_rows(picks: Mapping[str, tuple[str, np.ndarray]], weights: Weights) -> Weights:
    picked = {name: Picked(weights[source], rows) for name, (source, rows) in picks.items() if source in weights}
    return {**weights, **picked}


class _Router:
    def __init__(self, stream: Buffer, first: int) -> None:
        self.ops: dict[int, list[Op]] = {}
        self.route: list[Run | Send | Receive] = []
        self._stream, self._holder = stream, first

    def run(self, at: int, ops: Sequence[Op]) -> None:
        """The residual stream follows the ops."""
        if at != self._holder:
            self.route += [Send(self._holder, self._stream), Receive(at, self._stream)]
            self._holder = at
        self._append(at, ops)

    def run_divided(self, gpu: int, layer: neurons.Divided) -> None:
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
        held = self.ops.setdefault(at, [])
        first, last = len(held), self.route[-1] if self.route else None
        if isinstance(last, Run) and last.partition == at:
            first = last.first
            self.route.pop()
        held += ops
        self.route.append(Run(at, first, len(held)))
