"""A transformers script's call, scores included, in bfloat16: through `unstall.hf`, `Model.generate` and transformers.

All three run in one worker, this module's `Engine`, so they use one transformers release. A figure is the whole call's.
"""

import sys
import time
import warnings
from functools import partial
from statistics import median

from benchmarks.cpu.bench import Bench, list_failures
from benchmarks.cpu.worker import Worker
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import Ratio, fresh_ids

PROMPT_TOKENS, NEW_TOKENS, PENALTY = 32, 128, 1.15
DIRECT, DROP_IN, TRANSFORMERS = WAYS = ("Model.generate", "unstall.hf", "transformers")


def run(bench: Bench, model: str) -> None:
    if "unstall" not in bench.engines:
        return
    ways = [way for way in WAYS if way != TRANSFORMERS or "transformers" in bench.engines]
    count = bench.tokens(NEW_TOKENS)

    def start() -> Worker:
        worker = Worker(sys.executable, __name__, bench.peers.folder / "logs" / "drop-in.log")
        worker.call("load", path=str(bench.peers.weights("unstall", model, "bfloat16")), threads=bench.threads)
        for way in ways:
            worker.call("generate", way=way, ids=fresh_ids(PROMPT_TOKENS, "warm-up", 0), count=3)
        return worker

    with bench.running({DROP_IN: start}) as (workers, failures):

        def speed(way: str, turn: int) -> float:
            ids = fresh_ids(PROMPT_TOKENS, "drop-in", turn)
            return count / workers[DROP_IN].call("generate", way=way, ids=ids, count=count)

        figures = bench.in_turns(f"drop-in {model}", {way: partial(speed, way) for way in ways if workers}, failures)
    checks = [
        target(f"{DROP_IN} over {other}", Ratio.of(figures.get(DROP_IN), figures.get(other)), limit)
        for other, limit in ((DIRECT, 0.9), (TRANSFORMERS, 3.5))
    ]
    bench.report.section(
        f"{model}: in place of transformers",
        table(("Call", "Tokens a second"), [(way, f"{median(speeds):.1f}") for way, speeds in figures.items()]),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


class Engine:
    """Speculation and the prefix cache are off: a prompt of random ids leads to text that repeats itself."""

    def __init__(self, path: str, threads: int) -> None:
        import torch
        import transformers

        import unstall.hf

        warnings.filterwarnings("ignore", "Without do_sample")
        torch.set_num_threads(threads)
        ours = {"device_map": "cpu", "threads": threads, "draft": None, "prefix_cache": False}
        self._models = {
            DROP_IN: unstall.hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, **ours),
            TRANSFORMERS: transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16),
        }
        self._config = transformers.GenerationConfig(temperature=0.6, top_p=0.95, repetition_penalty=PENALTY)
        self._tensor = torch.tensor

    def generate(self, way: str, ids: list[int], count: int) -> float:
        """The seconds that the call took. End tokens are ignored, so that every way makes as many tokens."""
        start = time.perf_counter()
        if way == DIRECT:
            options = {"temperature": 0, "repetition_penalty": PENALTY, "ignore_eos": True}
            made = self._models[DROP_IN].unstall_model.generate(ids, max_new_tokens=count, **options).token_ids
        else:
            options = {"return_dict_in_generate": True, "output_scores": True, "eos_token_id": None}
            made = self._models[way].generate(self._tensor([ids]), self._config, max_new_tokens=count, **options).scores
        seconds = time.perf_counter() - start
        if len(made) != count:
            raise RuntimeError(f"asked {way} for {count} tokens and got {len(made)}")
        return seconds
