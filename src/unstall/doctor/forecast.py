"""What to expect of a model on some hardware, from its config alone: the answer of `unstall plan`."""

from collections import Counter
from dataclasses import replace
from typing import Any, get_args

import psutil

from unstall.backends.devices import AllowedDevices, measured_cpu, native_cpu
from unstall.backends.gpus import find_driver
from unstall.backends.lossless import check_lossless, lossless_on_torch
from unstall.backends.opening import backend_settings, idle_cpu_moe, quantising_again
from unstall.backends.traits import gpu
from unstall.core.errors import ArgumentError, CapacityError
from unstall.core.frozen import frozen
from unstall.core.sizes import counted
from unstall.formats.checkpoint import Checkpoint
from unstall.ir.encodings import Quantize
from unstall.load_options import LoadOptions
from unstall.placement import costs
from unstall.placement.advice import context_notes, plan_model, width_of
from unstall.placement.catalogue import find_gpu
from unstall.placement.hardware import Device, Hardware
from unstall.placement.layout import Layout, Partition
from unstall.placement.planner import find_layout
from unstall.placement.report import Footprint
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import LEAST_TOKENS
from unstall.placement.splitting import ALL_BUT_EXPERTS, EXPERTS

_BOUNDLESS = 2**100
_MODERN = (8, 0)  # assumed of a GPU that is described by its figures


@frozen
class AssumedHardware:
    """What the user has said of the hardware. The rest is this machine's."""

    gpu: str | None = None
    gpus: int | None = None
    vram: int | None = None
    bandwidth: float | None = None
    ram: int | None = None
    cpu_bandwidth: float | None = None


@frozen
class Prediction:
    """One precision's plan. If the model does not fit, the plan that it would have with more RAM."""

    quantize: Quantize | None
    layout: Layout
    fits: bool

    @property
    def width(self) -> str:
        partition = self.layout.partitions[-1]
        return width_of(partition.program.spec, partition.device, partition.settings)

    def to_dict(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "quantize": self.quantize,
            "precision": self.width,
            "fits": self.fits,
            "floor_ms_per_token": 1000 * layout.floor_seconds,
            "expected_ms_per_token": [1000 * seconds for seconds in layout.expected_seconds],
            "bottleneck": layout.bottleneck.device.name,
            "layout": layout.kind,
            "cache_tokens": layout.cache_tokens,
            "kv_cache": layout.partitions[0].settings.kv_cache,
            "state_slots": layout.partitions[0].limits.slots,
            "snapshots": layout.snapshots,
            "layers_with_experts_in_ram": len(layout.experts_in_ram),
            "streams_from_tokens": layout.streaming and layout.streaming.least_tokens,
            "devices": [_partition_dict(partition) for partition in layout.partitions],
            "notes": list(layout.notes),
        }


@frozen
class Forecast:
    name: str
    asked: Prediction
    precisions: tuple[Prediction, ...]  # the checkpoint's own, then each narrower one

    @property
    def basis(self) -> list[str]:
        devices = {
            partition.device.label: partition.device for one in self.precisions for partition in one.layout.partitions
        }
        lines = [f"These are estimates for one sequence, {costs.DEPTH} tokens in, with no draft."]
        lines += map(_basis, devices.values())
        layout = self.asked.layout
        if layout.partitions[0].settings.draft_head:
            lines.append("The sizes count the draft head. What it saves depends on the text.")
        if len(layout.partitions) > 1:
            lines.append("The time that devices take to exchange rows has not been measured on real GPUs.")
        if any(matrix.by_neuron for partition in layout.partitions for matrix in partition.program.matrices):
            lines.append(f"{costs.ACTIVE:.0%} of the neurons are assumed to fire, in the floor too.")
        if layout.streaming:
            lines.append("Nor has the time that streaming takes.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        precisions = [prediction.to_dict() for prediction in self.precisions]
        return {
            "model": self.name,
            **self.asked.to_dict(),
            "estimate": True,
            "basis": self.basis,
            "precisions": precisions,
        }


def forecast(
    checkpoint: Checkpoint, options: LoadOptions, gpus: tuple[Device, ...], assumed: AssumedHardware
) -> Forecast:
    check_lossless(checkpoint, options)
    settings, ranks = backend_settings(checkpoint, options), options.tensor_parallel
    gpus = tuple(map(AllowedDevices("torch", budget=options.vram_budget).limit, gpus))
    if gpus and ranks > len(gpus):
        raise ArgumentError(f"--tensor-parallel {ranks} needs that many GPUs, and there are {len(gpus)}. Set --gpus.")

    # The CPU's speed takes half a second to measure, and does not matter if the GPUs hold the widest precision.
    unaided = Hardware(replace(cpu := native_cpu(options.threads), memory=0), gpus)
    if assumed.cpu_bandwidth is not None:
        cpu = replace(cpu, bandwidth=assumed.cpu_bandwidth)
    elif find_layout(checkpoint.spec, replace(settings, quantize=None), unaided, ranks) is None:
        cpu = measured_cpu(options.threads)
    # With a GPU named, the question is about a machine at rest, and not about what runs on this one now.
    memory = assumed.ram or (psutil.virtual_memory().total if assumed.gpu or assumed.vram else cpu.memory)
    hardware = Hardware(replace(cpu, memory=memory), gpus)
    outlooks = {
        width: _outlook(checkpoint, replace(settings, quantize=width), hardware, ranks, width == options.quantize)
        for width in (None, *get_args(Quantize))
        if width != "lossless" or width == options.quantize  # it has the values of None
    }
    asked = outlooks[options.quantize]
    notes = (*asked.layout.notes, *idle_cpu_moe(checkpoint.spec, options, has_gpu=bool(gpus)))
    notes += quantising_again(checkpoint, options) + lossless_on_torch(options, asked.layout)
    if options.vram_budget is not None and not gpus:
        notes += ("--vram-budget has no effect, as there is no GPU. Name one with --gpu.",)
    asked = replace(asked, layout=replace(asked.layout, notes=notes))
    return Forecast(checkpoint.name, asked, tuple(outlooks.values()))


def gpus_for(assumed: AssumedHardware) -> tuple[Device, ...]:
    """Those that the user has described, or else this machine's, as if idle."""
    if assumed.gpu is not None:
        known = find_gpu(assumed.gpu)
        figures = (known.name, assumed.vram or known.usable_bytes, assumed.bandwidth or known.bandwidth)
        return tuple(gpu(index, *figures, known.capability) for index in range(assumed.gpus or 1))
    if assumed.vram and assumed.bandwidth:
        return tuple(gpu(at, "the GPU", assumed.vram, assumed.bandwidth, _MODERN) for at in range(assumed.gpus or 1))
    driver = find_driver()
    present = driver.gpus if driver else ()
    if assumed.vram or assumed.bandwidth or (assumed.gpus or 0) > len(present):
        raise ArgumentError("Name the GPU with --gpu, as in --gpu a100-80g, or give both --vram and --bandwidth.")
    return present[: assumed.gpus]


def resident(partition: Partition) -> Footprint:
    """A CPU's KV cache takes memory only as it fills, so one full context of it is counted."""
    if not partition.device.backend.is_host or partition.settings.cache_tokens:
        return partition.footprint
    return partition.with_cache(min(partition.cache_tokens, partition.settings.context)).footprint


def holdings(partition: Partition) -> str:
    """Such as "embedding, 12 layers"."""
    if partition.program.collectives:
        return "a shard of each layer"
    words = ["embedding"] if any(matrix.part == "embedding" for matrix in partition.program.matrices) else []
    details = Counter(partition.details.values())
    experts, parted = details.pop(EXPERTS, 0), details.pop(ALL_BUT_EXPERTS, 0)
    if layers := len(partition.whole_layers) + parted:
        words.append(("the rest of " if parted else "") + counted(layers, "layer"))
    if details:
        words.append(counted(details.total(), "part-layer"))
    if experts:
        words.append(f"experts of {counted(experts, 'layer')}")
    if partition.program.samples:
        words.append("head")
    if partition.draft_head:
        words.append("draft head")
    return ", ".join(words)


def _outlook(
    checkpoint: Checkpoint, settings: BackendSettings, hardware: Hardware, ranks: int, advised: bool
) -> Prediction:
    spec, counts = checkpoint.spec, checkpoint.neuron_counts() if hardware.gpus else None
    notes: tuple[str, ...] = ()
    try:
        if layout := (plan_model if advised else find_layout)(spec, settings, hardware, ranks, counts):
            if advised:
                layout = replace(layout, notes=(*layout.notes, *context_notes(layout, hardware, ranks, counts)))
                layout = _beside_one_device(layout, checkpoint, hardware)
            return Prediction(settings.quantize, layout, fits=True)
    except CapacityError as refusal:
        notes = (str(refusal),)
    if ranks > 1 and (layout := find_layout(spec, settings, hardware, 1, counts)):
        note = f"Its shards do not fit on {ranks} devices, so this is the plan without --tensor-parallel."
        return Prediction(settings.quantize, replace(layout, notes=(note, *layout.notes)), fits=True)
    larger = replace(hardware, cpu=replace(hardware.cpu, memory=_BOUNDLESS))
    layout = find_layout(spec, replace(settings, cache_tokens=min(settings.context, LEAST_TOKENS)), larger, 1, counts)
    assert layout is not None
    devices = {device.name: device for device in (hardware.cpu, *hardware.gpus)}
    # It needs no RAM for streaming.
    partitions = tuple(replace(one, device=devices[one.device.name], copies=0) for one in layout.partitions)
    return Prediction(
        settings.quantize, replace(layout, partitions=partitions, notes=notes, streaming=None), fits=False
    )


def _beside_one_device(layout: Layout, checkpoint: Checkpoint, hardware: Hardware) -> Layout:
    """A small model's ranks spend longer exchanging rows than they save."""
    alone = find_layout(checkpoint.spec, layout.partitions[0].settings, hardware) if layout.kind == "ranks" else None
    if alone is None or alone.seconds > layout.seconds:
        return layout
    note = f"It would be faster without --tensor-parallel, at about {1000 * alone.seconds:.2g} ms a token."
    return replace(layout, notes=(*layout.notes, note))


def _partition_dict(partition: Partition) -> dict[str, Any]:
    device, footprint = partition.device, resident(partition)
    return {
        "name": device.name,
        "label": device.label,
        "holds": holdings(partition),
        "bytes": footprint.total,
        "bytes_at_start": footprint.at_start,
        "weight_bytes": footprint.weights,
        "cache_bytes": footprint.cache,
        "state_bytes": footprint.state,
        "working_bytes": footprint.working,
        "streaming_bytes": footprint.streaming,
        "budget_bytes": footprint.budget,
        "bandwidth_bytes_per_second": device.bandwidth,
        "bandwidth_measured": device.measured,
        "best_effort": device.best_effort,
        "ms_per_token": 1000 * partition.seconds,
    }


def _basis(device: Device) -> str:
    rate = f"{device.bandwidth / 1e9:,.0f} GB/s"
    if not device.is_gpu:
        threads = device.threads if device.measured else None
        how = f"measured here on {counted(threads, 'thread')}" if threads else "given"
        return f"The CPU reads {rate} ({how})."
    if device.best_effort:
        return f"{device.label} is a best-effort GPU: the kernels use no tensor cores there, and may miss its {rate}."
    return f"The {rate} of {device.label} is not measured; the share that is reached is from older kernels on an H100."
