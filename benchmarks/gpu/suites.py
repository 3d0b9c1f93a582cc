"""The tests that need a GPU. On the CPU they are only collected."""

import os
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import pytest

from benchmarks.gpu.jobs import Row, Setting
from benchmarks.gpu.running import most_at_once
from benchmarks.report import ROOT

# What pytest selects each by. Between them they have every test that is marked `gpu`.
_SUITES = {
    "kernels": ["-m", "gpu and not whole_gpu", "-k", "_kernels.py and not family_kernels.py"],
    "graphs, splits and ranks": ["-m", "gpu and not whole_gpu", "-k", "not _kernels.py"],
    "memory": ["-m", "whole_gpu"],
    "families and formats": ["-m", "gpu", "-k", "not wider"],
}


class _Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failed: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        if report.failed:
            self.failed.append(report.nodeid)
            print(f"\n{report.longreprtext}")  # now, as the stage may be stopped before pytest's own summary

    def pytest_collection_finish(self, session: Any) -> None:
        self.outcomes["collected"] = len(session.items)


def run(setting: Setting, suite: str) -> Iterator[Row]:
    os.chdir(ROOT)
    os.environ["UNSTALL_FULL_MATRIX"] = str(int(suite == "families and formats"))
    path = "tests/gpu/test_family_kernels.py" if suite == "families and formats" else "tests/gpu"
    options = [path, "--confcutdir=tests/gpu", "-p", "no:cacheprovider", "--tb=short", *_SUITES[suite]]
    if setting.on_cpu:
        options += ["--collect-only", "-qq"]
    elif suite != "memory" and find_spec("xdist"):
        options += ["-v", "-n", str(most_at_once())]
    status = pytest.main(options, [tally := _Tally()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}.")
    if setting.on_cpu:
        yield {"table": "Tests", "Collected, and not run": tally.outcomes["collected"]}
        return
    if not tally.outcomes["passed"] + tally.outcomes["failed"]:
        raise RuntimeError("Every test was skipped.")
    yield {"table": "Tests", **{name.title(): tally.outcomes[name] for name in ("passed", "skipped", "failed")}}
    yield from ({"table": "Tests that failed", "Test": name} for name in tally.failed)
