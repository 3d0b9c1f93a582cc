"""What a rank is told, and how long it is waited for."""

from collections.abc import Callable
from dataclasses import dataclass

from unstall.backends.planning import Request
from unstall.core.backend import BackendSettings
from unstall.core.spec import ModelSpec
from unstall.core.weights import Weights

SILENT_SECONDS = 30  # a process that answers nothing for this long is frozen
STEP_SECONDS = 300  # a step that takes this long is stuck, though its processes answer. A first one compiles kernels
LOAD_SECONDS = 3600  # for which a rank waits for the slowest to read its shard


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    settings: BackendSettings
    request: Request
    open_weights: Callable[[], Weights]  # can be pickled, and opens the files again in the rank's process
