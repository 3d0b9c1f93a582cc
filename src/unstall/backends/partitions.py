"""Opens the back end of one partition, or of each partition of a split."""

from contextlib import ExitStack
from dataclasses import replace

from unstall.backends.protocol import Backend, Group, PartitionBackend
from unstall.backends.split import SplitBackend
from unstall.passes.hot_and_cold import COLD_PREDICTOR
from unstall.passes.sources import sources_for
from unstall.placement.layout import Layout, Partition
from unstall.quant.calibration import Importance
from unstall.quant.supply import WeightSupply


def open_partition(
    partition: Partition, supply: WeightSupply, threads_of: Backend | None = None, group: Group | None = None
) -> PartitionBackend:
    """`supply` is the whole model's. On the CPU, the new back end shares the threads of `threads_of`."""
    own = replace(supply, weights=sources_for(partition.program, partition.cut(supply.weights)))
    if not partition.device.backend.is_host:
        from unstall.backends import torch

        return torch.open_partition(partition, own, group)
    from unstall.backends import native

    return native.open_partition(partition, own, threads_of, group)


def open_split(layout: Layout, supply: WeightSupply, threads_of: Backend | None = None) -> SplitBackend:
    if supply.needs_trial:
        supply = replace(supply, importance=_importance_for_split(layout, supply))
    with ExitStack() as unless_opened:
        backends = []
        for partition in layout.partitions:
            backends.append(open_partition(partition, supply, threads_of))
            unless_opened.callback(backends[-1].close)
        split = SplitBackend(layout, backends)
        unless_opened.pop_all()
    return split


def _importance_for_split(layout: Layout, supply: WeightSupply) -> Importance:
    """No partition can run alone, so the whole model passes through a GPU first."""
    from unstall.backends import torch

    gpu = next(partition for partition in layout.partitions if not partition.device.backend.is_host)
    importance = torch.calibrate_whole_model(gpu, supply)
    # The cold neurons' rows of a predictor read the same inputs as the hot ones'.
    cold = {name.replace("predictor_out", COLD_PREDICTOR): means for name, means in importance.items()}
    return importance | cold
