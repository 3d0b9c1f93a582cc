"""Proves a GPU, with no network. benchmarks/README.md describes the stages."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks.gpu.jobs import Setting
from benchmarks.gpu.kit import unpack_wheels
from benchmarks.report import ROOT

STAGE_MINUTES = 9


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    out = (options.out or ROOT / "results" / ("gpu-toy" if options.toy else "gpu")).resolve()
    llama, peers = (folder and folder.resolve() for folder in (options.llama, options.peers))
    setting = Setting(out, options.toy, options.cpu or options.toy, llama, peers, options.mebibytes)
    _use_the_checkout(unpack_wheels(setting))

    # These need the paths above.
    from benchmarks.gpu.results import Results
    from benchmarks.gpu.running import Runner
    from benchmarks.gpu.stages import stages_for

    stages = stages_for(setting)
    if unknown := set(options.stages) - set(stages):
        parser.error(f"no stage is called {min(unknown)}. Choose from {', '.join(stages)}.")
    names = options.stages or [name for name in stages if name != "prepare" or options.toy]
    results = Results(setting, stages)
    chosen = {name: [job for job in stages[name].jobs if options.only in job.name] for name in names}
    if not any(chosen.values()):
        parser.error(f"no job of those stages has {options.only!r} in its name.")

    runner, end = Runner(setting, results), time.monotonic() + 60 * options.minutes
    for name, jobs in chosen.items():
        left = [job for job in jobs if not (options.resume and results.has_ended(job))]
        if left and time.monotonic() < end:
            print(f"== {name}", flush=True)
            runner.run(left, stages[name].side_by_side, min(end, time.monotonic() + 60 * STAGE_MINUTES))

    jobs = [job for jobs in chosen.values() for job in jobs]
    print(f"\n{results.summary()}\n\nThe report is {out / 'report.md'}.")
    if unfinished := sum(not results.has_ended(job) for job in jobs):
        print(f"Time ran out with {unfinished} jobs left. To go on, run the command again with --resume.")
    return int(not all(map(results.has_passed, jobs)))


def _parser() -> argparse.ArgumentParser:
    about = "Test and time unstall on the first GPU. CUDA_VISIBLE_DEVICES chooses another."
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=about)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="see benchmarks/README.md. By default all but prepare")
    add("--only", default="", metavar="TEXT", help="only the jobs with this in their names")
    add("--minutes", type=float, default=float("inf"), help="stop after this long in all")
    add("--resume", action="store_true", help="leave out the jobs that have ended, whether or not they passed")
    add("--out", type=Path, help="for the results, the kit and the builds. By default results/gpu")
    add("--llama", type=Path, help="a folder that has llama-bench and llama-batched-bench, so that none is built")
    add("--peers", type=Path, default=os.environ.get("UNSTALL_PEERS"), help="for prepare: as in benchmarks.cpu")
    add("--mebibytes", type=float, help="for prepare: round the trained weights until the kit is no larger")
    add("--cpu", action="store_true", help="put the CPU in the GPU's place")
    add("--toy", action="store_true", help="the same, with tiny models and a stand-in for llama.cpp")
    return parser


def _use_the_checkout(wheels: Path) -> None:
    """Here and in every process that is started, so that nothing has to be installed."""
    paths = [str(ROOT / "src"), str(ROOT), str(wheels)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


if __name__ == "__main__":
    sys.exit(main())
