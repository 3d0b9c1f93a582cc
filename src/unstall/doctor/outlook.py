"""What to expect from unstall on this machine. The figures are the planner's, as in `unstall plan`."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unstall.backends import traits
from unstall.backends.lossless import lossless_by_default
from unstall.core.errors import UnstallError
from unstall.doctor.records import GpuInfo, MachineInfo, Outlook
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.encodings import Blocks, FloatName, Quantize
from unstall.load_options import LoadOptions
from unstall.placement import hardware
from unstall.placement.catalogue import find_gpu
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings


def published_bandwidth(gpu: GpuInfo) -> float | None:
    try:
        return find_gpu(gpu.name).gigabytes_a_second * 1e9
    except UnstallError:
        return None


def from_config(config: Mapping[str, Any], machine: MachineInfo) -> tuple[Outlook, ...] | None:
    """For a transformers model, however it is quantised. None if unstall cannot run it."""
    kept = {key: value for key, value in config.items() if "_token_id" not in key}
    settings = kept.pop("quantization_config", None) or {}
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    # bitsandbytes, and the methods that unstall cannot read, mostly quantise a float checkpoint as it loads.
    as_saved = [{**kept, "quantization_config": {**settings, "quant_method": method}}] if method else []
    for values in (kept,) if method == "bitsandbytes" else (*as_saved, kept):
        with suppress(UnstallError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they concern loading, which is not happening
            checkpoint = MemoryCheckpoint.from_state_dict("the model", values, {})
            return from_checkpoint(checkpoint, machine, as_stored=True)
    return None


def from_checkpoint(checkpoint: Checkpoint, machine: MachineInfo, as_stored: bool = False) -> tuple[Outlook, ...]:
    """For each precision that fits, once this process has given up what it holds now.

    `as_stored` adds a quantised checkpoint's own, which a model that is running in it has no need of.
    """
    memory = machine.memory_limit or machine.memory_bytes
    cpu = hardware.Device("cpu", traits.NATIVE, memory, machine.bandwidth, measured=True, threads=machine.cores)
    gpus = tuple(
        traits.gpu(index, gpu.name, gpu.memory_bytes, gpu.published_bandwidth, _capability(gpu))
        for index, gpu in enumerate(machine.cards)
        if gpu.published_bandwidth
    )
    floats: FloatName = "float16" if checkpoint.stored_dtype == "float16" else "bfloat16"
    labels = Counter(encoding.label for encoding in checkpoint.stored.values() if isinstance(encoding, Blocks))
    choices: tuple[Quantize | None, ...] = (None, "int8", "int4")
    if labels:  # it cannot be had wider
        choices = (None, "int4") if as_stored else ("int4",)
    stored = labels.most_common(1)[0][0] if labels else floats
    lossless, outlooks = lossless_by_default(checkpoint, LoadOptions()), []
    for quantize in choices:
        settings = BackendSettings(
            floats, checkpoint.spec.context, quantize, stored=checkpoint.stored, lossless_by_default=lossless
        )
        if layout := find_layout(checkpoint.spec, settings, hardware.Hardware(cpu, gpus)):
            device = max((partition.device for partition in layout.partitions), key=lambda device: device.is_gpu)
            outlooks.append(Outlook(quantize or stored, device.name, *layout.expected_seconds))
    return tuple(outlooks)


def _capability(gpu: GpuInfo) -> tuple[int, int]:
    major, _, minor = gpu.capability.partition(".")
    return int(major), int(minor)
