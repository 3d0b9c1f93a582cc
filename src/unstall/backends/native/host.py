"""The cores and memory that this process may really use, which in a container is less than the machine has."""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

_ROOT = Path("/")
_HUGE_PAGE = 2**21
# Threads that have yet to start reserve a stack and a heap each, though they touch little of them.
_ADDRESSES_FOR_THREADS = 2**28


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, as a second thread on a core only competes for its memory and multipliers."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    return max(1, min(cores, int(cpu_quota(root) or cores)))  # rounded down: a throttled thread stalls the rest


def cpu_quota(root: Path = _ROOT) -> float | None:
    """How many CPUs' worth of time a container may use."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        quota = (
            _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        ).split()
        if len(quota) == 2 and all(word.isdecimal() and int(word) for word in quota):
            quotas.append(int(quota[0]) / int(quota[1]))
    return min(quotas, default=None)


def memory_limit(root: Path = _ROOT) -> int | None:
    limits = (_memory_limit(group) for group in _cgroups(root, "memory"))
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def available_memory(root: Path = _ROOT) -> int:
    available = min([psutil.virtual_memory().available, *_reservable(root)])
    for group in _cgroups(root, "memory"):
        limit = _memory_limit(group)
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            # Cached files count as used, but give way when the memory is wanted.
            counts = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
            cached = sum(
                int(counts.get(f"total_{key}", counts.get(key, 0))) for key in ("active_file", "inactive_file")
            )
            available = min(available, int(limit) - int(used) + cached)
    return max(0, available)


def reserve(size: int) -> np.ndarray:
    """Bytes that become resident when touched, in huge pages if there are any, and go with their last view."""
    try:
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(-1, size), np.uint8)
        memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(str(error)) from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE :][:size]


def _reservable(root: Path) -> Iterator[int]:
    """What is left under each limit that counts memory when it is reserved, touched or not."""
    if sys.platform == "linux":
        import resource

        used = psutil.Process().memory_info()
        for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):  # ulimit -v and -d
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                left = limit - taken
                yield left - min(_ADDRESSES_FOR_THREADS, left // 4)
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        kibibytes = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines())
        yield 1024 * (int(kibibytes["CommitLimit:"]) - int(kibibytes["Committed_AS:"]))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders, in both versions of cgroups, of our group and of those above it, whose limits also bind."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/", f"1:{controller}:/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _memory_limit(group: Path) -> str:
    return _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
