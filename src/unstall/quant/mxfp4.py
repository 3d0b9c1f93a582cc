"""The importer for MXFP4 as safetensors files hold it. GGUF's form is in `gguf_blocks.py`."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import ClassVar

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.encodings import MXFP4, Blocks
from unstall.ir.weights import Array, CodedRows
from unstall.quant.codes import Codes, powers_of_two

BLOCK_COLUMNS = 32


@frozen
class Mxfp4Pairs:
    """Rows that are still as their file has them. Neighbouring codes share a byte, the first in its low bits."""

    encoding: ClassVar[Blocks] = MXFP4

    pairs: np.ndarray  # uint8 (rows, columns / 2)
    exponents: np.ndarray  # uint8 (rows, blocks)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pairs), 2 * self.pairs.shape[1]

    def unpack(self, move: Callable[[np.ndarray], Array] = np.asarray, arrays: ModuleType = np) -> Codes:
        pairs = move(self.pairs)
        codes = arrays.stack([pairs & 15, pairs >> 4], 2).reshape(self.shape)
        return Codes(MXFP4, codes, powers_of_two(move(self.exponents), arrays))

    def pick(self, rows: np.ndarray) -> "Mxfp4Pairs":
        return Mxfp4Pairs(self.pairs[rows], self.exponents[rows])

    def cut(self, columns: range) -> "Mxfp4Pairs":
        blocks = slice(columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS)
        return Mxfp4Pairs(self.pairs[:, columns.start // 2 : columns.stop // 2], self.exponents[:, blocks])

    def followed_by(self, later: Sequence[CodedRows]) -> CodedRows:
        alike = [rows for rows in (self, *later) if isinstance(rows, Mxfp4Pairs)]
        if len(alike) <= len(later):
            return self.unpack().followed_by(later)
        return Mxfp4Pairs(np.vstack([rows.pairs for rows in alike]), np.vstack([rows.exponents for rows in alike]))
