"""An engine in a process of its own, loaded once and asleep between its turns."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import psutil

from benchmarks.cpu.prepare import last_line
from benchmarks.report import ROOT
from benchmarks.turns import Unavailable


def peak_memory(pid: int) -> int:
    """The most bytes that a process has had resident, mapped files included; 0 once it has ended."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


class Worker:
    """`worker.call("generate", ids=..., count=...)` runs that method of the module's `Engine`."""

    patience = 10.0  # seconds for which its threads may go on running after a call

    def __init__(self, python: Path | str, module: str, log: Path, variables: Mapping[str, str] | None = None) -> None:
        self._log = log
        self._failure: Unavailable | None = None
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.cpu.workers", module],
                cwd=ROOT,
                env={**os.environ, **(variables or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, method: str, **arguments: Any) -> Any:
        if self._failure:
            raise self._failure
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            status = self._process.wait()
            self._fail(f"stopped with status {status}: {last_line(self._log)} (see logs/{self._log.name})")
        self._wait_until_asleep()
        return json.loads(reply)

    def peak_memory(self) -> int:
        return peak_memory(self._process.pid)

    def close(self) -> None:
        if not self._process.stdout.closed:
            self._process.kill()
            self._process.communicate()

    def _wait_until_asleep(self) -> None:
        """Thread pools spin for a while after their work. That must not take a core from the next engine."""
        process, deadline = psutil.Process(self._process.pid), time.monotonic() + self.patience
        while time.monotonic() < deadline:
            before = sum(process.cpu_times()[:2])
            time.sleep(0.02)
            # A thread that is waiting for a core uses no time either, so look at the threads' states too.
            states = (psutil.Process(thread.id).status() for thread in process.threads())
            with contextlib.suppress(psutil.NoSuchProcess):
                if sum(process.cpu_times()[:2]) == before and psutil.STATUS_RUNNING not in states:
                    return
        self._fail("kept a core busy while idle, which would slow the other engines")

    def _fail(self, reason: str) -> NoReturn:
        self.close()
        self._failure = Unavailable(reason)
        raise self._failure
