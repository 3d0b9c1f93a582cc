"""Each back end's limits, encodings, bytes and costs. Nothing here imports torch, so a plan needs none."""

from unstall.backends.traits.native import NATIVE
from unstall.backends.traits.torch import TORCH, gpu, stand_in

__all__ = ["NATIVE", "TORCH", "gpu", "stand_in"]
