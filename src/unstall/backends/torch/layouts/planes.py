"""The layout of encodings with float16 factors along the row: planes that a kernel can load 16 bytes at a time.

A plane has the same number of 32-bit words for each group of 32 columns. Byte i of a word holds column i of one or
more runs of four columns, the first run in its lowest bits, so a shift and a mask give four codes at once. Codes of 5
and 6 bits keep their low four bits in one plane and the rest in another. No value changes.
"""

from typing import ClassVar

import torch

from unstall.backends.torch.layouts.base import DeviceMatrix, padded
from unstall.backends.traits.torch_matrices import GROUP, SPAN, LayoutName, low_bits
from unstall.quant.codes import Codes


class PlaneMatrix(DeviceMatrix):
    """A value is its row's factor times what the encoding's formula gives.

    values   int32: unsigned codes of 4 or 8 bits
    factors  a power of two, which lifts the encoding's own factors out of float16's subnormal range
    scales   int16, one a group. Q4_0, Q5_0, Q8_0: the float16 factor. Q4_K, Q5_K: scale and minimum. Q6_K: two scales
    high     int32: the fifth and sixth bits
    spans    int32, one for 256 columns: the float16 factor, then minus that of the minimums
    """

    layout: ClassVar[LayoutName] = "planes"

    def store(self, rows: slice, given: Codes) -> None:
        values, factors, scales, high, spans = self.parts_of(rows)
        codes, low = padded(given.codes, scales.shape[1] * GROUP), low_bits(self.bits)
        values.copy_(pack_plane(codes & 2**low - 1, low))
        if high is not None:
            high.copy_(pack_plane(codes >> low, self.bits - low))

        floats = given.factors
        if spans is not None:  # two for each span even with no minimum, as a copy to shared memory takes 4 bytes
            second = torch.zeros_like(floats) if given.minimum_factors is None else -given.minimum_factors
            floats = _interleaved(floats, second)
        floats = floats.float()
        # Bring each row's largest factor up to between 2 and 4. Scaling up is exact, and no value then passes 16,384.
        lift = (2 ** (2 - torch.frexp(floats.abs().amax(1)).exponent).clamp_(min=0).long()).float()
        factors.copy_(1 / lift)
        lifted = (floats * lift[:, None]).half().contiguous()

        if given.scales is None:
            scales.view(torch.float16).copy_(padded(lifted, scales.shape[1]))
            return
        spans.view(torch.float16).copy_(lifted)
        signed = given.scales.view(torch.int8)
        scales.view(torch.int8).copy_(signed if given.minimums is None else _interleaved(signed, given.minimums))

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self._padded_values(rows)[:, : self.columns].to(dtype)

    def _padded_values(self, rows: slice | torch.Tensor) -> torch.Tensor:
        values, factors, scales, high, spans = self.parts_of(rows)
        low = low_bits(self.bits)
        codes = unpack_plane(values, low)
        if high is not None:
            codes = codes | unpack_plane(high, self.bits - low) << low
        if spans is None:
            steps = scales.view(torch.float16).float()
        else:
            floats = spans.view(torch.float16).float().unflatten(1, (-1, 1, 2))
            pairs = scales.view(torch.int8).unflatten(1, (-1, SPAN // GROUP, 2))
            if self.bits < 6:
                steps, minimums = (floats * pairs * factors[:, None, None, None]).flatten(1, 2).split(1, 2)
                return (codes.unflatten(1, (-1, GROUP)) * steps).sub_(minimums).flatten(1)
            steps = (floats[..., :1] * pairs).flatten(1)
        centred = codes.float().sub_(2 ** (self.bits - 1)).unflatten(1, (steps.shape[1], -1))
        return centred.mul_((steps * factors[:, None])[..., None]).flatten(1)


def _interleaved(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.stack([first, second], 2).flatten(1)


def pack_plane(codes: torch.Tensor, bits: int) -> torch.Tensor:
    first, *rest = codes.unflatten(1, (-1, 8 // bits, 4)).unbind(2)
    for place, run in enumerate(rest, 1):
        first = first | run << place * bits
    return first.flatten(1).contiguous().view(torch.int32)


def unpack_plane(words: torch.Tensor, bits: int) -> torch.Tensor:
    if bits < 8:
        words = torch.stack([words >> shift & (2**bits - 1) * 0x01010101 for shift in range(0, 8, bits)], 2).flatten(1)
    return words.view(torch.uint8)
