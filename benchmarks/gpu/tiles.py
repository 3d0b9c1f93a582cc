"""Kernels timed by themselves: each encoding's matmuls, and tile sizes on either side of those in use."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.gpu import models, timing
from benchmarks.gpu.jobs import Row, Setting
from benchmarks.gpu.rounding import IMPORTED, CodedMatrix, rounded
from benchmarks.gpu.stages import DENSE
from tests.gpu.harness import TOLERANCE, open_tiny
from tests.support.specs import make_step
from unstall.backends.torch import driver
from unstall.backends.torch.faults import spoils_the_gpu
from unstall.backends.torch.graphs import CudaGraph
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.kernels import tilings
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.ir.ops import Attend, Experts, Linear
from unstall.ir.spec import GatedMlp, Mixture, Router
from unstall.passes.lower import weight_shapes

_KINDS = {"matmul": Linear, "attention": Attend, "experts": Experts}  # `tilings` has a function for each
_DEPTH = 4096  # of each sequence, for attention
_DISTINCT_ROWS = 256


def matmuls(setting: Setting, encoding: str) -> Iterator[Row]:
    backend, bandwidth = _open(setting, "matmul", encoding), timing.bandwidth(setting)
    ops = [op for op in backend.state.config.program.ops if isinstance(op, Linear) and op.out.rows == "tokens"]
    size = sum(backend.state.matrices[matrix.name].nbytes for op in ops for matrix in op.matrices)
    row = {"table": "The matmuls of a layer of the 8B"}
    for rows in setting.sizes.step_rows:
        inputs = _staged(backend, [rows], 0)
        _compile(backend.ops.launcher.noting(partial(backend.execute, inputs)))
        backend.execute(inputs)
        seconds = _seconds(setting, partial(_run, backend, ops, inputs))
        if rows == 1:
            row["Of bandwidth"] = size / seconds / bandwidth
        row[f"µs, {rows} rows"] = 1e6 * seconds / setting.sizes.layers
    yield row


def sweep(setting: Setting, kind: str, encoding: str) -> Iterator[Row]:
    """A tiling counts only if it gives the usual one's result."""
    backend = _open(setting, kind, encoding)
    program, alike = backend.state.config.program, {}
    for op in program.ops:
        if isinstance(op, _KINDS[kind]) and op.out.rows == "tokens":
            alike.setdefault(op.matrices[0].name.rpartition(".")[2] if op.matrices else kind, []).append(op)
    for rows in setting.sizes.step_rows[:2]:
        inputs = _staged(backend, [1] * rows, _depth(setting, kind))
        _compile(backend.ops.launcher.noting(partial(backend.execute, inputs)))
        for name, ops in alike.items():
            backend.execute(inputs, 0, program.ops.index(ops[-1]))
            for row in _neighbours(setting, kind, backend, ops, inputs):
                yield {"table": f"Tiles for {kind}", "Op": name, "Rows": rows, **row}


def _neighbours(setting: Setting, kind: str, backend: Any, ops: list[Any], inputs: Any) -> Iterator[Row]:
    choose, out = getattr(tilings, f"tile_{kind}"), backend.ops.rows(ops[-1].out, inputs)
    before, chosen = out.clone(), []

    def run(change: Callable[[Any], Any], ops: list[Any]) -> None:
        def changed(*arguments: Any, **keywords: Any) -> Any:
            chosen.append(change(choose(*arguments, **keywords)))
            return chosen[-1]

        with patch.object(tilings, f"tile_{kind}", changed):
            _run(backend, ops, inputs)

    changes = _changes(kind)[: 2 if setting.toy else None]
    _compile([each for change in changes for each in backend.ops.launcher.noting(partial(run, change, ops))])
    expected, usual, tried = None, None, set()
    for change in changes:
        out.copy_(before)
        chosen.clear()
        try:
            run(change, ops[-1:])
        except Exception as error:  # such as one that needs too much shared memory
            if expected is None or spoils_the_gpu(error):
                raise
            yield {**chosen[-1]._asdict(), "Fault": type(error).__name__}
            continue
        if (tiling := tuple(chosen)) in tried:
            continue
        tried.add(tiling)
        expected = out.float().clone() if expected is None else expected
        if not (out - expected).abs().max() <= TOLERANCE["bfloat16"] * expected.abs().max():
            yield {**tiling[0]._asdict(), "Fault": "**another result**"}
            continue
        seconds = _seconds(setting, partial(run, change, ops)) / len(ops)
        usual = usual or seconds
        yield {**tiling[0]._asdict(), "µs": 1e6 * seconds, "Over the usual": usual / seconds}


def _changes(kind: str) -> list[Callable[[Any], Any]]:
    """First none, and then one size at a time."""

    def scaled(tiling: Any, name: str, factor: float) -> Any:
        least = 1 if name in ("warps", "splits") else 16
        changed = {name: max(least, int(getattr(tiling, name) * factor))}
        if name == "warps" and kind != "attention":  # each warp has a slice or a band, if there are any
            changed |= {share: changed[name] for share in ("slices", "bands") if getattr(tiling, share) > 1}
        return tiling._replace(**changed)

    def staged(tiling: Any, more: int) -> Any:
        return tiling._replace(stages=max(1, tiling.stages + more))

    # Only the matmul checks that the scratch memory has room for its splits.
    names = {"attention": ("keys",), "experts": ("outputs", "columns"), "matmul": ("outputs", "columns", "splits")}
    sizes = [partial(scaled, name=name, factor=factor) for name in (*names[kind], "warps") for factor in (2, 0.5)]
    return [lambda tiling: tiling, *sizes, *(partial(staged, more=more) for more in (1, -1))]


def _depth(setting: Setting, kind: str) -> int:
    return 0 if kind != "attention" else PAGE_SIZE if setting.toy else _DEPTH


def _open(setting: Setting, kind: str, encoding: str) -> Any:
    """Some layers of the 8B. For experts, they have Qwen3-30B-A3B's width and MLP."""
    spec = (models.llama(256, 32, 1, 2, 1, 32, False) if setting.toy else models.REAL[DENSE]).spec
    layer = spec.layers[0]
    if kind == "experts":
        experts, hidden, chosen = (4, 32, 2) if setting.toy else (128, 768, 8)
        layer = replace(layer, mlp=Mixture(experts, GatedMlp(hidden, "silu"), Router("softmax", chosen, 0.0)))
        spec = replace(spec, width=min(spec.width, 2048))
    spec = replace(spec, layers=(layer,) * setting.sizes.layers, vocabulary=256)
    weights, stored, blocks = dict(models.random_weights(spec, setting.device)), {}, IMPORTED.get(encoding)
    for name, shape in weight_shapes(spec).items():
        if blocks and name.startswith("layers.") and len(shape) == 2 and not name.endswith("router"):
            values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, shape[1]), np.float32) / shape[1] ** 0.5
            weights[name] = CodedMatrix(rounded(values, blocks), shape[0])
            stored |= dict.fromkeys([name[:-3] + part for part in "qkv"] if name.endswith("qkv") else [name], blocks)
    sequences = max(setting.sizes.step_rows[:2])
    tokens = max(2048, sequences * (_depth(setting, kind) + PAGE_SIZE))
    quantize = encoding if encoding in ("int8", "int4") else None
    backend = open_tiny(spec, "bfloat16", quantize, setting.device, weights=weights, cache_tokens=tokens, stored=stored)
    for cache in backend.state.cache.values():
        cache.normal_()
    return backend


def _staged(backend: Any, counts: list[int], depth: int) -> Any:
    """A step in which each sequence, of this depth, has that many new tokens."""
    pages, rng = -(-(depth + max(counts)) // PAGE_SIZE), np.random.default_rng(0)
    sequences = [(rng.integers(0, 256, new), depth, pages * at + np.arange(pages)) for at, new in enumerate(counts)]
    return Stager(backend.state).stage(make_step(*sequences, last_only=True), static_lengths=False)


def _run(backend: Any, ops: list[Any], inputs: Any) -> None:
    for op in ops:
        backend.ops.run(op, inputs)


def _compile(launches: list[Any]) -> None:
    """Side by side. One that does not compile raises its error when it is launched."""

    def build(launch: Any) -> None:
        with suppress(Exception):
            launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.keywords)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(build, {launch.outline: launch for launch in launches}.values()))


def _seconds(setting: Setting, work: Callable[[], None]) -> float:
    """In a graph, as in a step, and the least of a few turns."""
    gpu = driver.driver_of(torch.device(setting.device))
    if gpu:
        work()  # nothing may be compiled or loaded during a capture
    replay, repeats = (CudaGraph(gpu, work), 30) if gpu else (work, 1)

    def turn() -> float:
        begun = time.perf_counter()
        for _ in range(repeats):
            replay()
        if gpu:
            gpu.wait()
        return (time.perf_counter() - begun) / repeats

    return min(turn() for _ in range(setting.sizes.turns))
