"""Matrices as they lie on the device, in the one layout that the plain ops and the kernels share.

Floats are row-major. Codes are packed into 16-bit words: a word holds one code from each of 2 (int8) or 4 (int4)
neighbouring runs of `RUN` columns. Two words then fill a register exactly as two 16-bit floats do, so a kernel
unpacks a tile straight into a tensor-core operand, and no value moves between threads. GGUF's encodings
have a layout of their own, in `repack.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F

from unstall.backends.torch import repack
from unstall.backends.torch.quantize import GROUP, MINIMUM_RATIO, quantize_int4, quantize_int8
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import INT4, INT8, Blocks, Floats
from unstall.ir.operands import Matrix, Vector
from unstall.ir.weights import BlockSource, Source

RUN = 32
_COLUMN_MULTIPLE = 256  # keeps each row of scales on a 16-byte boundary
_CHUNK_VALUES = 2**23  # read and quantised at a time


@dataclass(frozen=True)
class DeviceMatrix:
    columns: int
    values: torch.Tensor  # floats (rows, columns), or int16 words (rows, padded columns x bits / 16)
    bits: int = 0  # of a code; 0 for floats
    factors: torch.Tensor | None = None  # float32 (rows,)
    scales: torch.Tensor | None = None  # int16 (rows, groups): the scale in the low byte, the minimum in the high
    high: torch.Tensor | None = None
    spans: torch.Tensor | None = None

    @property
    def repacked(self) -> bool:
        """Whether it has one of GGUF's encodings. The parts are then those of `repack.Planes`."""
        return self.values.dtype == torch.int32

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.values, self.factors, self.scales, self.high, self.spans

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    def parts_of(self, rows: slice | torch.Tensor) -> tuple[Any, ...]:
        return tuple(part if part is None else part[rows] for part in self.parts)

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.repacked:
            return repack.decode(repack.Planes(*self.parts_of(rows)), self.bits)[:, : self.columns].to(dtype)
        words = self.values[rows]
        if self.factors is None:
            return words.to(dtype)
        runs = words.unflatten(1, (-1, RUN))
        if self.scales is None:
            values = torch.stack([runs << 8 >> 8, runs >> 8], 2)
        else:
            codes = torch.stack([runs >> shift & 15 for shift in (0, 4, 8, 12)], 2).flatten(1).unflatten(1, (-1, GROUP))
            scales = self.scales[rows][..., None]
            values = codes * (scales & 255) + MINIMUM_RATIO * (scales >> 8)
        return (values.flatten(1)[:, : self.columns] * self.factors[rows][:, None]).to(dtype)


class DeviceWeights(NamedTuple):
    matrices: dict[str, DeviceMatrix]
    vectors: dict[str, torch.Tensor]


def allocate(matrix: Matrix, device: torch.device) -> DeviceMatrix:
    rows, columns, encoding = matrix.rows, matrix.columns, matrix.encoding
    if isinstance(encoding, Floats):
        return DeviceMatrix(columns, torch.empty(rows, columns, dtype=getattr(torch, encoding.name), device=device))
    padded = columns + -columns % _COLUMN_MULTIPLE
    if encoding.span:
        values, *rest = repack.allocate(encoding, rows, padded, device)
        return DeviceMatrix(columns, values, encoding.bits, *rest)
    if encoding not in (INT4, INT8):
        raise UnsupportedError(f'The torch back end has no kernels for {encoding.name}. Use "int8" or "int4".')
    return DeviceMatrix(
        columns,
        torch.empty(rows, padded * encoding.bits // 16, dtype=torch.int16, device=device),
        encoding.bits,
        torch.empty(rows, dtype=torch.float32, device=device),
        torch.empty(rows, padded // GROUP, dtype=torch.int16, device=device) if encoding.group else None,
    )


def upload_matrix(
    matrix: Matrix,
    source: Source,
    device: torch.device,
    advance: Callable[[float], None] = lambda values: None,
    importance: np.ndarray | None = None,
) -> DeviceMatrix:
    """Move a matrix to the device a few rows at a time, quantising or repacking it there."""
    stored = allocate(matrix, device)
    if device.type == "meta":
        return stored
    costs = None if importance is None else _to_device(importance, device)
    chunk = max(1, _CHUNK_VALUES // matrix.columns)
    for start in range(0, matrix.rows, chunk):
        stop = min(start + chunk, matrix.rows)
        if isinstance(matrix.encoding, Blocks) and matrix.encoding.span:
            data = _to_device(cast(BlockSource, source).read_blocks(start, stop), device)
            planes = repack.repack(matrix.encoding, data)
            for target, plane in zip(stored.parts_of(slice(start, stop)), planes, strict=True):
                if target is not None:
                    target.copy_(plane)
        else:
            _encode(stored, slice(start, stop), _to_device(source.read(start, stop), device), costs)
        advance((stop - start) * matrix.columns)
    source.release()
    return stored


def upload_vector(vector: Vector, source: Source, device: torch.device) -> torch.Tensor:
    stored = torch.empty(vector.size, dtype=torch.float32, device=device)
    if device.type != "meta":
        stored.copy_(_to_device(source.read(0, vector.size), device))
        source.release()
    return stored


def _encode(stored: DeviceMatrix, rows: slice, values: torch.Tensor, importance: torch.Tensor | None) -> None:
    if stored.factors is None:
        stored.values[rows] = values
        return
    padding = (0, -stored.columns % _COLUMN_MULTIPLE)
    values = F.pad(values.float(), padding)
    if stored.scales is None:
        codes, factors = quantize_int8(values)
    else:
        codes, scales, minimums, factors = quantize_int4(
            values, None if importance is None else F.pad(importance, padding)
        )
        stored.scales[rows] = scales + 256 * minimums
    runs = (codes.to(torch.int16) & 2**stored.bits - 1).unflatten(1, (-1, 16 // stored.bits, RUN)).unbind(2)
    words = runs[0]
    for place, run in enumerate(runs[1:], 1):
        words = words | run << place * stored.bits
    stored.values[rows] = words.flatten(1)
    stored.factors[rows] = factors


def _to_device(rows: Any, device: torch.device) -> torch.Tensor:
    if isinstance(rows, torch.Tensor):
        return rows.to(device)
    # torch takes neither read-only arrays nor NumPy's bfloat16.
    bits = torch.from_numpy(np.require(rows, requirements="W").view(f"i{rows.itemsize}"))
    return bits.to(device).view(getattr(torch, rows.dtype.name))
