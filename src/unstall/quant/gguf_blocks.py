"""The importer for GGUF's quantised blocks: what their bytes mean, as `Codes`.

It uses only what NumPy and torch have in common, so that a GPU can be sent a file's own bytes and unpack them itself.
The native back end has a short cut for the same bytes, in csrc/kernels/gguf.h, and a test holds the two together.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.encodings import (
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Blocks,
)
from unstall.ir.weights import Array, CodedRows
from unstall.quant.codes import Codes, powers_of_two


@frozen
class GgufBlocks:
    """Rows that are still as their file has them."""

    encoding: Blocks
    data: np.ndarray  # uint8 (rows, bytes)

    @property
    def shape(self) -> tuple[int, ...]:
        kind = GGUF_TYPES[self.encoding]
        return len(self.data), self.data.shape[1] // kind.block_bytes * kind.block_columns

    def unpack(self, move: Callable[[np.ndarray], Array] = np.asarray, arrays: ModuleType = np) -> Codes:
        kind = GGUF_TYPES[self.encoding]
        by_block = kind.read(move(self.data).reshape(-1, kind.block_bytes), arrays)
        return Codes(self.encoding, **{name: part.reshape(len(self.data), -1) for name, part in by_block.items()})

    def pick(self, rows: np.ndarray) -> "GgufBlocks":
        return replace(self, data=self.data[rows])

    def cut(self, columns: range) -> "GgufBlocks":
        kind = GGUF_TYPES[self.encoding]
        first, stop = (column // kind.block_columns * kind.block_bytes for column in (columns.start, columns.stop))
        return replace(self, data=np.ascontiguousarray(self.data[:, first:stop]))

    def followed_by(self, later: Sequence[CodedRows]) -> CodedRows:
        alike = [rows.data for rows in later if isinstance(rows, GgufBlocks)]
        if len(alike) < len(later):
            return self.unpack().followed_by(later)
        return replace(self, data=np.concatenate([self.data, *alike]))


# Each reader takes bytes of shape (blocks, bytes), and gives the fields of `Codes` with a row for each block.
_Fields = dict[str, Array]


def _read_q4_0(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"codes": _bit_fields(blocks[:, 2:], 4, 16, arrays), "factors": blocks[:, :2].view(arrays.float16)}


def _read_q5_0(blocks: Array, arrays: ModuleType) -> _Fields:
    low, fifth = _bit_fields(blocks[:, 6:], 4, 16, arrays), _bit_fields(blocks[:, 2:6], 1, 1, arrays)
    return {"codes": low | fifth << 4, "factors": blocks[:, :2].view(arrays.float16)}


def _read_q8_0(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"codes": blocks[:, 2:] ^ 128, "factors": blocks[:, :2].view(arrays.float16)}  # the file's are signed


def _read_q4_1(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"codes": _bit_fields(blocks[:, 4:], 4, 16, arrays), **_read_factors(blocks, arrays)}


def _read_q5_1(blocks: Array, arrays: ModuleType) -> _Fields:
    low, fifth = _bit_fields(blocks[:, 8:], 4, 16, arrays), _bit_fields(blocks[:, 4:8], 1, 1, arrays)
    return {"codes": low | fifth << 4, **_read_factors(blocks, arrays)}


def _read_q2_k(blocks: Array, arrays: ModuleType) -> _Fields:
    return {
        "codes": _bit_fields(blocks[:, 16:80], 2, 32, arrays),
        "scales": blocks[:, :16] & 15,
        "minimums": -(blocks[:, :16] >> 4).view(arrays.int8),  # the file's are subtracted
        **_read_factors(blocks[:, 80:], arrays),
    }


def _read_q3_k(blocks: Array, arrays: ModuleType) -> _Fields:
    low, third = _bit_fields(blocks[:, 32:96], 2, 32, arrays), _bit_fields(blocks[:, :32], 1, 32, arrays)
    scales = _bit_fields(blocks[:, 96:104], 4, 8, arrays) | _bit_fields(blocks[:, 104:108], 2, 4, arrays) << 4
    return {
        "codes": low | third << 2,
        "scales": scales.view(arrays.int8) - 32,
        "factors": blocks[:, 108:].view(arrays.float16),
    }


def _read_iq4_xs(blocks: Array, arrays: ModuleType) -> _Fields:
    scales = _bit_fields(blocks[:, 4:8], 4, 1, arrays) | _bit_fields(blocks[:, 2:4], 2, 1, arrays) << 4
    return {
        "codes": _bit_fields(blocks[:, 8:], 4, 16, arrays),
        "scales": scales.view(arrays.int8) - 32,
        "factors": blocks[:, :2].view(arrays.float16),
    }


def _read_q4_k(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"codes": _bit_fields(blocks[:, 16:], 4, 32, arrays), **_read_k_scales(blocks, arrays)}


def _read_q5_k(blocks: Array, arrays: ModuleType) -> _Fields:
    low, fifth = _bit_fields(blocks[:, 48:], 4, 32, arrays), _bit_fields(blocks[:, 16:48], 1, 32, arrays)
    return {"codes": low | fifth << 4, **_read_k_scales(blocks, arrays)}


def _read_q6_k(blocks: Array, arrays: ModuleType) -> _Fields:
    low, top = _bit_fields(blocks[:, :128], 4, 64, arrays), _bit_fields(blocks[:, 128:192], 2, 32, arrays)
    return {
        "codes": low | top << 4,
        "scales": blocks[:, 192:208].view(arrays.int8),
        "factors": blocks[:, 208:].view(arrays.float16),
    }


def _read_mxfp4(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"codes": _bit_fields(blocks[:, 1:], 4, 16, arrays), "factors": powers_of_two(blocks[:, :1], arrays)}


def _read_factors(blocks: Array, arrays: ModuleType) -> _Fields:
    return {"factors": blocks[:, 0:2].view(arrays.float16), "minimum_factors": blocks[:, 2:4].view(arrays.float16)}


def _read_k_scales(blocks: Array, arrays: ModuleType) -> _Fields:
    """Two factors, then eight scales and eight minimums of six bits in 12 bytes.

    The first four of each have a byte. The last four have a nibble, and their top two bits above the first four's.
    """
    first_scales, first_minimums, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    last_scales = (nibbles & 15) | (first_scales >> 6) << 4
    last_minimums = (nibbles >> 4) | (first_minimums >> 6) << 4
    minimums = arrays.concatenate([first_minimums & 63, last_minimums], 1)
    return {
        **_read_factors(blocks, arrays),
        "scales": arrays.concatenate([first_scales & 63, last_scales], 1),
        "minimums": -minimums.view(arrays.int8),  # the file's are subtracted
    }


def _bit_fields(data: Array, bits: int, run: int, arrays: ModuleType) -> Array:
    """GGUF's way of packing: `run` bytes hold that many codes in their lowest bits, then the next in the bits above."""
    runs, mask = data.reshape(len(data), -1, run), 2**bits - 1
    return arrays.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], 2).reshape(len(data), -1)


class GgufType(NamedTuple):
    number: int  # in a file's header
    block_columns: int
    block_bytes: int
    read: Callable[[Array, ModuleType], _Fields]


GGUF_TYPES = {
    Q4_0: GgufType(2, 32, 18, _read_q4_0),
    Q4_1: GgufType(3, 32, 20, _read_q4_1),
    Q5_0: GgufType(6, 32, 22, _read_q5_0),
    Q5_1: GgufType(7, 32, 24, _read_q5_1),
    Q8_0: GgufType(8, 32, 34, _read_q8_0),
    Q2_K: GgufType(10, 256, 84, _read_q2_k),
    Q3_K: GgufType(11, 256, 110, _read_q3_k),
    Q4_K: GgufType(12, 256, 144, _read_q4_k),
    Q5_K: GgufType(13, 256, 176, _read_q5_k),
    Q6_K: GgufType(14, 256, 210, _read_q6_k),
    IQ4_NL: GgufType(20, 32, 18, _read_q4_0),
    IQ4_XS: GgufType(23, 256, 136, _read_iq4_xs),
    MXFP4: GgufType(39, 32, 17, _read_mxfp4),
}
