"""Synthetic ReLU models, with the neurons that are not active skipped and with every neuron computed."""

import time
from functools import partial
from statistics import median

import numpy as np

from benchmarks.cpu.bench import Bench
from benchmarks.cpu.synthetic import Shape, SyntheticModel
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio, fresh_ids
from unstall.backends.native.backend import ThreadPool
from unstall.backends.native.machine import instruction_set, start_machine
from unstall.ir.encodings import BFLOAT16, INT4, INT6, Precision

PREDICTED = Shape(4096, 11008, 0.1, rank=1024)
SHAPES = {
    "sparse": {"Llama-7B's, with a predictor": PREDICTED},
    "relu": {
        "OPT-6.7B's": Shape(4096, 16384, 0.07, gated=False),
        "Llama-7B's": Shape(4096, 11008, 0.3),
        "Llama-7B's, untrained": Shape(4096, 11008, 0.5),
    },
}
# With the layers that make a sparse step read over 300 MB, which is far more than a processor's caches hold.
PRECISIONS = {
    "bfloat16": (Precision(BFLOAT16, BFLOAT16, BFLOAT16), 2),
    "int4": (Precision(INT4, INT6, BFLOAT16), 6),
}
NEW_TOKENS, PROMPT = 16, 128
COLUMNS = ("Layers", "Precision", "Active", "Dense decode", "Sparse decode", "Decode speed-up", "Prefill speed-up")


def run(bench: Bench, stage: str) -> None:
    pool = ThreadPool(start_machine(instruction_set(), bench.threads), instruction_set(), bench.threads)
    rows, checks = [], []
    for title, shape in SHAPES[stage].items():
        for name in PRECISIONS:
            active, decode, prefill = _measure(bench, pool, shape, name, f"{stage} {title} {name}")
            ratios = [Ratio.of(figures["sparse"], figures["dense"]) for figures in (decode, prefill)]
            speeds = (f"{median(decode[side]):.1f}" for side in ("dense", "sparse"))
            rows.append((f"{len(active)} of {title}", name, f"{active.mean():.1%}", *speeds, *ratios))
            if shape is PREDICTED:
                checks += [target(f"{name} decode, sparse over dense", ratios[0], 1.7), *_scatter(name, active)]
    bench.report.section(
        f"Synthetic ReLU models {'with a' if stage == 'sparse' else 'with no'} predictor",
        "The weights are random. Speeds are tokens a second for these few layers, with attention and any predictors.",
        table(COLUMNS, rows),
        table(TARGET_COLUMNS, checks) if checks else "",
    )


def _measure(bench: Bench, pool: ThreadPool, shape: Shape, name: str, job: str) -> tuple[np.ndarray, dict, dict]:
    precision, layers = PRECISIONS[name]
    if bench.smoke:
        layers, shape = 1, Shape(512, shape.neurons // 8, shape.active, shape.gated, shape.rank and shape.rank // 8)
    models = {side: SyntheticModel(pool, shape, layers, precision, side == "sparse") for side in ("dense", "sparse")}

    def speed(side: str, steps: int, tokens: int, turn: int) -> float:
        model, ids = models[side], fresh_ids(steps * tokens, job, turn)
        ready = [model.step(ids[start : start + tokens], start) for start in range(0, len(ids), tokens)]
        start = time.perf_counter()
        for step in ready:
            model.backend.submit(step).result()
        return len(ids) / (time.perf_counter() - start)

    for side in models:
        speed(side, 2, 1, -1)
    lengths = {"decode": (bench.tokens(NEW_TOKENS), 1), "prefill": (1, bench.tokens(PROMPT))}
    decode, prefill = (
        bench.in_turns(f"{job} {kind}", {side: partial(speed, side, *sizes) for side in models}, {})
        for kind, sizes in lengths.items()
    )
    return models["sparse"].active_neurons(fresh_ids(NEW_TOKENS, job, 0)), decode, prefill


def _scatter(name: str, active: np.ndarray) -> list[tuple]:
    """Were the sets drawn by chance, a tenth of the active neurons would have each kind of twin."""
    twins = {
        "so is it for the next token": (active[:, 1:] & active[:, :-1]).mean(),
        "so is the next neuron": (active[..., 1:] & active[..., :-1]).mean(),
    }
    return [
        target(f"{name}: neurons active", active.mean(), 0.095, form="{:.1%}"),
        *(
            target(f"{name}: where one is active, {twin}", share / active.mean(), 0.12, at_most=True, form="{:.1%}")
            for twin, share in twins.items()
        ),
    ]
