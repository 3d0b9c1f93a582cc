"""A back end made of back ends: each device runs its share, and rows are handed over along the plan's route."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from unstall.backends.protocol import Handle, PartitionBackend, StartAgain
from unstall.backends.taps import Tapping
from unstall.ir.step import SLOTS, Limits, Pool, Step, first_step
from unstall.placement.layout import Layout, Run, Send
from unstall.placement.report import Placement, joined


class SplitBackend:
    def __init__(self, layout: Layout, backends: Sequence[PartitionBackend]) -> None:
        self._layout, self._backends = layout, backends
        self._sampler = next(index for index, partition in enumerate(layout.partitions) if partition.program.samples)
        gpus = [at for at, partition in enumerate(layout.partitions) if not partition.device.backend.is_host]
        self._only_gpu = backends[gpus[0]] if len(gpus) == 1 else None
        limits = [partition.limits for partition in layout.partitions]
        page_size = max(each.page_size for each in limits)
        # The CPU needs each token before it can start, so no step runs ahead.
        self.limits = Limits(
            page_size,
            min(partition.cache_tokens for partition in layout.partitions) // page_size,
            min(each.step_tokens for each in limits),
            min(each.step_draws for each in limits),
            windows={
                window: pages * each.page_size // page_size for each in limits for window, pages in each.windows.items()
            },
            slots=min(each.slots for each in limits),
            snapshots=min(each.snapshots for each in limits),
            grows=any(each.grows for each in limits),
        )
        if any(partition.device.is_gpu for partition in layout.partitions):
            for _ in range(2):  # build and capture the one-token step, so that `load` reports a broken toolchain
                self.submit(first_step(self.limits)).result()

    @property
    def placement(self) -> Placement:
        placements = []
        for partition, backend in zip(self._layout.partitions, self._backends, strict=True):
            own = backend.placement
            parts = tuple(replace(part, detail=partition.details.get(part.name, "")) for part in own.parts)
            placements.append(replace(own, parts=parts, devices=(partition.footprint,)))
        return joined("split", placements)

    @property
    def sampler(self) -> PartitionBackend:
        """The one that has the head."""
        return self._backends[self._sampler]

    def submit(self, step: Step) -> Handle:
        try:
            with self._only_gpu.holding(step) if self._only_gpu else nullcontext():
                return self._run(step)
        except StartAgain:
            return self.submit(step.without_copies())

    def grow(self, pool: Pool, units: int) -> bool:
        for backend in self._backends:
            pieces = 1 if pool == SLOTS else self.limits.page_size // backend.limits.page_size
            if pool in backend.limits.ceilings and not backend.grow(pool, units * pieces):
                return False
        return True

    def shrink(self) -> None:
        for backend in self._backends:
            backend.shrink()

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    def _run(self, step: Step) -> Handle:
        for index, backend in enumerate(self._backends):
            own = step.in_smaller_pages(self.limits.page_size // backend.limits.page_size)
            backend.begin(own if index == self._sampler else own._replace(draws=()))
        in_transit: deque[Callable[[], np.ndarray]] = deque()
        tapping = Tapping(step) if step.taps else None
        for leg in self._layout.route_for(len(step.tokens)):
            backend = self._backends[leg.partition]
            if isinstance(leg, Run) and tapping:
                tapping.advance(backend, self._layout.partitions[leg.partition].program, leg.first, leg.stop)
            elif isinstance(leg, Run):
                backend.advance(leg.first, leg.stop)
            elif isinstance(leg, Send):
                in_transit.append(backend.send(leg.buffer))
            else:
                backend.receive(leg.buffer, in_transit.popleft()(), leg.add)
        return tapping.finish(self.sampler) if tapping else self.sampler.finish()
