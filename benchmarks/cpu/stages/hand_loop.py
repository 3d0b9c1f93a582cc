"""A loop written by hand over `past_key_values`, against the drop-in's `generate` and the same loop on transformers.

All run in one worker, this module's `Engine`. A figure is the whole loop's, with the prompt and the choice of tokens.
"""

import sys
import time
from functools import partial
from statistics import median
from typing import Any

from benchmarks.cpu.bench import Bench, list_failures
from benchmarks.cpu.worker import Worker
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, fresh_ids

PROMPT_TOKENS, NEW_TOKENS, TEMPERATURE, TOP_K = 32, 64, 0.8, 50
PRECISIONS, CHOICES = ("bfloat16", "int8"), ("greedy", "top-k", "all tokens")
THEIR_DTYPES = ("bfloat16", "float32")  # which is faster depends on the processor
LOOP, GENERATE, TRANSFORMERS = "loop", "generate", "transformers"


def run(bench: Bench, model: str) -> None:
    if "unstall" not in bench.engines:
        return
    count = bench.tokens(NEW_TOKENS)

    def start() -> Worker:
        worker = Worker(sys.executable, __name__, bench.peers.folder / "logs" / "hand-loop.log")
        worker.call("load", path=str(bench.peers.weights("unstall", model, "bfloat16")), threads=bench.threads)
        return worker

    with bench.running({LOOP: start}) as (workers, failures):

        def speed(way: str, choice: str, turn: int, precision: str) -> float:
            call = {"way": way, "precision": precision, "choice": choice, "count": count}
            return count / workers[LOOP].call("generate", ids=fresh_ids(PROMPT_TOKENS, choice, turn), **call)

        entrants: dict[str, Any] = {}
        for choice in CHOICES if workers else ():
            for precision in PRECISIONS:
                for way in (GENERATE, LOOP):
                    entrants[f"{way} {choice}, {precision}"] = partial(speed, way, choice, precision=precision)
            if TRANSFORMERS in bench.engines:
                settings = [{"precision": dtype} for dtype in THEIR_DTYPES]
                entrants[f"{TRANSFORMERS} {choice}"] = BestSetting(partial(speed, TRANSFORMERS, choice), settings)
        figures = bench.in_turns(f"hand-loop {model}", entrants, failures)

    rows, checks = [], []
    for choice in CHOICES if figures else ():
        for precision in PRECISIONS:
            name = f"{choice}, {precision}"
            loop, generate, theirs = map(
                figures.get, (f"{LOOP} {name}", f"{GENERATE} {name}", f"{TRANSFORMERS} {choice}")
            )
            rows.append((name, *(f"{median(one):.1f}" if one else "" for one in (loop, generate, theirs))))
            checks.append(target(f"{name}, over generate", Ratio.of(loop, generate), 0.8))
            checks.append(target(f"{name}, over transformers", Ratio.of(loop, theirs), 3))
    bench.report.section(
        f"{model}: a loop written by hand",
        table(("Tokens a second", "The loop", "`generate`", "The loop on transformers"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


class Engine:
    """Speculation and the prefix cache are off, so that neither the loop nor `generate` skips any token."""

    def __init__(self, path: str, threads: int) -> None:
        import torch
        import transformers

        import unstall.hf

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        ours = {"device_map": "cpu", "threads": threads, "draft": None, "prefix_cache": False}
        load = partial(unstall.hf.AutoModelForCausalLM.from_pretrained, path, **ours)
        self._ours = {"bfloat16": load(dtype=torch.bfloat16), "int8": load(quantize="int8")}
        load = partial(transformers.AutoModelForCausalLM.from_pretrained, path)
        self._theirs = {dtype: load(dtype=getattr(torch, dtype)) for dtype in THEIR_DTYPES}
        for model in (*self._ours.values(), *self._theirs.values()):
            _loop(model, torch.tensor([fresh_ids(4, "warm-up", 0)]), 2, "all tokens")

    def generate(self, way: str, precision: str, choice: str, ids: list[int], count: int) -> float:
        """The seconds that it took. End tokens are ignored, so that every way makes as many tokens."""
        model, prompt = (self._theirs if way == TRANSFORMERS else self._ours)[precision], self._tensor([ids])
        start = time.perf_counter()
        if way == GENERATE:
            sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K if choice == "top-k" else 0}
            options = {} if choice == "greedy" else sampling
            made = model.generate(prompt, max_new_tokens=count, eos_token_id=None, **options)[0, len(ids) :]
        else:
            made = _loop(model, prompt, count, choice)
        seconds = time.perf_counter() - start
        if len(made) != count:
            raise RuntimeError(f"asked {way} for {count} tokens and got {len(made)}")
        return seconds


def _loop(model: Any, ids: Any, count: int, choice: str) -> list[int]:
    past, tokens = None, []
    for _ in range(count):
        output = model(input_ids=ids, past_key_values=past, use_cache=True)
        past, ids = output.past_key_values, _choose(output.logits[:, -1], choice)
        tokens.append(ids.item())
    return tokens


def _choose(logits: Any, choice: str) -> Any:
    if choice == "greedy":
        return logits.argmax(-1, keepdim=True)
    if choice == "top-k":
        best, ids = logits.topk(TOP_K)
        return ids.gather(-1, (best / TEMPERATURE).softmax(-1).multinomial(1))
    return (logits / TEMPERATURE).softmax(-1).multinomial(1)
