"""The planner: a pure function from a model and a description of the hardware to a `Layout`."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from unstall.core.sizes import divide_up, format_bytes, round_up
from unstall.ir.spec import ModelSpec
from unstall.passes.shard import Shard, obstacle
from unstall.placement import costs
from unstall.placement.hardware import Device, Hardware
from unstall.placement.layout import Layout
from unstall.placement.neurons import Counts, Ranking
from unstall.placement.search import Candidate, Search
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import (
    fit_whole,
    least_tokens,
    partition_without_cache,
    whole_partition,
    with_caches,
)
from unstall.placement.splitting import CPU, split

# In a split every byte of KV cache pushes weights off the GPU, so unless asked for more it gets this many tokens, or
# this share of the weights' bytes, but no more bytes than a mixture has beside its experts.
_SPLIT_TOKENS, _SPLIT_SHARE = 1024, 1 / 8
_NCCL_BYTES = 2**29  # an estimate, until the ranks have started and can measure it


def find_layout(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int = 1, counts: Counts | None = None
) -> Layout | None:
    """None if the model fits nowhere. `counts` says how often each neuron of each layer fires."""
    if ranks > 1:
        return _plan_ranks(spec, settings, hardware, ranks, counts)
    gpus = sorted(hardware.gpus, key=lambda gpu: -gpu.bandwidth)
    may_hold_all = [] if settings.n_cpu_moe else gpus
    for gpu in may_hold_all:
        if gpu.bandwidth == gpus[0].bandwidth and (layout := _plan_whole(spec, settings, gpu, counts)):
            return layout
    on_cpu = _plan_whole(spec, settings, hardware.cpu, counts)
    if not gpus or not spec.layers:
        return on_cpu
    devices, tokens = [hardware.cpu, *gpus], _split_tokens(spec, settings, hardware.cpu, gpus[0])
    search = Search(spec, settings, devices, tokens, counts)
    layouts = [_plan_whole(spec, settings, gpu, counts) for gpu in may_hold_all if gpu.bandwidth < gpus[0].bandwidth]
    layouts.append(_plan_split(spec, settings, devices, tokens, _evened(search, search.best(), devices), counts))
    if on_cpu and not (settings.n_cpu_moe and layouts[-1]):
        least, gpu = search.least_gpu_bytes(), gpus[0]
        why = (
            f"one layer needs {format_bytes(least)} there, working space included, and it may use "
            f"{format_bytes(gpu.memory)}. Raise vram_budget, free some of its memory, or set quantize"
            if least > gpu.memory
            else "the layers that fit there would save less time than the hand-overs cost"
        )
        layouts.append(replace(on_cpu, notes=(f"The model runs on the CPU and not on {gpu.label}: {why}.",)))
    return min(filter(None, layouts), key=lambda layout: layout.seconds, default=None)


def _plan_whole(spec: ModelSpec, settings: BackendSettings, device: Device, counts: Counts | None) -> Layout | None:
    partition = fit_whole(spec, device, settings)
    if partition is None:
        return None
    ranking = Ranking(counts)
    active = {layer: share for index in range(len(spec.layers)) for layer, share in ranking.active(index).items()}
    return Layout("whole", (replace(partition, active=active),), added_seconds=device.costs.step_seconds)


def _split_tokens(spec: ModelSpec, settings: BackendSettings, cpu: Device, gpu: Device) -> int:
    tokens = settings.cache_tokens or settings.context
    if not settings.cache_tokens and not settings.context_asked:
        whole = whole_partition(spec, gpu, settings)
        weights = whole.footprint.weights
        share = min(int(_SPLIT_SHARE * weights), weights - gpu.weight_bytes(whole.experts))
        cheap = whole.tokens_within(whole.cache_bytes + share)
        tokens = min(tokens, max(_SPLIT_TOKENS, cheap))
    return round_up(tokens, max(device.backend.limits(device).page_size for device in (cpu, gpu)))


def _evened(search: Search, best: Candidate | None, devices: Sequence[Device]) -> Candidate | None:
    """The fullest GPU sets the KV cache's size, so GPUs share the layers evenly where that costs no time."""
    used = set(best.assignment.layers) if best else set()
    if best is None or CPU in used or len(used) < 2:
        return best
    even = search.best(_by_memory(len(best.assignment.layers), devices, used))
    return even if even and even.seconds <= best.seconds * (1 + 1e-12) else best


def _by_memory(layers: int, devices: Sequence[Device], used: Collection[int]) -> list[int]:
    memory = max(1, sum(devices[at].memory for at in used))
    return [divide_up(layers * device.memory, memory) if at in used else 0 for at, device in enumerate(devices)]


def _plan_split(
    spec: ModelSpec,
    settings: BackendSettings,
    devices: Sequence[Device],
    tokens: int,
    best: Candidate | None,
    counts: Counts | None,
) -> Layout | None:
    if best is None:
        return None
    bare, route, streaming = split(spec, settings, devices, best.assignment, counts)
    partitions = with_caches(bare, tokens)
    assert partitions is not None, "the search counts no less than the partitions take"
    added = best.seconds - sum(partition.seconds for partition in partitions)
    return Layout("split", partitions, route, added, streaming=streaming)


def _plan_ranks(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, counts: Counts | None
) -> Layout | None:
    cpu, gpus = hardware.cpu, hardware.gpus[:ranks]
    why = obstacle(spec, settings.stored, ranks)
    usable = [count for count in range(2, ranks) if obstacle(spec, settings.stored, count) is None]
    cure = f" tensor_parallel={usable[-1]} would work." if why and usable else ""
    if why is None and len({(gpu.label, gpu.capability) for gpu in gpus}) > 1:
        why = f"the GPUs differ ({', '.join(dict.fromkeys(gpu.label for gpu in gpus))})"
    if why is not None:
        layout = _spread(spec, settings, Hardware(cpu, gpus), counts)
        instead = "Its layers are split across the GPUs, which take turns" if gpus else "It runs in one process"
        return layout and replace(
            layout, notes=(f"The model cannot be sharded: {why}. {instead}.{cure}", *layout.notes)
        )

    gpus = tuple(replace(gpu, context_bytes=gpu.context_bytes + _NCCL_BYTES) if gpu.is_gpu else gpu for gpu in gpus)
    threads = cpu.threads and max(1, cpu.threads // ranks)
    devices = (
        gpus or [replace(cpu, memory=cpu.memory // ranks, bandwidth=cpu.bandwidth / ranks, threads=threads)] * ranks
    )
    return plan_shards(spec, settings, devices)


def plan_shards(spec: ModelSpec, settings: BackendSettings, devices: Sequence[Device]) -> Layout | None:
    """A rank for each device, of a model that `obstacle` has passed."""
    bare = []
    for rank, device in enumerate(devices):
        shard = Shard(spec, settings.stored, rank, len(devices))
        partition = partition_without_cache(shard.program(device.precision(settings)), device, settings)
        bare.append(replace(partition, cut=shard.cut, cut_name=f"rank {rank} of {len(devices)}"))
    partitions = with_caches(bare, least_tokens(settings))
    waiting = len(bare[0].program.collectives) * costs.collective_seconds(devices[0])
    waiting += sum(costs.uneven_seconds(op, devices[0], len(devices)) for op in bare[0].experts)
    return Layout("ranks", partitions, added_seconds=waiting + devices[0].costs.step_seconds) if partitions else None


def _spread(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, counts: Counts | None) -> Layout | None:
    """Over all the GPUs that were asked for, by their memory, which leaves the most room for the KV cache."""
    if hardware.gpus and spec.layers:
        gpus = sorted(hardware.gpus, key=lambda gpu: -gpu.bandwidth)
        devices, tokens = [hardware.cpu, *gpus], _split_tokens(spec, settings, hardware.cpu, gpus[0])
        most = _by_memory(len(spec.layers), devices, range(1, len(devices)))
        best = Search(spec, settings, devices, tokens, counts).best(most)
        if best and all(best.assignment.layers):
            return _plan_split(spec, settings, devices, tokens, best, counts)
    return find_layout(spec, settings, hardware, counts=counts)
