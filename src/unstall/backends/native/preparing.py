"""Gets a model's packed weights: from the cache, or by packing, calibrating and packing again."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.backends.native.calibration import measure_importance
from unstall.backends.native.host import reserve
from unstall.backends.native.packing import CODE, LAYOUT, divide, pack_weights, total_size
from unstall.ir.program import Matrix, Program
from unstall.ir.weights import Weights
from unstall.placement.footprint import NATIVE_LIMITS
from unstall.placement.settings import BackendSettings
from unstall.quant.packed_cache import cached, limit

if TYPE_CHECKING:
    from unstall.backends.native.backend import NativeBackend, ThreadPool

Opener = Callable[[Mapping[str, np.ndarray], BackendSettings, int], "NativeBackend"]  # the last is the pages

_LEAST_FLOAT_BYTES = 2**26


def prepare_weights(
    pool: "ThreadPool",
    program: Program,
    weights: Weights,
    settings: BackendSettings,
    open_with: Opener,
    importance: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """A share of a split cannot run alone, so it is given the `importance` that calibration would measure."""
    size = total_size(program)

    def build() -> np.ndarray:
        memory = reserve(size)
        packed = pack_weights(pool.machine, program, weights, importance, memory)
        if settings.calibration and importance is None:
            # A first, plain quantisation is good enough to measure on, and needs no more memory than the result.
            longest = max(map(len, settings.calibration))
            trial = replace(settings, context=longest, dtype=None)
            with closing(open_with(packed, trial, -(-longest // NATIVE_LIMITS.page_size))) as backend:
                measured = measure_importance(backend, program, settings.calibration)
            pack_weights(pool.machine, program, weights, measured, memory)
        return memory

    if settings.identity is None or not (settings.quantize or _worth_copying(size)):
        return divide(program, build())
    # Instruction sets round differently, which can tip a code one way or the other.
    key = (settings.identity, program.spec, program.weights, settings.calibration, LAYOUT, pool.kernels, CODE)
    encodings = Counter(weight.encoding.name for weight in program.weights if isinstance(weight, Matrix))
    title = f"{settings.name}, {encodings.most_common(1)[0][0]}, {pool.kernels}"
    return divide(program, cached(key, title, size, pool.threads, build))


def _worth_copying(size: int) -> bool:
    """Floats pack at a gigabyte a second. Small models gain nothing, and huge ones would push out slower work."""
    return _LEAST_FLOAT_BYTES <= size <= limit() // 4
