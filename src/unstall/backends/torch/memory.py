"""The KV cache's memory. Its tensors have their addresses from the start, so graphs hold as it grows and shrinks.

On a GPU, memory is mapped behind those addresses as pages and slots come into use. To touch any other is a fault that
ends the process's use of the GPU. Elsewhere the system does the same by itself.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from math import prod
from typing import Any

import torch

from unstall.backends.torch.driver import Driver
from unstall.backends.torch.faults import is_out_of_memory, spoils_the_gpu
from unstall.backends.torch.graphs import empty_torchs_cache
from unstall.core.sizes import divide_up
from unstall.ir.step import Limits, Pool

_MARGIN_BYTES = 64 * 2**20  # left free, for the steps' own graphs and temporaries


class _Region:
    """One tensor's addresses. It is rows of equal units, each row with a spare unit at its end."""

    def __init__(self, driver: Driver, granule: int, size: int, rows: int, units: int) -> None:
        self._driver, self._granule = driver, granule
        self._rows, self._row_bytes, self._unit_bytes = rows, size // rows, size // rows // (units + 1)
        self._size = divide_up(size, granule) * granule
        self.address = driver.reserve(self._size)
        self._mapped: list[range] = []  # runs of granules

    def missing(self, units: int) -> list[range]:
        """The runs of granules to map, so that each row has this many units and its spare one."""
        lacking = sorted(self._granules(units).difference(*self._mapped))
        runs = ([at for _, at in run] for _, run in groupby(enumerate(lacking), lambda pair: pair[1] - pair[0]))
        return [range(run[0], run[-1] + 1) for run in runs]

    def map(self, run: range) -> None:
        try:
            self._driver.map(*self._span(run))
        except BaseException:  # such as Ctrl-C. What was left half mapped could never be mapped again
            with suppress(RuntimeError):
                self._driver.unmap(*self._span(run))
            raise
        self._mapped.append(run)

    def unmap(self, run: range) -> None:
        self._mapped.remove(run)
        self._driver.unmap(*self._span(run))

    def beyond(self, units: int) -> list[range]:
        wanted = self._granules(units)
        return [run for run in self._mapped if wanted.isdisjoint(run)]

    def free(self) -> None:
        self._driver.wait()
        for run in list(self._mapped):
            self.unmap(run)
        self._driver.unreserve(self.address, self._size)

    def _granules(self, units: int) -> set[int]:
        return {
            at
            for start, stop in self._bytes(units)
            for at in range(start // self._granule, divide_up(stop, self._granule))
        }

    def _bytes(self, units: int) -> Iterator[tuple[int, int]]:
        for start in range(0, self._rows * self._row_bytes, self._row_bytes):
            yield start, start + units * self._unit_bytes
            yield start + self._row_bytes - self._unit_bytes, start + self._row_bytes

    def _span(self, run: range) -> tuple[int, int]:
        return self.address + run.start * self._granule, len(run) * self._granule


class CacheMemory:
    def __init__(self, device: torch.device, limits: Limits, driver: Driver | None) -> None:
        self._device, self._limits = device, limits
        self._driver = driver if limits.grows else None
        self._granule = 0
        self.refusal: str | None = None  # why the driver would not map a tensor, which then has its full size
        self._regions: dict[Pool, list[_Region]] = defaultdict(list)
        self._storages: list[object] = []  # so that no region is freed while it may still be grown
        self.units = dict(limits.at_start)  # of each pool, that may be used

    def allocate(self, pool: Pool, shape: tuple[int, ...], dtype: torch.dtype, rows: int) -> torch.Tensor:
        """Uninitialised. Each of its `rows` equal parts holds the pool's units, and then a spare one."""
        if self._driver is not None and self.refusal is None:
            try:
                storage = self._mapped_storage(self._driver, pool, prod(shape) * dtype.itemsize, rows)
            except RuntimeError as error:
                # WSL, virtual GPUs and small boards may claim the feature, and then refuse it or run out of addresses.
                if spoils_the_gpu(error):
                    raise
                self.refusal = str(error)
            else:
                strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
                return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, shape, strides)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def grow(self, pool: Pool, units: int) -> bool:
        """False if the device has not enough memory free. Then none is taken."""
        if units <= self.units[pool]:
            return True
        missing = [(region, run) for region in self._regions[pool] for run in region.missing(units)]
        if missing and not (self._has_room(sum(len(run) for _, run in missing) * self._granule) and _map(missing)):
            return False
        self.units[pool] = units
        return True

    def shrink(self) -> None:
        """Back to the size that it had at the start, once the steps that are queued have run."""
        self.units = dict(self._limits.at_start)
        if self._driver is not None:
            self._driver.wait()
        for pool, regions in self._regions.items():
            for region in regions:
                for run in region.beyond(self.units[pool]):
                    region.unmap(run)

    def _mapped_storage(self, driver: Driver, pool: Pool, size: int, rows: int) -> torch.UntypedStorage:
        self._granule = driver.granule_bytes()
        region = _Region(driver, self._granule, size, rows, self._limits.ceilings[pool])
        storage: Any = torch._C._construct_storage_from_data_pointer(region.address, self._device, size)
        weakref.finalize(storage, region.free).atexit = False  # once no view of it is left
        for run in region.missing(self.units[pool]):
            region.map(run)
        self._storages.append(storage)
        self._regions[pool].append(region)
        return storage

    def _has_room(self, size: int) -> bool:
        assert self._driver is not None
        if (lacking := size + _MARGIN_BYTES - self._driver.free_bytes()) <= 0:
            return True
        # What the user's program has freed stays in torch's cache. Emptying that is slow, so it must be worth it.
        index = self._driver.index
        if torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index) < lacking:
            return False
        empty_torchs_cache()
        return size + _MARGIN_BYTES <= self._driver.free_bytes()


def _map(runs: list[tuple[_Region, range]]) -> bool:
    """All or none. Another thread may take the memory meanwhile."""
    for done, (region, run) in enumerate(runs):
        try:
            region.map(run)
        except RuntimeError as error:
            for region, run in runs[:done]:
                region.unmap(run)
            if not is_out_of_memory(error) and "device not ready" not in str(error):  # which is how WSL says so
                raise
            return False
    return True
