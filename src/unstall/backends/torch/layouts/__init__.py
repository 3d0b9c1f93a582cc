"""Matrices as they lie on the device. The plain ops and the kernels share each layout."""

import torch

from unstall.backends.torch.layouts.base import DeviceMatrix, FloatMatrix
from unstall.backends.torch.layouts.planes import PlaneMatrix
from unstall.backends.torch.layouts.words import WordMatrix
from unstall.backends.traits.torch_matrices import ALIGNMENT, layout_of, matrix_tensors
from unstall.core.sizes import round_up
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix

__all__ = ["DeviceMatrix", "FloatMatrix", "PlaneMatrix", "WordMatrix", "allocate"]

_TYPES: dict[str, type[DeviceMatrix]] = {"floats": FloatMatrix, "words": WordMatrix}


def allocate(matrix: Matrix, device: torch.device, within: torch.Tensor | None = None) -> DeviceMatrix:
    """In new memory, or else `within` these bytes."""
    tensors = {}
    for name, tensor in matrix_tensors(matrix).items():
        dtype = getattr(torch, tensor.dtype)
        if within is None:
            tensors[name] = torch.empty(tensor.shape, dtype=dtype, device=device)
        else:
            tensors[name] = within[: tensor.nbytes].view(dtype).view(tensor.shape)
            within = within[round_up(tensor.nbytes, ALIGNMENT) :]
    bits = matrix.encoding.bits if isinstance(matrix.encoding, Blocks) else 0
    layout = layout_of(matrix)
    return _TYPES.get(layout, PlaneMatrix)(layout, matrix.columns, bits=bits, **tensors)
