"""The cores and memory that this process may really use, which in a container is less than the machine has."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from unstall.backends.native.topology import ROOT, CoreKinds, core_kinds, read

HUGE_PAGE = 2**21
# Threads that have yet to start reserve a stack and a heap each, though they touch little of them.
_ADDRESSES_FOR_THREADS = 2**28


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores, as a second thread on a core only competes for its memory and multipliers."""
    kinds = core_kinds(root)
    cores = sum(kinds) - spared_cores(kinds)
    return max(1, min(cores, int(cpu_quota(root) or cores)))  # rounded down: a throttled thread stalls the rest


def spared_cores(kinds: CoreKinds) -> int:
    """Low-power cores share no cache with the rest, so every phase waits longer for them. A few are not worth that."""
    return kinds.low_power if 4 * kinds.low_power <= sum(kinds) else 0


def cpu_quota(root: Path = ROOT) -> float | None:
    """How many CPUs' worth of time a container may use."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        quota = (
            read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        ).split()
        if len(quota) == 2 and all(word.isdecimal() and int(word) for word in quota):
            quotas.append(int(quota[0]) / int(quota[1]))
    return min(quotas, default=None)


def memory_limit(root: Path = ROOT) -> int | None:
    limits = (_memory_limit(group) for group in _cgroups(root, "memory"))
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def available_memory(root: Path = ROOT) -> int:
    available = min([psutil.virtual_memory().available, *_reservable(root)])
    for group in _cgroups(root, "memory"):
        limit = _memory_limit(group)
        used = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            # Cached files count as used, but give way when the memory is wanted.
            counts = dict(line.partition(" ")[::2] for line in read(group / "memory.stat").splitlines())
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
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(str(error)) from None
    array = np.frombuffer(memory, np.uint8)
    allow_huge_pages(array, True)
    return array[-array.ctypes.data % HUGE_PAGE :][:size]


def allow_huge_pages(memory: np.ndarray, allowed: bool) -> None:
    """For pages that are yet to be touched. `memory` starts on a page."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        mapping, offset = mapping_of(memory)
        with suppress(OSError):  # a kernel without them
            mapping.madvise(mmap.MADV_HUGEPAGE if allowed else mmap.MADV_NOHUGEPAGE, offset, memory.size)


def mapping_of(memory: np.ndarray) -> tuple[mmap.mmap, int]:
    """The mapping that an array is a view of, and how far into it the array starts."""
    whole: Any = memory if isinstance(memory.base, memoryview) else memory.base
    return whole.base.obj, memory.ctypes.data - whole.ctypes.data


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
    if read(root / "proc/sys/vm/overcommit_memory") == "2":
        kibibytes = dict(line.split()[:2] for line in read(root / "proc/meminfo").splitlines())
        yield 1024 * (int(kibibytes["CommitLimit:"]) - int(kibibytes["Committed_AS:"]))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders, in both versions of cgroups, of our group and of those above it, whose limits also bind."""
    for line in read(root / "proc/self/cgroup").splitlines() or ["0::/", f"1:{controller}:/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _memory_limit(group: Path) -> str:
    return read(group / "memory.max") or read(group / "memory.limit_in_bytes")
