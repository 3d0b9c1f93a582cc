"""Whether decoding on this machine falls inside the range that `unstall plan` gives, and how long the command takes."""

import json
import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.cpu import lineup
from benchmarks.cpu.bench import Bench, list_failures
from benchmarks.cpu.prepare import MODELS
from benchmarks.cpu.stages.compare import NEW_TOKENS, decode
from benchmarks.report import TARGET_COLUMNS, table, target

WIDEST_RANGE, LIMIT_SECONDS = 1.6, 2


def run(bench: Bench, model: str) -> None:
    starters = {ours: partial(bench.start, model, ours) for ours in lineup.WIDTHS}
    with bench.running(starters) as (workers, failures):
        entrants: dict = {ours: partial(decode, bench.tokens(NEW_TOKENS[model]), one) for ours, one in workers.items()}
        figures = bench.in_turns(f"plan {model}", {**entrants, "plan": partial(_plan, model, bench.threads)}, failures)
    plans = figures.pop("plan")
    rows, checks = [], []
    for ours, speeds in figures.items():
        ranges = [ranges[ours.precision] for _, ranges in plans]
        low, high = (median(each[end] for each in ranges) for end in (0, 1))
        measured = 1000 / median(speeds)
        turns = sum(each[0] <= 1000 / speed <= each[1] for each, speed in zip(ranges, speeds, strict=True))
        rows.append((ours, f"{low:.1f} to {high:.1f}", f"{measured:.1f}", f"{turns} of {len(speeds)}"))
        checks.append(target(f"{ours}: over the range's low end", measured / low, 1))
        checks.append(target(f"{ours}: over the range's high end", measured / high, 1, at_most=True))
        checks.append(target(f"{ours}: the range's span", high / low, WIDEST_RANGE, at_most=True))
    seconds = median(seconds for seconds, _ in plans)
    checks.append(target("`unstall plan`, from a new process", seconds, LIMIT_SECONDS, at_most=True, form="{:.2f} s"))
    columns = ("Engine", "Planned ms", "Measured ms", "Turns inside their own range")
    bench.report.section(f"{model}: plan", table(columns, rows), table(TARGET_COLUMNS, checks), list_failures(failures))


def _plan(model: str, threads: int, _turn: int) -> tuple[float, dict[str, list[float]]]:
    command = [sys.executable, "-m", "unstall", "plan", MODELS[model], "--device", "cpu", "-t", str(threads), "--json"]
    start = time.perf_counter()
    answer = json.loads(subprocess.check_output(command))
    ranges = {each["precision"]: each["expected_ms_per_token"] for each in answer["precisions"]}
    return time.perf_counter() - start, ranges
