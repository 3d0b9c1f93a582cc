"""Keeps weights near the threads that read them, on a machine with several NUMA nodes.

Each node's threads have a fixed part of every matrix and of every expert (csrc/shares.h). Linux puts a page on the
node that first writes it, so the weights are copied once, each part by threads on its node. That needs neither mbind
nor move_pages, which containers refuse, and which would not move a cached file that another process has mapped.
"""

import mmap
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unstall.backends.native import topology
from unstall.backends.native.host import HUGE_PAGE, allow_huge_pages, mapping_of, reserve
from unstall.backends.native.topology import Node
from unstall.core.errors import ArgumentError
from unstall.core.progress import progress

_LEAST_THREADS_ON_NODE = 2  # fewer read no faster than one node delivers, and the system keeps them together
_PIECE_BYTES = 2**28  # copied, and then given back, at a time
_COPIERS_ON_NODE = 4
_MOST_ASTRAY = 0.1  # of the weights, on other nodes than were meant

Span = tuple[int, int]  # a start and a stop, in bytes


class NodePlan(NamedTuple):
    """Where a pool's threads and weights go."""

    nodes: tuple[Node, ...] = ()  # those that the threads run on. Empty where nothing is known or wanted
    threads: tuple[int, ...] = ()  # kept on each of those. Empty if the system places them
    policy: str | None = None  # the user's, for memory
    obstacle: str = ""  # why threads on several nodes are not placed
    cure: str = ""

    @property
    def seats(self) -> list[tuple[int, tuple[int, ...]]]:
        """As `start_machine` takes them."""
        return [(threads, node.cpus) for node, threads in zip(self.nodes, self.threads, strict=False)]

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.obstacle:
            return ()
        return (f"Threads will read weights from other NUMA nodes, which is slower, as {self.obstacle}. {self.cure}",)


def is_wanted() -> bool:
    setting = os.environ.get("UNSTALL_NUMA", "").strip().lower()
    if setting not in ("", "auto", "on", "true", "1", "off", "false", "0"):
        raise ArgumentError(f"UNSTALL_NUMA is {os.environ['UNSTALL_NUMA']!r}. Unset it, or set it to off.")
    return setting not in ("off", "false", "0")


def plan_nodes(threads: int, root: Path | None = None) -> NodePlan:
    root = root or topology.ROOT
    if not is_wanted() or topology.installed_nodes(root) == 1:
        return NodePlan()
    nodes, policy = tuple(topology.usable_nodes(root)), topology.memory_policy(root)
    if policy or len(nodes) < 2:
        return NodePlan(nodes, policy=policy)
    if threads < _LEAST_THREADS_ON_NODE * len(nodes):
        return NodePlan()
    if bare := [node.number for node in nodes if not node.has_memory]:
        obstacle = f"this process may use no memory on node {bare[0]}"
        return NodePlan(obstacle=obstacle, cure="Allow it only nodes that have both CPUs and memory.")
    try:
        _run_on([(node, lambda: None) for node in nodes])
    except OSError as error:
        obstacle = f"the system refused sched_setaffinity ({error.strerror})"
        return NodePlan(obstacle=obstacle, cure="Allow that call, or use one node: numactl --cpunodebind=0.")
    return NodePlan(nodes, _apportion(threads, nodes))


def place(memory: np.ndarray, matrices: Iterable[Span], plan: NodePlan) -> tuple[np.ndarray, tuple[str, ...]]:
    """The same bytes where the plan wants them, and notes on what went wrong. `memory` must not be used again.

    `matrices` are in order. Each is divided among the nodes, and what lies between them goes with the part before.
    """
    if plan.threads:
        placed = _copy(memory, _parts(matrices, plan.threads), plan.nodes)
        return placed, _check(placed, plan)
    if not plan.nodes or memory.flags.writeable:
        return memory, ()
    # The pages of a cached file stay wherever they were first read, whatever this process has been bound to.
    pages = _pages_by_node(memory)
    is_near = len(plan.nodes) == 1 and pages[plan.nodes[0].number] >= (1 - _MOST_ASTRAY) * pages.total()
    return memory if is_near else _copy(memory, _parts([(0, memory.size)], [1]), [None]), ()


def _apportion(threads: int, nodes: Sequence[Node]) -> tuple[int, ...]:
    """One each, and the rest in proportion to their cores."""
    counts = [1] * len(nodes)
    for _ in range(threads - len(nodes)):
        counts[min(range(len(nodes)), key=lambda index: (counts[index] + 1) / nodes[index].cores)] += 1
    return tuple(counts)


def _parts(matrices: Iterable[Span], threads: Sequence[int]) -> np.ndarray:
    """Where each node's part of each matrix starts. Entry i is for node i modulo their number."""
    starts, stops = np.array(list(matrices), np.int64).reshape(-1, 2).T
    before = np.cumsum([0, *threads[:-1]])
    return (starts[:, None] + (stops - starts)[:, None] * before // sum(threads)).ravel()


def _copy(source: np.ndarray, parts: np.ndarray, nodes: Sequence[Node | None]) -> np.ndarray:
    target, page = reserve(source.size), mmap.PAGESIZE

    def copy(runs: np.ndarray) -> None:
        for first, stop in runs.tolist():
            target[first:stop] = source[first:stop]

    def copy_by_owners(runs: np.ndarray, owners: np.ndarray) -> None:
        jobs = []
        for index, node in enumerate(nodes):
            shares = np.array_split(runs[owners == index], _COPIERS_ON_NODE)
            jobs += [(node, partial(copy, share)) for share in shares if share.size]
        _run_on(jobs)

    with progress("Placing weights", source.size) as advance:
        for start in range(0, source.size, _PIECE_BYTES):
            stop = min(source.size, start + _PIECE_BYTES)
            addresses = np.arange(start, stop, page)
            owners = (np.searchsorted(parts, addresses + page // 2, "right") - 1).clip(0) % len(nodes)
            firsts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (addresses % HUGE_PAGE == 0))
            runs = np.stack([addresses[firsts], [*addresses[firsts[1:]], stop]], axis=1)
            # A huge page lies on one node, so only those that a node has to itself are huge. The others are written
            # first, which settles that they are small, and the kernel is left with no leave to join them later.
            whole = runs[:, 1] - runs[:, 0] == HUGE_PAGE
            allow_huge_pages(target, False)
            copy_by_owners(runs[~whole], owners[firsts][~whole])
            allow_huge_pages(target[start:stop], True)
            copy_by_owners(runs[whole], owners[firsts][whole])
            allow_huge_pages(target, False)
            mapping, offset = mapping_of(source)
            with suppress(OSError):  # locked pages go with the whole source instead
                mapping.madvise(mmap.MADV_DONTNEED, offset + start, stop - start)
            advance(stop - start)
    return target


def _run_on(jobs: Sequence[tuple[Node | None, Callable[[], None]]]) -> None:
    """Each on a new thread, as the caller's affinity is not ours to change."""
    errors: list[Exception] = []

    def run(node: Node | None, job: Callable[[], None]) -> None:
        try:
            if node:
                os.sched_setaffinity(0, node.cpus)  # on Linux, 0 is the calling thread alone
            job()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=job, name="unstall-numa") for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _check(placed: np.ndarray, plan: NodePlan) -> tuple[str, ...]:
    """A node with no free memory passes pages to another, sooner than drop cached files."""
    pages = _pages_by_node(placed)
    meant = (pages.total() * threads / sum(plan.threads) for threads in plan.threads)
    short = {node.number: max(0.0, count - pages[node.number]) for node, count in zip(plan.nodes, meant, strict=True)}
    if sum(short.values()) <= _MOST_ASTRAY * pages.total():
        return ()
    return (
        f"NUMA node {max(short, key=short.__getitem__)} had too little free memory, so "
        f"{sum(short.values()) / pages.total():.0%} of the weights are far from their threads, which is slower. "
        "Free some there, or drop cached files (sysctl vm.drop_caches=1), and load again.",
    )


def _pages_by_node(memory: np.ndarray) -> Counter[int]:
    _, offset = mapping_of(memory)
    return topology.pages_by_node(memory.ctypes.data - offset, memory.ctypes.data + memory.size, topology.ROOT)
