"""unstall and llama.cpp on one Q4_K_M file of a published model, or of its shape."""

from functools import partial
from statistics import median

from benchmarks.cpu.bench import Bench, Contender, list_failures
from benchmarks.cpu.shapes import SHAPES
from benchmarks.cpu.stages.compare import PROMPT_TOKENS, decode, prefill
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio

NEW_TOKENS = 64
OURS, THEIRS = Contender("unstall", "Q4_K_M"), Contender("llama.cpp", "Q4_K_M")


def run(bench: Bench, name: str) -> None:
    _race(bench, name, f"{name}'s shape", SHAPES[name].prefill, SHAPES[name].decode, " The weights are random.")


def mixture(bench: Bench, model: str) -> None:
    _race(bench, model, model, least_prefill=2.5, least_decode=1.4)


def _race(bench: Bench, name: str, title: str, least_prefill: float, least_decode: float, note: str = "") -> None:
    prompt_tokens, new_tokens = bench.tokens(PROMPT_TOKENS), bench.tokens(NEW_TOKENS)
    starters = {c: partial(bench.start, name, c) for c in (OURS, THEIRS) if c.engine in bench.engines}
    figures, checks = [], []
    with bench.running(starters) as (workers, failures):
        for job, tokens, wanted in ((prefill, prompt_tokens, least_prefill), (decode, new_tokens, least_decode)):
            entrants = {c: BestSetting(partial(job, tokens, worker), c.settings) for c, worker in workers.items()}
            figures.append(turns := bench.in_turns(f"{name} {job.__name__}", entrants, failures))
            ratio = Ratio.of(turns.get(OURS), turns.get(THEIRS))
            checks.append(target(f"{job.__name__}, unstall over llama.cpp", ratio, wanted))
        ran = [c for c in workers if c not in failures]
        rows = [
            (c, *(f"{median(turns[c]):.1f}" for turns in figures), workers[c].call("about")["version"]) for c in ran
        ]
    bench.report.section(
        f"{title}: the same Q4_K_M file",
        f"Tokens a second, reading a prompt of {prompt_tokens} tokens and decoding {new_tokens}.{note}",
        table(("Engine", "Prefill", "Decode", "Version"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )
