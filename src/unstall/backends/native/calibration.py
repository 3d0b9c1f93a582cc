"""Runs a model on a few sequences, and measures how much an error in each column of each matrix would cost."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from unstall.backends.native.serialize import pick_early
from unstall.core.errors import warn
from unstall.core.progress import progress
from unstall.ir.program import Linear, Program, SparseUp
from unstall.ir.sampling import Sampling
from unstall.ir.step import Draw, Step

if TYPE_CHECKING:
    from unstall.backends.native.backend import NativeBackend


def measure_importance(
    backend: "NativeBackend", program: Program, sequences: Sequence[Sequence[int]]
) -> dict[str, np.ndarray]:
    """For each matrix of a product, the mean square of each of its inputs.

    First tokens count too. Their activations are huge in a few columns, and every later token attends to them.
    `down_t` has none: a whole row of it meets one input, so no code in the row matters more than another.
    """
    tokens, rows = sum(map(len, sequences)), backend.limits.step_draws
    with backend.recording_inputs() as recorded, progress("Calibrating", tokens) as advance:
        for ids in sequences:
            for start in range(0, len(ids), rows):
                backend.submit(_step(chunk := ids[start : start + rows], start, backend.limits.pages))
                advance(len(chunk))

    importance = {}
    products = [op for op in pick_early(program.ops) if isinstance(op, Linear | SparseUp)]
    for op, squares in zip(products, recorded, strict=True):
        means = np.array(squares) / tokens
        if not means.max() < float(np.finfo(np.float32).max):
            warn(
                f"The inputs of {op.weight.name} overflowed during calibration, so int4 is less exact from there on. "
                "If the model's output is poor, check its weights with dtype='float32'."
            )
            break
        matrices = (op.weight, op.gate) if isinstance(op, Linear) else (op.weight,)
        importance.update({matrix.name: means.astype(np.float32) for matrix in matrices if matrix})
    return importance


def _step(tokens: Sequence[int], start: int, pages: int) -> Step:
    """Every row is drawn from, as only those rows reach the last layer's MLP and the head."""
    arrays = (tokens, range(start, start + len(tokens)), (0, len(tokens)), [range(pages)])
    ids, positions, starts, page_tables = (np.array(values, np.int32) for values in arrays)
    return Step(ids, positions, starts, page_tables, tuple(Draw(row, 0, Sampling()) for row in range(len(tokens))))
