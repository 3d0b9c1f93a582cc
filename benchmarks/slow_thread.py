"""Shares by speed against equal shares, where one thread of two is slowed as an efficiency core would be."""

import argparse
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.report import ROOT, Report, table
from benchmarks.turns import Ratio, fresh_ids, take_turns

SHIM = ROOT / "benchmarks/slow_thread.cpp"
SLOWDOWNS = (2, 4)
JOBS = {"Decode": (4, 32), "Prefill": (256, 1)}  # the prompt's tokens, and the new ones


def build(folder: Path) -> Path:
    """The extension, with slow_thread.cpp wrapped round the functions that it names."""
    shim = folder / "slow_thread.o"
    wraps = (f"-Wl,--wrap={name}" for name in re.findall(r'"(_Z\w+)"', SHIM.read_text()))
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DUNSTALL_SETS=best", "-DUNSTALL_PORTABLE=OFF"]
    options += ["-DUNSTALL_WERROR=ON", f"-DCMAKE_MODULE_LINKER_FLAGS={shim} {' '.join(wraps)}"]
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("_native*.so"):  # CMake does not know that it depends on the shim
        stale.unlink()
    for command in (
        ["c++", "-std=c++17", "-O2", "-fPIC", f"-I{ROOT / 'csrc'}", "-c", SHIM, "-o", shim],
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options],
        ["cmake", "--build", folder],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("_native*.so"))


def use_extension(path: Path) -> None:
    spec = importlib.util.spec_from_file_location("unstall._native", path)
    assert spec and spec.loader and spec.name not in sys.modules
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def rate(model: Any, job: str, equal: bool, turn: int) -> float:
    """Tokens a second, after a few steps in which to learn the speeds."""
    os.environ.pop("EQUAL_SHARES", None)
    os.environ.update({"EQUAL_SHARES": "1"} if equal else {})
    prompt, new = JOBS[job]
    model.generate(fresh_ids(1, "warm", turn), max_new_tokens=8, min_new_tokens=8)
    start = time.perf_counter()
    model.generate(fresh_ids(prompt, job, turn), max_new_tokens=new, min_new_tokens=new, temperature=0)
    return max(prompt, new) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=5, help="0 only builds and loads")
    parser.add_argument("--output", type=Path, default=ROOT / "results/slow-thread")
    arguments = parser.parse_args()
    use_extension(build(ROOT / "build/slow-thread"))
    import unstall

    load = partial(unstall.load, arguments.model, device="cpu", quantize="int4", draft=None, prefix_cache=False)
    models = {"alone": load(threads=1), "equal": load(threads=2), "by speed": load(threads=2)}
    if not arguments.turns:
        return
    report, rows = Report(arguments.output, 2, arguments.turns), []
    for slowdown in SLOWDOWNS:
        os.environ["SLOWDOWN"] = str(slowdown)
        for job in JOBS:
            entrants = {name: partial(rate, model, job, name == "equal") for name, model in models.items()}
            figures, _ = take_turns(entrants, arguments.turns, partial(report.record, f"{job} {slowdown}"))
            medians = (f"{statistics.median(rates):,.0f}" for rates in figures.values())
            rows.append([job, f"{slowdown} times", *medians, Ratio.of(figures["by speed"], figures["equal"])])
    columns = ["Tokens a second", "Slowed", "Fast thread alone", "Equal shares", "By speed", "Ratio"]
    report.section("One slow thread of two", table(columns, rows))


if __name__ == "__main__":
    main()
