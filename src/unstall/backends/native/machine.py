"""Chooses the kernels, starts the threads, and measures how fast they can read memory."""

import errno
import os
from collections.abc import Sequence
from itertools import cycle, pairwise

import numpy as np

import unstall._native as _native
from unstall.backends.native.host import available_memory, reserve
from unstall.backends.native.numa import place, plan_nodes
from unstall.core import checks
from unstall.core.errors import ArgumentError, CapacityError, UnsupportedError, warn
from unstall.load_options import MAX_THREADS

INSTRUCTION_SETS = ("amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "neon", "portable")


def instruction_set() -> str:
    """The best that this processor runs, unless UNSTALL_ISA names another."""
    usable = _native.instruction_sets()
    wanted, name = os.environ.get("UNSTALL_ISA", "").strip(), _named_set()
    if name is None:
        if usable[0] == "amx" and (refusal := _amx_refusal()):
            warn(f"Prompts will be read more slowly, without AMX. {refusal} UNSTALL_ISA={usable[1]} hides this.")
            return usable[1]
        return usable[0]
    cure = f"Unset it, or choose from {', '.join(usable)}."
    if name not in INSTRUCTION_SETS:
        raise ArgumentError(f"UNSTALL_ISA is {wanted!r}, which is no instruction set. {cure}")
    if name not in usable:
        raise UnsupportedError(f"UNSTALL_ISA is {wanted!r}, which this processor or this build lacks. {cure}")
    if name == "amx" and (refusal := _amx_refusal()):
        raise UnsupportedError(f"UNSTALL_ISA is {wanted!r}. {refusal} Or unset it.")
    return name


def uses_avx512() -> bool:
    """For a load that may go to a GPU. So it neither asks the system for AMX nor complains of UNSTALL_ISA."""
    name = _named_set()
    return (_native.instruction_sets()[0] if name is None else name).startswith(("avx512", "amx"))


def _named_set() -> str | None:
    wanted = os.environ.get("UNSTALL_ISA", "").strip()
    name = "".join(filter(str.isalnum, wanted.lower()))  # people write AVX-512 and avx512_vnni
    return None if not wanted or name == "auto" else name


def _amx_refusal() -> str | None:
    """Asks the system for AMX. That changes the whole process, so it waits until those kernels are wanted."""
    code = _native.request_amx()
    if code == errno.ENOSPC:
        return (
            "Linux refused AMX, as a thread has a signal stack that is too small for its registers. "
            "Give sigaltstack at least 16 KiB."
        )
    if code:
        return (
            f"The system refused AMX ({os.strerror(code)}). "
            "It needs Linux 5.16 or later, and a sandbox must allow arch_prctl."
        )
    return None


def start_machine(kernels: str, threads: int, nodes: Sequence[tuple[int, Sequence[int]]] = ()) -> _native.Machine:
    """`nodes` has, for each NUMA node, how many of the threads are kept on it, and its CPUs."""
    threads = checks.whole_number("threads", threads, 1, MAX_THREADS)
    try:
        return _native.Machine(kernels, threads, nodes)
    except RuntimeError as error:
        raise CapacityError(f"The system would not start {threads} threads ({error}). Pass fewer threads.") from None


def measure_bandwidth(threads: int, undisturbed: bool = False) -> float:
    """Bytes a second: the best of several ways to read a buffer that is far larger than any cache.

    `undisturbed` times pieces so short that some escape a busy machine's scheduler, and takes the ninth decile.
    """
    numa, kernels = plan_nodes(threads), next(name for name in _native.instruction_sets() if name != "amx")
    machine = start_machine(kernels, threads, numa.seats)
    # Touching a fresh gigabyte can take a second, which a person would wait for. Few cores come with small caches.
    most = min(2**30, threads * 192 * 2**20) if undisturbed else 2**30
    memory = reserve(max(2**26, min(most, available_memory() // 2)) // 2**20 * 2**20)
    memory[::4096] = 1  # pages that were never written would all be the one page of zeros
    count = 64 >> min(6, (threads - 1).bit_length()) if undisturbed else 1
    memory, _ = place(memory, pairwise(range(0, memory.size + 1, memory.size // count)), numa)
    patterns = [(streams, distance) for streams in (1, 2, 4, 8) for distance in (0, 512, 1536)]
    if undisturbed:
        pieces = np.split(memory, count)
        turns = zip(cycle(pieces), patterns * max(1, len(pieces) // 3))
        rates = sorted(piece.size / machine.time_reading(piece, *pattern) for piece, pattern in turns)
        return rates[len(rates) * 9 // 10]
    return memory.size / min(machine.time_reading(memory, *pattern) for pattern in patterns)
