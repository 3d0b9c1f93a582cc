"""Tensor parallelism: one process for each shard of a model, over `torch.distributed`."""

from unstall.backends.devices import under_torchrun
from unstall.backends.protocol import Backend
from unstall.backends.ranks.config import RankConfig

__all__ = ["Job", "open_ranks"]


def open_ranks(config: RankConfig) -> Backend:
    if under_torchrun(config.allowed.ranks):
        from unstall.backends.ranks.launched import LaunchedRank

        return LaunchedRank(config)
    from unstall.backends.ranks.workers import Workers

    return Workers(config)
