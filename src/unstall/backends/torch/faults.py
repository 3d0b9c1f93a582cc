"""Telling apart the errors that a GPU raises, as each kind has another cure."""

import torch

from unstall.core.errors import CapacityError, UnsupportedError


def is_out_of_memory(error: BaseException) -> bool:
    """Kernels' code, graphs and cuBLAS take memory outside torch's allocator, and fail with plain errors."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "_ALLOC_FAILED"))
    )


def spoils_the_gpu(error: BaseException) -> bool:
    """After these, nothing more can run on the GPU in this process, so no fallback would help."""
    signs = (
        "illegal memory access",
        "illegal instruction",
        "misaligned address",
        "launch failure",
        "device-side assert",
    )
    return any(sign in str(error) for sign in signs)


def has_fallback(error: BaseException) -> bool:
    if isinstance(error, UnsupportedError | CapacityError):  # an op with no kernel is not the toolchain's fault
        return False
    return isinstance(error, Exception) and not is_out_of_memory(error) and not spoils_the_gpu(error)
