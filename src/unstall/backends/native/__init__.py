"""The CPU back end: Python builds the plan, and the C++ core in csrc/ replays it in one call a step."""

from unstall.backends.native.backend import open_backend
from unstall.backends.native.fit import check_fit
from unstall.backends.native.host import usable_cores
from unstall.backends.native.machine import instruction_set, measure_bandwidth

__all__ = ["check_fit", "instruction_set", "measure_bandwidth", "open_backend", "usable_cores"]
