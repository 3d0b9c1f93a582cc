"""The layout of `int8` and `int4`: codes in 16-bit words, under one factor for each row.

A word holds one code from each of 2 (int8) or 4 (int4) neighbouring runs of `RUN` columns. Two words then fill a
register exactly as two 16-bit floats do, so a kernel unpacks a tile straight into a tensor-core operand, and no value
moves between threads.
"""

import torch

from unstall.backends.torch.layouts.base import DeviceMatrix, padded
from unstall.backends.traits.torch_matrices import GROUP
from unstall.core.errors import UnsupportedError
from unstall.quant.codes import Codes

RUN = 32
# The kernels turn a scale or a minimum into a float by placing it in a mantissa, and bfloat16's has seven bits.
LEVELS = 127
MINIMUM_RATIO = -8  # minimum_factor / factor; a power of two, so that it costs no precision


class WordMatrix(DeviceMatrix):
    """`values` is the words, in which int8's codes are signed. int4's `scales` have the minimum in their high byte."""

    def store(self, rows: slice, given: Codes) -> None:
        words, factors, scales, *_ = self.parts_of(rows)
        factors.copy_(given.factors[:, 0])
        if scales is not None:
            scales.copy_(padded(_scales_and_minimums(given), scales.shape[1]))
        codes = given.codes ^ 128 if self.bits == 8 else given.codes
        codes = padded(codes, words.shape[1] * 16 // self.bits).to(torch.int16)
        packed, *later = codes.unflatten(1, (-1, 16 // self.bits, RUN)).unbind(2)
        for place, run in enumerate(later, 1):
            packed = packed | run << place * self.bits
        words.copy_(packed.flatten(1))

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        words, factors, scales, *_ = self.parts_of(rows)
        runs = words.unflatten(1, (-1, RUN))
        if scales is None:
            values = torch.stack([runs << 8 >> 8, runs >> 8], 2)
        else:
            codes = torch.stack([runs >> shift & 15 for shift in (0, 4, 8, 12)], 2).flatten(1).unflatten(1, (-1, GROUP))
            values = codes * (scales[..., None] & 255) + MINIMUM_RATIO * (scales[..., None] >> 8)
        return (values.flatten(1)[:, : self.columns] * factors[:, None]).to(dtype)


def _scales_and_minimums(given: Codes) -> torch.Tensor:
    assert given.scales is not None and given.minimums is not None and given.minimum_factors is not None
    in_range = (given.scales <= LEVELS).all() and (given.minimums >= 0).all()
    if not (in_range and torch.allclose(given.minimum_factors, MINIMUM_RATIO * given.factors, atol=0, equal_nan=True)):
        raise UnsupportedError(
            f"The torch back end's {given.encoding.name} takes scales and minimums from 0 to {LEVELS}, with the "
            f"minimums' factor {MINIMUM_RATIO} times the scales'. These weights' differ. Use backend='native'."
        )
    return given.scales.to(torch.int16) + 256 * given.minimums.to(torch.int16)
