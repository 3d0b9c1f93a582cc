"""The CPU back end: Python builds the plan, and the C++ core in csrc/ replays it in one call a step."""

from unstall.backends.native.backend import open_share
from unstall.backends.native.host import available_memory, usable_cores
from unstall.backends.native.machine import instruction_set, measure_bandwidth
from unstall.core.backend import Backend, BackendSettings
from unstall.core.spec import ModelSpec
from unstall.core.weights import Weights

__all__ = ["available_memory", "instruction_set", "measure_bandwidth", "open_share", "usable_cores"]


def open_backend(
    spec: ModelSpec, weights: Weights, settings: BackendSettings, beside: Backend | None = None
) -> Backend:
    from unstall.backends.planning import Request, plan_here

    return open_share(plan_here(spec, settings, Request("native")).shares[0], weights, settings, beside)
