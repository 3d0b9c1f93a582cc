"""What to expect from unstall on this machine. The figures are the planner's, as in `unstall plan`."""

import warnings
from collections.abc import Mapping
from typing import Any

from unstall.core.backend import BackendSettings
from unstall.core.encoding import Blocks, FloatName, Quantize
from unstall.core.errors import UnstallError
from unstall.description import Description, describe_loaded
from unstall.doctor.records import Card, Machine, Outlook
from unstall.placement import hardware
from unstall.placement.catalogue import find_card
from unstall.placement.planner import find_plan


def published_bandwidth(card: Card) -> float | None:
    try:
        return find_card(card.name).gigabytes_a_second * 1e9
    except UnstallError:
        return None


def from_config(config: Mapping[str, Any], machine: Machine) -> tuple[Outlook, ...] | None:
    """For a transformers model, however it is quantised. None if unstall cannot run it."""
    kept = {key: value for key, value in config.items() if key != "quantization_config" and "_token_id" not in key}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they concern loading, which is not happening
            return from_description(describe_loaded("the model", kept, {}), machine)
    except UnstallError:
        return None


def from_description(description: Description, machine: Machine) -> tuple[Outlook, ...]:
    """For each precision that fits, once this process has given up what it holds now."""
    memory = machine.memory_limit or machine.memory_bytes
    cpu = hardware.Device("cpu", "native", memory, machine.bandwidth, measured=True, threads=machine.cores)
    cards = tuple(
        hardware.card(index, card.name, card.memory_bytes, card.published_bandwidth, _capability(card))
        for index, card in enumerate(machine.cards)
        if card.published_bandwidth
    )
    floats: FloatName = "float16" if description.stored_dtype == "float16" else "bfloat16"
    quantized = any(isinstance(encoding, Blocks) for encoding in description.stored.values())
    choices: tuple[Quantize | None, ...] = ("int4",) if quantized else (None, "int8", "int4")  # it cannot be had wider
    outlooks = []
    for quantize in choices:
        settings = BackendSettings(floats, description.spec.context, quantize, stored=description.stored)
        if plan := find_plan(description.spec, settings, hardware.Hardware(cpu, cards)):
            device = max((share.device for share in plan.shares), key=lambda device: device.is_card)
            outlooks.append(Outlook(quantize or floats, device.name, *plan.expected_seconds))
    return tuple(outlooks)


def _capability(card: Card) -> tuple[int, int]:
    major, _, minor = card.capability.partition(".")
    return int(major), int(minor)
