"""One rank: its place in the group, and its shard's back end."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from unstall.backends.devices import rank_device
from unstall.backends.partitions import open_partition
from unstall.backends.protocol import Backend
from unstall.backends.ranks.config import LOAD_SECONDS, STEP_SECONDS, RankConfig
from unstall.backends.torch import free_bytes
from unstall.core.errors import CapacityError
from unstall.core.sizes import format_bytes
from unstall.ir.operands import Buffer
from unstall.ir.program import Collective
from unstall.ir.step import Drawn, Pool
from unstall.passes.shard import head_rows
from unstall.placement.planner import plan_shards
from unstall.placement.report import Placement, joined


class Rank:
    """The default process group must exist, and every rank must make its `Rank` at the same time."""

    def __init__(self, config: RankConfig, local_ranks: int) -> None:
        self.index, self._count = dist.get_rank(), dist.get_world_size()
        self._loading = dist.new_group(backend="gloo", timeout=timedelta(seconds=LOAD_SECONDS))
        self.hosts = dist.new_group(backend="gloo", timeout=timedelta(seconds=STEP_SECONDS))
        self._gpus: Any = None
        overhead = self._connect(config.allowed.device) if config.allowed.device != "cpu" else 0
        self._group = self._gpus or self._loading  # calibration's collectives wait for the slowest disk

        devices = self._everyones(rank_device(config.settings, config.allowed, local_ranks, overhead))
        layout = plan_shards(config.spec, config.settings, devices)
        if layout is None:
            least = min(devices, key=lambda device: device.memory)
            raise CapacityError(
                f"A rank's shard does not fit in the {format_bytes(least.memory)} that is free on {least.name}. "
                "Free some memory, or set quantize or a smaller cache_tokens."
            )
        partition = layout.partitions[self.index]
        self.backend: Backend = open_partition(partition, config.open_supply(), group=self)
        own = self.backend.placement
        parts = tuple(replace(part, detail=f"rank {self.index}") for part in own.parts)
        self.placement: Placement = joined(
            "ranks", self._everyones(replace(own, parts=parts, devices=(partition.footprint,)))
        )
        self._group = self._gpus or self.hosts

    def collect(self, collective: Collective, rows: Callable[[Buffer], Any]) -> None:
        given = collective.source or collective.out
        assert given is not None
        mine = torch.as_tensor(rows(given))
        if not len(mine):
            return
        packed = mine.contiguous()  # the native back end pads its rows
        if collective.kind == "gather":
            everyones = packed.new_empty(self._count * len(packed), packed.shape[1])
            dist.all_gather_into_tensor(everyones, packed, group=self._group)
            for rank, part in enumerate(everyones.chunk(self._count) if collective.out else ()):
                assert collective.out is not None
                columns = head_rows(collective.out.width, rank, self._count)
                torch.as_tensor(rows(collective.out))[:, columns.start : columns.stop] = part
            return
        if collective.kind == "sum":
            dist.all_reduce(packed, group=self._group)
        else:
            dist.broadcast(packed, 0, group=self._group)
        if packed is not mine:
            mine.copy_(packed)

    def grow(self, pool: Pool, units: int) -> bool:
        """Whether every rank has."""
        grown = torch.tensor([int(self.backend.grow(pool, units))], device="cpu")
        dist.all_reduce(grown, dist.ReduceOp.MIN, group=self.hosts)
        return bool(grown)

    def shrink(self) -> None:
        self.backend.shrink()
        dist.barrier(group=self.hosts)

    def abort(self) -> None:
        """Frees a GPU that waits in a collective. NCCL's own timeout does not reach into a graph."""
        if self._gpus is not None:
            gpus, self._gpus = self._gpus, None
            gpus.abort()

    def close(self) -> None:
        self.backend.close()  # first, as NCCL waits for ever on a group that a graph still uses
        for group in filter(None, (self._gpus, self.hosts, self._loading)):
            dist.destroy_process_group(group)

    def _connect(self, gpu: str) -> int:
        """Returns the bytes that NCCL has taken, which it does at the first use of each kind of collective."""
        with torch.cuda.device(gpu):  # only for now: under torchrun, this thread is the user's
            before = free_bytes(gpu)
            self._gpus = dist.new_group(backend="nccl", timeout=timedelta(seconds=LOAD_SECONDS))
            for size in (2**10, 2**21):  # small and large messages take different routes
                rows = torch.zeros(self._count, size, device=gpu)
                dist.all_reduce(rows, group=self._gpus)
                dist.broadcast(rows, 0, group=self._gpus)
                dist.all_gather_into_tensor(rows, rows[:1].clone(), group=self._gpus)
            torch.cuda.current_stream().synchronize()
            del rows
            return max(0, before - free_bytes(gpu))

    def _everyones(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._count
        dist.all_gather_object(values, value, group=self._loading)
        return values


def on_host(drawn: Drawn) -> Drawn:
    """So that it can be sent to another process."""
    logits, scores = (row.cpu().numpy() if isinstance(row, torch.Tensor) else row for row in drawn[2:4])
    return drawn._replace(logits=logits, scores=scores)
