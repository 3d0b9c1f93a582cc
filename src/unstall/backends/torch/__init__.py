"""The PyTorch back end: plain ops on any device, and Triton kernels inside CUDA graphs on a card."""

from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.bandwidth import measure_bandwidth
from unstall.backends.torch.budget import plan_budget
from unstall.core.backend import Backend, BackendSettings
from unstall.core.spec import ModelSpec
from unstall.core.weights import Weights

__all__ = ["check_fit", "measure_bandwidth", "open_backend"]


def check_fit(spec: ModelSpec, settings: BackendSettings) -> None:
    plan_budget(spec, settings)


def open_backend(spec: ModelSpec, weights: Weights, settings: BackendSettings) -> Backend:
    return TorchBackend(plan_budget(spec, settings), weights, settings.calibration)
