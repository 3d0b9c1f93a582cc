"""unstall and llama.cpp on the same GGUF files: their token ids, their distributions and their speed."""

import tempfile
from functools import partial
from statistics import median

import numpy as np

from benchmarks.cpu.bench import Bench, Contender, list_failures
from benchmarks.cpu.quality import TOKENS, mean_divergence, texts
from benchmarks.cpu.stages.compare import NEW_TOKENS, PROMPT_TOKENS, decode, prefill
from benchmarks.cpu.worker import Worker
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, Unavailable

TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
MOST_DIVERGENCE = 0.02
AWKWARD_TEXTS = (
    "1234567 it's...ok?! a  \n\n b\t\r\n  3.14159 I'LL",
    "<|im_start|>user\nnaïve café, 日本語, Здравствуйте 🦙<|im_end|>\n",
)


def run(bench: Bench, model: str) -> None:
    """One file at a time, so that only two copies of the model are in memory."""
    speeds, checks, failures = [], [], {}
    for kind in TYPES:
        ours, theirs = Contender("unstall", kind), Contender("llama.cpp", kind)
        starters = {c: partial(bench.start, model, c) for c in (ours, theirs) if c.engine in bench.engines}
        with bench.running(starters) as (workers, failed):
            figures = {}
            for job, tokens in ((prefill, PROMPT_TOKENS), (decode, NEW_TOKENS[model])):
                entrants = {c: BestSetting(partial(job, bench.tokens(tokens), workers[c]), c.settings) for c in workers}
                figures[job] = both = bench.in_turns(f"gguf {job.__name__} {model}", entrants, failed)
                ratio = Ratio.of(both.get(ours), both.get(theirs))
                checks.append(target(f"{kind}: {job.__name__}, unstall over llama.cpp", ratio, 1))
            speeds += [(c, *(f"{median(figures[job][c]):.1f}" for job in figures)) for c in workers if c not in failed]
            differing = divergence = None
            if len(workers) == 2 and not failed:
                try:
                    differing, divergence = compare_results(workers[ours], workers[theirs], bench.tokens(TOKENS))
                except Unavailable as error:
                    failed[f"The comparison on {kind}"] = str(error)
        failures |= failed
        checks.append(target(f"{kind}: texts with other token ids", differing, 0, at_most=True, form="{}"))
        name = f"{kind}: KL divergence from llama.cpp"
        checks.append(target(name, divergence, MOST_DIVERGENCE, at_most=True, form="{:.4f}"))
    bench.report.section(
        f"{model}: the same GGUF files",
        f"Tokens a second, reading a prompt of {bench.tokens(PROMPT_TOKENS)} tokens and decoding "
        f"{bench.tokens(NEW_TOKENS[model])}.",
        table(("Engine", "Prefill", "Decode"), speeds),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def compare_results(ours: Worker, theirs: Worker, tokens: int) -> tuple[int, float]:
    """How many texts the two tokenize differently, and our mean divergence from them on the worse text."""
    samples = [*texts().values(), *AWKWARD_TEXTS]
    differing = sum(ours.call("tokenize", text=text) != theirs.call("tokenize", text=text) for text in samples)
    divergences = []
    with tempfile.TemporaryDirectory() as scratch:
        files = {theirs: f"{scratch}/theirs.npy", ours: f"{scratch}/ours.npy"}
        for text in texts().values():
            ids = theirs.call("tokenize", text=text)[:tokens]
            for worker, file in files.items():
                worker.call("save_logits", ids=ids, file=file)
            divergences.append(mean_divergence(*map(np.load, files.values())))
    return differing, max(divergences)
