"""What to expect of a model on some hardware, from its config alone: the answer of `unstall plan`."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import psutil

from unstall.backends.cards import find_driver
from unstall.backends.planning import measured_cpu, native_cpu
from unstall.core.backend import BackendSettings
from unstall.core.encoding import Quantize
from unstall.core.errors import ArgumentError, CapacityError
from unstall.core.placement import Footprint, part_of
from unstall.description import Description
from unstall.keywords import Keywords
from unstall.placement import costs
from unstall.placement.advice import plan_model, width_of
from unstall.placement.catalogue import find_card
from unstall.placement.hardware import Device, Hardware, card
from unstall.placement.plan import Plan, Share
from unstall.placement.planner import find_plan
from unstall.placement.sizing import LEAST_TOKENS

_BOUNDLESS = 2**100
_MODERN = (8, 0)  # assumed of a card that is described by its figures


@dataclass(frozen=True)
class Imagined:
    """What the user has said of the hardware. The rest is this machine's."""

    gpu: str | None = None
    gpus: int | None = None
    vram: int | None = None
    bandwidth: float | None = None
    ram: int | None = None
    cpu_bandwidth: float | None = None


@dataclass(frozen=True)
class Outlook:
    """One precision's plan. If the model does not fit, the plan that it would have with more RAM."""

    quantize: Quantize | None
    plan: Plan
    fits: bool

    @property
    def width(self) -> str:
        share = self.plan.shares[-1]
        return width_of(share.device, share.settings)

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "quantize": self.quantize,
            "precision": self.width,
            "fits": self.fits,
            "floor_ms_per_token": 1000 * plan.floor_seconds,
            "expected_ms_per_token": [1000 * seconds for seconds in plan.expected_seconds],
            "bottleneck": plan.bottleneck.device.name,
            "layout": plan.kind,
            "cache_tokens": min(share.cache_tokens for share in plan.shares),
            "devices": [_share_dict(share) for share in plan.shares],
            "notes": list(plan.notes),
        }


@dataclass(frozen=True)
class Forecast:
    name: str
    asked: Outlook
    precisions: tuple[Outlook, ...]  # the checkpoint's own, then each narrower one

    @property
    def basis(self) -> list[str]:
        devices = {share.device.label: share.device for one in self.precisions for share in one.plan.shares}
        lines = [f"These are estimates for one sequence, {costs.DEPTH} tokens in, with no draft."]
        lines += map(_basis, devices.values())
        plan = self.asked.plan
        if len(plan.shares) > 1:
            lines.append("The time that devices take to exchange rows has not been measured on real cards.")
        if any(getattr(weight, "by_neuron", False) for share in plan.shares for weight in share.program.weights):
            lines.append(f"{costs.ACTIVE:.0%} of the neurons are assumed to fire, in the floor too.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        precisions = [outlook.to_dict() for outlook in self.precisions]
        return {
            "model": self.name,
            **self.asked.to_dict(),
            "estimate": True,
            "basis": self.basis,
            "precisions": precisions,
        }


def forecast(description: Description, keywords: Keywords, cards: tuple[Device, ...], imagined: Imagined) -> Forecast:
    settings, ranks = keywords.settings(description), keywords.request.ranks
    cards = tuple(map(keywords.request.limit, cards))
    if cards and ranks > len(cards):
        raise ArgumentError(f"--tensor-parallel {ranks} needs that many cards, and there are {len(cards)}. Set --gpus.")

    # The CPU's speed takes half a second to measure, and does not matter if the cards hold the widest precision.
    unaided = Hardware(replace(cpu := native_cpu(keywords.threads), memory=0), cards)
    if imagined.cpu_bandwidth is not None:
        cpu = replace(cpu, bandwidth=imagined.cpu_bandwidth)
    elif find_plan(description.spec, replace(settings, quantize=None), unaided, ranks) is None:
        cpu = measured_cpu(keywords.threads)
    # With a card named, the question is about a machine at rest, and not about what runs on this one now.
    memory = imagined.ram or (psutil.virtual_memory().total if imagined.gpu or imagined.vram else cpu.memory)
    hardware = Hardware(replace(cpu, memory=memory), cards)
    outlooks = {
        width: _outlook(description, replace(settings, quantize=width), hardware, ranks, width == keywords.quantize)
        for width in (None, *get_args(Quantize))
    }
    asked = outlooks[keywords.quantize]
    if keywords.request.budget is not None and not cards:
        notes = (*asked.plan.notes, "--vram-budget has no effect, as there is no card. Name one with --gpu.")
        asked = replace(asked, plan=replace(asked.plan, notes=notes))
    return Forecast(description.name, asked, tuple(outlooks.values()))


def cards_for(imagined: Imagined) -> tuple[Device, ...]:
    """Those that the user has described, or else this machine's, as if idle."""
    if imagined.gpu is not None:
        known = find_card(imagined.gpu)
        figures = (known.name, imagined.vram or known.usable_bytes, imagined.bandwidth or known.bandwidth)
        return tuple(card(index, *figures, known.capability) for index in range(imagined.gpus or 1))
    if imagined.vram and imagined.bandwidth:
        return tuple(
            card(at, "the card", imagined.vram, imagined.bandwidth, _MODERN) for at in range(imagined.gpus or 1)
        )
    driver = find_driver()
    present = driver.cards if driver else ()
    if imagined.vram or imagined.bandwidth or (imagined.gpus or 0) > len(present):
        raise ArgumentError("Name the card with --gpu, as in --gpu a100-80g, or give both --vram and --bandwidth.")
    return present[: imagined.gpus]


def resident(share: Share) -> Footprint:
    """A CPU's KV cache takes memory only as it fills, so one full context of it is counted."""
    if share.device.kernels == "torch" or share.settings.cache_tokens:
        return share.footprint
    pages = min(share.limits.pages, -(-share.settings.context // share.limits.page_size))
    return replace(share, limits=replace(share.limits, pages=pages)).footprint


def holdings(share: Share) -> str:
    """Such as "embedding, 12 layers"."""
    if share.program.collectives:
        return "a shard of each layer"
    parts = list(dict.fromkeys(part_of(weight.name) for weight in share.program.weights))
    layers = [part for part in parts if part.startswith("layers.") and part not in share.details]
    counts = [(len(layers), "layer"), (len(share.details), "part-layer")]
    words = [f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count]
    return ", ".join([*["embedding"] * ("embedding" in parts), *words, *["head"] * share.program.samples])


def _outlook(
    description: Description, settings: BackendSettings, hardware: Hardware, ranks: int, advised: bool
) -> Outlook:
    spec, counts = description.spec, description.neuron_counts() if hardware.cards else None
    notes: tuple[str, ...] = ()
    try:
        if plan := (plan_model if advised else find_plan)(spec, settings, hardware, ranks, counts):
            return Outlook(
                settings.quantize, _beside_one_device(plan, description, hardware) if advised else plan, fits=True
            )
    except CapacityError as refusal:
        notes = (str(refusal),)
    if ranks > 1 and (plan := find_plan(spec, settings, hardware, 1, counts)):
        note = f"Its shards do not fit on {ranks} devices, so this is the plan without --tensor-parallel."
        return Outlook(settings.quantize, replace(plan, notes=(note, *plan.notes)), fits=True)
    larger = replace(hardware, cpu=replace(hardware.cpu, memory=_BOUNDLESS))
    plan = find_plan(spec, replace(settings, cache_tokens=min(settings.context, LEAST_TOKENS)), larger, 1, counts)
    assert plan is not None
    devices = {device.name: device for device in (hardware.cpu, *hardware.cards)}
    shares = tuple(replace(share, device=devices[share.device.name]) for share in plan.shares)
    return Outlook(settings.quantize, replace(plan, shares=shares, notes=notes), fits=False)


def _beside_one_device(plan: Plan, description: Description, hardware: Hardware) -> Plan:
    """A small model's ranks spend longer exchanging rows than they save."""
    alone = find_plan(description.spec, plan.shares[0].settings, hardware) if plan.kind == "ranks" else None
    if alone is None or alone.seconds > plan.seconds:
        return plan
    note = f"It would be faster without --tensor-parallel, at about {1000 * alone.seconds:.2g} ms a token."
    return replace(plan, notes=(*plan.notes, note))


def _share_dict(share: Share) -> dict[str, Any]:
    device, footprint = share.device, resident(share)
    return {
        "name": device.name,
        "label": device.label,
        "holds": holdings(share),
        "bytes": footprint.total,
        "weight_bytes": footprint.weights,
        "cache_bytes": footprint.cache,
        "working_bytes": footprint.working,
        "budget_bytes": footprint.budget,
        "bandwidth_bytes_per_second": device.bandwidth,
        "bandwidth_measured": device.measured,
        "best_effort": device.best_effort,
        "ms_per_token": 1000 * share.seconds,
    }


def _basis(device: Device) -> str:
    rate = f"{device.bandwidth / 1e9:,.0f} GB/s"
    if not device.is_card:
        how = f"measured here on {device.threads} thread{'s' * (device.threads != 1)}" if device.measured else "given"
        return f"The CPU reads {rate} ({how})."
    if device.best_effort:
        return f"{device.label} is a best-effort card: the kernels use no tensor cores there, and may miss its {rate}."
    return f"The {rate} of {device.label} is not measured; the share of it that is reached comes from runs on an H100."
