"""Measuring that needs PyTorch: its profiler, its GPUs, and races between layers."""

import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from unstall.core import checks, extras
from unstall.core.errors import ArgumentError
from unstall.doctor import nvml, profiles
from unstall.doctor.records import Profile, Race
from unstall.doctor.runs import Timing, affordable, any_prompt

_PROFILED_STEPS, _PROFILED_SECONDS = 6, 2.0
_RACED_BYTES = 2**28  # in 16 bits: enough that no cache holds them
_RACES = 5
NO_KERNELS = "torch.profiler saw no kernels on the GPU, so its busy time is NVML's coarser figure."


class Layer(NamedTuple):
    run: Callable[[torch.Tensor], Any]
    outputs: int
    inputs: int
    device: torch.device
    dtype: torch.dtype  # of its inputs


def prompt_tensor(given: Any, keywords: dict[str, Any], vocabulary: int, context: int) -> torch.Tensor:
    """Ids of shape (sequences, tokens). A tokenizer's other outputs go into `keywords`."""
    if given is None:
        given = keywords.pop("inputs", None)
    if isinstance(given, Mapping) and "input_ids" in given:
        keywords.update({name: value for name, value in given.items() if name != "input_ids"})
        given = given["input_ids"]
    try:
        ids = torch.atleast_2d(torch.as_tensor(any_prompt(vocabulary, context) if given is None else given))
    except (TypeError, ValueError, RuntimeError):
        ids = torch.empty(0)
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise checks.refuse("input_ids", given, "token ids, as in tokenizer(text, return_tensors='pt').input_ids")
    checks.token_ids("input_ids", ids.flatten(), vocabulary)
    mask = keywords.get("attention_mask")
    keywords["attention_mask"] = mask = (
        torch.ones_like(ids) if mask is None else torch.atleast_2d(torch.as_tensor(mask))
    )
    if mask.shape != ids.shape and "past_key_values" not in keywords:
        raise ArgumentError(f"attention_mask has shape {tuple(mask.shape)}. Give it input_ids', {tuple(ids.shape)}.")
    return ids.long()


def sparing_the_rng(gpus: Iterable[str]) -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[torch.device(gpu).index for gpu in gpus])


def sampling_utilization(gpus: Iterable[str]) -> AbstractContextManager[list[float]]:
    return nvml.sampling_utilization([str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus])


def mark_step() -> None:
    with torch.profiler.record_function(profiles.STEP_MARK):
        pass


@contextmanager
def tracing(on_gpu: bool = False, shapes: bool = False) -> Iterator[list[profiles.Event]]:
    """Once the block ends, the list has its events. Reading them as JSON is many times quicker than as objects."""
    if torch.autograd._profiler_enabled():
        raise ArgumentError("diagnose uses torch.profiler, which is already running. Call it outside that block.")
    kinds = torch.profiler.ProfilerActivity
    events: list[profiles.Event] = []
    activities = [kinds.CPU, *[kinds.CUDA] * on_gpu]
    with _quiet_profiler(), torch.profiler.profile(activities=activities, record_shapes=shapes) as profiler:
        yield events
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events += json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]


@contextmanager
def _quiet_profiler() -> Iterator[None]:
    """It logs each start and stop, unless this variable says otherwise when it first runs."""
    unset = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.profiler")
            yield
    finally:
        if unset:
            del os.environ["KINETO_LOG_LEVEL"]


def profile(
    run: Callable[[int], Any], timing: Timing, on_gpu: bool, offloaded: bool, utilization: float | None
) -> tuple[Profile, tuple[str, ...]]:
    """`run` generates that many tokens, and marks the end of each step. Returns notes too."""
    quickest = min(timing.step_seconds)
    with tracing(on_gpu) as events:
        run(2 + max(2, min(affordable(_PROFILED_STEPS, _PROFILED_SECONDS, quickest), len(timing.step_seconds) - 1)))
    if on_gpu and (found := profiles.from_gpu_trace(events, quickest, offloaded)):
        return found, ()
    on_host = profiles.from_cpu_trace(events, quickest, offloaded)
    if not on_gpu:
        return on_host, ()
    if utilization is None:
        raise ArgumentError(
            "torch.profiler saw no kernels on the GPU, and NVML gave no figure. Stop any other profiler. "
            + extras.install_hint([extras.NVML])
        )
    return profiles.from_utilization(utilization, quickest, on_host.calls, offloaded), (NO_KERNELS,)


def plain_quantized_layers(state: Any) -> list[Layer]:
    """Those of our own torch back end, as its plain ops run them: decoded whole for each product."""

    def layer(stored: Any) -> Layer:
        def run(x: torch.Tensor) -> torch.Tensor:
            return F.linear(x, stored.decode(slice(None), x.dtype))

        return Layer(run, len(stored.values), stored.columns, state.device, state.config.dtype)

    in_layers = [state.matrices[matrix.name] for matrix in state.config.program.matrices if matrix.layer is not None]
    return [layer(stored) for stored in in_layers if stored.bits]


def race(layers: Sequence[Layer], rows: int) -> Race | None:
    """Time the first of these quantised layers against 16-bit ones, in turns."""
    if not layers:
        return None
    device = layers[0].device
    room = min(_RACED_BYTES, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else _RACED_BYTES
    ours: list[Callable[[], Any]] = []
    theirs: list[Callable[[], Any]] = []
    values = 0
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    for layer in layers:
        if layer.device != device or (ours and 2 * (values + layer.outputs * layer.inputs) > room):
            break
        values += layer.outputs * layer.inputs
        x = torch.linspace(-1, 1, layer.inputs, device=device).repeat(1, rows, 1)
        twin = torch.full((layer.outputs, layer.inputs), 0.01, dtype=dtype, device=device)
        ours.append(partial(layer.run, x.to(layer.dtype)))
        theirs.append(partial(F.linear, x.to(dtype), twin))
    with torch.no_grad():
        turns = [(_time(ours, device), _time(theirs, device)) for _ in range(_RACES)]
    quantized, floats = (sum(map(min, zip(*side, strict=True))) for side in zip(*turns, strict=True))
    return Race(quantized, floats, values / sum(layer.outputs * layer.inputs for layer in layers))


def _time(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """Each call on a CPU. On a GPU all of them together, as the host runs ahead there."""
    seconds = []
    for group in [calls] if device.type == "cuda" else [[call] for call in calls]:
        start = time.perf_counter()
        for call in group:
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return seconds
