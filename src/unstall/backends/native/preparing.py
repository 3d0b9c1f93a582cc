"""Gets a model's packed weights, from the cache or by packing and calibrating, and opens the back end on them."""

from collections import Counter

import numpy as np

from unstall.backends.native.backend import NativeBackend, ThreadPool, start_pool
from unstall.backends.native.host import reserve
from unstall.backends.native.packing import CODE, LAYOUT, divide, pack_weights, total_size
from unstall.backends.native.trial import NativeTrial
from unstall.backends.protocol import Backend, Group
from unstall.core.errors import CapacityError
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
        packed = divide(partition.program, _cached_or_packed(pool, partition, supply, group))
        return NativeBackend(
            pool, partition.program, packed, partition.settings, partition.limits, group, supply.weights
        )
    except MemoryError:
        raise CapacityError(
            "The system would not reserve memory for this model and its KV cache. "
            "Pass a smaller cache_tokens, kv_cache='int8', or quantize='int4'."
        ) from None


def _cached_or_packed(pool: ThreadPool, partition: Partition, supply: WeightSupply, group: Group | None) -> np.ndarray:
    program = partition.program
    size = total_size(program)

    def pack() -> np.ndarray:
        memory = reserve(size)
        packed = pack_weights(pool.machine, program, supply.weights, supply.importance, memory)
        if supply.needs_trial:
            calibrate(NativeTrial(pool, partition, supply.weights, packed, group), supply.calibration)
        return memory

    # Ranks calibrate together, so one of them must not skip that for having found its weights in the cache.
    if supply.identity is None or (group is not None and supply.needs_trial):
        return pack()
    if not (partition.settings.quantize or _worth_copying(size)):
        return pack()
    origin = (supply.identity, partition.cut_name, program.spec, program.weights, supply.calibration)
    packer = (LAYOUT, CODE, pool.kernels)  # instruction sets round differently, which can tip a code either way
    encodings = Counter(matrix.encoding.label for matrix in program.matrices)
    title = f"{supply.name}, {encodings.most_common(1)[0][0]}, {pool.kernels}"
    return cached((origin, packer), title, size, pool.threads, pack)


def _worth_copying(size: int) -> bool:
    """Floats pack at a gigabyte a second. Small models gain nothing, and huge ones would push out slower work."""
    return _LEAST_FLOAT_BYTES <= size <= limit() // 4
