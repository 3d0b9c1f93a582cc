"""quantize="lossless" against 16 bits: the bytes, the logits, and the speed of decoding, prefill and loading."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import numpy as np

import unstall
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target
from benchmarks.turns import Ratio, fresh_ids, take_turns

WIDTHS = {"bfloat16": {"dtype": "bfloat16"}, "lossless": {"quantize": "lossless"}}
NEW_TOKENS = 9
MOST_BYTES, LEAST_DECODE, LEAST_PREFILL = 0.78, 1.25, 0.95


@dataclass
class Bench:
    arguments: argparse.Namespace
    report: Report

    def load(self, width: str) -> unstall.Model:
        settings = {"device": "cpu", "threads": self.arguments.threads, "draft": None, "prefix_cache": False}
        model = unstall.load(self.arguments.model, **settings, **WIDTHS[width])
        model.generate([0], max_new_tokens=1)  # pages the weights in
        return model

    @cached_property
    def models(self) -> dict[str, unstall.Model]:
        return {width: self.load(width) for width in WIDTHS}

    def compare(self, job: str, run: Callable[[str, int], float]) -> list:
        """A row of a table: the job, each width's median, and the ratio."""
        entrants = {width: partial(run, width) for width in WIDTHS}
        figures, _ = take_turns(entrants, self.arguments.turns, partial(self.report.record, job))
        medians = (f"{statistics.median(figures[width]):.2f}" for width in WIDTHS)
        return [job, *medians, Ratio.of(figures["lossless"], figures["bfloat16"])]

    def section(self, title: str, unit: str, rows: list[list], *checks: tuple) -> None:
        figures = table([unit, *WIDTHS, "Ratio"], rows)
        self.report.section(title, self.arguments.model, figures, table(TARGET_COLUMNS, checks) if checks else "")


def exact(bench: Bench) -> None:
    def bits(model: unstall.Model) -> np.ndarray:
        """Steps of many rows, of a few, and of one, which each have their own kernel."""
        ids = fresh_ids(32, "exact", 0)
        return np.concatenate([model.logits(ids[:count]) for count in (32, 5, 1)]).view(np.uint32)

    plain, ours = bench.models.values()
    differ, sizes = np.count_nonzero(bits(plain) != bits(ours)), [one.placement.weight_bytes for one in (plain, ours)]
    bench.section(
        "Exactness",
        "Size",
        [["MB", *(f"{size / 1e6:,.0f}" for size in sizes), f"{sizes[1] / sizes[0]:.1%}"]],
        target("Logits that differ", differ, 0, at_most=True, form="{:,}"),
        target("Bytes", sizes[1] / sizes[0], MOST_BYTES, at_most=True, form="{:.1%}"),
    )


def _decoding(bench: Bench, sequences: int) -> list:
    def run(width: str, turn: int) -> float:
        prompts = [[token] for token in fresh_ids(sequences, "decode", turn)]
        replies = bench.models[width].generate_batch(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True, temperature=0)
        return sum(reply.timings.decode_tokens_per_second for reply in replies)

    return bench.compare(f"Decode, {sequences} at once", run)


def decode(bench: Bench) -> None:
    row = _decoding(bench, 1)
    bench.section("Decode", "Tokens a second", [row], target("Decode", row[-1], LEAST_DECODE))


def batch(bench: Bench) -> None:
    bench.section("Batches", "Tokens a second", [_decoding(bench, sequences) for sequences in (4, 8, 12)])


def prefill(bench: Bench) -> None:
    def run(width: str, turn: int) -> float:
        ids = fresh_ids(bench.arguments.prompt, "prefill", turn)
        return bench.models[width].generate(ids, max_new_tokens=1).timings.prefill_tokens_per_second

    row = bench.compare(f"Prefill of {bench.arguments.prompt} tokens", run)
    bench.section("Prefill", "Tokens a second", [row], target("Prefill", row[-1], LEAST_PREFILL))


def load(bench: Bench) -> None:
    def run(width: str, turn: int) -> float:
        start = time.perf_counter()
        with bench.load(width):
            return time.perf_counter() - start

    for width in WIDTHS:
        run(width, 0)  # fills the weight cache
    rows = [bench.compare("Load from the weight cache", run)]
    with mock.patch.dict(os.environ, UNSTALL_CACHE_LIMIT="0"):
        rows.append(bench.compare("Load with no cache", run))
    bench.section("Loading", "Seconds to the first token", rows)


STAGES = {stage.__name__: stage for stage in (load, exact, decode, batch, prefill)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--output", type=Path, default=ROOT / "results/lossless")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}")
    bench = Bench(arguments, Report(arguments.output, arguments.threads, arguments.turns))
    for name in arguments.stages:
        STAGES[name](bench)


if __name__ == "__main__":
    main()
