"""How large a KV cache the weights leave room for, and the partition for a model that one device holds."""

from collections.abc import Sequence
from dataclasses import replace

from unstall.core.sizes import round_up
from unstall.ir.program import Program
from unstall.ir.spec import ModelSpec
from unstall.ir.step import MAX_PAGES
from unstall.passes.lower import lower
from unstall.placement.hardware import Device
from unstall.placement.layout import Partition
from unstall.placement.settings import BackendSettings

LEAST_TOKENS = 256

_CONTEXT_SHARE = 0.9  # of the memory that the weights leave, the most that one full context may take
_ROOMY = 4 * 2**30  # a GPU with this much to spare takes longer steps


def partition_without_cache(program: Program, device: Device, settings: BackendSettings) -> Partition:
    device.backend.check(program)
    return Partition(device, program, settings, device.backend.limits(device))


def whole_partition(spec: ModelSpec, device: Device, settings: BackendSettings) -> Partition:
    return partition_without_cache(lower(spec, device.precision(settings)), device, settings)


def fit_whole(spec: ModelSpec, device: Device, settings: BackendSettings) -> Partition | None:
    fitted = with_caches([whole_partition(spec, device, settings)], least_tokens(settings))
    return fitted[0] if fitted else None


def least_tokens(settings: BackendSettings) -> int:
    return settings.cache_tokens or min(settings.context, LEAST_TOKENS)


def room_for(partition: Partition) -> int:
    """The tokens that fit beside the weights, in whole pages. Negative if the weights themselves do not fit."""
    # The largest cache has every window's pool, each of which takes some working space.
    footprint = partition.with_cache(MAX_PAGES * partition.limits.page_size).footprint
    return partition.tokens_within(partition.device.memory - footprint.weights - footprint.working)


def with_caches(partitions: Sequence[Partition], least: int) -> tuple[Partition, ...] | None:
    """Partitions of one model hold the same tokens. None if there is no room for `least`."""
    partitions = _with_long_steps(partitions, least)
    page = max(partition.limits.page_size for partition in partitions)
    sizes = [round_up(least, page)]
    if partitions[0].settings.cache_tokens is None:
        rooms = [room_for(partition) // page * page for partition in partitions]
        sizes.insert(0, max(sizes[0], _default_tokens(partitions, rooms, page)))
    for tokens in sizes:
        sized = tuple(partition.with_cache(tokens) for partition in partitions)
        if all(partition.footprint.total <= partition.device.memory for partition in sized):
            return sized
    return None


def _default_tokens(partitions: Sequence[Partition], rooms: Sequence[int], page: int) -> int:
    """A bounded share of each device's room, or one whole context if that takes more."""
    context = round_up(partitions[0].settings.context, page)
    one_context = min(context, min(rooms) * _CONTEXT_SHARE)
    bounds = []
    for partition, room in zip(partitions, rooms, strict=True):
        backend = partition.device.backend
        bounds += [room * backend.cache_share, context * backend.most_contexts(partition.limits)]
    tokens = int(max(one_context, min(bounds)))
    return tokens // page * page


def _with_long_steps(partitions: Sequence[Partition], least: int) -> Sequence[Partition]:
    """If all are on GPUs that have room to spare."""
    longer = []
    for partition in partitions:
        device = partition.device
        if not device.is_gpu:
            return partitions
        limits = replace(device.backend.limits(device, long_steps=True), runs_ahead=partition.limits.runs_ahead)
        longer.append(replace(partition, limits=limits))
        if device.memory - longer[-1].with_cache(least).footprint.total <= _ROOMY:
            return partitions
    return longer
