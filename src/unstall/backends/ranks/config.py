"""What a rank is told, and how long it is waited for."""

from collections.abc import Callable

from unstall.backends.devices import AllowedDevices
from unstall.core.frozen import frozen
from unstall.ir.spec import ModelSpec
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

SILENT_SECONDS = 30  # a process that answers nothing for this long is frozen
STEP_SECONDS = 300  # a step that takes this long is stuck, though its processes answer.
LOAD_SECONDS = 3600  # for which a rank waits for the slowest to read its shard


@frozen
class RankConfig:
    spec: ModelSpec
    settings: BackendSettings
    allowed: AllowedDevices
    open_supply: Callable[[], WeightSupply]  # can be pickled, and opens the files again in the rank's process
