"""The bytes that a program takes on a device: its weights, its KV cache and its working space."""

from collections.abc import Iterable

from unstall.ir.encodings import Blocks
from unstall.ir.program import (
    Attend,
    Buffer,
    Matmul,
    Matrix,
    Normalize,
    Op,
    Pick,
    Program,
    Vector,
    Weight,
    weights_of,
)
from unstall.ir.spec import Rotary
from unstall.ir.step import Limits
from unstall.placement.hardware import Device
from unstall.placement.precision import arithmetic
from unstall.placement.settings import BackendSettings

NATIVE_LIMITS = Limits(
    page_size=32,  # kPageSize in csrc/kernels.h
    pages=0,
    step_tokens=256,  # enough to hide the reading of the weights; more would only delay Ctrl-C and other sequences
    step_draws=128,
)
TORCH_LIMITS = Limits(page_size=16, pages=0, step_tokens=512, step_draws=64)

_MIB = 2**20
_NATIVE_ROW_PADDING = 48
_GPU_RESERVE = 384 * _MIB  # graphs, the kernels' code, cuBLAS's workspace, and temporaries while loading
_KERNEL_PARTIALS, _KERNEL_DECODED_VALUES = 32 * _MIB, 2**25


def weight_bytes(weight: Weight, device: Device) -> int:
    """With the padding that the device's kernels add."""
    if isinstance(weight, Vector):
        return weight.nbytes
    if device.kernels == "native":
        rows = weight.rows if weight.by_neuron else round_up(weight.rows, 16)
        return rows * weight.encoding.row_bytes(round_up(weight.columns, 32))
    columns = round_up(weight.columns, 256) if isinstance(weight.encoding, Blocks) else weight.columns
    return weight.rows * weight.encoding.row_bytes(columns)


def weights_bytes(ops: Iterable[Op], device: Device) -> int:
    named = {weight.name: weight for op in ops for weight in weights_of(op)}
    return sum(weight_bytes(weight, device) for weight in named.values())


def rounding_bytes(ops: Iterable[Op], device: Device) -> int:
    """torch gives a GPU's large tensors a multiple of 2 MiB."""
    if not device.is_gpu:
        return 0
    return _MIB * len({weight.name for op in ops for weight in weights_of(op) if isinstance(weight, Matrix)})


def token_bytes(ops: Iterable[Op], device: Device, settings: BackendSettings) -> int:
    """What each token in the KV cache takes, for these ops."""
    layers = [op.attention for op in ops if isinstance(op, Attend)]
    if device.kernels == "native":
        values = sum(layer.kv_heads * (layer.head_size + round_up(layer.head_size, 16)) for layer in layers)
    else:
        values = sum(2 * layer.kv_width for layer in layers)
    return values * (4 if settings.dtype == "float32" else 2)


def working_bytes(program: Program, device: Device, settings: BackendSettings, limits: Limits) -> int:
    """Activations, the sampler's rows, and on a GPU all that the driver and the kernels keep."""
    rows = {"tokens": limits.step_tokens, "outputs": limits.step_draws}
    widths = buffer_widths(program).items()
    if device.kernels == "native":
        return sum(4 * rows[kind] * (round_up(width, 32) + _NATIVE_ROW_PADDING) for (_, kind), width in widths)
    narrow, wide = 4 if arithmetic(settings, device) == "float32" else 2, wide_buffers(program)
    total = sum(rows[kind] * width * (4 if name in wide else narrow) for (name, kind), width in widths)
    scores = 4 * limits.step_draws * program.spec.vocabulary * program.samples
    rotations = {op.attention.position for op in program.ops if isinstance(op, Attend)}
    angles = sum(8 * len(kind.frequencies) for kind in rotations if isinstance(kind, Rotary))
    total += 2 * scores + angles * settings.context
    if not device.is_gpu:
        return total
    products = [op for op in program.ops if isinstance(op, Matmul) and op.out.rows == "tokens"]
    operands = max((op.source.width for op in products), default=0)
    results = max((op.out.width * (2 if getattr(op, "gate", None) else 1) for op in products), default=0)
    coded = [op.weight.rows * op.weight.columns for op in products if isinstance(op.weight.encoding, Blocks)]
    scratch = limits.step_tokens * (operands + results) + min(_KERNEL_DECODED_VALUES, max(coded, default=0))
    total += 4 * limits.step_draws * program.spec.vocabulary * bool(program.collectives)  # every rank's logits
    return total + scores + narrow * scratch + _KERNEL_PARTIALS + _GPU_RESERVE + device.context_bytes


def buffer_widths(program: Program) -> dict[tuple[str, str], int]:
    """The widest buffer of each name and kind of rows. The narrower ones use its memory."""
    widths: dict[tuple[str, str], int] = {}
    for buffer in program.buffers:
        widths[buffer.name, buffer.rows] = max(buffer.width, widths.get((buffer.name, buffer.rows), 0))
    return widths


def wide_buffers(program: Program) -> set[str]:
    """On torch, the residual stream and the logits are float32, unlike what only passes between two products."""
    summed = [op.out for op in program.ops if isinstance(op, Normalize | Pick) or getattr(op, "accumulate", False)]
    shared: list[Buffer | None] = [buffer for each in program.collectives for buffer in (each.out, each.source)]
    return {"stream", "logits", *(buffer.name for buffer in (*summed, *shared) if buffer)}


def round_up(count: int, unit: int) -> int:
    return count + -count % unit
