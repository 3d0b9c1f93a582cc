"""How many threads torch's CPU ops use, for the calling thread alone."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def own_thread_count(threads: int | None) -> Iterator[None]:
    """`torch.set_num_threads` would also reach each thread of the user's that first runs torch meanwhile."""
    before = torch.get_num_threads()
    setters = _setters() if threads not in (None, before) else ()
    earlier = [setter(threads) for setter in setters]
    try:
        yield
    finally:
        for setter, value in zip(setters, earlier, strict=True):
            setter(value)


@cache
def _setters() -> tuple[Callable[[int | None], int], ...]:
    """OpenMP's and MKL's, each of which returns the setting that it replaces.

    They are found through torch's own library, which links them. Where symbols are not looked up that way, as on
    Windows, the count stays as the user's program has it.
    """
    library = ctypes.CDLL(torch._C.__file__)

    def openmp(threads: int | None) -> int:
        before = library.omp_get_max_threads()
        library.omp_set_num_threads(threads)
        return before

    mkl = getattr(library, "MKL_Set_Num_Threads_Local", None)
    return (*([openmp] if hasattr(library, "omp_set_num_threads") else []), *([mkl] if mkl else []))
