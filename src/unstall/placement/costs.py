"""The cost model: how long one token of one sequence takes. Decoding is bound by the reading of the weights."""

from collections.abc import Iterable, Mapping

from unstall.ir.encodings import Blocks
from unstall.ir.program import Embed, Matrix, Op, weights_of
from unstall.placement.footprint import token_bytes, weight_bytes
from unstall.placement.hardware import Device
from unstall.placement.settings import BackendSettings

DEPTH = 128  # tokens already in the context
ACTIVE = 0.3  # assumed of a ReLU model's neurons. It depends on the model and the text

# Fitted to five models at three precisions on an H100 (docs/gpu.md): the shares of the published bandwidth at which
# floats or bytes, and narrower codes, are read, and the cost of launching an op.
_GPU_SHARES, _GPU_OP = (0.92, 0.74), 4.2e-6
# Fitted to two sizes of SmolLM2 at three precisions on two cores (docs/speed.md), against the measured bandwidth.
_NATIVE_SHARES, _NATIVE_OP, _NATIVE_STEP = (0.88, 0.84), 1.5e-6, 1e-4
_PLAIN_OP = 6e-5  # torch on a CPU
# Estimates: a copy over PCIe with its wait, and a small all-reduce between GPUs or through gloo.
_HAND_OVER, _GPU_COLLECTIVE, _CPU_COLLECTIVE = 6e-5, 2.5e-5, 4e-4


def read_bytes(ops: Iterable[Op], device: Device, active: Mapping[str, float]) -> float:
    """Of the weights. `active` has the share of a sparse matrix's rows that a token needs, where that is known."""
    return sum(size for op in ops for size, _ in _reads(op, device, active))


def seconds(ops: Iterable[Op], device: Device, settings: BackendSettings, active: Mapping[str, float]) -> float:
    ops = list(ops)
    shares = _NATIVE_SHARES if device.kernels == "native" else _GPU_SHARES
    weights = sum(size / shares[narrow] for op in ops for size, narrow in _reads(op, device, active))
    cache = DEPTH * token_bytes(ops, device, settings) / shares[0]
    return (weights + cache) / device.bandwidth + len(ops) * _op_seconds(device)


def step_seconds(device: Device) -> float:
    """The host's own time between two steps. A GPU's steps run ahead of it."""
    return _NATIVE_STEP if device.kernels == "native" else 0.0


def hand_over_seconds(gpu: Device) -> float:
    return _HAND_OVER if gpu.is_gpu else 1e-12


def collective_seconds(device: Device) -> float:
    return _GPU_COLLECTIVE if device.is_gpu else _CPU_COLLECTIVE


def spread(device: Device) -> tuple[float, float]:
    """How far below and above the model's figure a real one may lie."""
    if device.is_gpu:
        return 0.92, 2.5 if device.best_effort else 1.35
    return (0.85, 1.34) if device.kernels == "native" else (1.0, 4.0)


def _op_seconds(device: Device) -> float:
    if device.kernels == "native":
        return _NATIVE_OP
    # A stand-in for a GPU is given no overheads, so that even a toy model is divided as a real one would be.
    return _GPU_OP if device.is_gpu else 0.0 if device.stands_in else _PLAIN_OP


def _reads(op: Op, device: Device, active: Mapping[str, float]) -> Iterable[tuple[float, bool]]:
    for weight in () if isinstance(op, Embed) else weights_of(op):
        if isinstance(weight, Matrix):
            share = active.get(weight.name, ACTIVE) if weight.by_neuron else 1
            yield share * weight_bytes(weight, device), isinstance(weight.encoding, Blocks) and weight.encoding.bits < 8
