"""Divides a predicted MLP's neurons: the hot ones run on the GPU while the cold ones run on the CPU."""

from dataclasses import replace
from typing import NamedTuple

from unstall.ir.encodings import Precision
from unstall.ir.operands import Buffer
from unstall.ir.ops import Linear, Op, SparseDown
from unstall.ir.program import stream_of
from unstall.ir.spec import ModelSpec
from unstall.passes.lower import lower_layer

COLD_PREDICTOR = "predictor_cold"  # the cold neurons' rows of `predictor_out`


class Divided(NamedTuple):
    """A layer's ops. The whole predictor stays on the GPU, as every token reads all of it."""

    before: list[Op]  # on the GPU; the last gives the cold neurons' scores
    hot: list[Op]
    cold: list[Op]  # reads the stream and those scores, and leaves its part of the sum in the last op's buffer
    total: Buffer  # where the two parts meet, on the GPU
    adds: bool  # otherwise the GPU has no part of its own
    after: list[Op]
    predictor: str  # the weight whose rows for the cold neurons give their scores


class _Sections(NamedTuple):
    """A layer, around the ops that have a column or a row for each neuron."""

    before: list[Op]
    scoring: Linear  # the predictor's second matmul
    between: list[Op]  # in a parallel layer, the mixer's last op is among these
    down: SparseDown
    after: list[Op]


def divide(spec: ModelSpec, index: int, hot: int, on_gpu: Precision, on_cpu: Precision) -> Divided:
    cold = spec.layers[index].neurons - hot
    gpu, cpu = _sections(spec, index, hot, on_gpu), _sections(spec, index, cold, on_cpu)

    cold_rows = replace(gpu.scoring.weight, name=f"layers.{index}.{COLD_PREDICTOR}", rows=cold)
    score_cold = replace(gpu.scoring, out=replace(gpu.scoring.out, name="cold_scores", width=cold), weight=cold_rows)
    hot_ops: list[Op] = [gpu.scoring, *gpu.between, gpu.down]
    if not hot:
        hot_ops = [op for op in hot_ops if not _has_neurons(op)]
    cold_sum = Buffer("branch", spec.width, dtype="float32")
    cold_down = replace(cpu.down, out=cold_sum, accumulate=False, bias=None if hot else cpu.down.bias)
    cold_ops = [*filter(_has_neurons, cpu.between), cold_down]
    adds = hot > 0 or gpu.down.accumulate
    return Divided([*gpu.before, score_cold], hot_ops, cold_ops, gpu.down.out, adds, gpu.after, gpu.scoring.weight.name)


def _sections(spec: ModelSpec, index: int, neurons: int, precision: Precision) -> _Sections:
    layer = spec.layers[index].with_neurons(neurons)
    ops = [op for branch in lower_layer(layer, index, stream_of(spec), precision) for op in branch]
    first, *_, last = (at for at, op in enumerate(ops) if _has_neurons(op))
    scoring, down = ops[first], ops[last]
    assert isinstance(scoring, Linear) and isinstance(down, SparseDown)
    return _Sections(ops[:first], scoring, ops[first + 1 : last], down, ops[last + 1 :])


def _has_neurons(op: Op) -> bool:
    return any("neurons" in buffer.split for buffer in (*op.inputs, op.out))
