"""Runs each job in a process of its own, as a CUDA fault spoils its process."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks.gpu.jobs import Job, Setting
from benchmarks.gpu.results import STOPPED, Results, write_row
from unstall.backends.gpus import find_driver
from unstall.core.errors import UnstallWarning

_JOB_BYTES = 4 * 2**30  # of the GPU, for one of several jobs
# With one of these notices, a figure would not be that of the code which is to be proved.
_SLOWER_PATHS = ("kernels cannot run", "could not be captured", "not foreseen at load", "cannot map memory")
# Jobs are forked from a process that has imported these. Others might start CUDA, which does not survive a fork.
_PRELOADED = ["torch"]
_PRELOADED_FOR_CPU = ["transformers.models.llama.modeling_llama", "benchmarks.gpu.trained", "benchmarks.gpu.llama"]


def most_at_once() -> int:
    """Nearly all of an untimed job's time goes on compiling, so each core gets one while the GPU has room."""
    driver = find_driver()
    room = driver.gpus[0].memory // _JOB_BYTES if driver and driver.gpus else 1
    return max(1, min(len(os.sched_getaffinity(0)), room))


class Runner:
    def __init__(self, setting: Setting, results: Results) -> None:
        self._setting, self._results = setting, results
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(_PRELOADED + (_PRELOADED_FOR_CPU if setting.on_cpu else []))
        if setting.on_cpu:
            os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads as it is imported
        if setting.toy:
            os.environ["OMP_NUM_THREADS"] = "1"
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the jobs are ended too

    def run(self, jobs: list[Job], side_by_side: bool, deadline: float) -> None:
        for job in jobs:
            self._results.forget(job)
        waiting, at_once = jobs[::-1], most_at_once() if side_by_side else 1
        running: dict[int, tuple[Any, ...]] = {}
        try:
            while (waiting or running) and (left := deadline - time.monotonic()) > 0:
                while waiting and len(running) < at_once:
                    started = self._start(waiting.pop())
                    running[started[0].sentinel] = started
                for sentinel in wait(list(running), left):
                    self._end(*running.pop(sentinel), in_time=True)
        finally:
            for started in running.values():
                self._end(*started, in_time=False)

    def _start(self, job: Job) -> tuple[Any, ...]:
        scratch = tempfile.TemporaryDirectory(dir=self._setting.work)
        files = self._results.rows_file(job), self._results.log_file(job), Path(scratch.name)
        process = self._processes.Process(target=_work, args=(job, self._setting, *files))
        process.start()
        return process, job, time.monotonic(), scratch

    def _end(self, process: Any, job: Job, since: float, scratch: Any, in_time: bool) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever it has started, too
        if not in_time:
            process.kill()
        process.join()
        scratch.cleanup()
        seconds = time.monotonic() - since
        outcome = self._results.end(job, process.exitcode if in_time else STOPPED, seconds)
        print(f"{seconds:5.0f} s  {job.name}: {outcome}", flush=True)


def _work(job: Job, setting: Setting, rows: Path, log: Path, scratch: Path) -> None:
    """Its files of many gigabytes go in the temporary folder, which is deleted however the job ends."""
    os.setpgid(0, 0)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    tempfile.tempdir = str(scratch)
    for variable in ("UNSTALL_FOLD_NORMS", "UNSTALL_INT8_PREFILL", *["TRITON_INTERPRET"] * (not job.needs_kernels)):
        os.environ.pop(variable, None)
    os.environ.update(job.variables, UNSTALL_CACHE=str(scratch / "packed"))
    show, slower = warnings.showwarning, []

    def note(message: Warning | str, category: type[Warning], *details: Any) -> None:
        show(message, category, *details)
        if issubclass(category, UnstallWarning):
            write_row(rows, {"table": "Notices", "Notice": str(message)})
            slower.extend(str(message) for sign in _SLOWER_PATHS if sign in str(message))

    warnings.showwarning = note
    module, _, function = job.function.partition(".")
    for row in getattr(importlib.import_module(f"{__package__}.{module}"), function)(setting, *job.arguments):
        write_row(rows, row)
    if slower:
        sys.exit(slower[0])
