"""How large a KV cache the weights leave room for, and the plan for a model that one device holds."""

from collections.abc import Sequence
from dataclasses import replace

from unstall.core.errors import UnsupportedError
from unstall.ir.program import Program
from unstall.ir.spec import MAX_HEAD_SIZE, ModelSpec
from unstall.passes.lower import lower
from unstall.placement.footprint import NATIVE_LIMITS, TORCH_LIMITS, round_up, token_bytes
from unstall.placement.hardware import Device
from unstall.placement.layout import Partition
from unstall.placement.precision import precision_for
from unstall.placement.settings import BackendSettings

MAX_SIZE = 2**22  # of any dimension, on the native back end
MAX_PAGES = 2**24
LEAST_TOKENS = 256

# Of the memory that the weights leave. The rest stays with the user's program and any second model.
_CACHE_SHARES = {"native": 0.5, "torch": 0.4}
_CONTEXT_SHARE = 0.9  # the same, if one full context takes more
_ROOMY = 4 * 2**30  # a GPU with this much to spare takes longer steps


def partition_without_cache(program: Program, device: Device, settings: BackendSettings) -> Partition:
    """With no KV cache yet."""
    if device.kernels == "native":
        return Partition(device, program, settings, NATIVE_LIMITS)
    return Partition(device, program, settings, replace(TORCH_LIMITS, runs_ahead=device.is_gpu))


def whole_partition(spec: ModelSpec, device: Device, settings: BackendSettings) -> Partition:
    program = lower(spec, precision_for(device, settings))
    if device.kernels == "native":
        check_native(program)
    return partition_without_cache(program, device, settings)


def least_tokens(settings: BackendSettings) -> int:
    return settings.cache_tokens or min(settings.context, LEAST_TOKENS)


def room_for(partition: Partition) -> int:
    """The tokens that fit beside the weights, in whole pages. Negative if the weights themselves do not fit."""
    each = token_bytes(partition.program.ops, partition.device, partition.settings) * partition.limits.page_size
    left = partition.device.memory - partition.footprint.total + partition.limits.pages * each
    return (left // each if each else MAX_PAGES if left >= 0 else -1) * partition.limits.page_size


def with_caches(partitions: Sequence[Partition], least: int) -> tuple[Partition, ...] | None:
    """Shares of one model hold the same tokens. None if there is no room for `least`."""
    settings, page = partitions[0].settings, max(partition.limits.page_size for partition in partitions)
    tokens = least = round_up(least, page)
    rooms = [room_for(partition) // page * page for partition in partitions]
    if min(rooms) < least:
        return None
    if settings.cache_tokens is None:
        # One whole context comes before the bounded share, and more than a full batch of them would never be used.
        context = round_up(settings.context, page)
        most = context * min(
            64 if partition.device.kernels == "native" else partition.limits.step_draws for partition in partitions
        )
        bounded = min(
            room * _CACHE_SHARES[partition.device.kernels] for room, partition in zip(rooms, partitions, strict=True)
        )
        tokens = max(least, int(max(min(context, min(rooms) * _CONTEXT_SHARE), min(most, bounded))) // page * page)
    return tuple(
        replace(partition, limits=replace(partition.limits, pages=min(tokens // partition.limits.page_size, MAX_PAGES)))
        for partition in partitions
    )


def with_long_steps(partitions: Sequence[Partition], least: int) -> Sequence[Partition]:
    """If all are on GPUs that have room to spare."""
    longer = [
        replace(partition, limits=replace(partition.limits, step_tokens=2048, step_draws=256))
        for partition in partitions
    ]

    def is_roomy(partition: Partition) -> bool:
        cache = least * token_bytes(partition.program.ops, partition.device, partition.settings)
        return partition.device.is_gpu and partition.device.memory - partition.footprint.total - cache > _ROOMY

    return longer if all(map(is_roomy, (*partitions, *longer))) else partitions


def fit_whole(spec: ModelSpec, device: Device, settings: BackendSettings) -> Partition | None:
    least = least_tokens(settings)
    fitted = with_caches(with_long_steps([whole_partition(spec, device, settings)], least), least)
    return fitted[0] if fitted else None


def check_native(program: Program) -> None:
    head_size = max((layer.attention.head_size for layer in program.spec.layers), default=0)
    if head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"This model's head size is {head_size}. The CPU kernels take up to {MAX_HEAD_SIZE}.")
    size = max(max(weight.shape) for weight in program.weights)
    if size > MAX_SIZE:
        raise UnsupportedError(f"A weight has {size:,} rows or columns. The CPU kernels take up to {MAX_SIZE:,}.")
