"""What every layout has, and the one for floats."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from unstall.core.frozen import frozen


class MatrixParts(NamedTuple):
    """A matrix's tensors, as one argument of a kernel. Those that its layout lacks are None."""

    data: Any  # the matrix's `values`; in a kernel, Triton's own tuple has that name taken
    factors: Any
    scales: Any
    high: Any
    spans: Any
    table: Any


@frozen
class DeviceMatrix(ABC):
    """All tensors but the last two have a row for each row of the matrix. `matrix_tensors` gives their shapes."""

    layout: str  # the kernels' LAYOUT, on which kernels/tiles.py branches
    columns: int
    values: torch.Tensor
    bits: int = 0  # of a code; 0 for floats
    factors: torch.Tensor | None = None  # float32, one a row. Kernels multiply their sums by it at the end
    scales: torch.Tensor | None = None
    high: torch.Tensor | None = None
    spans: torch.Tensor | None = None
    table: torch.Tensor | None = None
    order: torch.Tensor | None = None  # kernels see the columns as they lie, and `decode` in the order of the inputs

    @abstractmethod
    def store(self, rows: slice, given: Any) -> None:
        """From floats if the layout is for floats, and otherwise from `Codes`. They are already on the device."""

    @abstractmethod
    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor: ...

    @property
    def parts(self) -> MatrixParts:
        return MatrixParts(self.values, self.factors, self.scales, self.high, self.spans, self.table)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.parts, self.order) if part is not None)

    def parts_of(self, rows: slice | torch.Tensor) -> MatrixParts:
        return MatrixParts._make([*(part if part is None else part[rows] for part in self.parts[:-1]), self.table])


class FloatMatrix(DeviceMatrix):
    """`values` is the matrix, row by row."""

    def store(self, rows: slice, given: torch.Tensor) -> None:
        self.values[rows] = given

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.values[rows].to(dtype)


def padded(values: torch.Tensor, width: int) -> torch.Tensor:
    """With zeros at the end of each row."""
    return values if values.shape[1] == width else F.pad(values, (0, width - values.shape[1]))
