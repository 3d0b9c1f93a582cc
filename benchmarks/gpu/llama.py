"""Both engines on the same file. llama.cpp is timed by its own programs, and the best of its settings counts."""

import json
import math
import os
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import unstall
from benchmarks.gpu import timing
from benchmarks.gpu.files import shape_of, write_file
from benchmarks.gpu.jobs import Row, Setting
from unstall.backends.devices import allowed_devices, plan_here
from unstall.backends.native import usable_cores
from unstall.backends.opening import backend_settings
from unstall.formats.opening import open_checkpoint
from unstall.load_options import LoadOptions

_CONTEXT = 4096
_EITHER_WAY = ("-fa", "on,off", "-ub", "512,2048")
_PINNED_OR_MAPPED = ("-fa", "on", "-ub", "2048", "-lm", "none,mmap")  # long steps repay copying weights to the GPU


def compare(setting: Setting, model: str, mix: str, way: str) -> Iterator[Row]:
    file, sizes, layers = write_file(setting, model, mix), setting.sizes, shape_of(setting, model).layers
    keywords = setting.loading | {"context": _CONTEXT, "cache_tokens": _CONTEXT}
    prompt = sizes.long_prompt
    if way == "host":
        keywords |= {"device": "cpu", "backend": "native"}
        prompt, sizes = sizes.host_prompt, replace(sizes, new=max(2, sizes.new // 4))
    elif way == "split":
        keywords["vram_budget"] = _budget_for_half(file, keywords)
    elif way == "experts in RAM":
        keywords["cpu_moe"] = True

    with unstall.load(file, **keywords) as loaded:
        ours = timing.prefill(loaded, sizes, prompt), timing.decode(loaded, sizes, 4)
        parts = [part for part in loaded.placement.parts if part.name.startswith("layers")]
    share = sum(part.bytes for part in parts if _is_on_gpu(part)) / sum(part.bytes for part in parts)
    if not {"whole": share == 1, "host": share == 0}.get(way, 0 < share < 1):
        raise RuntimeError(f"{share:.0%} of the layers' bytes were on the GPU, which is not what {way!r} means.")

    options = {
        "whole": _EITHER_WAY,
        # It gets at least as many layers as we had, and the head.
        "split": (*_PINNED_OR_MAPPED, "-ngl", math.ceil(share * layers) + 1),
        "experts in RAM": (*_PINNED_OR_MAPPED, "-ncmoe", layers),
        "host": ("-fa", "on,off"),
    }[way]
    tests = _run(setting, "llama-bench", file, "-p", prompt, "-n", sizes.new, *options, on_gpu=way != "host")
    yield _row("Against llama.cpp, tokens a second", ours, tests) | {"Layers' bytes on the GPU": share}


def long(setting: Setting, model: str, mix: str, kv_cache: str) -> Iterator[Row]:
    """Reading nearly a whole context, and then replying."""
    file, sizes = write_file(setting, model, mix), setting.sizes
    prompt = sizes.long_context - sizes.new
    with unstall.load(file, **setting.loading, context=sizes.long_context, kv_cache=kv_cache) as loaded:
        turns = [timing.generate(loaded, 1, prompt, sizes.new)[0] for _ in range(2)]  # the first grows the cache
    kind = {"auto": "f16", "int8": "q8_0"}[kv_cache]
    options = ("-fa", "on", "-ub", "2048", "-ctk", kind, "-ctv", kind)
    tests = _run(setting, "llama-bench", file, "-p", prompt, "-n", 0, *options, turns=1)
    tests += _run(setting, "llama-bench", file, "-p", 0, "-n", sizes.new, "-d", prompt, *options, turns=1)
    ours = turns[-1].prefill_tokens_per_second, turns[-1].decode_tokens_per_second
    yield _row(f"A context of {sizes.long_context:,}, tokens a second", ours, tests)


def offline(setting: Setting, model: str, mix: str) -> Iterator[Row]:
    """New tokens over the whole time, prompts included."""
    file, sizes = write_file(setting, model, mix), setting.sizes
    with unstall.load(file, **setting.loading, context=_CONTEXT) as loaded:

        def measure() -> float:
            begun = time.perf_counter()
            timings = timing.generate(loaded, sizes.offline, sizes.prompt, sizes.new)
            return sum(each.new_tokens for each in timings) / (time.perf_counter() - begun)

        ours = timing.median(sizes, measure)
    context = sizes.offline * -(-(sizes.prompt + sizes.new) // 256) * 256
    job = ("-npp", sizes.prompt, "-ntg", sizes.new, "-npl", f"{sizes.offline},{sizes.offline}", "-c", context)
    tests = [
        test
        for unified in ("--kv-unified", "--no-kv-unified")
        for test in _run(setting, "llama-batched-bench", file, *job, "-ngl", "all", "-fa", "on", "-ub", 2048, unified)
    ]
    theirs = max(test["pl"] * test["tg"] / test["t"] for test in tests)
    title = f"{sizes.offline} prompts of {sizes.prompt} tokens, and {sizes.new} new for each: new tokens a second"
    yield {"table": title, "unstall": ours, "llama.cpp": theirs, "Over llama.cpp": ours / theirs}


def _is_on_gpu(part: Any) -> bool:
    """Or on what stands in for it."""
    return part.kernels in ("Triton", "plain PyTorch")


def _budget_for_half(file: Path, keywords: dict[str, Any]) -> str:
    options = LoadOptions.checked(**keywords, vram_budget=2**10)
    allowed, checkpoint = allowed_devices(options), open_checkpoint(file, options)
    (whole,) = plan_here(checkpoint.spec, backend_settings(checkpoint, options, allowed.device), allowed).partitions
    lean = replace(whole, limits=whole.device.backend.limits(whole.device)).with_cache(_CONTEXT).footprint
    return f"{(lean.total - (lean.weights + lean.cache) // 2) // 2**10} KiB"


def _row(title: str, ours: tuple[float, float], tests: list[dict[str, Any]]) -> Row:
    row = {"table": title}
    for part, figure, count in zip(("Prefill", "Decode"), ours, ("n_prompt", "n_gen"), strict=True):
        theirs = max(test["avg_ts"] for test in tests if test[count])
        row |= {f"{part}, unstall": figure, f"{part}, llama.cpp": theirs, f"{part} over llama.cpp": figure / theirs}
    return row


def _run(
    setting: Setting, program: str, file: Path, *options: object, on_gpu: bool = True, turns: int | None = None
) -> list[dict[str, Any]]:
    """What it reports of each test. For the host's turn it sees no GPU, to which it would pass long prompts."""
    repeats = ("-r", turns or setting.sizes.turns, "-o") if program == "llama-bench" else ("--output-format",)
    threads = {setting.loading["threads"] or usable_cores()}
    if not on_gpu and not setting.toy:
        threads.add(len(os.sched_getaffinity(0)))  # it may do better with each core's second thread
    options = ("-m", file, "-t", ",".join(map(str, threads)), *options, *repeats, "jsonl")
    command = list(map(str, [setting.llama_program(program), *options]))
    variables = os.environ | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    print(" ".join(command), done.stdout, sep="\n")
    tests = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not tests:
        raise RuntimeError(f"{program} ended with status {done.returncode}, after {len(tests)} tests; see the log.")
    if on_gpu and not setting.on_cpu and any(test.get("gpu_info") == "" for test in tests):
        raise RuntimeError(f"{program} found no GPU, so it is not the baseline that it claims to be.")
    return tests
