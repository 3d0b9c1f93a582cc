"""The layout of MXFP4: a plane of 4-bit floats, and a byte for the exponent of each group of 32 columns."""

import torch

from unstall.backends.torch.layouts.base import padded
from unstall.backends.torch.layouts.planes import PlaneMatrix, pack_plane, unpack_plane
from unstall.backends.traits.torch_matrices import GROUP
from unstall.quant.codes import Codes, powers_of_two


class E2m1Matrix(PlaneMatrix):
    """A value is its row's factor times its group's power of two times its code's value.

    values   int32: the codes. The two in the middle of each four change places, so that neighbours lie 16 bits apart
    factors  the largest of the encoding's own, so that the rest are at most 1 and suit float16
    scales   int16, with a byte for each group: the exponent field of a float32. A word has groups i and i + 4 of
             eight, as `deal_groups` gives both to one thread
    """

    layout = "e2m1"

    def store(self, rows: slice, given: Codes) -> None:
        values, factors, scales, _, _ = self.parts_of(rows)
        values.copy_(pack_plane(_transposed(given.codes, 2, 2), 4))
        largest = given.factors.amax(1).clamp(min=torch.finfo(torch.float32).tiny)
        factors.copy_(largest)
        exponents = ((given.factors / largest[:, None]).view(torch.int32) >> 23).to(torch.uint8)
        scales.view(torch.uint8).copy_(_transposed(padded(exponents, 2 * scales.shape[1]), 2, 4))

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values, factors, scales, _, _ = self.parts_of(rows)
        codes = _transposed(unpack_plane(values, 4), 2, 2).to(torch.int32)
        exponents = _transposed(scales.view(torch.uint8), 4, 2)[:, : self.columns // GROUP]
        steps = powers_of_two(exponents, torch) * factors[:, None]
        # As in kernels/e2m1.py. A table could not be sent to the device inside a CUDA graph.
        halves = ((codes & 8) << 12 | (codes & 7) << 9).to(torch.int16).view(torch.float16)
        return (halves.float().mul_(2.0**14).unflatten(1, (-1, GROUP)) * steps[..., None]).flatten(1).to(dtype)


def _transposed(rows: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """With each run of height x width items taken as a small matrix, and transposed."""
    return rows.unflatten(1, (-1, height, width)).transpose(2, 3).flatten(1)
