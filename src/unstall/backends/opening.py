"""From a layout and a checkpoint to a running back end."""

from collections.abc import Callable
from functools import partial
from warnings import catch_warnings, simplefilter

from unstall.backends.devices import AllowedDevices
from unstall.backends.partitions import open_partition, open_split
from unstall.backends.protocol import Backend
from unstall.formats.description import Description
from unstall.placement.layout import Layout
from unstall.quant.calibration import Sequences, calibration_ids, needs_calibration
from unstall.quant.supply import WeightSupply


def open_layout(
    layout: Layout, checkpoint: Description, allowed: AllowedDevices, threads_of: Backend | None = None
) -> Backend:
    """On the CPU, it takes turns on the threads of the back end `threads_of`, if there is one."""
    calibration: Sequences = ()
    if needs_calibration(partition.program for partition in layout.partitions):
        calibration = calibration_ids(checkpoint.spec, checkpoint.tokenizer)
    supply = _supply(checkpoint, calibration)  # for ranks too, so that a bad file is reported once, and from here
    if layout.kind == "ranks":
        from unstall.backends.ranks import RankConfig, open_ranks

        assert checkpoint.again is not None
        open_supply = partial(_supply_again, checkpoint.again, calibration)
        return open_ranks(RankConfig(checkpoint.spec, layout.partitions[0].settings, allowed, open_supply))
    if layout.kind == "split":
        return open_split(layout, supply, threads_of)
    return open_partition(layout.partitions[0], supply, threads_of)


def _supply(checkpoint: Description, calibration: Sequences) -> WeightSupply:
    return WeightSupply(checkpoint.open_weights(), checkpoint.name, checkpoint.identity(), calibration)


def _supply_again(open_checkpoint: Callable[[], Description], calibration: Sequences) -> WeightSupply:
    with catch_warnings():
        simplefilter("ignore")  # the user has had them once
        return _supply(open_checkpoint(), calibration)
