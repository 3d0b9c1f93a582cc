"""What a back end is given to make its packed weights from."""

from dataclasses import dataclass

from unstall.ir.weights import Weights
from unstall.quant.calibration import Importance, Sequences


@dataclass(frozen=True)
class WeightSupply:
    weights: Weights
    name: str = ""  # of the checkpoint
    identity: str | None = None  # changes whenever the weights do. None: nothing made from them may be cached
    calibration: Sequences = ()  # the text that codes are fitted to. Empty: every column counts alike
    importance: Importance | None = None  # what that text gave, for a part of a split, which cannot run it alone

    @property
    def needs_trial(self) -> bool:
        return bool(self.calibration) and self.importance is None
