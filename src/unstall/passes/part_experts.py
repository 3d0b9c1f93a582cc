"""Parts a layer from its experts, which then run on the CPU while the rest of it runs on a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from unstall.ir.operands import Buffer, Matrix
from unstall.ir.ops import Experts, Op
from unstall.ir.spec import Mixture, ModelSpec


class Parted(NamedTuple):
    """A layer's ops. The router stays on the GPU, as every token reads all of it."""

    before: Sequence[Op]  # on the GPU; by their end the experts' inputs are ready
    beside: Sequence[Op]  # on the GPU while the CPU works: a shared expert
    on_cpu: Experts  # leaves its sum in a buffer of its own
    streamed: Experts  # the same work on the GPU, for a long step
    after: Sequence[Op]


def mixture_layers(spec: ModelSpec) -> list[int]:
    return [index for index, layer in enumerate(spec.layers) if isinstance(layer.mlp, Mixture)]


def routed_experts(ops: Iterable[Op]) -> list[Experts]:
    """A shared expert may be an `Experts` too, but every token reads it."""
    return [op for op in ops if isinstance(op, Experts) and op.up.role == "expert"]


def part_experts(on_gpu: Sequence[Op], on_cpu: Sequence[Op]) -> Parted:
    """From one layer, as lowered for each device."""
    (experts,), (theirs,) = routed_experts(on_gpu), routed_experts(on_cpu)
    at = on_gpu.index(experts)
    first = at - len(list(takewhile(partial(_commute, experts), reversed(on_gpu[:at]))))
    stop = at + 1 + len(list(takewhile(partial(_commute, experts), on_gpu[at + 1 :])))
    beside = (*on_gpu[first:at], *on_gpu[at + 1 : stop])
    theirs = replace(theirs, out=Buffer("expert_sum", experts.out.width, dtype="float32"), accumulate=False)
    streamed: Any = {
        name: replace(value, streamed=True) for name, value in experts.arguments().items() if isinstance(value, Matrix)
    }
    return Parted(on_gpu[:first], beside, theirs, replace(experts, **streamed), on_gpu[stop:])


def _commute(one: Op, other: Op) -> bool:
    """Whether they may run in either order."""
    for writer, reader in ((one, other), (other, one)):
        if writer.out.memory in (buffer.memory for buffer in reader.inputs):
            return False
    return one.out.memory != other.out.memory or (one.accumulate and other.accumulate)
