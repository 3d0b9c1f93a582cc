"""What every stage is given: the options of the run, the report, and a way to start engines."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cpu.prepare import Peers
from benchmarks.cpu.worker import Worker
from benchmarks.report import Report
from benchmarks.turns import Figure, Name, Unavailable, fresh_ids, take_turns

TITLES = {
    "unstall": "unstall",
    "llama.cpp": "llama.cpp",
    "transformers": "transformers",
    "ctranslate2": "CTranslate2",
    "onnx": "ONNX Runtime GenAI",
    "openvino": "OpenVINO GenAI",
}


@dataclass(frozen=True)
class Contender:
    engine: str
    precision: str

    def __str__(self) -> str:
        title = "bitsandbytes" if self.precision in ("8-bit", "NF4") else TITLES[self.engine]
        return f"{title} {self.precision}"

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The choices that are faster for some jobs and slower for others."""
        return [{"flash": True}, {"flash": False}] if self.engine == "llama.cpp" else [{}]


INT4, Q4_0 = Contender("unstall", "int4"), Contender("llama.cpp", "Q4_0")


@dataclass
class Bench:
    peers: Peers
    report: Report
    threads: int
    turns: int
    engines: Sequence[str] = tuple(TITLES)
    everything: bool = False
    smoke: bool = False
    before: Path | None = None  # another checkout of unstall, built
    prompts: Sequence[str] = ()  # the kinds for the speculation stage; none stands for all

    def tokens(self, count: int) -> int:
        """A length, cut short if the run is only to show that everything works."""
        return max(count // 16, 3) if self.smoke else count

    def start(self, model: str, contender: Contender, checkout: Path | None = None, **options: Any) -> Worker:
        """A new process with the model loaded and its threads and kernels started. The caller closes it."""
        engine = contender.engine
        path = self.peers.weights(engine, model, contender.precision)
        python = sys.executable if engine == "unstall" else self.peers.python(engine)
        log = self.peers.folder / "logs" / f"run-{model}-{engine}-{contender.precision}.log"
        module = f"benchmarks.cpu.workers.run_{engine.removesuffix('.cpp')}"
        variables = self.peers.variables(engine)
        if checkout:
            log, variables = log.with_suffix(".before.log"), {"PYTHONPATH": str(checkout / "src")}
        worker = Worker(python, module, log, variables)
        worker.call("load", path=str(path), precision=contender.precision, threads=self.threads, **options)
        if checkout and checkout not in Path(worker.call("source")).parents:
            worker.close()
            raise Unavailable(f"this environment imports its own unstall ahead of {checkout}; uninstall it")
        worker.call("generate", ids=fresh_ids(8, "warm-up", 0), count=3)
        return worker

    @contextlib.contextmanager
    def running(
        self, starters: Mapping[Name, Callable[[], Worker]]
    ) -> Iterator[tuple[dict[Name, Worker], dict[Name, str]]]:
        """Yields the workers that started, and why the others did not."""
        workers, failures = {}, {}
        try:
            for name, start in starters.items():
                print(f"loading {name}", file=sys.stderr)
                try:
                    workers[name] = start()
                except Unavailable as error:
                    failures[name] = str(error)
            yield workers, failures
        finally:
            for worker in workers.values():
                worker.close()

    def in_turns(
        self,
        job: str,
        entrants: Mapping[Name, Callable[[int], Figure]],
        failures: dict[Name, str],
        settled: Callable[..., bool] | None = None,
    ) -> dict[Name, list[Figure]]:
        """Each entrant's figures, recorded as they come. Those that fail are added to `failures`."""
        print(f"measuring {job}", file=sys.stderr)
        figures, failed = take_turns(entrants, self.turns, partial(self.report.record, job), settled)
        for name, reason in failed.items():
            failures.setdefault(name, reason)
        return figures


def decode_speed(times: Sequence[float], count: int) -> float:
    """The first token comes from the prompt's step, so it is not counted."""
    first, last = times
    return (count - 1) / (last - first)


def list_failures(failures: Mapping[Any, str]) -> str:
    return "\n".join(f"- {name} did not run: {reason}" for name, reason in failures.items())
