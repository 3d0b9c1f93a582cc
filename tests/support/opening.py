"""Back ends for a spec and its weights, with no checkpoint and no engine."""

from unstall.backends.devices import AllowedDevices, plan_here
from unstall.backends.partitions import open_partition
from unstall.backends.traits import TORCH
from unstall.placement.hardware import Device
from unstall.placement.sizing import fit_whole
from unstall.quant.supply import WeightSupply

META_GPU = Device("meta", TORCH, 80 * 2**30, 2e12, capability=(8, 0))  # holds shapes and no values


def whole_partition(backend, spec, settings):
    if settings.device == "meta":
        return fit_whole(spec, META_GPU, settings)
    (partition,) = plan_here(spec, settings, AllowedDevices(backend, settings.device)).partitions
    return partition


def open_whole(backend, spec, weights, settings, beside=None, calibration=()):
    return open_partition(
        whole_partition(backend, spec, settings), WeightSupply(weights, calibration=calibration), beside
    )
