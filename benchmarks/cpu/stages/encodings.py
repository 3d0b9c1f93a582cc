"""Each encoding that quantised files use, against our own of its width, on a random model of 1.7B weights."""

import time
from functools import partial
from statistics import median

from benchmarks.cpu.bench import Bench
from benchmarks.cpu.synthetic import Shape, SyntheticModel
from benchmarks.report import table, target
from benchmarks.turns import Ratio, fresh_ids
from unstall.backends.native.backend import ThreadPool
from unstall.backends.native.machine import instruction_set, start_machine
from unstall.ir import encodings as known
from unstall.ir.encodings import BFLOAT16, INT4, INT6, ROTATED8, Blocks, Precision, fp8, integers, nf4

SHAPES = {
    "safetensors-kernels": {
        "4-bit, groups of 128": integers(4, 128),
        "4-bit, groups of 32": integers(4, 32),
        "4-bit, groups of 128, zero points": integers(4, 128, zero_point=True),
        "the same with desc_act": integers(4, 128, zero_point=True, permuted=True),
        "NVFP4": known.NVFP4,
        "nf4": nf4(),
        "int8 by row": known.INT8_ROWS,
        "8-bit, groups of 128": integers(8, 128, zero_point=True),
        "FP8": fp8(),
    },
    "gguf-kernels": {
        each.name.upper(): each for each in (known.Q4_1, known.Q5_1, known.IQ4_NL, known.IQ4_XS, known.Q3_K, known.Q2_K)
    },
}
LAYERS = 24  # a step reads at least 550 MB. A server's last cache may hold 300
NEW_TOKENS, PROMPT = 3, 32
LEAST_SHARE = 0.9
COLUMNS = ("Encoding", "Against", "GB a second", "Bandwidth", "Target", "Verdict", "Decode", "Prefill")


def run(bench: Bench, stage: str) -> None:
    pool = ThreadPool(start_machine(instruction_set(), bench.threads), instruction_set(), bench.threads)
    layers, shape = (1, Shape(256, 512, 0.5)) if bench.smoke else (LAYERS, Shape(2048, 8192, 0.5))

    def model_in(encoding: Blocks) -> SyntheticModel:
        return SyntheticModel(pool, shape, layers, Precision(encoding, INT6, BFLOAT16), sparse=False)

    own, rows = {}, []  # only one of our own is held at a time
    for title, encoding in SHAPES[stage].items():
        rival = ROTATED8 if encoding.bits == 8 else INT4
        own = own if rival in own else {rival: model_in(rival)}
        models = {"file's": model_in(encoding), "own": own[rival]}
        decode, prefill = (
            bench.in_turns(
                f"{stage} {title} {job}", {side: partial(_speed, models[side], *sizes) for side in models}, {}
            )
            for job, sizes in (("decode", (NEW_TOKENS, 1)), ("prefill", (1, PROMPT)))
        )
        read = {side: [speed * _bytes_read(models[side]) for speed in decode[side]] for side in models}
        _, *share = target(title, Ratio.of(read["file's"], read["own"]), LEAST_SHARE)
        speeds = (Ratio.of(figures["file's"], figures["own"]) for figures in (decode, prefill))
        rows.append((title, rival.label, format(median(read["file's"]) / 1e9, ".1f"), *share, *speeds))
        del models
    bench.report.section(
        f"The encodings of {'GGUF' if stage.startswith('gguf') else 'safetensors'} files against our own",
        "Bandwidth is the bytes of weights that decode reads a second. Decode and prefill compare tokens a second.",
        table(COLUMNS, rows),
    )


def _bytes_read(model: SyntheticModel) -> int:
    return sum(size for name, size in model.sizes.items() if name != "embedding")


def _speed(model: SyntheticModel, steps: int, tokens: int, turn: int) -> float:
    ids = fresh_ids(steps * tokens, "encodings", turn)
    ready = [model.step(ids[start : start + tokens], start) for start in range(0, len(ids), tokens)]
    model.backend.submit(model.step(ids[:1])).result()  # wakes the threads
    start = time.perf_counter()
    for step in ready:
        model.backend.submit(step).result()
    return len(ids) / (time.perf_counter() - start)
