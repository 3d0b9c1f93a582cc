"""GGUF's blocks, rearranged with torch ops into planes that a kernel can load 16 bytes at a time. No value changes.

A plane has the same number of 32-bit words for each group of 32 columns. Byte i of a word holds column i of one or
more runs of four columns, the first run in its lowest bits, so a shift and a mask give four codes at once. Codes of 5
and 6 bits keep their low four bits in one plane and the rest in another.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from unstall.ir.encodings import Blocks

GROUP, SPAN = 32, 256


class Planes(NamedTuple):
    """Each has a row for each row of the matrix. A value is its row's factor times what GGUF's formula gives."""

    values: torch.Tensor  # int32: codes of 4 or 8 bits, unsigned
    factors: torch.Tensor  # float32: a power of two, which lifts small factors out of float16's subnormal range
    # int16, one a group. Q4_0, Q5_0, Q8_0: the float16 factor. Q4_K, Q5_K: scale and minimum. Q6_K: two scales.
    scales: torch.Tensor
    high: torch.Tensor | None  # int32: the fifth and sixth bits
    spans: torch.Tensor | None  # int32, one for 256 columns: the float16 factor, then that of the minimums


def low_bits(bits: int) -> int:
    return 8 if bits == 8 else 4


def allocate(encoding: Blocks, rows: int, columns: int, device: torch.device) -> Planes:
    """`columns` is a multiple of `SPAN`."""

    def plane(*width: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(rows, *width, dtype=dtype, device=device)

    groups, low = columns // GROUP, low_bits(encoding.bits)
    return Planes(
        plane(groups * low),
        plane(dtype=torch.float32),
        plane(groups, dtype=torch.int16),
        plane(groups * (encoding.bits - low)) if encoding.bits > low else None,
        plane(columns // SPAN) if encoding.span == SPAN else None,
    )


def repack(encoding: Blocks, data: torch.Tensor) -> Planes:
    """From rows of GGUF's bytes. They are padded to a multiple of `SPAN` columns with zeros."""
    size, read = encoding.file_bytes, _READERS[encoding.name]
    if encoding.span == GROUP:
        data = F.pad(data, (0, -data.shape[1] % (size * SPAN // GROUP)))
    codes, floats, scales = read(data.reshape(-1, size))
    codes, floats = codes.reshape(len(data), -1), floats.contiguous().view(torch.float16).view(len(data), -1).float()
    # Bring each row's largest factor up to between 2 and 4. Scaling up is exact, and no value then passes 16,384.
    lift = (2 ** (2 - torch.frexp(floats.abs().amax(1)).exponent).clamp_(min=0).long()).float()
    floats = (floats * lift[:, None]).half()
    low = low_bits(encoding.bits)
    return Planes(
        _pack(codes & 2**low - 1, low),
        1 / lift,
        (floats if scales is None else scales.contiguous().view(len(data), -1)).view(torch.int16),
        _pack(codes >> low, encoding.bits - low) if encoding.bits > low else None,
        None if scales is None else floats.view(torch.int32),
    )


def decode(planes: Planes, bits: int) -> torch.Tensor:
    """The float32 values, with the padding."""
    low = low_bits(bits)
    codes = _unpack(planes.values, low)
    if planes.high is not None:
        codes = codes | _unpack(planes.high, bits - low) << low
    if planes.spans is None:
        steps = planes.scales.view(torch.float16).float()
    else:
        floats = planes.spans.view(torch.float16).float().unflatten(1, (-1, 1, 2))
        scales = planes.scales.view(torch.int8).unflatten(1, (-1, SPAN // GROUP, 2))
        if bits < 6:
            steps, minimums = (floats * scales * planes.factors[:, None, None, None]).flatten(1, 2).split(1, 2)
            return (codes.unflatten(1, (-1, GROUP)) * steps).sub_(minimums).flatten(1)
        steps = (floats[..., :1] * scales).flatten(1)
    centred = codes.float().sub_(2 ** (bits - 1)).unflatten(1, (steps.shape[1], -1))
    return centred.mul_((steps * planes.factors[:, None])[..., None]).flatten(1)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    first, *rest = codes.unflatten(1, (-1, 8 // bits, 4)).unbind(2)
    for place, run in enumerate(rest, 1):
        first = first | run << place * bits
    return first.flatten(1).contiguous().view(torch.int32)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    if bits < 8:
        words = torch.stack([words >> shift & (2**bits - 1) * 0x01010101 for shift in range(0, 8, bits)], 2).flatten(1)
    return words.view(torch.uint8)


# Each reader takes (blocks, bytes), and gives the codes, the bytes of the float16 factors, and any 8-bit scales.
_Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def _fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """GGUF's way of packing: `run` bytes hold that many codes in their lowest bits, then the next in the bits above."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _scales_and_minimums(data: torch.Tensor) -> torch.Tensor:
    """Eight pairs of 6 bits in 12 bytes. The last four pairs keep their top two bits above the first four."""
    first, rest = data[:, :8], _fields(data[:, 8:], 4, 4)
    halves = torch.stack([first & 63, rest | first >> 6 << 4], 1)
    return halves.unflatten(2, (2, 4)).transpose(2, 3)


def _read_q4_0(blocks: torch.Tensor) -> _Parts:
    return _fields(blocks[:, 2:], 4, 16), blocks[:, :2], None


def _read_q5_0(blocks: torch.Tensor) -> _Parts:
    return _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4, blocks[:, :2], None


def _read_q8_0(blocks: torch.Tensor) -> _Parts:
    return blocks[:, 2:] ^ 128, blocks[:, :2], None


def _read_q4_k(blocks: torch.Tensor) -> _Parts:
    return _fields(blocks[:, 16:], 4, 32), blocks[:, :4], _scales_and_minimums(blocks[:, 4:16])


def _read_q5_k(blocks: torch.Tensor) -> _Parts:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return codes, blocks[:, :4], _scales_and_minimums(blocks[:, 4:16])


def _read_q6_k(blocks: torch.Tensor) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, F.pad(blocks[:, 208:], (0, 2)), blocks[:, 192:208]  # a copy to shared memory takes at least 4 bytes


_READERS = {
    "q4_0": _read_q4_0,
    "q5_0": _read_q5_0,
    "q8_0": _read_q8_0,
    "q4_k": _read_q4_k,
    "q5_k": _read_q5_k,
    "q6_k": _read_q6_k,
}
