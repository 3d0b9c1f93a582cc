"""Opens the back ends that a plan calls for."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from unstall.backends.protocol import Backend, Group, PartitionBackend
from unstall.backends.split import SplitBackend
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Weights
from unstall.placement.layout import Layout, Partition
from unstall.placement.neurons import COLD_PREDICTOR
from unstall.placement.settings import BackendSettings


def open_partition(
    partition: Partition,
    weights: Weights,
    settings: BackendSettings,
    beside: Backend | None = None,
    group: Group | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
) -> PartitionBackend:
    """`weights` are the whole model's. On the CPU, a back end opened `beside` another takes turns on its threads."""
    if partition.device.kernels == "torch":
        from unstall.backends import torch

        return torch.open_partition(partition, partition.cut(weights), settings, group, importance)
    from unstall.backends import native

    # Ranks calibrate together, so one of them must not skip that for having found its weights in the cache.
    if group is not None and settings.calibration:
        settings = replace(settings, identity=None)
    elif settings.identity is not None and partition.cut_name:
        settings = replace(settings, identity=f"{settings.identity}, {partition.cut_name}")
    return native.open_partition(partition, partition.cut(weights), settings, beside, group, importance)


def open_split(
    spec: ModelSpec, layout: Layout, weights: Weights, settings: BackendSettings, beside: Backend | None = None
) -> SplitBackend:
    importance = None
    if settings.calibration:
        from unstall.backends import torch

        gpu = next(partition.device for partition in layout.partitions if partition.device.kernels == "torch")
        importance = torch.measure_importance(spec, gpu, weights, settings)
        # The cold neurons' rows of a predictor read the same inputs as the hot ones'.
        importance |= {name.replace("predictor_out", COLD_PREDICTOR): squares for name, squares in importance.items()}
    with ExitStack() as unless_opened:
        backends = []
        for partition in layout.partitions:
            backends.append(open_partition(partition, weights, settings, beside, importance=importance))
            unless_opened.callback(backends[-1].close)
        split = SplitBackend(layout, backends)
        unless_opened.pop_all()
    return split
