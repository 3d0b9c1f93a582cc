"""The CPU back end: Python builds the plan, and the C++ core in csrc/ replays it in one call a step."""

from unstall.backends.native.host import available_memory, usable_cores
from unstall.backends.native.machine import instruction_set, measure_bandwidth, uses_avx512
from unstall.backends.native.preparing import open_partition

__all__ = ["available_memory", "instruction_set", "measure_bandwidth", "open_partition", "usable_cores", "uses_avx512"]
