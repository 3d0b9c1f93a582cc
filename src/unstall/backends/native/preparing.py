"""Gets a model's packed weights, from the cache or by packing and calibrating, and opens the back end on them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from unstall.backends.native.backend import NativeBackend, ThreadPool, start_pool
from unstall.backends.native.host import reserve
from unstall.backends.native.numa import Span, place
from unstall.backends.native.packing import (
    CODE,
    LAYOUT,
    bytes_of_panels,
    check_spare,
    divide,
    pack_weights,
    saved_bytes,
    starts_of,
    total_size,
)
from unstall.backends.native.trial import NativeTrial
from unstall.backends.protocol import Backend, Group
from unstall.core.errors import OverPlanError, warn
from unstall.core.sizes import format_bytes
from unstall.ir.encodings import LOSSLESS
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.placement.layout import Partition
from unstall.quant.calibration import calibrate
from unstall.quant.packed_cache import cached, limit
from unstall.quant.supply import WeightSupply

_LEAST_FLOAT_BYTES = 2**26


def open_partition(
    partition: Partition, supply: WeightSupply, threads_of: Backend | None = None, group: Group | None = None
) -> NativeBackend:
    """It takes turns on the threads of the back end `threads_of`, if that is a native one."""
    pool = threads_of.pool if isinstance(threads_of, NativeBackend) else None
    pool = pool or start_pool(partition.device.threads)
    try:
        memory = _cached_or_packed(pool, partition, supply, group)
        memory, notes = place(memory, _matrices_in(memory, partition.program), pool.numa)
        packed = divide(partition.program, memory, _sizes_in(memory, partition.program))
        _check_compression(partition, packed)
        packed |= supply.borrowed
        backend = NativeBackend(
            pool, partition.program, packed, partition.settings, partition.limits, group, supply.weights
        )
    except MemoryError:
        raise OverPlanError(
            "The system would not reserve memory for this model and its KV cache. "
            "Pass a smaller cache_tokens, kv_cache='int8', or quantize='int4'."
        ) from None
    for note in notes:
        warn(note)
    backend.placement = replace(backend.placement, notes=(*backend.placement.notes, *notes))
    return backend


def _matrices_in(memory: np.ndarray, program: Program) -> Iterator[Span]:
    """Each expert counts as a matrix."""
    packed = divide(program, memory, _sizes_in(memory, program))
    for matrix in program.weights:
        if not isinstance(matrix, Matrix) or matrix.on_demand or matrix.borrowed:
            continue
        start, size = packed[matrix.name].ctypes.data - memory.ctypes.data, bytes_of_panels(matrix, packed[matrix.name])
        yield from pairwise(range(start, start + size + 1, size // matrix.count))


def _cached_or_packed(pool: ThreadPool, partition: Partition, supply: WeightSupply, group: Group | None) -> np.ndarray:
    program = partition.program
    size, table_bytes = total_size(program), _table_bytes(program)

    def pack() -> np.ndarray:
        memory = reserve(size + table_bytes)
        packed = pack_weights(pool.machine, program, supply.weights, supply.importance, memory, _spare_bytes(partition))
        if supply.needs_trial:
            calibrate(NativeTrial(pool, partition, supply.weights, packed, group), supply.calibration)
        if not table_bytes:
            return memory
        sizes = [each.size for each in packed.values()]
        end = starts_of(sizes)[-1]
        memory[end : end + table_bytes].view(np.int64)[:] = sizes
        return memory[: end + table_bytes]

    # Ranks calibrate together, so one of them must not skip that for having found its weights in the cache.
    if supply.identity is None or (group is not None and supply.needs_trial):
        return pack()
    if not (partition.settings.quantize in ("int8", "int4") or _worth_copying(size)):
        return pack()
    origin = (supply.identity, partition.cut_name, program.spec, program.weights, supply.calibration)
    # Instruction sets round differently, which can tip a code either way. These two do not.
    kernels = "avx512vnni" if pool.kernels == "amx" else pool.kernels
    packer = (LAYOUT, CODE, kernels)
    encodings = Counter(matrix.encoding.label for matrix in program.matrices)
    title = f"{supply.name}, {encodings.most_common(1)[0][0]}, {kernels}"
    return cached((origin, packer), title, None if table_bytes else size, pool.threads, pack)


def _spare_bytes(partition: Partition) -> int:
    return max(0, partition.device.memory - partition.footprint.total)


def _check_compression(partition: Partition, packed: dict[str, np.ndarray]) -> None:
    tried = [matrix for matrix in partition.program.matrices if matrix.may_compress and not matrix.borrowed]
    uncompressed = [matrix for matrix in tried if not saved_bytes(matrix, packed[matrix.name])]
    if not uncompressed:
        return
    check_spare(uncompressed, _spare_bytes(partition))  # they may have been cached when more memory was free
    stayed = sum(packed[matrix.name].size for matrix in uncompressed if matrix.encoding == LOSSLESS)
    if stayed > sum(packed[matrix.name].size for matrix in tried) / 10:
        warn(
            f"With quantize='lossless', {format_bytes(stayed)} of the weights stay in 16 bits, as too many of their "
            "values are zero or far from the rest. For fewer bytes, pass quantize='int8'."
        )


def _table_bytes(program: Program) -> int:
    """Where the weights' sizes depend on their values, a table of them comes last."""
    return 8 * len(program.weights) if any(matrix.may_compress for matrix in program.matrices) else 0


def _sizes_in(memory: np.ndarray, program: Program) -> list[int]:
    return list(memory[memory.size - _table_bytes(program) :].view(np.int64).tolist())


def _worth_copying(size: int) -> bool:
    """Floats pack at a gigabyte a second. Small models gain nothing, and huge ones would push out slower work."""
    return _LEAST_FLOAT_BYTES <= size <= limit() // 4
