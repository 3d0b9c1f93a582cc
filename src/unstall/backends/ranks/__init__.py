"""Tensor parallelism: one process for each shard of a model, over `torch.distributed`."""

from unstall.backends.planning import under_torchrun
from unstall.backends.ranks.job import Job
from unstall.core.backend import Backend

__all__ = ["Job", "open_ranks"]


def open_ranks(job: Job) -> Backend:
    if under_torchrun(job.request.ranks):
        from unstall.backends.ranks.launched import LaunchedRank

        return LaunchedRank(job)
    from unstall.backends.ranks.workers import Workers

    return Workers(job)
