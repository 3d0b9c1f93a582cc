"""Moving one weight to the device."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall.backends.torch.layouts import DeviceMatrix, allocate
from unstall.backends.torch.quantize import quantize
from unstall.backends.torch.streaming import Streamed
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix, Vector
from unstall.ir.weights import Source
from unstall.quant.supply import read_codes_for, read_floats

_CHUNK_VALUES = 2**23  # read and quantised at a time: enough to hide the cost of a GPU's launches
_CPU_CHUNK_VALUES = 2**18  # few enough for the quantiser's many passes to stay in a processor's cache


class DeviceWeights(NamedTuple):
    matrices: dict[str, DeviceMatrix]
    vectors: dict[str, torch.Tensor]
    streamed: Mapping[str, Streamed] = {}  # those of `matrices` that are valid only once fetched


def upload_matrix(
    matrix: Matrix,
    source: Source,
    device: torch.device,
    advance: Callable[[float], None] = lambda values: None,
    importance: np.ndarray | None = None,
    into: DeviceMatrix | None = None,
) -> DeviceMatrix:
    """Move a matrix to the device a few rows at a time, and quantise or unpack it there."""
    stored = into or allocate(matrix, device)
    if device.type == "meta":
        return stored
    move = partial(_to_device, device=device)
    costs = None if importance is None else move(importance)
    for start, stop in _chunks(matrix, _CPU_CHUNK_VALUES if device.type == "cpu" else _CHUNK_VALUES):
        if (coded := read_codes_for(matrix, source, start, stop)) is not None:
            rows = coded.unpack(move, torch)
        elif isinstance(matrix.encoding, Blocks):
            floats = move(read_floats(matrix, source, start, stop))
            rows = quantize(floats, matrix.encoding, _costs_of_rows(costs, matrix, start, stop))
        else:
            rows = move(read_floats(matrix, source, start, stop))
        stored.store(slice(start, stop), rows)
        advance((stop - start) * matrix.columns)
    source.release()
    return stored


def _chunks(matrix: Matrix, values: int) -> Iterator[tuple[int, int]]:
    """None crosses from one order of columns to another."""
    chunk, run = max(1, values // matrix.columns), matrix.expert_rows if matrix.permuted else matrix.rows
    for first in range(0, matrix.rows, run):
        for start in range(first, first + run, chunk):
            yield start, min(start + chunk, first + run)


def _costs_of_rows(costs: torch.Tensor | None, matrix: Matrix, start: int, stop: int) -> torch.Tensor | None:
    """Experts have their own, and a run of rows may cross from one to the next."""
    if costs is None or costs.ndim == 1:
        return costs
    return costs[torch.arange(start, stop, device=costs.device) // matrix.expert_rows]


def upload_vector(vector: Vector, source: Source, device: torch.device) -> torch.Tensor:
    stored = torch.empty(vector.size, dtype=torch.float32, device=device)
    if device.type != "meta":
        stored.copy_(_to_device(source.read(0, vector.size), device))
        source.release()
    return stored


def _to_device(rows: Any, device: torch.device) -> torch.Tensor:
    if isinstance(rows, torch.Tensor):
        return rows.to(device)
    # torch takes neither read-only arrays nor NumPy's bfloat16.
    bits = torch.from_numpy(np.require(rows, requirements="W").view(f"i{rows.itemsize}"))
    return bits.to(device).view(getattr(torch, rows.dtype.name))
