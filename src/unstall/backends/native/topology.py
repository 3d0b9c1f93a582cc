"""The kinds of core and the NUMA nodes that this process may use, as the system describes them."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_CPU, _NODES = "sys/devices/system/cpu/cpu{}", "sys/devices/system/node"
_BIG_CAPACITY = 0.7  # of the largest. An Arm processor's middle cores have more, and its little ones about a third


class CoreKinds(NamedTuple):
    performance: int
    efficiency: int = 0
    low_power: int = 0  # Intel's, outside the last-level cache


class Node(NamedTuple):
    number: int
    cpus: tuple[int, ...]
    cores: int
    has_memory: bool  # that this process may use


def core_kinds(root: Path = ROOT) -> CoreKinds:
    """Physical cores. Where the system does not tell them apart, all count as performance cores."""
    if not hasattr(os, "sched_getaffinity"):
        return _kinds_without_sysfs()
    cores = _one_of_each_core(root, os.sched_getaffinity(0))
    # Intel's hybrids have a unit of performance counters for each kind. Only Arrow Lake has one for low-power cores.
    atoms, low_power = (cores & _list_in(root / f"sys/devices/cpu_{kind}/cpus") for kind in ("atom", "lowpower"))
    if atoms or low_power:
        outside = {cpu for cpu in cores if not (root / _CPU.format(cpu) / "cache/index3").exists()}
        low_power |= atoms & outside if outside != cores else set()
        return CoreKinds(len(cores - atoms - low_power), len(atoms - low_power), len(low_power))
    capacities = [int(text) for cpu in cores if (text := read(root / _CPU.format(cpu) / "cpu_capacity")).isdecimal()]
    largest = max(capacities, default=0)
    little = sum(capacity < _BIG_CAPACITY * largest for capacity in capacities)
    return CoreKinds(len(cores) - little, little)


def installed_nodes(root: Path = ROOT) -> int:
    """Those with processors, whether or not this process may use them."""
    return max(1, len(_list_in(root / _NODES / "has_cpu")))


def usable_nodes(root: Path = ROOT) -> list[Node]:
    """Those on which the calling thread may run. Its affinity already reflects a cgroup's cpuset."""
    allowed = os.sched_getaffinity(0)
    with_memory = _list_in(root / _NODES / "has_memory")
    if listed := re.search(r"^Mems_allowed_list:(.*)", read(root / "proc/thread-self/status"), re.MULTILINE):
        with_memory &= _numbers(listed[1])
    nodes = []
    for number in sorted(_list_in(root / _NODES / "has_cpu")):
        if cpus := allowed & _list_in(root / _NODES / f"node{number}/cpulist"):
            nodes.append(Node(number, tuple(sorted(cpus)), len(_one_of_each_core(root, cpus)), number in with_memory))
    return nodes


def memory_policy(root: Path = ROOT) -> str | None:
    """What numactl or the program has chosen, such as "interleave:0-1". None if memory goes where it is first written.

    It is read from a file, as containers refuse get_mempolicy. A mapping with no policy of its own shows the thread's.
    """
    with suppress(OSError), (root / "proc/thread-self/numa_maps").open(errors="replace") as file:
        chosen = re.match(r"\w+ ([a-z][a-z ()]*(=[a-z|]+)?:[\d,-]+)", file.readline())
        return chosen[1] if chosen else None
    return None


def balances_pages(root: Path = ROOT) -> bool:
    """Whether the kernel keeps unmapping pages to see which node touches them. Its other bit is for slower tiers."""
    return read(root / "proc/sys/kernel/numa_balancing") in ("1", "3")


def pages_by_node(start: int, stop: int, root: Path = ROOT) -> Counter[int]:
    """The resident pages of the mappings that begin between two addresses."""
    pages: Counter[int] = Counter()
    for line in read(root / "proc/thread-self/numa_maps").splitlines():
        if start <= int(line.partition(" ")[0], 16) < stop:
            pages.update({int(node): int(count) for node, count in re.findall(r" N(\d+)=(\d+)", line)})
    return pages


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _one_of_each_core(root: Path, cpus: Iterable[int]) -> set[int]:
    return set({read(root / _CPU.format(cpu) / "topology/thread_siblings_list") or cpu: cpu for cpu in cpus}.values())


def _list_in(path: Path) -> set[int]:
    return _numbers(read(path))


def _numbers(text: str) -> set[int]:
    """From a list such as "0-3,8"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in runs for number in range(int(first), int(last or first) + 1)}


def _kinds_without_sysfs() -> CoreKinds:
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    fastest = _sysctl("hw.perflevel0.physicalcpu") if sys.platform == "darwin" else 0
    return CoreKinds(fastest, cores - fastest) if 0 < fastest < cores else CoreKinds(cores)


def _sysctl(name: str) -> int:
    """0 if macOS has no such value."""
    import ctypes

    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
