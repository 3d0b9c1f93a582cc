"""Divides a predicted MLP's neurons: the hot ones run on the GPU while the cold ones run on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unstall.ir.encodings import Precision
from unstall.ir.program import Buffer, Linear, Op, SparseDown, SparseUp
from unstall.ir.spec import ModelSpec
from unstall.passes.lower import lower_layer
from unstall.placement.costs import ACTIVE

BY_NEURON = ("predictor_out", "gate", "gate.bias", "up", "up.bias", "down_t")  # the weights with a row for each
COLD_PREDICTOR = "predictor_cold"  # the cold neurons' rows of `predictor_out`

_STEPS = 16  # the hot neurons are a multiple of one in this many

Counts = Sequence[np.ndarray]  # for each layer, how often each neuron fired


class Divided(NamedTuple):
    """A layer's ops. The whole predictor stays on the GPU, as every token reads all of it."""

    before: list[Op]  # on the GPU; the last gives the cold neurons' scores
    hot: list[Op]
    cold: list[Op]  # reads the stream and those scores, and leaves its part of the sum in the last op's buffer
    total: Buffer  # where the two parts meet, on the GPU
    adds: bool  # otherwise the GPU has no part of its own
    after: list[Op]


def hot_counts(width: int, ranked: bool) -> list[int]:
    """With no statistics no neuron is hotter than another, so an MLP stays in one place."""
    unit = 16 if width >= 16 * _STEPS else 1  # keeps a GPU's loads wide
    return sorted({width * step // _STEPS // unit * unit for step in range(_STEPS)} if ranked else {0})


def divide(spec: ModelSpec, index: int, hot: int, gpu: Precision, cpu: Precision) -> Divided:
    width = spec.layers[index].mlp.width

    def lowered(count: int, precision: Precision) -> list[Op]:
        layer = replace(spec.layers[index], mlp=replace(spec.layers[index].mlp, width=count))
        return lower_layer(replace(spec, layers=(layer,) * (index + 1)), index, precision)

    ops = lowered(hot, gpu)
    first = next(at for at, op in enumerate(ops) if isinstance(op, SparseUp)) - 1  # the predictor's second product
    last = next(at for at, op in enumerate(ops) if isinstance(op, SparseDown))
    predictor, down = ops[first], ops[last]
    assert isinstance(predictor, Linear) and isinstance(down, SparseDown)
    rows = replace(predictor.weight, name=f"layers.{index}.{COLD_PREDICTOR}", rows=width - hot)
    predict_cold = replace(predictor, out=Buffer("cold_scores", width - hot), weight=rows)
    mine = [op for op in ops[first : last + 1] if hot or not (op is predictor or isinstance(op, SparseUp | SparseDown))]
    *ups, cold_down = (op for op in lowered(width - hot, cpu) if isinstance(op, SparseUp | SparseDown))
    assert isinstance(cold_down, SparseDown)
    cold_down = replace(cold_down, out=Buffer("branch", spec.width), accumulate=False, bias=None if hot else down.bias)
    adds = bool(hot) or down.accumulate
    return Divided([*ops[:first], predict_cold], mine, [*ups, cold_down], down.out, adds, ops[last + 1 :])


def rank_neurons(counts: Counts) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each layer: its neurons, hottest first, and in that order the chance that a token needs each."""
    orders = [np.argsort(-np.asarray(layer, float), kind="stable") for layer in counts]
    # The statistics do not say how many tokens they count, so the model as a whole is taken to be a typical one.
    scale = ACTIVE / max(np.concatenate(counts).mean(dtype=float), 1e-30)
    return orders, [np.minimum(layer[order] * scale, 1) for layer, order in zip(counts, orders, strict=True)]


def activity(index: int, chances: np.ndarray | None) -> dict[str, float]:
    """Of a layer's sparse matrices, when they hold the neurons that have these chances."""
    if chances is None or not len(chances):
        return {}
    return dict.fromkeys((f"layers.{index}.{name}" for name in BY_NEURON), float(chances.mean()))
