"""The timed stages. Each figure is written as soon as it is known."""

import gc
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any

import torch

import unstall
from benchmarks.gpu.models import REAL, TOY, Subject, random_weights
from unstall.api.loading import start
from unstall.backends.devices import live_gpu
from unstall.backends.gpus import choose_device
from unstall.backends.torch import measure_bandwidth
from unstall.core.errors import CapacityError
from unstall.formats.memory import MemoryCheckpoint
from unstall.load_options import LoadOptions
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import fit_whole

Figures = dict[str, Any]
SAMPLED = {"temperature": 0.6, "top_p": 0.95, "repetition_penalty": 1.15}
_seeds = count()


@dataclass(frozen=True)
class Sizes:
    prompt: int = 128
    new: int = 128
    long_prompt: int = 1920
    batches: tuple[int, ...] = (4, 16, 64)
    turns: int = 3


def run_stage(stage: str, device: str, toy: bool) -> Iterator[Figures]:
    name = "Llama-7B" if stage == "compiled" else stage
    subject, sizes = (TOY[name], Sizes(4, 4, 20, (2,), 1)) if toy else (REAL[name], Sizes())
    machine = {
        "gpu": torch.cuda.get_device_name(device) if device != "cpu" else "CPU",
        "bandwidth": measure_bandwidth(device),
        "software": ", ".join(f"{package} {version(package)}" for package in ("torch", "triton", "transformers")),
    }
    common = {"stage": stage, "model": name, "batch": subject.batch, **machine}
    if stage == "compiled":
        yield common | _transformers(subject, sizes, device, compiled=True)
        return
    for quantize in (None, "int8", "int4"):
        _release()
        try:
            for figures in _unstall(name, subject, sizes, device, quantize):
                yield common | figures
        except CapacityError as error:
            yield common | {"engine": quantize or "bfloat16", "notes": [str(error)]}
    _release()
    try:
        yield common | _transformers(subject, sizes, device, compiled=False)
    except torch.OutOfMemoryError:
        yield common | {"engine": "transformers", "notes": ["It does not fit on the GPU."]}


def _unstall(name: str, subject: Subject, sizes: Sizes, device: str, quantize: str | None) -> Iterator[Figures]:
    """Ever fuller figures, the one that the targets judge first."""
    spec = subject.spec
    if device != "cpu" and not fit_whole(spec, live_gpu(device), BackendSettings("bfloat16", spec.context, quantize)):
        raise CapacityError("It does not fit on the GPU.")  # and a split's speed would not be the GPU's
    checkpoint = MemoryCheckpoint(name, spec, "bfloat16", random_weights(spec, device))
    with start(
        checkpoint, LoadOptions.checked(device=device, backend="torch", quantize=quantize, prefix_cache=False)
    ) as model:

        def generate(batch: int, length: int, new: int, **options: Any) -> list[Any]:
            prompts = _prompts(subject, batch, length)
            return [c.timings for c in model.generate_batch(prompts, max_new_tokens=new, ignore_eos=True, **options)]

        def decode(batch: int, length: int = sizes.prompt, **options: Any) -> float:
            """Milliseconds a step, for the sequence that starts last and so waits for nobody's prompt."""
            return 1000 / max(t.decode_tokens_per_second for t in generate(batch, length, sizes.new, **options))

        figures = {
            "engine": quantize or "bfloat16",
            "bytes": _bytes_read(model, subject),
            "step_ms": _median(sizes, lambda: decode(subject.batch)),
            "notes": model.placement.notes,
        }
        yield figures
        figures["prefill"] = _median(sizes, lambda: generate(1, sizes.long_prompt, 1)[0].prefill_tokens_per_second)
        if name == "Llama-7B":
            # A batch that overfills the cache would run as a smaller one, so it is left out.
            short = sizes.prompt // 4
            most = model.placement.cache_tokens // (short + sizes.new + 16)
            figures["loads"] = {
                "sampled": _median(sizes, lambda: decode(1, **SAMPLED)),
                f"after {sizes.long_prompt:,} tokens": _median(sizes, lambda: decode(1, sizes.long_prompt)),
                **{
                    f"batch {n}": _median(sizes, partial(decode, n, short)) if n <= most else None
                    for n in sizes.batches
                },
            }
        yield figures


def _bytes_read(model: Any, subject: Subject) -> int:
    """The weights that every step reads whole. Keys, values and tables that are only looked up earn no credit."""
    spec, parts = subject.spec, {part.name: part.bytes for part in model.placement.parts}
    positions = 2 * spec.context * spec.width * spec.embedding.learned_positions
    return sum(parts.values()) - (positions if spec.head.tied else parts["embedding"])


def _transformers(subject: Subject, sizes: Sizes, device: str, compiled: bool) -> Figures:
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.bfloat16 if device == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    config = AutoConfig.for_model(**subject.config, bos_token_id=None, eos_token_id=None, use_cache=True)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # With a static cache, `generate` compiles the decode step itself, CUDA graphs included.
    options = {"cache_implementation": "static"} if compiled else {}
    new = sizes.new if compiled else max(2, sizes.new // 4)

    def generate(batch: int, length: int, new: int) -> list[float]:
        ids, clock = torch.tensor(_prompts(subject, batch, length), device=device), _Clock()
        model.generate(ids, max_new_tokens=new, do_sample=False, streamer=clock, **options)
        return clock.times

    def decode() -> float:
        _, first, *rest = generate(subject.batch, sizes.prompt, new)
        return 1000 * (rest[-1] - first) / len(rest)

    def prefill() -> float:
        begun, first = generate(1, sizes.long_prompt, 1)
        return sizes.long_prompt / (first - begun)

    if not compiled:
        return {"engine": "transformers", "step_ms": _median(sizes, decode), "prefill": _median(sizes, prefill)}
    step_ms = _median(sizes, decode)
    if device != "cpu" and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise RuntimeError("transformers did not compile its step, so this is not the baseline that it claims to be.")
    return {"engine": "transformers, compiled", "step_ms": step_ms}


class _Clock:
    """A streamer that notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


def _prompts(subject: Subject, batch: int, length: int) -> list[list[int]]:
    rng = random.Random(next(_seeds))
    return [rng.choices(range(3, subject.spec.vocabulary), k=length) for _ in range(batch)]


def _median(sizes: Sizes, measure: Callable[[], float]) -> float:
    measure()  # compiles and captures
    return statistics.median(measure() for _ in range(sizes.turns))


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def record(stage: str, path: str, scale: str) -> None:
    for figures in run_stage(stage, choose_device("cpu" if scale == "toy" else "cuda"), scale == "toy"):
        with open(path, "a") as file:
            print(json.dumps(figures), file=file)


if __name__ == "__main__":
    try:
        record(*sys.argv[1:])
    except unstall.UnstallError as error:
        sys.exit(str(error))
