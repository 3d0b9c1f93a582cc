"""The PyTorch back end: plain ops on any device, and Triton kernels inside CUDA graphs on a card."""

from collections.abc import Mapping

import numpy as np

from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.bandwidth import measure_bandwidth
from unstall.backends.torch.budget import budget_for, free_bytes
from unstall.backends.torch.placing import measure_importance
from unstall.core.backend import BackendSettings, Group
from unstall.core.weights import Weights
from unstall.lowering.sources import sources_for
from unstall.placement.plan import Share

__all__ = ["free_bytes", "measure_bandwidth", "measure_importance", "open_share"]


def open_share(
    share: Share,
    weights: Weights,
    settings: BackendSettings,
    group: Group | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
) -> TorchBackend:
    sources = sources_for(share.program, weights)
    return TorchBackend(budget_for(share), sources, settings.calibration, group=group, importance=importance)
