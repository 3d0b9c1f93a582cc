"""A rank that torchrun has started. Every process runs the user's script, and each gets the first rank's draws."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from unstall.backends.ranks.job import Job
from unstall.backends.ranks.rank import Rank, on_host
from unstall.core.backend import Handle
from unstall.core.errors import UnstallError
from unstall.core.step import Drawn, Step


class LaunchedRank:
    def __init__(self, job: Job) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._rank = Rank(job, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.limits, self.placement = self._rank.backend.limits, self._rank.placement
        self._failure: str | None = None

    def submit(self, step: Step) -> Handle:
        with self._together():
            digest = zlib.crc32(b"".join(array.tobytes() for array in step[:4]) + _layout(step))
            extremes = torch.tensor([digest, -digest])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._rank.hosts)
            if extremes.sum():
                raise RuntimeError(
                    "the ranks were given different work; each must make the same calls in the same order"
                )
            return _Shared(self, self._rank.backend.submit(step))

    def share(self, handle: Handle) -> list[Drawn]:
        with self._together():
            message: list[Any] = [list(map(on_host, handle.result()))]
            dist.broadcast_object_list(message, 0, group=self._rank.hosts)
            return message[0]

    def close(self) -> None:
        with suppress(RuntimeError, ValueError, AssertionError):  # the script may have ended the default group
            self._rank.close()

    @contextmanager
    def _together(self) -> Iterator[None]:
        """After any failure the ranks are out of step for good."""
        if self._failure is not None:
            raise UnstallError(self._failure)
        try:
            yield
        except BaseException as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            self._failure = f"Rank {self._rank.index} cannot go on: {cause}. Start the job again."
            if not isinstance(error, Exception):
                raise
            raise UnstallError(self._failure) from error


@dataclass(frozen=True)
class _Shared:
    rank: LaunchedRank
    handle: Handle

    def result(self) -> list[Drawn]:
        return self.rank.share(self.handle)


def _layout(step: Step) -> bytes:
    """Not the keys of the noise: unseeded ones differ between processes, and only the first rank's are used."""
    return repr(([draw.row for draw in step.draws], step.copies)).encode()
