"""unstall and llama.cpp on the same GGUF files: their token ids, their distributions and their speed."""

import tempfile
from collections.abc import Mapping, Sequence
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
NARROW_TYPES = ("IQ4_XS", "Q3_K_M")
MOST_DIVERGENCE, MOST_BYTES = 0.02, 1.15
# The first has the target. The others show whose rounding it comes from.
OURS_FROM_THEIRS = "unstall from llama.cpp"
DIVERGENCES = {
    OURS_FROM_THEIRS: ("theirs", "ours"),
    "llama.cpp with flash attention from without": ("theirs", "flash"),
    "unstall from exact": ("exact", "ours"),
    "llama.cpp from exact": ("exact", "theirs"),
}
AWKWARD_TEXTS = (
    "1234567 it's...ok?! a  \n\n b\t\r\n  3.14159 I'LL",
    "<|im_start|>user\nnaïve café, 日本語, Здравствуйте 🦙<|im_end|>\n",
)


def run(bench: Bench, model: str) -> None:
    _compare(bench, model, "the same GGUF files", TYPES, NEW_TOKENS[model], {prefill: 1, decode: 1})


def narrow(kind: str, bench: Bench, model: str) -> None:
    _compare(bench, model, f"the same {kind} file", [kind], 64, {prefill: 1.5, decode: 1.1})


def _compare(bench: Bench, model: str, title: str, kinds: Sequence[str], new_tokens: int, least: Mapping) -> None:
    """One file at a time, so that only its copies are in memory."""
    speeds, gaps, checks, failures = [], [], [], {}
    for kind in kinds:
        ours, theirs, exact = (Contender(engine, kind) for engine in ("unstall", "llama.cpp", "transformers"))
        starters = {c: partial(bench.start, model, c) for c in (ours, theirs, exact) if c.engine in bench.engines}
        with bench.running(starters) as (started, failed):
            workers, figures = {c: worker for c, worker in started.items() if c != exact}, {}
            for job, tokens in ((prefill, PROMPT_TOKENS), (decode, new_tokens)):
                entrants = {c: BestSetting(partial(job, bench.tokens(tokens), workers[c]), c.settings) for c in workers}
                figures[job] = turns = bench.in_turns(f"gguf {job.__name__} {model}", entrants, failed)
                ratio = Ratio.of(turns.get(ours), turns.get(theirs))
                checks.append(target(f"{kind}: {job.__name__}, unstall over llama.cpp", ratio, least[job]))
            speeds += [(c, *(f"{median(figures[job][c]):.1f}" for job in figures)) for c in workers if c not in failed]
            if ours in workers and ours not in failed:
                size = bench.peers.weights(ours.engine, model, kind).stat().st_size
                held = workers[ours].call("about")["weight_bytes"] / size
                checks.append(target(f"{kind}: our weights over the file's size", held, MOST_BYTES, at_most=True))
            differing, divergences = None, {}
            if len(workers.keys() - failed) == 2:
                try:
                    both = workers[ours], workers[theirs]
                    differing = count_other_ids(*both)
                    divergences = measure_divergences(*both, started.get(exact), bench.tokens(TOKENS))
                except Unavailable as error:
                    failed[f"The comparison on {kind}"] = str(error)
        failures |= failed
        checks.append(target(f"{kind}: texts with other token ids", differing, 0, at_most=True, form="{}"))
        name = f"{kind}: KL divergence from llama.cpp"
        checks.append(target(name, divergences.get(OURS_FROM_THEIRS), MOST_DIVERGENCE, at_most=True, form="{:.4f}"))
        gaps.append((kind, *(f"{divergence:.4f}" for divergence in divergences.values())))
    bench.report.section(
        f"{model}: {title}",
        f"Tokens a second, reading a prompt of {bench.tokens(PROMPT_TOKENS)} tokens and decoding "
        f"{bench.tokens(new_tokens)}.",
        table(("Engine", "Prefill", "Decode"), speeds),
        "KL divergence on the worse text. Exact is transformers with the file's weights decoded to float32.",
        table(("File", *DIVERGENCES), gaps),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def count_other_ids(ours: Worker, theirs: Worker) -> int:
    samples = [*texts().values(), *AWKWARD_TEXTS]
    return sum(ours.call("tokenize", text=text) != theirs.call("tokenize", text=text) for text in samples)


def measure_divergences(ours: Worker, theirs: Worker, exact: Worker | None, tokens: int) -> dict[str, float]:
    """Each of `DIVERGENCES` that these engines can give, on the worse text."""
    runs = {"ours": (ours, {}), "theirs": (theirs, {}), "flash": (theirs, {"flash": True}), "exact": (exact, {})}
    worst: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for text in texts().values():
            ids, logits = theirs.call("tokenize", text=text)[:tokens], {}
            for name, (worker, setting) in runs.items():
                if worker:
                    worker.call("save_logits", ids=ids, file=(file := f"{scratch}/{name}.npy"), **setting)
                    logits[name] = np.load(file)
            for title, (reference, other) in DIVERGENCES.items():
                if reference in logits:
                    worst[title] = max(worst.get(title, 0), mean_divergence(logits[reference], logits[other]))
    return worst
