"""Codes that lie in bytes, in order: FP8 and int8 under a grid of scales, and NVFP4 and MXFP4."""

import math
from typing import cast

import numpy as np

from unstall.files.tensor_file import StoredTensor
from unstall.formats.transformers.prequantised.declared import Declared
from unstall.formats.transformers.prequantised.module import (
    EXPONENTS,
    SCALES,
    Module,
    QuantisedMatrix,
    covering,
    eight_bits,
    for_each_span,
    unpack_across,
    whole_row,
)
from unstall.ir.encodings import MXFP4, NVFP4, Blocks
from unstall.quant.codes import Codes

_MIDDLE = np.uint8(128)  # flipping this bit turns a signed byte into a code
_E4M3_NAN = 0x7F  # with either sign


class ScaledBytes(QuantisedMatrix):
    """A scale serves the whole matrix, a row, a group within a row, or a block of rows and columns."""

    def __init__(self, module: Module, declared: Declared, is_transposed: bool = False) -> None:
        self._module, self._declared, self._is_transposed = module, declared, is_transposed
        self._bytes = module.matrix("weight", ("F8_E4M3", "I8"))
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        self._part = "weight_scale_inv" if "weight_scale_inv" in module.tensors else "weight_scale"
        if module.tensors.keys() & {"SCB", "weight_format"}:
            self._part = "SCB"
        if "weight_format" in module.tensors and module.tensor("weight_format", ("U8", "I64"), (), (1,)).whole().item():
            module.refuse("bitsandbytes' int8 in one GPU's own order")
        stored = module.tensor(self._part, SCALES)
        self._grid = _grid_of(module, self._part, stored)
        is_float = self._bytes.kind != "I8"
        has_zeros = not is_float and ("weight_zero_point" in module.tensors or declared.needs_zero_points)
        if has_zeros:
            module.tensor("weight_zero_point", ("I8",), stored.shape)
        self.shape = self._bytes.shape
        if is_transposed:
            self.shape, self._grid = self.shape[::-1], self._grid[::-1]
        self._block_rows = self._rows_in_block()
        self._group = module.group_size(self.shape[1], self._grid[1], declared.group_sizes)
        self.encoding = eight_bits(is_float, None if self._grid[1] == 1 else self._group, has_zeros)

    def transposed(self) -> "ScaledBytes":
        return ScaledBytes(self._module, self._declared, not self._is_transposed)

    def _rows_in_block(self) -> int:
        rows, blocks = self.shape[0], self._grid[0]
        for size in (1, whole_row(rows), *self._declared.block_rows):
            if math.ceil(rows / size) == blocks:
                return size
        self._module.reject(
            f"has {blocks} rows of {self._part} for its {rows}, which fits no block size that is declared"
        )

    def _codes(self, encoding: Blocks, start: int, stop: int) -> Codes:
        stored = self._bytes.columns(start, stop).T if self._is_transposed else self._bytes.rows(start, stop)
        codes = np.ascontiguousarray(stored).view(np.uint8)
        factors = self._module.scales(self._part, self._spread(self._part, encoding, start, stop))
        if self._part == "SCB":  # a row's largest size
            factors /= 127
        if encoding.table:
            if (codes & 0x7F).max() == _E4M3_NAN:
                self._module.reject("has a weight that is not a number")
            return Codes(encoding, codes, factors)
        zeros = None
        if encoding.zero_point:
            zeros = self._spread("weight_zero_point", encoding, start, stop).view(np.uint8) ^ _MIDDLE
        order = np.arange(self.shape[1], dtype=np.int32) if encoding.permuted else None
        return Codes(encoding, codes ^ _MIDDLE, factors, zeros=zeros, order=order)

    def _spread(self, part: str, encoding: Blocks, start: int, stop: int) -> np.ndarray:
        """A value of the grid for each span of each of these rows."""
        tensor, (first, end, _) = self._module.tensors[part], covering(start, stop, self._block_rows)
        if self._is_transposed:
            blocks = tensor.whole().reshape(self._grid[::-1]).T[first:end]
        else:
            blocks = (tensor.rows(first, end) if tensor.shape else tensor.whole()).reshape(-1, self._grid[1])
        rows = blocks[np.arange(start, stop) // self._block_rows - first]
        return for_each_span(rows, self._group, encoding, self.shape[1])


def _grid_of(module: Module, part: str, scales: StoredTensor) -> tuple[int, ...]:
    match scales.shape:
        case ():
            return 1, 1
        case (rows,) if rows:
            return rows, 1
        case (rows, columns) | (rows, 1, columns, 1) if rows and columns:
            return rows, columns
    module.reject(f"has a {part} of shape {scales.shape}")


class FourBitFloats(QuantisedMatrix):
    """NVFP4 or MXFP4. Two E2M1 codes share a byte, the first in its low bits."""

    def __init__(self, module: Module, part: str) -> None:
        self._module, self._pairs = module, module.matrix(part, ("U8",))
        rows, columns = self.shape = self._pairs.shape[0], 2 * self._pairs.shape[1]
        self._scales = module.matrix("weight_scale", ("F8_E4M3", *EXPONENTS))
        self.encoding = MXFP4 if self._scales.kind in EXPONENTS else NVFP4
        group = cast(int, self.encoding.span or self.encoding.group)
        if self._scales.shape[1] * group != columns:
            module.refuse(f"{self.encoding.name.upper()} with a group size of {columns / self._scales.shape[1]:.4g}")
        module.tensor("weight_scale", (self._scales.kind,), (rows, columns // group))
        if self.encoding == NVFP4:
            # compressed-tensors divides by its global scale, and ModelOpt multiplies by its own.
            name = "weight_global_scale" if part == "weight_packed" else "weight_scale_2"
            value = np.array([[module.scalar(name)]], np.float32)
            with np.errstate(divide="ignore", over="ignore"):
                self._factor = module.scales(name, 1 / value if part == "weight_packed" else value)

    def _codes(self, encoding: Blocks, start: int, stop: int) -> Codes:
        codes, scales = unpack_across(self._pairs.rows(start, stop), 4), self._scales.rows(start, stop)
        if encoding == MXFP4:
            return Codes(encoding, codes, self._module.scales("weight_scale", scales))
        scales = scales.view(np.uint8)
        if (scales >= _E4M3_NAN).any():
            self._module.reject("has a weight_scale that is negative or not a number")
        return Codes(encoding, codes, self._factor.repeat(stop - start, axis=0), scales)
