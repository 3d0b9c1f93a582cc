"""A rank that torchrun has started. Every process runs the user's script, and each gets the first rank's draws."""

import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from unstall.backends.devices import local_rank
from unstall.backends.protocol import Handle
from unstall.backends.ranks.config import STEP_SECONDS, RankConfig
from unstall.backends.ranks.rank import Rank, on_host
from unstall.core.errors import UnstallError
from unstall.core.frozen import frozen
from unstall.ir.step import Drawn, Pool, Step

_WATCH_SECONDS = 5


class LaunchedRank:
    def __init__(self, config: RankConfig) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._rank = Rank(config, local_rank()[1])
        self.limits, self.placement = self._rank.backend.limits, self._rank.placement
        self._failure: str | None = None
        self._busy_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="unstall-ranks", daemon=True).start()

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
            if self._failure is not None:  # the draws of an aborted step mean nothing
                raise RuntimeError
            dist.broadcast_object_list(message, 0, group=self._rank.hosts)
            return message[0]

    def grow(self, pool: Pool, units: int) -> bool:
        with self._together():
            return self._rank.grow(pool, units)

    def shrink(self) -> None:
        self._rank.backend.shrink()

    def close(self) -> None:
        self._closed.set()
        with suppress(RuntimeError, ValueError, AssertionError):  # the script may have ended the default group
            self._rank.close()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            if (since := self._busy_since) is not None and time.monotonic() - since > STEP_SECONDS:
                self._fail(f"a step has not ended in {STEP_SECONDS} seconds")

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or f"Rank {self._rank.index} cannot go on: {cause}. Start the job again."
        self._rank.abort()

    @contextmanager
    def _together(self) -> Iterator[None]:
        """After any failure the ranks are out of step for good."""
        if self._failure is not None:
            raise UnstallError(self._failure)
        self._busy_since = time.monotonic()
        try:
            yield
        except BaseException as error:
            self._fail(str(error).strip().partition("\n")[0] or type(error).__name__)
            if not isinstance(error, Exception):
                raise
            raise UnstallError(self._failure) from error
        finally:
            self._busy_since = None


@frozen
class _Shared:
    rank: LaunchedRank
    handle: Handle

    def result(self) -> list[Drawn]:
        return self.rank.share(self.handle)


def _layout(step: Step) -> bytes:
    """Not the keys of the noise: unseeded ones differ between processes, and only the first rank's are used."""
    return repr(([draw.row for draw in step.draws], step.copies, step.taps)).encode()
