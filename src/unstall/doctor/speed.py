"""Measures a loaded model's speed beside its hardware's limit."""

import random
from collections import Counter
from collections.abc import Mapping
from statistics import median

from unstall.core.frozen import frozen
from unstall.core.progress import progress
from unstall.ir.spec import Mixture, share_chosen
from unstall.model import Model, runtime_of
from unstall.placement.report import Part, Placement, divides_neurons


@frozen
class DeviceLimit:
    name: str
    bytes_per_token: int
    bandwidth_bytes_per_second: float


@frozen
class Speed:
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    bytes_per_token: int
    bandwidth_bytes_per_second: float  # of all the devices, as this model shares its bytes among them
    bandwidth_share: float
    devices: tuple[DeviceLimit, ...]


def measure_speed(model: Model, prompt_tokens: int, new_tokens: int, turns: int) -> Speed:
    """Medians over the turns, each of which also measures the bandwidth, as a machine's speed drifts."""
    spec = runtime_of(model).checkpoint.spec
    prompt_tokens, new_tokens = min(prompt_tokens, model.context - 1), min(new_tokens, model.context - 1)
    read: Counter[str] = Counter()
    for part, size in bytes_read(model):
        read[part.device] += size
    prefill, decode, bandwidths = [], [], []
    model.generate([0], max_new_tokens=2, ignore_eos=True)  # the first step pages the weights in
    with progress("Measuring", turns) as advance:
        for _ in range(turns):
            prompt = random.choices(range(spec.vocabulary), k=prompt_tokens)
            prefill.append(model.generate(prompt, max_new_tokens=1).timings.prefill_tokens_per_second)
            timings = model.generate(prompt[:1], max_new_tokens=new_tokens, ignore_eos=True).timings
            decode.append(timings.decode_tokens_per_second)
            bandwidths.append({device: measure_bandwidth(device, model.placement.threads) for device in read})
            advance(1)
    floors = [floor_seconds(read, bandwidth, side_by_side(model.placement)) for bandwidth in bandwidths]
    share = median(floor * tokens for floor, tokens in zip(floors, decode, strict=True))
    devices = tuple(DeviceLimit(name, size, median(turn[name] for turn in bandwidths)) for name, size in read.items())
    total = read.total()
    return Speed(
        prompt_tokens, new_tokens, median(prefill), median(decode), total, total / median(floors), share, devices
    )


def bytes_read(model: Model, tokens: int = 1) -> list[tuple[Part, int]]:
    """What a step reads of each part. The plan has each device's total, which for sparse MLPs is an estimate."""
    placement, spec = model.placement, runtime_of(model).checkpoint.spec
    mixtures = {f"layers.{at}": layer.mlp for at, layer in enumerate(spec.layers) if isinstance(layer.mlp, Mixture)}

    def experts_read(part: Part, tokens: int) -> float:
        mixture = mixtures.get(part.name)
        return part.expert_bytes * share_chosen(mixture.router.chosen, mixture.count, tokens) if mixture else 0

    # A step reads one row of the embedding, unless the head is the same matrix.
    sizes = [
        (part, part.bytes - part.expert_bytes + experts_read(part, 1))
        if spec.head.tied or part.name != "embedding"
        else (part, 0)
        for part in placement.parts
        if part.name != "draft_head"  # drafts are off
    ]

    def share_read(device: str) -> float:
        held = sum(size for part, size in sizes if part.device == device)
        return sum(footprint.read for footprint in placement.devices if footprint.device == device) / max(held, 1)

    shares = {footprint.device: share_read(footprint.device) for footprint in placement.devices}
    return [
        (part, round(size * shares[part.device] + experts_read(part, tokens) - experts_read(part, 1)))
        for part, size in sizes
    ]


def side_by_side(placement: Placement) -> bool:
    """Ranks read at the same time, as do hot and cold neurons. Other devices take turns."""
    return placement.backend == "ranks" or any(divides_neurons(part.detail) for part in placement.parts)


def floor_seconds(read: Mapping[str, int], bandwidth: Mapping[str, float], together: bool) -> float:
    seconds = [size / bandwidth[device] for device, size in read.items()]
    return max(seconds) if together else sum(seconds)


def measure_bandwidth(device: str, threads: int | None = None) -> float:
    if device == "cpu":
        from unstall.backends import native

        return native.measure_bandwidth(threads or native.usable_cores())
    from unstall.backends import torch

    return torch.measure_bandwidth(device)
