"""Says why a plan is slow or impossible, and finds the setting that would cure it by planning again with it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from unstall.core.errors import CapacityError
from unstall.core.sizes import counted, format_bytes
from unstall.ir.spec import ModelSpec
from unstall.passes.lower import lower
from unstall.passes.part_experts import mixture_layers
from unstall.placement.hardware import Device, Hardware
from unstall.placement.layout import Layout
from unstall.placement.neurons import Counts
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import least_tokens, room_for, whole_partition

Replan = Callable[[BackendSettings], Layout | None]

_WORTH_SAYING = 0.9  # of the time


def plan_model(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int = 1, counts: Counts | None = None
) -> Layout:
    """`find_layout`, with advice in its notes. Raises a `CapacityError` if the model fits nowhere."""
    replan = partial(find_layout, spec, hardware=hardware, ranks=ranks, counts=counts)
    layout = replan(settings)
    if layout is None:
        raise CapacityError(_refusal(spec, settings, hardware, ranks, replan))
    on_cpu = [partition for partition in layout.partitions if partition.device.backend.is_host]
    if layout.kind == "split" and on_cpu and on_cpu[0].read_bytes:
        return replace(layout, notes=(*layout.notes, _split_note(spec, settings, hardware, layout, replan)))
    return layout


def context_notes(layout: Layout, hardware: Hardware, ranks: int, counts: Counts | None) -> tuple[str, ...]:
    """One, if memory leaves the KV cache shorter than the context."""
    spec, settings = layout.partitions[0].program.spec, layout.partitions[0].settings
    if settings.cache_tokens or layout.cache_tokens >= settings.context:
        return ()
    if layout.kind == "split" and not settings.context_asked:  # it is kept short, to leave the GPU to the weights
        return ()
    note = f"The context is {layout.cache_tokens:,} tokens, not {settings.context:,}: no more fit in the KV cache."
    for keyword, changed in _narrower_cache(settings):
        other = find_layout(spec, changed, hardware, ranks, counts)
        if other and other.cache_tokens > layout.cache_tokens:
            fitting = "all of it" if other.cache_tokens >= settings.context else f"{other.cache_tokens:,}"
            note += f" With {keyword}, {fitting} would fit."
    return (note,)


def needed_bytes(spec: ModelSpec, settings: BackendSettings, device: Device) -> int:
    """To hold all of the model there, with the least KV cache."""
    return whole_partition(spec, device, settings).with_cache(least_tokens(settings)).footprint.total


def _split_note(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, layout: Layout, replan: Replan) -> str:
    cpu, gpu = layout.partitions[0], layout.partitions[1].device
    verdict = "The CPU will be the bottleneck" if layout.bottleneck is cpu else "Part of the model runs on the CPU"
    busy = min(1, (cpu.seconds + cpu.device.costs.step_seconds) / layout.seconds)
    why, burden = f"{gpu.label} may use {format_bytes(gpu.memory)}", f"holds {1 - layout.on_gpus:.0%} of the weights"
    note = f"{verdict}: {why}, so the CPU {burden} and takes {busy:.0%} of a token's time (about {_ms(layout)} in all)."
    if layout.experts_in_ram:
        as_asked = layout.experts_in_ram[-1] < settings.n_cpu_moe and not layout.layers_on_cpu
        note = (
            f"{_experts_in_ram(spec, layout)}, {'as asked' if as_asked else f'as {why}'}. {_attention(layout)}. "
            f"The CPU {burden} and takes {busy:.0%} of a token's time (about {_ms(layout)} in all).{_streaming(layout)}"
        )
        if as_asked:
            return note
        settings = replace(settings, n_cpu_moe=0)
    changes = (*_narrower(settings), *_narrower_cache(settings))
    others = [(keyword, other) for keyword, changed in changes if (other := replan(changed))]
    keyword, best = min(others, key=lambda pair: pair[1].seconds, default=("", layout))
    if best.seconds < _WORTH_SAYING * layout.seconds:
        note += f" {keyword} would put {best.on_gpus:.0%} on the GPU (about {_ms(best)} a token)."
    on_one_gpu = whole_partition(spec, hardware.gpus[0], settings).with_cache(min(cpu.cache_tokens, settings.context))
    whole = math.ceil(10 * on_one_gpu.footprint.total / 2**30) / 10
    return f"{note} As it is, one GPU would hold all of it with {whole:g} GiB free and vram_budget={whole:g}."


def _experts_in_ram(spec: ModelSpec, layout: Layout) -> str:
    count, total = len(layout.experts_in_ram), len(mixture_layers(spec))
    return f"The experts of {'all' if count == total else f'{count} of the'} {counted(total, 'layer')} stay in RAM"


def _attention(layout: Layout) -> str:
    if layout.layers_on_cpu:
        return f"So does the rest of the first {counted(layout.layers_on_cpu, 'layer')}"
    return "Attention and the KV cache are on the GPU"


def _streaming(layout: Layout) -> str:
    if layout.streaming is None:
        return ""
    count, cpu = len(layout.streaming.layers), layout.partitions[0]
    which = "those experts" if count == len(layout.experts_in_ram) else f"the experts of {counted(count, 'layer')}"
    return (
        f" Prompts of {layout.streaming.least_tokens:,} tokens or more stream {which} to the GPU, from a second copy "
        f"that takes {format_bytes(cpu.copies)} of RAM."
    )


def _refusal(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, replan: Replan) -> str:
    device = hardware.gpus[0] if hardware.gpus else hardware.cpu
    partition = whole_partition(spec, device, settings).with_cache(least_tokens(settings))
    tokens, cache = partition.cache_tokens, partition.footprint.cache
    places = hardware.gpus[:ranks] if ranks > 1 and hardware.gpus else (*hardware.gpus, hardware.cpu)
    available = " and ".join(f"{format_bytes(place.memory)} on {place.name}" for place in places if place.memory)
    fixed, slots = partition.footprint.total - cache, partition.limits.slots
    states = f" and {slots:,} recurrent states" if slots else ""
    return (
        f"This model needs {format_bytes(fixed)} as {width_of(spec, device, settings)}, "
        f"and {format_bytes(cache)} for a KV cache of {tokens:,} tokens{states}, but only {available or '0 B'} is "
        f"available. {_cure(spec, settings, hardware, ranks, replan)}"
    )


def _cure(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, replan: Replan) -> str:
    device = hardware.gpus[0] if hardware.gpus else hardware.cpu
    if ranks > 1 and find_layout(spec, settings, hardware):
        return "Leave out tensor_parallel: split by layers, it would fit."
    if settings.n_cpu_moe and replan(replace(settings, n_cpu_moe=0)):
        return "RAM cannot hold that many experts. Lower n_cpu_moe, or leave it and cpu_moe out."
    if settings.state_slots and replan(replace(settings, state_slots=None)):
        return "Lower state_slots, or leave it out."
    if settings.cache_tokens and (layout := replan(replace(settings, cache_tokens=None))):
        cure = f"Lower cache_tokens to {min(map(room_for, layout.partitions)):,} or less, or leave it out."
        for keyword, other in _narrower_cache(settings):
            if replan(other):
                cure += f" With {keyword} it would fit as it is."
        return cure
    changes = list(_narrower(settings))
    if settings.cache_tokens:  # otherwise the KV cache is already too small to matter
        both = [(f"{one} and {two}", other) for one, first in changes for two, other in _narrower_cache(first)]
        changes = [*changes, *both]
    for keyword, other in changes:
        if replan(other):
            return f"With {keyword} it would fit, in {format_bytes(needed_bytes(spec, other, device))}."
    more = (
        "Leave out tensor_parallel, so that the CPU takes a part" if ranks > 1 and device.is_gpu else "Free some memory"
    )
    if settings.quantize == "int4":
        return f"{more}, or choose a smaller model."
    smallest = format_bytes(needed_bytes(spec, replace(settings, quantize="int4"), device))
    return f"Even with quantize='int4' it needs {smallest}. {more}, or choose a smaller model."


def _narrower(settings: BackendSettings) -> Iterator[tuple[str, BackendSettings]]:
    if settings.quantize in (None, "lossless"):
        if (settings.dtype or settings.stored_dtype) == "float32":
            yield "dtype='bfloat16'", replace(settings, dtype="bfloat16")
        yield "quantize='int8'", replace(settings, quantize="int8")
    if settings.quantize != "int4":
        yield "quantize='int4'", replace(settings, quantize="int4")


def _narrower_cache(settings: BackendSettings) -> Iterator[tuple[str, BackendSettings]]:
    if settings.kv_cache != "int8":
        yield "kv_cache='int8'", replace(settings, kv_cache="int8")


def width_of(spec: ModelSpec, device: Device, settings: BackendSettings) -> str:
    """Such as "int4", or for a file that mixes encodings, its two commonest."""
    precision = device.precision(settings)
    layers = [
        matrix for matrix in lower(spec, precision).matrices if matrix.layer is not None and matrix.role != "router"
    ]
    # A recurrence's rates, a row for each head, are too few to name.
    labels = Counter(
        one.encoding.label for one in layers if not one.split or set(one.split.dimensions) != {"value_heads"}
    )
    return "+".join(label for label, _ in labels.most_common(2)) or precision.layers.label


def _ms(layout: Layout) -> str:
    return f"{1000 * layout.seconds:,.{0 if layout.seconds >= 0.01 else 2}f} ms"
