"""The layout of encodings with scales along the row: planes that a kernel can load 16 bytes at a time.

A plane of codes has the same number of 32-bit words for each group of 32 columns. Byte i of a word holds column i of
one or more runs of four columns, the first run in its lowest bits, so a shift and a mask give four codes at once. Codes
of 3, 5 and 6 bits keep their low bits in one plane and the rest in another. `Planes` names the kinds of code and of
scale.
"""

import torch

from unstall.backends.torch.layouts.base import DeviceMatrix, padded
from unstall.backends.traits.torch_matrices import GROUP, SPAN, Planes, low_bits
from unstall.quant.codes import Codes, powers_of_two

# Floats are widened two at a time, so neighbours must lie 16 bits apart. A table is read by four nibbles in a row.
# Each is the shape of the runs of columns that are transposed before they are packed.
_TRANSPOSED = {"e2m1": (2, 2), "e4m3": (2, 2), "iq4": (4, 2), "nf4": (4, 2)}


class PlaneMatrix(DeviceMatrix):
    """A value is its row's factor times what the encoding's formula gives.

    values   int32: unsigned codes, or their low bits
    factors  what brings the row's scales into a range that suits float16
    scales   int16, one a group
    high     int32: the codes' other bits
    spans    int32, one a span
    table    float32: what codes stand for, unless they are integers or floats
    order    int32, a row for each expert: the input that each column meets
    """

    @property
    def planes(self) -> Planes:
        return Planes.named(self.layout)

    def store(self, rows: slice, given: Codes) -> None:
        parts, kind, low = self.parts_of(rows), self.planes.codes, low_bits(self.bits)
        codes = padded(given.codes, parts.data.shape[1] * 32 // low)
        if kind in _TRANSPOSED:
            codes = _transposed(codes, *_TRANSPOSED[kind])
        parts.data.copy_(_pack(codes & 2**low - 1, low))
        if parts.high is not None:
            parts.high.copy_(padded(_pack(codes >> low, self.bits - low), parts.high.shape[1]))
        factors, scales, spans = _pack_scales(given, self.planes.scales)
        parts.factors.copy_(factors)
        if scales is not None:
            target = parts.scales.view(scales.dtype)
            target.copy_(padded(scales, target.shape[1]))
        if spans is not None:
            parts.spans.view(spans.dtype).copy_(spans)
        if self.table is not None:
            self.table.copy_(torch.tensor(given.encoding.table))
        if self.order is not None:
            self.order[rows.start * len(self.order) // len(self.values)] = torch.tensor(given.order)

    def decode(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values = self._scaled(rows)[:, : self.columns].to(dtype)
        if self.order is None:
            return values
        if len(self.order) == 1:
            return torch.empty_like(values).index_copy_(1, self.order[0].long(), values)
        experts = torch.arange(len(self.values), device=values.device)[rows] * len(self.order) // len(self.values)
        return torch.empty_like(values).scatter_(1, self.order[experts].long(), values)

    def _scaled(self, rows: slice | torch.Tensor) -> torch.Tensor:
        parts, planes = self.parts_of(rows), self.planes
        steps, zeros, minimums = _unpack_scales(parts.scales, parts.spans, planes.scales)
        run, factors = planes.step_columns, parts.factors[:, None, None]
        count = -(-self.columns // run)
        values = padded(self._unscaled(parts.data, parts.high), count * run)[:, : count * run].unflatten(1, (-1, run))
        if planes.codes == "integers" and minimums is None:
            values.sub_(2 ** (self.bits - 1) if zeros is None else zeros[..., None])
        values.mul_(steps[:, :count, None] * factors)
        return (values if minimums is None else values.sub_(minimums[:, :count, None] * factors)).flatten(1)

    def _unscaled(self, words: torch.Tensor, high: torch.Tensor | None) -> torch.Tensor:
        kind, low = self.planes.codes, low_bits(self.bits)
        codes = _unpack(words, low)
        if high is not None:
            codes = codes | _unpack(high, self.bits - low)[:, : codes.shape[1]] << low
        if kind == "integers":
            return codes.float()
        codes = _transposed(codes, *reversed(_TRANSPOSED[kind])).int()
        if self.table is not None:
            return self.table[codes]
        # As in kernels/codes.py.
        if kind == "e2m1":
            return _as_halves((codes & 8) << 12 | (codes & 7) << 9).mul_(2.0**14)
        return _as_halves((codes & 128) << 8 | (codes & 127) << 7).mul_(2.0**8)


def _pack_scales(given: Codes, kind: str) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """A factor for each row, and what `scales` and `spans` hold."""
    if kind == "exponent":
        largest = given.factors.amax(1).clamp(min=torch.finfo(torch.float32).tiny)
        exponents = ((given.factors / largest[:, None]).view(torch.int32) >> 23).to(torch.uint8)
        # A word has groups i and i + 4 of eight, as `deal_groups` gives both to one thread.
        return largest, _transposed(padded(exponents, exponents.shape[1] + -exponents.shape[1] % 8), 2, 4), None
    if kind == "e4m3":
        return given.factors[:, 0] * 256, given.scales, None

    floats = given.factors
    if kind not in ("half", "single", "zeroed"):  # two even with no minimum, as a copy to shared memory takes 4 bytes
        second = torch.zeros_like(floats) if given.minimum_factors is None else -given.minimum_factors
        floats = _interleaved(floats, second)
    # Bring each row's largest factor to between 2 and 4, so that no value passes 16,384. Halves can only go up exactly.
    shift = 2 - torch.frexp(floats.float().abs().amax(1)).exponent
    lift = powers_of_two(127 + shift.clamp_(0 if floats.dtype == torch.float16 else -100, 100), torch)
    lifted = (floats * lift[:, None]).to(floats.dtype).contiguous()
    if kind == "half":
        return 1 / lift, lifted, None
    if kind == "zeroed":
        lifted = lifted.view(torch.int32) + 128 & -256 | given.zeros
    return 1 / lift, _small_scales(given, kind), lifted


def _small_scales(given: Codes, kind: str) -> torch.Tensor | None:
    if given.scales is None:
        return None
    signed = given.scales.view(torch.int8)
    if kind == "two":
        return signed
    if kind == "nibbles":
        assert given.minimums is not None
        return signed | -given.minimums << 4
    return _interleaved(signed, torch.zeros_like(signed) if given.minimums is None else given.minimums)


def _unpack_scales(
    scales: torch.Tensor, spans: torch.Tensor, kind: str
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Steps, zero points, and minimums to subtract. Each has one for every `Planes.step_columns`."""
    match kind:
        case "half":
            return scales.view(torch.float16).float(), None, None
        case "exponent":
            return powers_of_two(_transposed(scales.view(torch.uint8), 4, 2), torch), None, None
        case "e4m3":
            return _as_halves(scales.view(torch.uint8).int() << 7), None, None
        case "single":
            return spans.view(torch.float32), None, None
        case "zeroed":
            return (spans & -256).view(torch.float32), spans & 255, None
    first, second = spans.view(torch.float16).float().unflatten(1, (-1, 2)).split(1, 2)
    if kind == "halves":
        return first.flatten(1), None, second.flatten(1)
    small = scales.view(torch.int8).unflatten(1, (-1, 2 * SPAN // GROUP))
    if kind == "two":
        return (first * small).flatten(1), None, None
    steps, minimums = (small & 15, -(small >> 4 & 15)) if kind == "nibbles" else (small[..., ::2], small[..., 1::2])
    return (first * steps).flatten(1), None, None if kind == "one" else (second * minimums).flatten(1)


def _as_halves(bits: torch.Tensor) -> torch.Tensor:
    return bits.to(torch.int16).view(torch.float16).float()


def _interleaved(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.stack([first, second], 2).flatten(1)


def _transposed(rows: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """With each run of height x width items taken as a small matrix, and transposed."""
    return rows.unflatten(1, (-1, height, width)).transpose(2, 3).flatten(1)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    first, *rest = codes.unflatten(1, (-1, 8 // bits, 4)).unbind(2)
    for place, run in enumerate(rest, 1):
        first = first | run << place * bits
    return first.flatten(1).contiguous().view(torch.int32)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    if bits < 8:
        words = torch.stack([words >> shift & (2**bits - 1) * 0x01010101 for shift in range(0, 8, bits)], 2).flatten(1)
    return words.view(torch.uint8)
