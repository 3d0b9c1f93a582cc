"""Putting a program's weights on the device, in the order of their use.

For int4 the calibration text runs through each op as soon as its weights have arrived. So a matrix's codes are fitted
knowing which of its inputs are large, and no weight is read twice or held in a wider form.
"""

from dataclasses import replace
from math import prod

import numpy as np
import torch

from unstall.backends.torch.budget import PAGE_SIZE, Budget
from unstall.backends.torch.inputs import MOST_GRAPHED_TOKENS, Stager
from unstall.backends.torch.matrices import DeviceWeights, upload_matrix, upload_vector
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.core.backend import Limits
from unstall.core.encoding import INT4
from unstall.core.errors import warn
from unstall.core.program import Linear, Matrix, Op, Vector, weights_of
from unstall.core.progress import progress
from unstall.core.step import Step
from unstall.core.weights import Weights

Sequences = tuple[tuple[int, ...], ...]


def place_weights(budget: Budget, sources: Weights, calibration: Sequences) -> DeviceWeights:
    placed, device, wanted = DeviceWeights({}, {}), budget.device, budget.program.weights
    fitted = any(isinstance(weight, Matrix) and weight.encoding == INT4 for weight in wanted)
    trial = _Trial(budget, placed, calibration) if fitted and calibration else None
    with progress(f"Loading onto {device}", sum(prod(weight.shape) for weight in wanted)) as advance:
        for op in budget.program.ops:
            for vector in weights_of(op):
                if isinstance(vector, Vector):
                    placed.vectors[vector.name] = upload_vector(vector, sources[vector.name], device)
            importance = trial.importance(op) if trial else None
            for matrix in weights_of(op):
                if isinstance(matrix, Matrix) and matrix.name not in placed.matrices:
                    placed.matrices[matrix.name] = upload_matrix(
                        matrix, sources[matrix.name], device, advance, importance
                    )
            if trial:
                trial.run(op)
    return placed


class _Trial:
    """One step that holds all of the calibration text, with buffers and a cache of its own."""

    def __init__(self, budget: Budget, placed: DeviceWeights, sequences: Sequences) -> None:
        lengths = [len(ids) for ids in sequences]
        self._tokens, each = sum(lengths), -(-max(lengths) // PAGE_SIZE)
        limits = Limits(PAGE_SIZE, each * len(lengths), max(self._tokens, MOST_GRAPHED_TOKENS), len(lengths))
        self._ops = PlainOps(State(replace(budget, context=max(lengths), limits=limits), placed))
        step = Step(
            np.concatenate(sequences).astype(np.int32),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            np.cumsum([0, *lengths], dtype=np.int32),
            np.arange(limits.pages, dtype=np.int32).reshape(-1, each),
        )
        self._inputs = Stager(self._ops.state).stage(step, static_lengths=True)
        self._overflowed = False

    def importance(self, op: Op) -> torch.Tensor | None:
        """The mean square of each input. First tokens count too: theirs are huge, and every later token reads them."""
        if self._overflowed or not isinstance(op, Linear) or op.weight.encoding != INT4:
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
            self._ops.run(op, self._inputs)
