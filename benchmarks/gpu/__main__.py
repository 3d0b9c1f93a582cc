"""Runs each stage in a process of its own, as a CUDA fault spoils its process, and rewrites the report after each."""

import argparse
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.results import render
from benchmarks.report import ROOT

STAGES = ("tests", "Llama-7B", "compiled", "StarCoder-15B", "Falcon-7B", "Replit-3B", "Llama-1B")
STAGE_SECONDS = 480
_DESCRIPTION = "Test and time unstall on the first GPU. CUDA_VISIBLE_DEVICES chooses another."


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=_DESCRIPTION)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu", help="where the results go")
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, to try the command itself")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is called {min(unknown)}. Choose from {', '.join(STAGES)}.")
    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    failed = False
    for stage in options.stages or STAGES:
        print(f"== {stage}", flush=True)
        (folder / f"{stage}.jsonl").write_text("")
        failure = _run(_command(stage, folder, options.toy), folder / f"{stage}.log")
        print(failure or "passed", flush=True)
        failed |= failure is not None
        with (folder / f"{stage}.jsonl").open("a") as file:
            print(json.dumps({"stage": stage, "outcome": failure or "passed"}), file=file)
        files = [file for name in STAGES if (file := folder / f"{name}.jsonl").exists()]
        report = render([json.loads(line) for file in files for line in file.read_text().splitlines()])
        (folder / "report.md").write_text(report, encoding="utf-8")
    print(report)
    return int(failed)


def _command(stage: str, folder: Path, toy: bool) -> list[str]:
    if stage != "tests":
        return ["benchmarks.gpu.stages", stage, str(folder / f"{stage}.jsonl"), "toy" if toy else "real"]
    workers = ["-n", str(_workers())] if find_spec("xdist") else []
    return ["pytest", "tests/gpu", "--confcutdir=tests/gpu", "-m", "gpu", "-v", "--tb=short", *workers]


def _workers() -> int:
    """Nearly all of the tests' time goes on compiling, so they use every core that has 4 GiB of the GPU to itself."""
    import torch

    memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    return max(1, min(os.cpu_count() or 1, memory // 2**32))


def _run(module_and_arguments: list[str], log: Path) -> str | None:
    """Why it failed, if it did. The checkout's own source is used, so nothing has to be installed or compiled."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    command, environment = (
        [sys.executable, "-m", *module_and_arguments],
        {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
    )
    try:
        with log.open("w") as file:
            output = {"stdout": file, "stderr": subprocess.STDOUT}
            status = subprocess.run(command, cwd=ROOT, env=environment, timeout=STAGE_SECONDS, **output).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {STAGE_SECONDS} s; see {log.name}"
    return f"failed with status {status}; see {log.name}" if status else None


if __name__ == "__main__":
    sys.exit(main())
