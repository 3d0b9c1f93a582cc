"""The cost model: how long one token of one sequence takes. Decoding is bound by the reading of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import comb

from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix
from unstall.ir.ops import Experts, Op
from unstall.ir.stores import SlotStore
from unstall.placement.hardware import Device

DEPTH = 128  # tokens already in the context
ACTIVE = 0.3  # assumed of a ReLU model's neurons. It depends on the model and the text

# Estimates: a copy over PCIe with its wait, and a small all-reduce between GPUs or through gloo.
_HAND_OVER, _GPU_COLLECTIVE, _CPU_COLLECTIVE = 6e-5, 2.5e-5, 4e-4
_BUS = 10e9  # bytes a second, between a GPU and memory that is not pinned

Active = Mapping[int | None, float]  # by layer, where it is known: the share of a device's neurons that a token needs


def read_bytes(ops: Sequence[Op], device: Device, active: Active) -> float:
    """Of the weights."""
    return sum(size for _, size in _reads(ops, device, active))


def seconds(ops: Sequence[Op], device: Device, active: Active) -> float:
    costs = device.costs
    stores = [store for op in ops for store in op.stores]  # one that layers share is read by each
    attended = DEPTH * sum(device.backend.token_bytes(store) for store in stores if not isinstance(store, SlotStore))
    effective_bytes = (attended + device.state_bytes(stores, slots=2)) / costs.wide_share  # one is read, one written
    return effective_bytes / device.bandwidth + reading_seconds(ops, device, active) + len(ops) * costs.op_seconds


def reading_seconds(ops: Sequence[Op], device: Device, active: Active) -> float:
    """Of the weights."""
    costs, effective_bytes = device.costs, 0.0
    for matrix, size in _reads(ops, device, active):
        narrow = isinstance(matrix.encoding, Blocks) and matrix.encoding.bits < 8
        effective_bytes += size / (costs.narrow_share if narrow else costs.wide_share)
    return effective_bytes / device.bandwidth


def long_step_seconds(op: Experts, device: Device, tokens: int) -> float:
    """A step of many tokens is bound by its multiplications."""
    products = sum(one.rows * one.columns / device.backend.products(device, one.encoding) for one in op.matrices)
    return max(
        tokens * op.share_read(1) * products,
        reading_seconds([op], device, {}) * op.share_read(tokens) / op.share_read(1),
    )


def uneven_seconds(op: Experts, device: Device, ranks: int) -> float:
    """For which a rank waits for the one that holds most of a token's experts, as if their counts were independent."""
    chances = [
        comb(op.chosen, mine) * (ranks - 1) ** (op.chosen - mine) / ranks**op.chosen for mine in range(op.chosen)
    ]
    most = sum(1 - no_more**ranks for no_more in accumulate(chances))
    return reading_seconds([op], device, {}) * (most * ranks / op.chosen - 1)


def bus_seconds(size: int) -> float:
    return size / _BUS


def hand_over_seconds(gpu: Device) -> float:
    return _HAND_OVER if gpu.is_gpu else 1e-12


def collective_seconds(device: Device) -> float:
    return _GPU_COLLECTIVE if device.is_gpu else _CPU_COLLECTIVE


def _reads(ops: Sequence[Op], device: Device, active: Active) -> Iterator[tuple[Matrix, float]]:
    for op in ops:
        if op.kind == "lookup":
            continue
        for matrix in op.matrices:
            share = active.get(matrix.layer, ACTIVE) if matrix.by_neuron else op.share_read(1)
            yield matrix, share * device.backend.weight_bytes(matrix)
