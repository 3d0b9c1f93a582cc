"""How long a diagnosis takes, and whether every turn has the same findings."""

import json
import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.cpu.bench import Bench, list_failures
from benchmarks.cpu.prepare import checkpoint
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Unavailable

LIMIT_SECONDS = 20
# Each prints a report's dict. In a script only `diagnose` is timed, as its user has the model loaded already.
SCRIPT = """
import json, sys, time, unstall
path, threads = sys.argv[1], int(sys.argv[2])
{load}
start = time.perf_counter()
report = unstall.diagnose(model).to_dict()
print(json.dumps(report | dict(seconds=time.perf_counter() - start)))
"""
OURS = "model = unstall.load(path, device='cpu', threads=threads)"
THEIRS = """import torch, transformers
torch.set_num_threads(threads)
model = transformers.AutoModelForCausalLM.from_pretrained(path)"""


def run(bench: Bench, model: str) -> None:
    path, threads = str(checkpoint(model)), str(bench.threads)
    command = ["-m", "unstall", "doctor", path, "--device", "cpu", "-t", threads, "--json"]
    ways = {
        "`diagnose`, an unstall model": ("unstall", ["-c", SCRIPT.format(load=OURS), path, threads]),
        "`diagnose`, a transformers model": ("transformers", ["-c", SCRIPT.format(load=THEIRS), path, threads]),
        "`unstall doctor MODEL`": ("unstall", command),
        "`unstall doctor MODEL --transformers`": ("transformers", [*command, "--transformers"]),
    }
    failures: dict[str, str] = {}
    entrants = {name: partial(_diagnose, way) for name, (engine, way) in ways.items() if engine in bench.engines}
    figures = bench.in_turns(f"doctor {model}", entrants, failures)
    rows = [(name, "; or ".join(dict.fromkeys(found for _, found in turns))) for name, turns in figures.items()]
    checks = [
        target(name, median(seconds for seconds, _ in turns), LIMIT_SECONDS, at_most=True, form="{:.1f} s")
        for name, turns in figures.items()
    ]
    bench.report.section(
        f"{model}: diagnosis",
        table(("Call", "Findings, over all turns"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def _diagnose(arguments: list[str], _turn: int) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise Unavailable("".join(done.stderr.splitlines()[-1:]))
    report = json.loads(done.stdout)
    return report.get("seconds", seconds), ", ".join(sorted(found["id"] for found in report["findings"])) or "none"
