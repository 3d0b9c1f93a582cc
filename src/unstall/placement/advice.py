"""Says why a plan is slow or impossible, and finds the setting that would cure it by planning again with it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from unstall.core.backend import BackendSettings
from unstall.core.errors import CapacityError
from unstall.core.sizes import format_bytes
from unstall.core.spec import ModelSpec
from unstall.placement.costs import step_seconds
from unstall.placement.footprint import round_up, token_bytes
from unstall.placement.hardware import Device, Hardware
from unstall.placement.neurons import Counts
from unstall.placement.plan import Plan
from unstall.placement.planner import find_plan
from unstall.placement.precision import precision_for
from unstall.placement.sizing import least_tokens, room_for, whole_share

Replan = Callable[[BackendSettings], Plan | None]

_WORTH_SAYING = 0.9  # of the time


def plan_model(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int = 1, counts: Counts | None = None
) -> Plan:
    """`find_plan`, with advice in its notes. Raises a `CapacityError` if the model fits nowhere."""
    replan = partial(find_plan, spec, hardware=hardware, ranks=ranks, counts=counts)
    plan = replan(settings)
    if plan is None:
        raise CapacityError(_refusal(spec, settings, hardware, ranks, replan))
    on_cpu = [share for share in plan.shares if share.device.kernels == "native"]
    if plan.kind == "split" and on_cpu and on_cpu[0].read_bytes:
        return replace(plan, notes=(*plan.notes, _split_note(spec, settings, hardware, plan, replan)))
    return plan


def needed_bytes(spec: ModelSpec, settings: BackendSettings, device: Device) -> int:
    """To hold all of the model there, with the least KV cache."""
    share = whole_share(spec, device, settings)
    pages = -(-least_tokens(settings) // share.limits.page_size)
    return replace(share, limits=replace(share.limits, pages=pages)).footprint.total


def _split_note(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, plan: Plan, replan: Replan) -> str:
    cpu, card = plan.shares[0], plan.shares[1].device
    verdict = "The CPU will be the bottleneck" if plan.bottleneck is cpu else "Part of the model runs on the CPU"
    busy = min(1, (cpu.seconds + step_seconds(cpu.device)) / plan.seconds)
    note = (
        f"{verdict}: {card.label} may use {format_bytes(card.memory)}, so the CPU holds {1 - plan.on_cards:.0%} of the "
        f"weights and takes {busy:.0%} of a token's time (about {_ms(plan)} in all)."
    )
    others = [(keyword, other) for keyword, changed in _narrower(settings) if (other := replan(changed))]
    keyword, best = min(others, key=lambda pair: pair[1].seconds, default=("", plan))
    if best.seconds < _WORTH_SAYING * plan.seconds:
        note += f" {keyword} would put {best.on_cards:.0%} on the card (about {_ms(best)} a token)."
    whole = (
        round_up(
            needed_bytes(
                spec, replace(settings, cache_tokens=min(cpu.cache_tokens, settings.context)), hardware.cards[0]
            )
            * 10,
            2**30,
        )
        / 2**30
        / 10
    )
    return f"{note} As it is, one card would hold all of it with {whole:g} GiB free and vram_budget={whole:g}."


def _refusal(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, replan: Replan) -> str:
    device = hardware.cards[0] if hardware.cards else hardware.cpu
    share = whole_share(spec, device, settings)
    tokens = round_up(least_tokens(settings), share.limits.page_size)
    cache = tokens * token_bytes(share.program.ops, device, settings)
    places = [*hardware.cards[: ranks if ranks > 1 else None], *[hardware.cpu] * (ranks == 1 or not hardware.cards)]
    available = " and ".join(f"{format_bytes(place.memory)} on {place.name}" for place in places if place.memory)
    fixed = needed_bytes(spec, settings, device) - cache
    return (
        f"This model needs {format_bytes(fixed)} as {width_of(device, settings)}, "
        f"and {format_bytes(cache)} for a KV cache of {tokens:,} tokens, but only {available or '0 B'} is available. "
        f"{_cure(spec, settings, hardware, ranks, replan)}"
    )


def _cure(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, replan: Replan) -> str:
    device = hardware.cards[0] if hardware.cards else hardware.cpu
    if ranks > 1 and find_plan(spec, settings, hardware):
        return "Leave out tensor_parallel: split by layers, it would fit."
    if settings.cache_tokens and (plan := replan(replace(settings, cache_tokens=None))):
        return f"Lower cache_tokens to {min(map(room_for, plan.shares)):,} or less, or leave it out."
    for keyword, other in _narrower(settings):
        if replan(other):
            return f"With {keyword} it would fit, in {format_bytes(needed_bytes(spec, other, device))}."
    smallest = format_bytes(needed_bytes(spec, replace(settings, quantize="int4"), device))
    more = (
        "Leave out tensor_parallel, so that the CPU takes a part"
        if ranks > 1 and device.is_card
        else "Free some memory"
    )
    return f"Even with quantize='int4' it needs {smallest}. {more}, or choose a smaller model."


def _narrower(settings: BackendSettings) -> Iterator[tuple[str, BackendSettings]]:
    if settings.quantize is None:
        if (settings.dtype or settings.stored_dtype) == "float32":
            yield "dtype='bfloat16'", replace(settings, dtype="bfloat16")
        yield "quantize='int8'", replace(settings, quantize="int8")
    if settings.quantize != "int4":
        yield "quantize='int4'", replace(settings, quantize="int4")


def width_of(device: Device, settings: BackendSettings) -> str:
    """Such as "int4", or for a file that mixes encodings, its two commonest."""
    precision = precision_for(device, settings)
    names = Counter(precision.own.get(name, precision.layers).name for name in settings.stored if "layers." in name)
    return "+".join(name for name, _ in names.most_common(2)) or precision.layers.name


def _ms(plan: Plan) -> str:
    return f"{1000 * plan.seconds:,.{0 if plan.seconds >= 0.01 else 2}f} ms"
