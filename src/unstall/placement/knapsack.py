"""Spending a GPU's memory where it saves most time, when each layer can be held in several ways.

Every layer starts at its smallest option. Upgrades are then taken in the order of the time that they save for each
byte, until one does not fit. That order is right only if each layer's own upgrades pay less and less, so options that
break this are dropped first: what remains is the lower convex hull of the layer's (bytes, seconds).
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Option(NamedTuple):
    """One way to hold a layer whose attention is on the GPU."""

    hot: int | None  # its neurons on the GPU. None: all of them
    gpu_bytes: int
    cpu_bytes: int
    seconds: float


def frontier(options: Sequence[Option]) -> list[Option]:
    """From options in the order of their `gpu_bytes`. The first and the last always stay."""
    kept: list[Option] = []
    for option in options:
        while len(kept) > 1 and _saving(kept[-2], kept[-1]) < _saving(kept[-1], option):
            kept.pop()
        kept.append(option)
    return kept


def cheapest_upgrades(frontiers: Sequence[Sequence[Option]]) -> list[tuple[int, Option]]:
    """Each is a layer's index and its next option."""
    upgrades = [
        (_saving(smaller, larger), index, larger)
        for index, options in enumerate(frontiers)
        for smaller, larger in pairwise(options)
    ]
    upgrades.sort(key=lambda upgrade: -upgrade[0])
    return [(index, larger) for _, index, larger in upgrades]


def _saving(smaller: Option, larger: Option) -> float:
    """Seconds for each byte."""
    return (smaller.seconds - larger.seconds) / (larger.gpu_bytes - smaller.gpu_bytes)
