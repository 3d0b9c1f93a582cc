"""Kills `unstall batch` at random and checks what it leaves; weighs its memory; times it against `generate_batch`.

python -m benchmarks.batch kills                        # a tiny random model; the machine may be busy
python -m benchmarks.batch speed --model NAME           # the machine must be idle
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio, take_turns

KILLS = 5
OPTIONS = {"max_new_tokens": 4, "temperature": 0.8}
WORDS = (Path(__file__).parent / "cpu/texts/prose.txt").read_text(encoding="utf-8").split()
# The command, and then its peak memory. The figure that `wait` gives would include the parent's.
WEIGHED = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from unstall.cli import main
main()
"""


def chats(count: int, seed: str) -> list[list[dict[str, str]]]:
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(4, 12))) for _ in range(count))
    return [[{"role": "user", "content": f"{text}. Is that prose?"}] for text in texts]


def write_job(path: Path, prompts: list[list[dict[str, str]]]) -> Path:
    """The lines sample with no seed of their own, which is the hard case for a second run."""
    with path.open("w") as file:
        for row, chat in enumerate(prompts):
            body = {"messages": chat, "max_tokens": OPTIONS["max_new_tokens"], "temperature": OPTIONS["temperature"]}
            line = {"custom_id": f"request-{row}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


def answers(path: Path) -> list[tuple[str, object]]:
    results = map(json.loads, path.read_text().splitlines())
    return [(result["custom_id"], result["response"]["body"]["choices"]) for result in results]


def kills(arguments: argparse.Namespace, folder: Path) -> list[tuple]:
    def start(source: Path, output: Path) -> subprocess.Popen:
        flags = ["-i", source, "-o", output, "--device", "cpu", "-q", "int8", "-t", str(arguments.threads)]
        line = [sys.executable, "-c", WEIGHED, "batch", arguments.model, *flags]
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(source: Path, output: Path) -> float:
        """Returns its peak memory in MiB."""
        job = start(source, output)
        peak, told = job.communicate()
        if job.returncode:
            sys.exit(told)
        return int(peak) / 1024

    lines = arguments.lines
    prompts = chats(lines, "kills")
    source, unbroken, broken = write_job(folder / "in", prompts), folder / "unbroken", folder / "broken"
    finish(write_job(folder / "one", prompts[:1]), folder / "warm")  # so that no weighed run quantises
    small = finish(write_job(folder / "tenth", prompts[: lines // 10]), folder / "small")
    large = finish(source, unbroken)

    rng = random.Random(arguments.seed)
    killed = 0
    broken.touch()
    for size in sorted(rng.uniform(0, 0.9) * unbroken.stat().st_size for _ in range(KILLS)):
        job = start(source, broken)
        while job.poll() is None and broken.stat().st_size < size:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.05))  # so that the kill does not always follow a write
        job.kill()
        job.communicate()
        killed += job.returncode == -9
        written = broken.read_bytes().count(b"\n")
        print(f"Killed with {written:,} lines written.", file=sys.stderr)
    finish(source, broken)

    expected, got = dict(answers(unbroken)), answers(broken)
    times = Counter(custom_id for custom_id, _ in got)
    wrong_ids = sum(times.pop(f"request-{row}", 0) != 1 for row in range(lines)) + len(times)
    unlike = sum(choices != expected.get(custom_id) for custom_id, choices in got)
    memory = f"Peak memory for {lines:,} lines ({large:.0f} MiB) over that for {lines // 10:,}"
    return [
        target("Times killed", killed, KILLS, form="{}"),
        target(f"Of {lines:,} ids, those not there exactly once", wrong_ids, 0, at_most=True, form="{}"),
        target("Results unlike an unbroken run's", unlike, 0, at_most=True, form="{}"),
        target(memory, large / small, 1.1, at_most=True),
    ]


class Timed(NamedTuple):
    lines_a_second: float
    share_in_steps: float  # of its time. The machine's drift hardly moves this
    steps: int
    tokens: int


def speed(arguments: argparse.Namespace, folder: Path) -> list[tuple]:
    """One loaded model serves all. The job's time includes checking its input, and writing and syncing its output."""
    import unstall
    from unstall.batch.job import open_job
    from unstall.model import runtime_of

    steps: list[tuple[float, int]] = []

    def timed_step(step):
        start = time.perf_counter()
        handle = submit(step)
        steps.append((time.perf_counter() - start, len(step.tokens)))
        return handle

    def run(name: str, turn: int) -> Timed:
        prompts = chats(arguments.lines, str(turn))
        runtime_of(model).loop.restart()  # empties the prefix cache
        runtime_of(model).loop.speculation.release_memory()  # or each would draft from the last one's replies
        source = write_job(folder / "timed", prompts)
        steps.clear()
        start = time.perf_counter()
        if name == "unstall batch":
            with open_job(str(source), str(folder / f"timed-{turn}"), {}, retry_errors=False) as job:
                job.run(model, arguments.model, {}, progress=False)
            done = job.summary.written - job.summary.errors
        else:
            done = sum(1 for _ in getattr(model, name)(prompts, progress=False, **OPTIONS))
        seconds = time.perf_counter() - start
        assert done == len(prompts)
        in_steps, tokens = map(sum, zip(*steps, strict=True))
        return Timed(done / seconds, in_steps / seconds, len(steps), tokens)

    names = ("unstall batch", "generate_batch", "generate_each")
    with unstall.load(arguments.model, device="cpu", quantize="int8", threads=arguments.threads) as model:
        backend = runtime_of(model).backend
        # Enough to touch the cache's pages, which would otherwise slow whichever goes first.
        model.generate_batch(chats(min(arguments.lines, 200), "warm"), progress=False, **OPTIONS)
        submit, backend.submit = backend.submit, timed_step
        runs, _ = take_turns({name: partial(run, name) for name in names}, arguments.turns)

    def ratio(name: str, figure: str) -> Ratio | None:
        return Ratio.of(*([getattr(each, figure) for each in runs[one]] for one in (name, "generate_batch")))

    print({name: [round(one.lines_a_second, 1) for one in each] for name, each in runs.items()}, file=sys.stderr)
    rows = []
    for name in names[::2]:
        label = f"`{name}` over `generate_batch`"
        rows += [
            target(f"{label}: lines a second", ratio(name, "lines_a_second"), 0.95),
            target(f"{label}: share of the time in steps", ratio(name, "share_in_steps"), 0.95),
            *(target(f"{label}: {count}", ratio(name, count), 1.05, at_most=True) for count in ("steps", "tokens")),
        ]
    return rows


def main() -> None:
    stages = {"kills": kills, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--model", help="by default, a tiny random one")
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, help="for the moments of the kills")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.model is None:
            from tests.server.tiny import write_tiny_model

            arguments.model = str(write_tiny_model(Path(name) / "tiny"))
        rows = stages[arguments.stage](arguments, Path(name))
    print(table(TARGET_COLUMNS, rows))
    sys.exit(any(verdict != "met" for *_, verdict in rows))


if __name__ == "__main__":
    main()
