"""Measures a loaded model's speed beside its hardware's limit."""

import random
from dataclasses import dataclass
from statistics import median

from unstall.core.progress import progress
from unstall.model import Model, parts_of


@dataclass(frozen=True)
class Speed:
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    bytes_per_token: int
    bandwidth_bytes_per_second: float
    bandwidth_share: float


def measure_speed(model: Model, prompt_tokens: int, new_tokens: int, turns: int) -> Speed:
    """Medians over the turns, each of which also measures the bandwidth, as a machine's speed drifts."""
    spec = parts_of(model)[0].spec
    prompt_tokens, new_tokens = min(prompt_tokens, model.context - 1), min(new_tokens, model.context - 1)
    prefill, decode, bandwidth = [], [], []
    model.generate([0], max_new_tokens=2, ignore_eos=True)  # the first step pages the weights in
    with progress("Measuring", turns) as advance:
        for _ in range(turns):
            prompt = random.choices(range(spec.vocabulary), k=prompt_tokens)
            prefill.append(model.generate(prompt, max_new_tokens=1).timings.prefill_tokens_per_second)
            timings = model.generate(prompt[:1], max_new_tokens=new_tokens, ignore_eos=True).timings
            decode.append(timings.decode_tokens_per_second)
            bandwidth.append(_measure_bandwidth(model))
            advance(1)
    # A step reads one row of the embedding, unless the head is the same matrix.
    read = sum(part.bytes for part in model.placement.parts if spec.head.tied or part.name != "embedding")
    share = median(read * tokens / limit for tokens, limit in zip(decode, bandwidth, strict=True))
    return Speed(prompt_tokens, new_tokens, median(prefill), median(decode), read, median(bandwidth), share)


def _measure_bandwidth(model: Model) -> float:
    device = model.placement.parts[0].device
    if device == "cpu":
        from unstall.backends import native

        return native.measure_bandwidth(model.placement.threads or native.usable_cores())
    from unstall.backends import torch

    return torch.measure_bandwidth(device)
