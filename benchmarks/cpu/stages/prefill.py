"""A short prompt and a long one: `int4` against llama.cpp's Q4_0, and against another build of unstall."""

from functools import partial
from statistics import median

from benchmarks.cpu.bench import INT4, Q4_0, Bench, list_failures
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, fresh_ids

OVER_LLAMA = {512: 2.6, 4096: 3.0}  # by the prompt's length
OVER_BEFORE = 1.1
BEFORE = f"{INT4}, the build before"


def run(length: int, bench: Bench, model: str) -> None:
    tokens = bench.tokens(length)
    starters: dict = {BEFORE: partial(bench.start, model, INT4, bench.before)} if bench.before else {}
    starters |= {c: partial(bench.start, model, c) for c in (INT4, Q4_0) if c.engine in bench.engines}
    with bench.running(starters) as (workers, failures):

        def speed(name: object, turn: int, **setting: object) -> float:
            ids = fresh_ids(tokens, "prefill", turn)
            return tokens / workers[name].call("generate", ids=ids, count=1, **setting)[0]

        entrants = {
            name: BestSetting(partial(speed, name), Q4_0.settings if name == Q4_0 else [{}]) for name in workers
        }
        figures = bench.in_turns(f"prefill-{length} {model}", entrants, failures)
    limits = {Q4_0: OVER_LLAMA[length], **({BEFORE: OVER_BEFORE} if bench.before else {})}
    checks = [
        target(f"{INT4} over {rival}", Ratio.of(figures.get(INT4), figures.get(rival)), limit)
        for rival, limit in limits.items()
    ]
    rows = [(name, f"{median(speeds):,.0f}", entrants[name].choices) for name, speeds in figures.items()]
    bench.report.section(
        f"{model}: prefill of {tokens:,} tokens",
        table(("Engine", "Tokens a second", "Best settings"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )
