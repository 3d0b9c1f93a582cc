"""The PyTorch back end: plain ops on any device, and Triton kernels inside CUDA graphs on a GPU."""

from unstall.backends.protocol import Group
from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.bandwidth import measure_bandwidth
from unstall.backends.torch.config import config_for, free_bytes
from unstall.backends.torch.placing import calibrate_whole_model, place_weights
from unstall.placement.layout import Partition
from unstall.quant.supply import WeightSupply

__all__ = ["calibrate_whole_model", "free_bytes", "measure_bandwidth", "open_partition"]


def open_partition(partition: Partition, supply: WeightSupply, group: Group | None = None) -> TorchBackend:
    config = config_for(partition)
    weights = place_weights(config, supply, group)
    return TorchBackend(config, weights, group=group, compiles_ahead=config.device.type == "cuda")
