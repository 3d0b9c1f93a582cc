"""The 8-bit KV cache against the 16-bit one: its bytes, the divergence it adds, and its speed in a long context."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import unstall
from benchmarks.cpu.quality import TOKENS, mean_divergence, texts
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target
from benchmarks.turns import Ratio, fresh_ids, take_turns
from unstall.ir.sampling import Sampling
from unstall.ir.step import Draw, Step
from unstall.model import runtime_of

CACHES = ("auto", "int8")
DEPTH, CHUNK, NEW_TOKENS = 4096, 128, 16
MOST_BYTES, MOST_DIVERGENCE, LEAST_DECODE = 0.55, 0.003, 1.25

Load = Callable[..., unstall.Model]


def quality(load: Load, report: Report, turns: int) -> None:
    """From the checkpoint's own weights with the 16-bit cache."""
    reference: dict[str, np.ndarray] = {}
    rows, checks = [], []
    for quantize in (None, "int4"):
        found, sizes = [], []
        for cache in CACHES:
            with load(quantize=quantize, kv_cache=cache) as model:
                logits = {name: model.logits(model.tokenize(text)[:TOKENS]) for name, text in texts().items()}
                sizes.append(model.placement.cache_bytes)
            reference = reference or logits
            found.append([mean_divergence(reference[name], logits[name]) for name in logits])
            rows.append(
                [quantize or "16-bit", "16-bit" if cache == "auto" else cache, *map("{:.5f}".format, found[-1])]
            )
        added = max(ours - theirs for theirs, ours in zip(*found, strict=True))
        checks.append(target(f"Added KL, {rows[-1][0]} weights", added, MOST_DIVERGENCE, at_most=True, form="{:.5f}"))
    checks.append(target("Bytes", sizes[1] / sizes[0], MOST_BYTES, at_most=True, form="{:.1%}"))
    report.section("Quality", table(["Weights", "KV cache", "Prose", "Code"], rows), table(TARGET_COLUMNS, checks))


def speed(load: Load, report: Report, turns: int) -> None:
    """Through `generate`. Each model reads the prompt once, and then finds it in the prefix cache."""
    prompt = fresh_ids(DEPTH, "depth", 0)

    def prefill(model: unstall.Model, turn: int) -> float:
        return model.generate(prompt, max_new_tokens=1).timings.prefill_tokens_per_second

    def decode(model: unstall.Model, turn: int) -> float:
        ids = [*prompt, *fresh_ids(1, "last", turn)]
        return model.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True).timings.decode_tokens_per_second

    _compare(load, report, "Speed", {"Prefill": (prefill, 1), "Decode": (decode, turns)})


def steps(load: Load, report: Report, turns: int) -> None:
    """The same in seconds, on the back end alone. Copies of one page of real keys and values fill the cache."""

    def fill(model: unstall.Model) -> None:
        limits = runtime_of(model).backend.limits
        _step_seconds(model, 0, limits.page_size)
        _step_seconds(model, DEPTH, 1, [(0, page) for page in range(1, limits.pages)])

    def prefill(model: unstall.Model, turn: int) -> float:
        return CHUNK / _step_seconds(model, (DEPTH - CHUNK) // 2, CHUNK)  # a whole prompt's average chunk

    def decode(model: unstall.Model, turn: int) -> float:
        return 1 / statistics.median(_step_seconds(model, DEPTH + new, 1) for new in range(NEW_TOKENS // 2))

    _compare(load, report, "Steps", {"Prefill": (prefill, min(turns, 3)), "Decode": (decode, turns)}, fill)


def _step_seconds(model: unstall.Model, first: int, count: int, copies: Sequence[tuple[int, int]] = ()) -> float:
    backend = runtime_of(model).backend
    arrays = (fresh_ids(count, "step", first), range(first, first + count), (0, count), [range(backend.limits.pages)])
    step = Step(*(np.array(values, np.int32) for values in arrays), (Draw(count - 1, 0, Sampling()),), tuple(copies))
    start = time.perf_counter()
    backend.submit(step).result()
    return time.perf_counter() - start


def _compare(load: Load, report: Report, title: str, jobs: dict, prepare: Callable | None = None) -> None:
    rows, ratios = [], {}
    with ExitStack() as stack:
        models = {cache: stack.enter_context(load(quantize="int4", kv_cache=cache)) for cache in CACHES}
        for model in models.values():
            model.generate([0], max_new_tokens=2)  # pages the weights in
            if prepare:
                prepare(model)
        for job, (run, turns) in jobs.items():
            entrants = {cache: partial(run, model) for cache, model in models.items()}
            figures, _ = take_turns(entrants, turns, partial(report.record, f"{title} {job}"))
            ratios[job] = Ratio.of(figures["int8"], figures["auto"])
            rows.append([job, *(f"{statistics.median(figures[cache]):.1f}" for cache in CACHES), ratios[job]])
    report.section(
        title,
        table(["Tokens a second", "16-bit cache", "`int8` cache", "Ratio"], rows),
        table(TARGET_COLUMNS, [target(f"Decode after {DEPTH:,} tokens", ratios["Decode"], LEAST_DECODE)]),
    )


STAGES = {"quality": quality, "speed": speed, "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--output", type=Path, default=ROOT / "results/kv-cache")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}")
    report = Report(arguments.output, arguments.threads, arguments.turns)
    load = partial(
        unstall.load, arguments.model, device="cpu", threads=arguments.threads, cache_tokens=DEPTH + CHUNK, draft=None
    )
    for name in arguments.stages:
        STAGES[name](load, report, arguments.turns)


if __name__ == "__main__":
    main()
