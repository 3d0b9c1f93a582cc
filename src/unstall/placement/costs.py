"""The cost model: how long one token of one sequence takes. Decoding is bound by the reading of the weights."""

from collections.abc import Iterator, Mapping, Sequence

from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix
from unstall.ir.ops import Op
from unstall.ir.stores import SlotStore
from unstall.placement.hardware import Device

DEPTH = 128  # tokens already in the context
ACTIVE = 0.3  # assumed of a ReLU model's neurons. It depends on the model and the text

# Estimates: a copy over PCIe with its wait, and a small all-reduce between GPUs or through gloo.
_HAND_OVER, _GPU_COLLECTIVE, _CPU_COLLECTIVE = 6e-5, 2.5e-5, 4e-4

Active = Mapping[int | None, float]  # by layer, where it is known: the share of a device's neurons that a token needs


def read_bytes(ops: Sequence[Op], device: Device, active: Active) -> float:
    """Of the weights."""
    return sum(size for _, size in _reads(ops, device, active))


def seconds(ops: Sequence[Op], device: Device, active: Active) -> float:
    costs = device.costs
    stores = [store for op in ops for store in op.stores]  # one that layers share is read by each
    attended = DEPTH * sum(device.backend.token_bytes(store) for store in stores if not isinstance(store, SlotStore))
    effective_bytes = (attended + device.state_bytes(stores, slots=2)) / costs.wide_share  # one is read, one written
    for matrix, size in _reads(ops, device, active):
        narrow = isinstance(matrix.encoding, Blocks) and matrix.encoding.bits < 8
        effective_bytes += size / (costs.narrow_share if narrow else costs.wide_share)
    return effective_bytes / device.bandwidth + len(ops) * costs.op_seconds


def hand_over_seconds(gpu: Device) -> float:
    return _HAND_OVER if gpu.is_gpu else 1e-12


def collective_seconds(device: Device) -> float:
    return _GPU_COLLECTIVE if device.is_gpu else _CPU_COLLECTIVE


def _reads(ops: Sequence[Op], device: Device, active: Active) -> Iterator[tuple[Matrix, float]]:
    for op in ops:
        if op.kind == "lookup":
            continue
        for matrix in op.matrices:
            share = active.get(matrix.layer, ACTIVE) if matrix.by_neuron else 1
            yield matrix, share * device.backend.weight_bytes(matrix)
