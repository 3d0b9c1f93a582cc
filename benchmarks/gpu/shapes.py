"""Published shapes with random weights: the share of the bandwidth, heavier loads, and transformers' speed."""

import gc
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.jobs import Row, Setting, Sizes
from benchmarks.gpu.models import REAL, TOY, Subject, random_weights
from unstall.api.loading import start
from unstall.backends.devices import live_gpu
from unstall.core.errors import CapacityError
from unstall.formats.memory import MemoryCheckpoint
from unstall.load_options import LoadOptions
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import fit_whole

SAMPLED = {"temperature": 0.6, "top_p": 0.95, "repetition_penalty": 1.15}
_SPEEDS = "Random weights, tokens a second"


def alone(setting: Setting, name: str, precision: str) -> Iterator[Row]:
    subject, sizes = (TOY if setting.toy else REAL)[name], setting.sizes
    bandwidth = timing.bandwidth(setting)
    with _load(setting, name, subject, precision) as model:
        switches = {variable: os.environ.get(variable) for variable in ("UNSTALL_FOLD_NORMS", "UNSTALL_INT8_PREFILL")}
        yield _speeds(model, subject, sizes, precision, bandwidth) | switches
        # A batch that overfills the cache would run as a smaller one, so it is left out.
        short = sizes.prompt // 4
        most = model.placement.cache_tokens // (short + sizes.new + 16)
        steps = {
            "Sampled": timing.decode(model, sizes, sizes.prompt, **SAMPLED),
            f"After {sizes.long_prompt:,} tokens": timing.decode(model, sizes, sizes.long_prompt),
            **{f"Batch {size}": timing.decode(model, sizes, short, size) for size in sizes.batches if size <= most},
        }
        yield {"table": "Milliseconds a step", **{load: 1000 / speed for load, speed in steps.items()}}


def against_transformers(setting: Setting, name: str) -> Iterator[Row]:
    subject, sizes = (TOY if setting.toy else REAL)[name], setting.sizes
    bandwidth, decode = timing.bandwidth(setting), {}

    def speeds(engine: str) -> Row:
        if engine.startswith("transformers"):
            return _transformers(subject, sizes, setting.device, compiled="compiled" in engine)
        with _load(setting, name, subject, engine) as model:
            return _speeds(model, subject, sizes, engine, bandwidth)

    for engine in ("bfloat16", "int8", "int4", "transformers", *["transformers, compiled"] * (name == "Llama-7B")):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            row = speeds(engine)
        except (CapacityError, torch.OutOfMemoryError):
            yield {"table": "Notices", "Notice": f"{engine} does not fit on the GPU."}
        else:
            decode[engine] = row["Decode"]
            yield row
    pairs = {
        "int8 over bfloat16": ("int8", "bfloat16"),
        "Over transformers": ("bfloat16", "transformers"),
        "Over compiled transformers": ("bfloat16", "transformers, compiled"),
    }
    ratios = {label: decode[a] / decode[b] for label, (a, b) in pairs.items() if {a, b} <= set(decode)}
    yield {"table": "Ratios of decode speeds", **ratios}


def _load(setting: Setting, name: str, subject: Subject, precision: str) -> Any:
    spec, device, quantize = subject.spec, setting.device, None if precision == "bfloat16" else precision
    settings = BackendSettings("bfloat16", spec.context, quantize)
    if not setting.on_cpu and not fit_whole(spec, live_gpu(device), settings):
        raise CapacityError("It does not fit on the GPU.")  # and a split's speed would not be the GPU's
    checkpoint = MemoryCheckpoint(name, spec, "bfloat16", random_weights(spec, device))
    return start(checkpoint, LoadOptions.checked(**setting.loading, quantize=quantize))


def _speeds(model: Any, subject: Subject, sizes: Sizes, precision: str, bandwidth: float) -> Row:
    steps = timing.decode(model, sizes, sizes.prompt, subject.batch)
    return {
        "table": _SPEEDS,
        "Engine": precision,
        "Decode": steps * subject.batch,
        "Prefill": timing.prefill(model, sizes, sizes.long_prompt),
        "Of bandwidth": steps * _bytes_read(model, subject) / bandwidth,
    }


def _bytes_read(model: Any, subject: Subject) -> int:
    """The weights that every step reads whole. Keys, values and tables that are only looked up earn no credit."""
    spec, parts = subject.spec, {part.name: part.bytes for part in model.placement.parts}
    positions = 2 * spec.context * spec.width * spec.embedding.learned_positions
    return sum(parts.values()) - (positions if spec.head.tied else parts["embedding"])


def _transformers(subject: Subject, sizes: Sizes, device: str, compiled: bool) -> Row:
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.bfloat16 if device == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    config = AutoConfig.for_model(**subject.config, bos_token_id=None, eos_token_id=None, use_cache=True)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # With a static cache, `generate` compiles the decode step itself, CUDA graphs included.
    options = {"cache_implementation": "static"} if compiled else {}
    new = sizes.new if compiled else max(2, sizes.new // 4)

    def generate(batch: int, length: int, new: int) -> list[float]:
        ids = torch.tensor(timing.random_prompts(subject.spec.vocabulary, batch, length), device=device)
        clock = _Clock()
        model.generate(ids, max_new_tokens=new, do_sample=False, streamer=clock, **options)
        return clock.times

    def decode() -> float:
        _, first, *rest = generate(subject.batch, sizes.prompt, new)
        return subject.batch * len(rest) / (rest[-1] - first)

    def prefill() -> float:
        begun, first = generate(1, sizes.long_prompt, 1)
        return sizes.long_prompt / (first - begun)

    row = {"table": _SPEEDS, "Engine": "transformers", "Decode": timing.median(sizes, decode)}
    if not compiled:
        return row | {"Prefill": timing.median(sizes, prefill)}
    if device != "cpu" and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise RuntimeError("transformers did not compile its step, so this is not the baseline that it claims to be.")
    return row | {"Engine": "transformers, compiled"}


class _Clock:
    """A streamer that notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""
