"""Prefill, decode, memory and quality of single sequences.

The stages `precisions`, `llama`, `peers` and `quality` differ only in who takes part and what is checked, so those
that are asked for share one set of loaded engines and one set of turns.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median

from benchmarks.cpu import chart, lineup
from benchmarks.cpu.bench import TITLES, Bench, Contender, decode_speed
from benchmarks.cpu.prepare import TRAINED, checkpoint
from benchmarks.cpu.quality import Quality
from benchmarks.cpu.worker import Worker
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, Unavailable, fresh_ids

STAGES = ("precisions", "llama", "peers", "quality")
PROMPT_TOKENS = 512
NEW_TOKENS = {"135M": 64, "1.7B": 16}
COLUMNS = (
    "Engine",
    "Prefill",
    "Decode",
    "Share of bandwidth",
    "Bytes a weight",
    "KL prose",
    "KL code",
    "Peak MiB",
    "Notes",
)


@dataclass
class Result:
    prefill: list[float] | None = None  # tokens a second, for each turn
    decode: list[float] | None = None
    share: list[float] | None = None
    weight_bytes: int | None = None
    unread_bytes: int = 0
    peak_bytes: int | None = None
    divergence: dict[str, float] | None = None
    version: str | None = None
    notes: list[str] = field(default_factory=list)


def run(bench: Bench, model: str, stages: Sequence[str]) -> None:
    pairs = [pair for stage in stages for pair in lineup.pairs(stage, model)]
    wanted = {contender for pair in pairs for contender in (pair.ours, pair.theirs)}
    if stages == ["quality"]:
        wanted = set(lineup.everyone(model))
    results = {c: Result() for c in lineup.EVERYONE if c in wanted and c.engine in bench.engines}
    if not results:
        return
    left_out = set() if bench.everything else lineup.COSTLY[model] & set(results)
    for contender in left_out:
        results[contender].notes.append("too slow or large for the default run; add --everything")

    quality = Quality(bench, model)
    playing = [c for c in results if c not in left_out]
    bandwidth = None
    with bench.running({c: partial(bench.start, model, c) for c in playing}) as (workers, failures):
        for contender, worker in workers.items():
            about = worker.call("about")
            results[contender].version, results[contender].weight_bytes = about["version"], about["weight_bytes"]
            results[contender].unread_bytes = about.get("unread_bytes", 0)
        if stages != ["quality"]:
            timed = {contender: worker for contender, worker in workers.items() if contender not in lineup.UNTIMED}
            bandwidth = measure_speed(bench, model, pairs, timed, results, failures)
        for contender, result in results.items():
            result.divergence = quality.known(contender)
            if "quality" in stages and contender in workers and contender not in failures:
                print(f"measuring the quality of {contender}", file=sys.stderr)
                try:
                    result.divergence = quality.measure(contender, workers[contender])
                except Unavailable as error:
                    result.notes.append(f"no quality figure: {error}")
    for contender, reason in failures.items():
        results[contender].notes.append(f"did not run: {reason}")
    write_section(bench, model, stages, results, check(model, stages, pairs, results), bandwidth)


def prefill(tokens: int, worker: Worker, turn: int, **setting: object) -> float:
    first, _ = worker.call("generate", ids=fresh_ids(tokens, "prefill", turn), count=1, **setting)
    return tokens / first


def decode(tokens: int, worker: Worker, turn: int, **setting: object) -> float:
    times = worker.call("generate", ids=fresh_ids(4, "decode", turn), count=tokens + 1, **setting)
    return decode_speed(times, tokens + 1)


def measure_speed(
    bench: Bench,
    model: str,
    pairs: list[lineup.Pair],
    workers: dict[Contender, Worker],
    results: dict[Contender, Result],
    failures: dict,
) -> float | None:
    """Fills in the speeds and peak memory, and returns the median bandwidth in bytes a second."""
    prompt_tokens, new_tokens = bench.tokens(PROMPT_TOKENS), bench.tokens(NEW_TOKENS[model])

    for job, tokens in ((prefill, prompt_tokens), (decode, new_tokens)):
        entrants: dict = {c: BestSetting(partial(job, tokens, worker), c.settings) for c, worker in workers.items()}
        if job is prefill and not bench.everything:
            for contender in lineup.COSTLY_PREFILL[model] & set(entrants):
                del entrants[contender]
                results[contender].notes.append("prefill: too slow for the default run; add --everything")
        if job is decode and any(c.engine == "unstall" for c in workers):
            entrants["bandwidth"] = lambda _turn: read_bandwidth(bench.threads)
        settled = None if bench.everything else partial(lineup.far_behind, pairs, job.__name__, tokens)
        figures = bench.in_turns(f"{job.__name__} {model}", entrants, failures, settled)
        bandwidth = figures.pop("bandwidth", None)
        for contender, speeds in figures.items():
            setattr(results[contender], job.__name__, speeds)
            if len(speeds) < bench.turns:
                results[contender].notes.append(f"{job.__name__}: one turn, as it is slow and far behind")
            if flash := [on for key, on in entrants[contender].winner.items() if key == "flash"]:
                results[contender].notes.append(f"{job.__name__}: flash attention {'on' if flash[0] else 'off'}")
    failures.pop("bandwidth", None)
    for contender in figures:
        result = results[contender]
        result.peak_bytes = workers[contender].peak_memory()
        if bandwidth:
            result.share = [
                speed * (result.weight_bytes - result.unread_bytes) / limit
                for speed, limit in zip(result.decode, bandwidth, strict=False)
            ]
    return median(bandwidth) if bandwidth else None


def read_bandwidth(threads: int) -> float:
    from unstall.backends.native import measure_bandwidth

    return measure_bandwidth(threads)


def check(model: str, stages: Sequence[str], pairs: list[lineup.Pair], results: dict[Contender, Result]) -> list[tuple]:
    rows = []
    for pair in pairs:
        if pair.ours not in results or pair.theirs not in results:
            continue
        ours, theirs, names = results[pair.ours], results[pair.theirs], f"{pair.ours} over {pair.theirs}"
        for job in ("prefill", "decode"):
            if limit := getattr(pair, job):
                rows.append(target(f"{job}: {names}", Ratio.of(getattr(ours, job), getattr(theirs, job)), limit))
        if pair.divergence:
            both = ours.divergence and theirs.divergence
            ratio = fmean(ours.divergence.values()) / fmean(theirs.divergence.values()) if both else None
            rows.append(target(f"KL divergence: {names}", ratio, pair.divergence, at_most=True))
    for pair in lineup.pairs("llama", model) if "llama" in stages else []:
        share = results.get(pair.ours, Result()).share
        name = f"decode's share of bandwidth: {pair.ours}"
        rows.append(target(name, share and median(share), lineup.BANDWIDTH_SHARE[model], form="{:.0%}"))
    return rows


def write_section(
    bench: Bench,
    model: str,
    stages: Sequence[str],
    results: dict[Contender, Result],
    checks: list[tuple],
    bandwidth: float | None,
) -> None:
    weights = count_weights(model)
    rows = [
        (
            contender,
            r.prefill and f"{median(r.prefill):.1f}",
            r.decode and f"{median(r.decode):.1f}",
            r.share and f"{median(r.share):.0%}",
            r.weight_bytes and f"{r.weight_bytes / weights:.3f}",
            *(r.divergence and f"{r.divergence[text]:.4f}" for text in ("prose", "code")),
            r.peak_bytes and f"{r.peak_bytes / 2**20:,.0f}",
            "; ".join(r.notes),
        )
        for contender, r in results.items()
    ]
    title = TRAINED[model].partition("/")[2]
    bars = [
        chart.Row(str(contender), contender.engine == "unstall", (r.prefill, r.decode))
        for contender, r in results.items()
        if r.decode
    ]
    method = picture = ""
    if bars:
        prompt_tokens, new_tokens = bench.tokens(PROMPT_TOKENS), bench.tokens(NEW_TOKENS[model])
        method = f"Tokens a second, reading a prompt of {prompt_tokens} tokens and decoding {new_tokens}."
        method += f" Measured read bandwidth: {bandwidth / 1e9:.1f} GB/s." if bandwidth else ""
        file = bench.report.folder / f"speed-{model}.svg"
        panels = (f"Prefill, {prompt_tokens} tokens", "Decode")
        file.write_text(chart.draw(f"{title}: tokens a second", bench.report.machine, panels, bars), encoding="utf-8")
        picture = f"![Prefill and decode speed]({file.name})"
    versions = {TITLES[contender.engine]: r.version for contender, r in reversed(results.items()) if r.version}
    bench.report.section(
        f"{model}: {'quality' if stages == ['quality'] else 'comparison'}",
        method,
        table(COLUMNS, rows),
        table(TARGET_COLUMNS, checks) if checks else "",
        picture,
        "\n".join(f"- {engine} {version}" for engine, version in sorted(versions.items())),
    )


def count_weights(model: str) -> int:
    from safetensors import safe_open

    with safe_open(checkpoint(model) / "model.safetensors", "numpy") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118 (not a dict)
