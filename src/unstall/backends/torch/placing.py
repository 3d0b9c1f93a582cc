"""Putting a program's weights on the device, in the order of their use.

For int4 the calibration text runs through each op as soon as its weights have arrived. So a matrix's codes are fitted
knowing which of its inputs are large, and no weight is read twice or held in a wider form.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import torch

from unstall.backends.protocol import Group
from unstall.backends.torch.config import PAGE_SIZE, TorchConfig, config_for
from unstall.backends.torch.inputs import MOST_GRAPHED_TOKENS, Stager
from unstall.backends.torch.matrices import DeviceWeights, upload_matrix, upload_vector
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.core.errors import CapacityError, warn
from unstall.core.progress import progress
from unstall.ir.encodings import INT4
from unstall.ir.program import Attend, Linear, Matrix, Op, Program, SparseUp, Vector, weights_of
from unstall.ir.spec import ModelSpec
from unstall.ir.step import Limits, Step
from unstall.ir.weights import Weights
from unstall.passes.sources import sources_for
from unstall.placement.hardware import Device
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import whole_partition

Sequences = tuple[tuple[int, ...], ...]


def place_weights(
    config: TorchConfig,
    sources: Weights,
    calibration: Sequences,
    group: Group | None = None,
    known: Mapping[str, np.ndarray] | None = None,
) -> DeviceWeights:
    """A share of a split cannot run alone, so the importance of its matrices' columns is `known` beforehand."""
    placed, device, wanted = DeviceWeights({}, {}), config.device, config.program.weights
    fitted = any(isinstance(weight, Matrix) and weight.encoding == INT4 for weight in wanted)
    trial = _Trial(config, placed, calibration, group) if fitted and calibration and known is None else None

    def importance(op: Op) -> torch.Tensor | None:
        if not isinstance(op, Linear | SparseUp) or op.weight.encoding != INT4:
            return None
        if known is not None and op.weight.name in known:
            return torch.from_numpy(known[op.weight.name]).to(device)
        return trial.importance(op) if trial else None

    with progress(f"Loading onto {device}", sum(prod(weight.shape) for weight in wanted)) as advance:
        for op in config.program.ops:
            _upload(op, placed, sources, device, advance, importance)
            if trial:
                trial.run(op)
    return placed


@torch.inference_mode(False)
@torch.no_grad()
def measure_importance(
    spec: ModelSpec, device: Device, weights: Weights, settings: BackendSettings
) -> dict[str, np.ndarray]:
    """For a model that is about to be split. It passes through the device in int8, one op at a time."""
    partition = whole_partition(spec, device, replace(settings, quantize="int8"))
    ops = tuple(op for op in partition.program.ops if op.out.rows == "tokens")
    config, placed = config_for(replace(partition, program=Program(spec, ops))), DeviceWeights({}, {})
    sources, trial, measured = sources_for(config.program, weights), _Trial(config, placed, settings.calibration), {}

    def note(op: Op) -> None:
        if isinstance(op, Linear | SparseUp) and (squares := trial.importance(op)) is not None:
            for matrix in weights_of(op):
                measured[matrix.name] = squares.cpu().numpy()

    with progress("Calibrating", sum(prod(weight.shape) for weight in config.program.weights)) as advance:
        for op in ops:
            try:
                _upload(op, placed, sources, config.device, advance, note)
                trial.run(op)
            except torch.OutOfMemoryError as error:
                raise CapacityError(
                    f"{device.name} ran out of memory while calibrating. Free some memory, or use quantize='int8'."
                ) from error
            placed.matrices.clear()
    return measured


def _upload(
    op: Op,
    placed: DeviceWeights,
    sources: Weights,
    device: torch.device,
    advance: Callable[[float], None],
    importance: Callable[[Op], torch.Tensor | None],
) -> None:
    for vector in weights_of(op):
        if isinstance(vector, Vector):
            placed.vectors[vector.name] = upload_vector(vector, sources[vector.name], device)
    squares = importance(op)  # of the inputs after their norm, which has just arrived
    for matrix in weights_of(op):
        if isinstance(matrix, Matrix) and matrix.name not in placed.matrices:
            placed.matrices[matrix.name] = upload_matrix(matrix, sources[matrix.name], device, advance, squares)


class _Trial:
    """One step that holds all of the calibration text, with buffers and a cache of its own."""

    def __init__(
        self, config: TorchConfig, placed: DeviceWeights, sequences: Sequences, group: Group | None = None
    ) -> None:
        lengths = [len(ids) for ids in sequences]
        self._tokens, each = sum(lengths), -(-max(lengths) // PAGE_SIZE)
        limits = Limits(PAGE_SIZE, each * len(lengths), max(self._tokens, MOST_GRAPHED_TOKENS), len(lengths))
        # There is no second step, so layers of one kind can use the same KV cache.
        self._kinds = {op.attention: op for op in config.program.ops if isinstance(op, Attend)}
        program = replace(config.program, ops=tuple(map(self._sharing_cache, config.program.ops)))
        self._ops = PlainOps(State(replace(config, program=program, context=max(lengths), limits=limits), placed))
        step = Step(
            np.concatenate(sequences).astype(np.int32),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            np.cumsum([0, *lengths], dtype=np.int32),
            np.arange(limits.pages, dtype=np.int32).reshape(-1, each),
        )
        self._inputs = Stager(self._ops.state).stage(step, static_lengths=True)
        self._overflowed, self._group, self._done = False, group, 0
        self._collect()

    def importance(self, op: Linear | SparseUp) -> torch.Tensor | None:
        """The mean square of each input. First tokens count too: theirs are huge, and every later token reads them."""
        if self._overflowed:
            return None
        x = self._ops.normalize(self._ops.rows(op.source, self._inputs)[: self._tokens], op.norm)
        squares = x.float().square().mean(0)
        if squares.isfinite().all():
            return squares if squares.any() else None
        self._overflowed = True
        warn(
            f"The inputs of {op.weight.name} overflowed during calibration, so int4 is less exact from there on. "
            "If the model's output is poor, try dtype='bfloat16'."
        )
        return None

    def run(self, op: Op) -> None:
        if op.out.rows == "tokens":
            self._ops.run(self._sharing_cache(op), self._inputs)
            self._done += 1
            self._collect()

    def _sharing_cache(self, op: Op) -> Op:
        return replace(op, layer=self._kinds[op.attention].layer) if isinstance(op, Attend) else op

    def _collect(self) -> None:
        for collective in self._ops.state.config.program.collectives:
            if self._group is not None and collective.after == self._done:
                self._group.collect(collective, partial(self._ops.rows, inputs=self._inputs))
