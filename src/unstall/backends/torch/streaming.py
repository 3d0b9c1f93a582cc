"""Streamed matrices are kept in RAM, in the device's layout. A long step copies each op's to the device in turn.

All ops' matrices lie in the same staging memory, so their addresses never change and graphs can hold them.
"""

from typing import NamedTuple

import torch

from unstall.backends.torch.layouts import DeviceMatrix, allocate
from unstall.backends.traits.torch_matrices import staged_bytes, staging_bytes, staging_places
from unstall.ir.operands import Matrix
from unstall.ir.program import Program


class Streamed(NamedTuple):
    """One matrix's bytes."""

    staged: torch.Tensor
    kept: torch.Tensor  # not pinned: that would lock gigabytes, which WSL and many containers refuse

    def fetch(self) -> None:
        self.staged.copy_(self.kept, non_blocking=True)


class Staging:
    def __init__(self, program: Program, device: torch.device) -> None:
        self._memory = torch.empty(staging_bytes(program.ops), dtype=torch.uint8, device=device)
        self._places = {name: place for op in program.ops for name, place in staging_places(op).items()}

    def place(self, matrix: Matrix) -> DeviceMatrix:
        return allocate(matrix, self._memory.device, within=self._bytes(matrix))

    def keep(self, matrix: Matrix) -> Streamed:
        """Once its place has been filled."""
        return Streamed(self._bytes(matrix), self._bytes(matrix).to("cpu", copy=True))

    def _bytes(self, matrix: Matrix) -> torch.Tensor:
        return self._memory[self._places[matrix.name] :][: staged_bytes(matrix)]
