"""The short generations that both kinds of model are measured by."""

import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.doctor import speed
from unstall.doctor.records import MachineInfo, WeightGroup, is_gpu

LEAST_TOKENS = 6
MOST_TOKENS = 4096
_TOKENS = 48
_PROMPT_TOKENS = 16
_SECONDS = 3.0  # for a run whose length the caller left to us

# A run has a set length and is read by nobody.
_ENDINGS = (
    *("max_length", "min_length", "min_new_tokens", "max_time", "stop", "stop_strings", "stopping_criteria"),
    *("eos_token_id", "ignore_eos", "streamer"),
)
_DRAFTS = ("assistant_model", "assistant_tokenizer", "prompt_lookup_num_tokens")
DRAFTS_OFF = "Drafts were off while measuring, so that each step made one token."


@frozen
class RunSettings:
    keywords: dict[str, Any]  # the caller's, that are passed on
    tokens: int | None
    drafted: bool
    max_length: int | None

    def length(self, room: int, step_seconds: float = 0.0) -> int:
        """Of the timed run."""
        if room < LEAST_TOKENS:
            raise ArgumentError(
                f"The prompt leaves room for {max(room, 0)} tokens, and measuring takes {LEAST_TOKENS}. Shorten it."
            )
        return min(room, max(LEAST_TOKENS, self.tokens or affordable(_TOKENS, _SECONDS, step_seconds)))


@frozen
class Timing:
    step_seconds: tuple[float, ...]
    busy_cores: float


class Clock:
    """Notes the end of each step."""

    def __init__(self) -> None:
        self._ends: list[tuple[float, float]] = []

    def tick(self) -> None:
        self._ends.append((time.perf_counter(), time.process_time()))

    def timing(self) -> Timing:
        if len(self._ends) < 2:
            raise ArgumentError("The generation ended before a step could be timed. Leave out whatever ends it early.")
        (start, used_before), (stop, used) = self._ends[0], self._ends[-1]
        steps = tuple(after[0] - before[0] for before, after in pairwise(self._ends))
        return Timing(steps, (used - used_before) / (stop - start))


def read_settings(keywords: Mapping[str, Any]) -> RunSettings:
    tokens, longest = keywords.get("max_new_tokens"), keywords.get("max_length")
    return RunSettings(
        {name: value for name, value in keywords.items() if name not in ("max_new_tokens", *_ENDINGS, *_DRAFTS)},
        None if tokens is None else checks.whole_number("max_new_tokens", tokens, 1, MOST_TOKENS),
        any(keywords.get(name) is not None for name in _DRAFTS),
        None if longest is None else checks.whole_number("max_length", longest, 1),
    )


def affordable(most: int, seconds: float, step_seconds: float) -> int:
    """How many steps fit in that time."""
    return most if most * step_seconds <= seconds else int(seconds / step_seconds)


def any_prompt(vocabulary: int, context: int) -> list[int]:
    """Speed does not depend on the words. The ends of a vocabulary, where special tokens lie, are left out."""
    ids = range(vocabulary // 4, vocabulary // 2 + 1)
    return random.Random(0).choices(ids, k=max(1, min(_PROMPT_TOKENS, context // 4)))


def floor_of(weights: Sequence[WeightGroup], machine: MachineInfo, together: bool = False, here: bool = True) -> float:
    """Weights on disk count as in memory, where the system's file cache may have them.

    GPUs that other processes use, and so are not `here`, count with their published bandwidth: there may be no room
    on them for this process too.
    """
    read: Counter[str] = Counter()
    for part in weights:
        read[part.device] += part.read_bytes

    def bandwidth(device: str) -> float:
        if not is_gpu(device):
            return machine.bandwidth
        if not here and machine.cards and machine.cards[0].published_bandwidth:
            return machine.cards[0].published_bandwidth
        import torch

        try:
            return speed.measure_bandwidth(device)
        finally:
            torch.cuda.empty_cache()  # or this process would keep the gigabytes that were copied

    return speed.floor_seconds(read, {device: bandwidth(device) for device in read}, together)
