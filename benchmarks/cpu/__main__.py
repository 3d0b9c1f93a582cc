"""Compares unstall with other CPU engines. benchmarks/README.md gives the method."""

import argparse
import contextlib
import os
import sys
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks.cpu import lineup
from benchmarks.cpu.bench import TITLES, Bench
from benchmarks.cpu.prepare import MODELS, TRAINED, Peers
from benchmarks.cpu.stages import (
    against_llama,
    compare,
    doctor,
    drop_in,
    encodings,
    hand_loop,
    plan,
    prefill,
    published,
    same_file,
    serving,
    sparse,
    speculation,
    startup,
)
from benchmarks.report import ROOT, Report
from benchmarks.turns import Unavailable

# Besides those of `compare`: each stage's function of (bench, model), and the models that it is for.
STAGES = {
    **{f"prefill-{length}": (partial(prefill.run, length), MODELS) for length in prefill.OVER_LLAMA},
    "depth": (against_llama.depth, MODELS),
    "batch": (against_llama.batch, MODELS),
    "gguf": (same_file.run, MODELS),
    "mixture": (published.mixture, ["Granite"]),
    **{kind: (partial(same_file.narrow, kind), ["Granite"]) for kind in same_file.NARROW_TYPES},
    "memory": (startup.memory, ["1.7B"]),
    "speculation": (speculation.run, ["135M", "1.7B"]),
    "startup": (startup.run, ["1.7B"]),
    "drop-in": (drop_in.run, ["135M"]),
    "hand-loop": (hand_loop.run, ["135M"]),
    "doctor": (doctor.run, ["135M"]),
    "plan": (plan.run, MODELS),
    "sharing": (serving.sharing, ["135M"]),
    "http": (serving.http, ["135M"]),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def built_checkout(text: str) -> Path:
    folder = Path(text).resolve()
    if not any(folder.glob("src/unstall/_native*.so")):
        raise argparse.ArgumentTypeError(f"{folder} has no compiled core in src/unstall; build it there first")
    return folder


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    stages = [*compare.STAGES, *STAGES, *sparse.SHAPES, *encodings.SHAPES, *published.SHAPES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(stages)} (default: all), or prepare")
    add("--models", nargs="+", choices=TRAINED, default=list(TRAINED))
    add("--engines", nargs="+", choices=TITLES, default=list(TITLES))
    add("--turns", type=positive, default=5)
    add("--threads", type=positive, default=2)
    add("--everything", action="store_true", help="give every engine every turn, however slow")
    add("--smoke", action="store_true", help="very short lengths, only to show that everything runs")
    add("--before", type=built_checkout, help="another checkout of unstall, for some stages to beat")
    add("--prompts", nargs="+", choices=speculation.TARGETS, default=[], help="only these, in the speculation stage")
    default = os.environ.get("UNSTALL_PEERS") or platformdirs.user_cache_path("unstall-peers")
    add("--peers", type=Path, default=default, help="folder for the peers and their models (also UNSTALL_PEERS)")
    add("--output", type=Path, help="folder for the results (default: results/cpu, or results/smoke)")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - {*stages, "prepare"}:
        parser.error(f"no stage is called {', '.join(sorted(unknown))}; choose from {', '.join(stages)}, prepare")
    options.stages = options.stages or stages
    return options


def prepare(bench: Bench, model: str) -> None:
    """Does ahead of time what the stages would do on demand, so that a measuring run has only to measure."""
    if "llama.cpp" in bench.engines:
        with contextlib.suppress(Unavailable):  # the stage that needs it gives the reason
            bench.peers.llama_build("llama-server")
    for contender in lineup.everyone(model):
        if contender.engine in bench.engines and (bench.everything or contender not in lineup.COSTLY[model]):
            try:
                bench.start(model, contender).close()
            except Unavailable as error:
                print(f"{contender}: {error}", file=sys.stderr)


def main() -> None:
    options = parse()
    output = options.output or ROOT / "results" / ("smoke" if options.smoke else "cpu")
    report = Report(output, options.threads, options.turns)
    peers = Peers(options.peers)
    bench = Bench(
        peers,
        report,
        options.threads,
        options.turns,
        options.engines,
        options.everything,
        options.smoke,
        options.before,
        options.prompts,
    )
    for model in options.models:
        if "prepare" in options.stages:
            prepare(bench, model)
        compared = compare.STAGES if model in MODELS else ["quality"]
        compare.run(bench, model, [stage for stage in compared if stage in options.stages])
        for name, (run, models) in STAGES.items():
            if name in options.stages and model in models:
                run(bench, model)
    for stage in (sparse, encodings, published):  # these make their own models
        for name in stage.SHAPES:
            if name in options.stages:
                stage.run(bench, name)
    print(f"results are in {output}", file=sys.stderr)


if __name__ == "__main__":
    main()
