"""The PyTorch back end: plain ops on any device, and Triton kernels inside CUDA graphs on a GPU."""

from collections.abc import Mapping

import numpy as np

from unstall.backends.protocol import Group
from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.bandwidth import measure_bandwidth
from unstall.backends.torch.config import config_for, free_bytes
from unstall.backends.torch.placing import measure_importance
from unstall.ir.weights import Weights
from unstall.passes.sources import sources_for
from unstall.placement.layout import Partition
from unstall.placement.settings import BackendSettings

__all__ = ["free_bytes", "measure_bandwidth", "measure_importance", "open_partition"]


def open_partition(
    partition: Partition,
    weights: Weights,
    settings: BackendSettings,
    group: Group | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
) -> TorchBackend:
    sources = sources_for(partition.program, weights)
    return TorchBackend(config_for(partition), sources, settings.calibration, group=group, importance=importance)
