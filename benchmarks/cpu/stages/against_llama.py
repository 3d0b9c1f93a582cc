"""Decode at depth and many sequences at once: `int4` against llama.cpp's Q4_0."""

from collections.abc import Mapping
from functools import partial
from statistics import median

from benchmarks.cpu.bench import INT4, Q4_0, Bench, Contender, decode_speed, list_failures
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, fresh_ids

DEPTH, SEQUENCES = 2048, 16
NEW_TOKENS = {"135M": 32, "1.7B": 12}


def depth(bench: Bench, model: str) -> None:
    """Each side computes the prefix once. A turn continues it with a few fresh tokens and then decodes."""
    prefix, count = fresh_ids(bench.tokens(DEPTH), "prefix", 0), bench.tokens(NEW_TOKENS[model]) + 1
    options = {INT4: {"prefix_cache": True}, Q4_0: {}}
    saved = {INT4: {}, Q4_0: {"state": str(bench.peers.folder / "models" / f"{model}-Q4_0-state-{len(prefix)}")}}
    starters = {c: partial(bench.start, model, c, **options[c]) for c in options if c.engine in bench.engines}
    with bench.running(starters) as (workers, failures):

        def decode(contender: Contender, turn: int, **setting: object) -> float:
            job = {"prefix": prefix, "ids": fresh_ids(2, "depth", turn), "count": count}
            return decode_speed(workers[contender].call("resume", **job, **saved[contender], **setting), count)

        entrants = {c: BestSetting(partial(decode, c), c.settings) for c in workers}
        figures = bench.in_turns(f"depth {model}", entrants, failures)
    _write(bench, f"{model}: decode at a depth of {len(prefix):,} tokens", entrants, figures, failures, 1.5)


def batch(bench: Bench, model: str) -> None:
    """Prompts are one token long, so every step has a row for each sequence and prefill plays no part."""
    count = bench.tokens(NEW_TOKENS[model])
    settings = {INT4: [{}], Q4_0: [{**flash, "unified": on} for flash in Q4_0.settings for on in (False, True)]}
    starters = {c: partial(bench.start, model, c) for c in settings if c.engine in bench.engines}
    with bench.running(starters) as (workers, failures):

        def total(contender: Contender, turn: int, **setting: object) -> float:
            ids = fresh_ids(SEQUENCES, "batch", turn)
            return SEQUENCES * count / workers[contender].call("generate_batch", ids=ids, count=count, **setting)

        entrants = {c: BestSetting(partial(total, c), settings[c]) for c in workers}
        figures = bench.in_turns(f"batch {model}", entrants, failures)
    _write(bench, f"{model}: {SEQUENCES} sequences at once", entrants, figures, failures, 2)


def _write(bench: Bench, title: str, entrants: Mapping, figures: Mapping, failures: Mapping, limit: float) -> None:
    rows = [(c, f"{median(speeds):.1f}", entrants[c].choices) for c, speeds in figures.items()]
    bench.report.section(
        title,
        table(("Engine", "Tokens a second", "Best settings"), rows),
        table(TARGET_COLUMNS, [target(f"{INT4} over {Q4_0}", Ratio.of(figures.get(INT4), figures.get(Q4_0)), limit)]),
        list_failures(failures),
    )
