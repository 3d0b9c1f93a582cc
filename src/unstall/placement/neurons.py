"""Which of a predicted MLP's neurons are hot, from PowerInfer's counts of how often each fired."""

from collections.abc import Sequence

import numpy as np

from unstall.placement.costs import ACTIVE, Active

_STEPS = 16  # the hot neurons are a multiple of one in this many

Counts = Sequence[np.ndarray]  # for each layer, how often each neuron fired


class Ranking:
    """With no counts, no neuron is hotter than another."""

    def __init__(self, counts: Counts | None) -> None:
        self._orders = [np.argsort(-np.asarray(layer, float), kind="stable") for layer in counts or ()]
        self._chances: list[np.ndarray] = []  # that a token needs each neuron, hottest first
        if counts:
            # The statistics do not say how many tokens they count, so the model is taken to be a typical one.
            scale = ACTIVE / max(np.concatenate(counts).mean(dtype=float), 1e-30)
            for layer, order in zip(counts, self._orders, strict=True):
                self._chances.append(np.minimum(layer[order] * scale, 1))

    def hot_counts(self, width: int) -> list[int]:
        """The numbers of hot neurons that are worth trying. Without a ranking an MLP stays in one place."""
        if not self._orders:
            return [0]
        unit = 16 if width >= 16 * _STEPS else 1  # keeps a GPU's loads wide
        return sorted({width * step // _STEPS // unit * unit for step in range(_STEPS)})

    def hottest_first(self, layer: int, width: int) -> np.ndarray:
        return self._orders[layer] if self._orders else np.arange(width)

    def active(self, layer: int, first: int = 0, stop: int | None = None) -> Active:
        """Of a device that holds these of the layer's neurons, counted from the hottest."""
        chances = self._chances[layer][first:stop] if self._chances else ()
        return {layer: float(np.mean(chances))} if len(chances) else {}
