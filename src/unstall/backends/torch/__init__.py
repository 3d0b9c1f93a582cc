"""The PyTorch back end: plain ops on any device, and Triton kernels inside CUDA graphs on a card."""

from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.bandwidth import measure_bandwidth
from unstall.backends.torch.budget import plan_budget
from unstall.core.backend import Backend, BackendSettings
from unstall.core.spec import ModelSpec
from unstall.core.weights import Weights
from unstall.lowering.sources import sources_for

__all__ = ["check_fit", "measure_bandwidth", "open_backend"]


def check_fit(spec: ModelSpec, settings: BackendSettings) -> None:
    plan_budget(spec, settings)


def open_backend(spec: ModelSpec, weights: Weights, settings: BackendSettings) -> Backend:
    budget = plan_budget(spec, settings)
    return TorchBackend(budget, sources_for(budget.program, weights), settings.calibration)
