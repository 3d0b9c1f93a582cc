"""Timing a loaded model on random ids, which are new each time."""

import random
import statistics
from collections.abc import Callable
from itertools import count
from typing import Any

from benchmarks.gpu.jobs import Setting, Sizes
from unstall.backends.torch import measure_bandwidth
from unstall.model import Model, runtime_of

_seeds = count()


def bandwidth(setting: Setting) -> float:
    """For toys, measuring it would take longer than the job."""
    return float("nan") if setting.toy else measure_bandwidth(setting.device)


def random_prompts(vocabulary: int, batch: int, length: int) -> list[list[int]]:
    rng = random.Random(next(_seeds))
    return [rng.choices(range(3, vocabulary), k=length) for _ in range(batch)]


def median(sizes: Sizes, measure: Callable[[], float]) -> float:
    measure()  # captures graphs, and grows the cache
    return statistics.median(measure() for _ in range(sizes.turns))


def generate(model: Model, batch: int, length: int, new: int, **options: Any) -> list[Any]:
    """Each sequence's timings."""
    prompts = random_prompts(runtime_of(model).prompter.vocabulary, batch, length)
    completions = model.generate_batch(prompts, max_new_tokens=new, ignore_eos=True, progress=False, **options)
    return [completion.timings for completion in completions]


def prefill(model: Model, sizes: Sizes, length: int) -> float:
    """Tokens a second."""
    return median(sizes, lambda: generate(model, 1, length, 1)[0].prefill_tokens_per_second)


def decode(model: Model, sizes: Sizes, length: int, batch: int = 1, **options: Any) -> float:
    """Steps a second, for the sequence that starts last and so waits for nobody's prompt."""

    def measure() -> float:
        return max(each.decode_tokens_per_second for each in generate(model, batch, length, sizes.new, **options))

    return median(sizes, measure)
