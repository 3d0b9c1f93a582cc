"""How we behave in someone else's process: memory, stalls, their threads, and the wait for the first text."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count

import psutil
import torch

import unstall
from benchmarks.gpu.files import write_file
from benchmarks.gpu.jobs import Row, Setting
from benchmarks.gpu.trained import text_ids

_SAMPLERS = ({}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1.0, "top_k": 40, "repetition_penalty": 1.1})


def memory(setting: Setting) -> Iterator[Row]:
    """All that is in use on the GPU is counted, CUDA's context too. A kernel that a reply waits for fails the job."""

    def used() -> float:
        if setting.on_cpu:
            return psutil.Process().memory_info().rss / 2**30
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**30

    sizes = setting.sizes
    ids, greedy = text_ids(setting, sizes.long_prompt), {"max_new_tokens": sizes.new, "ignore_eos": True}
    with unstall.load(setting.trained, **setting.loading) as model:
        row = {"GiB after loading": used(), "Ceiling of the cache": model.placement.cache_bytes / 2**30}
        replies = [model.generate(ids[:length], **greedy).token_ids for length in (sizes.prompt,) * 2]
        for turn, batch in enumerate(sizes.batches):
            prompts = [ids[index : len(ids) >> index % 8] or ids[:1] for index in range(batch)]
            model.generate_batch(prompts, **greedy, **_SAMPLERS[turn % len(_SAMPLERS)])
        row["After a batch"] = used()
        replies.append(model.generate(ids[: sizes.prompt], **greedy).token_ids)
        model.release_memory()
        row["After release_memory"] = used()
        replies.append(model.generate(ids[: sizes.prompt], **greedy).token_ids)
    changed = sum(reply != replies[0] for reply in replies)
    yield {"table": "Memory", **row, "After closing": used(), "Replies that changed": changed}


def beside_training(setting: Setting) -> Iterator[Row]:
    stop, ids = threading.Event(), text_ids(setting, setting.sizes.long_prompt)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(_train, setting.device, stop)
        try:
            with unstall.load(setting.trained, **setting.loading) as model:
                for batch in range(1, max(setting.sizes.batches) + 1):  # each new shape is captured
                    model.generate_batch([ids[index : index + batch] for index in range(batch)], max_new_tokens=4)
        finally:
            stop.set()
    steps, errors = training.result()
    yield {
        "table": "Beside training",
        "Its steps": steps,
        "Its errors": len(errors),
        "Such as": min(errors, default=None),
    }


def _train(device: str, stop: threading.Event) -> tuple[int, list[str]]:
    """It draws random numbers, allocates, waits, changes streams and empties torch's cache."""
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).to(device)
    optimizer, errors = torch.optim.Adam(layers.parameters()), []
    streams = [None] if device == "cpu" else [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(40))]
    for step in count(1):
        try:
            stream = streams[(step - 1) % len(streams)]
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                optimizer.zero_grad()
                loss = layers(torch.randn(1 + step % 500, 64, device=device)).square().mean()
                loss.backward()
                optimizer.step()
                if not loss.isfinite().item():
                    raise RuntimeError("the loss is not finite")
            if step % 20 == 0:
                torch.cuda.empty_cache()
        except RuntimeError as error:
            errors.append(str(error))
        if stop.wait(0.002):  # or it would hold the GIL for much of the time
            return step, errors


def first_text(setting: Setting, model: str) -> Iterator[Row]:
    """A new process, from outside. Cold is with no kernel compiled; the model's file is in the system's cache."""
    source = setting.trained if model == "trained" else write_file(setting, model, "Q4_K_M")
    options = ["--device", setting.device, "--backend", "torch", "-n", "16", "--ignore-eos", "-p", "Once upon a time"]
    command = [sys.executable, "-m", "unstall", "run", str(source), *options]
    variables = {**os.environ, "TRITON_CACHE_DIR": tempfile.mkdtemp()}

    def seconds() -> float:
        begun = time.perf_counter()
        with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            wrote, waited = process.stdout.read(1), time.perf_counter() - begun
            process.communicate()
        if process.returncode or not wrote:
            raise RuntimeError(f"`unstall run` ended with status {process.returncode}; see the log.")
        return waited

    yield {"table": "First text", "Cold, seconds": seconds(), "Warm, seconds": seconds()}
