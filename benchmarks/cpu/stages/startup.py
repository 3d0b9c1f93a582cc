"""From a new process to the first token, and the memory that loading and generating take."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.cpu.bench import INT4, Q4_0, Bench, list_failures
from benchmarks.cpu.prepare import checkpoint, last_line
from benchmarks.cpu.worker import peak_memory
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio, Unavailable, fresh_ids

PROMPT = "Once upon a time"
LLAMA_CPP_PYTHON = """
import sys
from llama_cpp import Llama
path, threads, prompt = sys.argv[1:]
model = Llama(path, n_threads=int(threads), n_threads_batch=int(threads), verbose=False)
for chunk in model(prompt, max_tokens=64, temperature=0, stream=True):
    print(chunk["choices"][0]["text"], end="", flush=True)
"""
MEMORY_LIMIT_GIB = 1.6


def first_output(command: Sequence[object], variables: Mapping[str, str], log: Path) -> tuple[float, int]:
    """The seconds until a new process writes to standard output, and its peak memory by then."""
    with log.open("w") as errors:
        start = time.perf_counter()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(list(map(str, command)), env={**os.environ, **variables}, **pipes) as process:
            wrote = process.stdout.read(1)
            seconds, peak = time.perf_counter() - start, peak_memory(process.pid)
            process.kill()
    if not wrote or not peak:
        raise Unavailable(f"ended early: {last_line(log)} (see logs/{log.name})")
    return seconds, peak


def run(bench: Bench, model: str) -> None:
    peers, log = bench.peers, bench.peers.folder / "logs" / "startup.log"

    def ours(_turn: int, **variables: str) -> tuple[float, int]:
        options = ["--quantize", "int4", "--device", "cpu", "-t", bench.threads, "-n", 64, "--temp", 0, "-p", PROMPT]
        return first_output([sys.executable, "-m", "unstall", "run", checkpoint(model), *options], variables, log)

    def theirs(_turn: int) -> tuple[float, int]:
        arguments = [peers.weights("llama.cpp", model, "Q4_0"), bench.threads, PROMPT]
        return first_output(
            [peers.python("llama.cpp"), "-c", LLAMA_CPP_PYTHON, *arguments], peers.variables("llama.cpp"), log
        )

    names = {INT4: "unstall run, int4", Q4_0: "llama-cpp-python, Q4_0"}
    failures, entrants, cold = {}, {}, None
    with tempfile.TemporaryDirectory(dir=peers.folder) as cache:
        starts = {INT4: lambda turn: ours(turn, UNSTALL_CACHE=cache), Q4_0: theirs}
        for contender in (c for c in starts if c.engine in bench.engines):
            try:
                first = starts[contender](0)  # fills our empty cache, and the system's file cache for both
            except Unavailable as error:
                failures[names[contender]] = str(error)
            else:
                entrants[names[contender]] = starts[contender]
                cold = first if contender == INT4 else cold
        if cold:
            os.sync()  # or the new cache would be written to disk during the turns
        figures = bench.in_turns(f"start-up {model}", entrants, failures)

    seconds, peaks = ({name: [turn[n] for turn in turns] for name, turns in figures.items()} for n in (0, 1))
    rows = [(name, f"{median(seconds[name]):.2f}", f"{median(peaks[name]) / 2**20:,.0f}") for name in figures]
    if cold:
        rows.append((f"{names[INT4]}, empty cache (once)", f"{cold[0]:.2f}", f"{cold[1] / 2**20:,.0f}"))
    checks = [
        target(f"{what}: ours over theirs", Ratio.of(side.get(names[INT4]), side.get(names[Q4_0])), 1, at_most=True)
        for what, side in (("time to the first token", seconds), ("peak memory", peaks))
    ]
    checks += [
        target("first token, empty cache", cold and cold[0], 60, at_most=True, form="{:.1f} s"),
        _memory_target("peak memory, empty cache", cold and cold[1]),
    ]
    bench.report.section(
        f"{model}: start-up",
        table(("Command", "Seconds to the first token", "Peak MiB"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def memory(bench: Bench, model: str) -> None:
    count, peak, failures = bench.tokens(128), None, {}
    try:
        with bench.start(model, INT4) as worker:
            worker.call("generate", ids=fresh_ids(4, "memory", 0), count=count)
            peak = worker.peak_memory()
    except Unavailable as error:
        failures[INT4] = str(error)
    row = _memory_target(f"peak memory of {INT4}, loading and generating {count} tokens", peak)
    bench.report.section(f"{model}: memory", table(TARGET_COLUMNS, [row]), list_failures(failures))


def _memory_target(check: str, peak: int | None) -> tuple:
    return target(check, peak and peak / 2**30, MEMORY_LIMIT_GIB, at_most=True, form="{:.2f} GiB")
