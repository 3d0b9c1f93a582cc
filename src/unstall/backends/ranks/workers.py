"""Starts a worker for each rank, passes steps to them, and ends them all if one fails.

The user's process is no rank itself. A collective that has lost a peer cannot be interrupted, but a worker can be
killed.
"""

import os
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

from unstall.backends.ranks import config as limits
from unstall.backends.ranks.channel import Channel
from unstall.backends.ranks.config import RankConfig
from unstall.core.errors import UnstallError, UnsupportedError, warn
from unstall.core.frozen import frozen
from unstall.ir.step import Drawn, Pool, Step

# With the user's import path, and so without the working directory, which may be a checkpoint's.
_START = "import sys; sys.path[:] = sys.argv[2:]; from unstall.backends.ranks.worker import main; main()"
_PING_SECONDS = 1.0
_GRACE_SECONDS = 0.5  # for the rank that caused a failure to show itself, when another reports it first


@frozen
class _Later:
    result: Callable[[], list[Drawn]]


class Workers:
    def __init__(self, config: RankConfig) -> None:
        if sys.platform == "win32":
            raise UnsupportedError("tensor_parallel needs Linux or WSL. Leave it out to split layers across the GPUs.")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._selector = selectors.DefaultSelector()
        self._warnings: dict[str, bool] = {}  # whether each has been passed on
        self._failure: UnstallError | None = None
        self._numbers, self._pid = count(), os.getpid()
        # One thread does all the talking, so that Ctrl-C cannot cut a message in two.
        self._errands: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._talker = threading.Thread(target=self._run_errands, name="unstall-ranks", daemon=True)
        self._talker.start()
        self._folder = tempfile.mkdtemp(prefix="unstall-")  # where the ranks meet. NCCL goes on looking there
        try:
            for rank in range(config.allowed.ranks):
                self._start(rank)
            self.limits, self.placement = self._ask(partial(self._load, config, os.path.join(self._folder, "store")))
        except BaseException:
            self.close()
            raise

    def submit(self, step: Step) -> _Later:
        number = next(self._numbers)
        self._errands.put((partial(self._tell_all, "submit", number, step), Future()))
        return _Later(partial(self._ask, partial(self._draws, number)))

    def grow(self, pool: Pool, units: int) -> bool:
        return self._ask(partial(self._all_do, "grow", pool, units))

    def shrink(self) -> None:
        self._ask(partial(self._all_do, "shrink"))

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's workers alone
            return
        self._failure = self._failure or UnstallError("This model is closed. Load it again.")
        self._kill()
        self._errands.put(None)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, rank: int) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(limits.SILENT_SECONDS)
        self._channels.append(Channel(ours))
        self._selector.register(ours, selectors.EVENT_READ, rank)
        loopback = "lo0" if sys.platform == "darwin" else "lo"  # the ranks are all here, so no port faces the network
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
        with theirs:
            # In a session of its own, so that Ctrl-C in a terminal reaches only the user's process.
            process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        self._processes.append(process)

    def _ask(self, errand: Callable[[], Any]) -> Any:
        answer: Future[Any] = Future()
        if self._failure is not None:
            raise self._failure
        self._errands.put((errand, answer))
        try:
            return answer.result()
        finally:
            for message in [message for message, said in list(self._warnings.items()) if not said]:
                self._warnings[message] = True
                warn(message)

    def _run_errands(self) -> None:
        for errand, answer in iter(self._errands.get, None):
            try:
                if self._failure is None:
                    answer.set_result(errand())
                    continue
            except Exception as error:
                self._failure = self._failure or (
                    error if isinstance(error, UnstallError) else UnstallError(repr(error))
                )
                self._kill()
            answer.set_exception(self._failure)
        self._selector.close()
        for channel in self._channels:
            channel.socket.close()

    def _load(self, config: RankConfig, store: str) -> Any:
        for rank in range(len(self._channels)):
            self._tell(rank, "load", config, rank, store)
        return self._await_answer(limits.LOAD_SECONDS)

    def _draws(self, number: int) -> list[Drawn]:
        self._tell(0, "draws", number)
        return self._await_answer(limits.STEP_SECONDS)

    def _all_do(self, *order: Any) -> Any:
        self._tell_all(*order)
        return self._await_answer(limits.STEP_SECONDS)

    def _tell_all(self, *message: Any) -> None:
        for rank in range(len(self._channels)):
            self._tell(rank, *message)

    def _tell(self, rank: int, *message: Any) -> None:
        try:
            self._channels[rank].send(*message)
        except OSError as error:
            raise self._lost(rank, isinstance(error, TimeoutError)) from None

    def _await_answer(self, seconds: float) -> Any:
        """Time is counted in pings, so that a machine that has slept does not blame its ranks."""
        unanswered, pings, due = [0] * len(self._channels), 0, time.monotonic() + _PING_SECONDS
        while True:
            for key, _ in self._selector.select(max(0, due - time.monotonic())):
                unanswered[key.data] = 0
                kind, *content = self._hear(key.data)
                if kind == "answer":
                    return content[0]
                if kind == "warning":
                    self._warnings.setdefault(content[0], False)
                elif kind == "error":
                    raise self._failed(key.data, *content)
            if time.monotonic() < due:
                continue
            if max(unanswered) * _PING_SECONDS >= limits.SILENT_SECONDS:
                raise self._lost(unanswered.index(max(unanswered)), frozen=True)
            if pings * _PING_SECONDS >= seconds:
                raise _ended(f"The ranks have not finished in {seconds:g} seconds")
            self._tell_all("ping")
            unanswered, pings, due = [each + 1 for each in unanswered], pings + 1, time.monotonic() + _PING_SECONDS

    def _hear(self, rank: int) -> tuple[Any, ...]:
        try:
            return self._channels[rank].receive()
        except OSError as error:
            raise self._lost(rank, isinstance(error, TimeoutError)) from None

    def _failed(self, rank: int, kind: type[UnstallError] | None, text: str) -> UnstallError:
        if kind is not None:
            return kind(f"Rank {rank}: {text} All ranks were stopped, so load the model again.")
        time.sleep(_GRACE_SECONDS)
        dead = [index for index, process in enumerate(self._processes) if process.poll() is not None]
        return self._lost(dead[0], frozen=False) if dead else _ended(f"Rank {rank} failed with {text}")

    def _lost(self, rank: int, frozen: bool) -> UnstallError:
        if frozen:
            return _ended(f"Rank {rank} has answered nothing for {limits.SILENT_SECONDS:g} seconds")
        status = self._processes[rank].wait(limits.SILENT_SECONDS)
        hint = ", which is how the system ends a process when memory runs out" if status == -9 else ""
        return _ended(f"Rank {rank} ended with " + (f"signal {-status}{hint}" if status < 0 else f"status {status}"))

    def _kill(self) -> None:
        """A worker holds nothing that needs saving."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def _ended(cause: str) -> UnstallError:
    return UnstallError(f"{cause}. All ranks were stopped, so load the model again.")
