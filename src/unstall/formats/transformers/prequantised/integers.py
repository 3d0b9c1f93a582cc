"""Integer codes packed into 32-bit words, under a scale and perhaps a zero point for each group of columns."""

import math
from typing import Literal

import numpy as np

from unstall.files.tensor_file import FLOATS
from unstall.formats.transformers.prequantised.declared import Declared
from unstall.formats.transformers.prequantised.module import (
    Module,
    QuantisedMatrix,
    covering,
    for_each_span,
    span_for,
    unpack_across,
    unpack_down,
)
from unstall.ir.encodings import Blocks, integers
from unstall.quant.codes import Codes

_WORDS, _INDICES = ("I32",), ("I32", "I64", "I16")
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of its eight outputs


class _Grouped(QuantisedMatrix):
    def __init__(
        self, module: Module, shape: tuple[int, int], bits: int, group: int, has_zeros: bool, group_index: str
    ) -> None:
        self.shape, self._module, self._group, self._group_index = shape, module, group, group_index
        self._bits: Literal[4, 8] = 4 if bits == 4 else 8
        self.encoding = integers(self._bits, span_for(group), has_zeros, permuted=self._order() is not None)

    def _order(self) -> np.ndarray | None:
        """As in `Codes`. None where the columns are in the inputs' order."""
        module, part, columns = self._module, self._group_index, self.shape[1]
        if part not in module.tensors:
            return None
        groups = module.tensor(part, _INDICES, (columns,), (0,)).whole()
        in_order = np.arange(columns) // self._group
        # Writers that had no order to record have left the tensor empty, or full of 0 or of -1.
        if np.array_equal(groups, in_order) or not groups.any() or (groups == -1).all():
            return None
        if len(beyond := groups[(groups < 0) | (groups > in_order[-1])]):
            module.reject(f"has an index out of range in its {part}: {beyond[0]}, with {in_order[-1] + 1} groups")
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            module.reject(f"has a {part} that does not give each group its {self._group} columns")
        return order

    def _codes(self, encoding: Blocks, start: int, stop: int) -> Codes:
        columns, codes, order = self.shape[1], self._unpacked(start, stop), None
        if encoding.permuted:
            order = self._order() if self.encoding.permuted else np.arange(columns, dtype=np.int32)
            codes = codes.take(np.asarray(order), axis=1)
        scales, zeros = self._scales(start, stop), self._zeros(start, stop)
        factors = for_each_span(scales, self._group, encoding, columns)
        zeros = None if zeros is None else for_each_span(zeros, self._group, encoding, columns)
        return Codes(encoding, codes, factors, zeros=zeros, order=order)

    def _unpacked(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def _scales(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def _zeros(self, start: int, stop: int) -> np.ndarray | None:
        raise NotImplementedError


class GptqOrAwq(_Grouped):
    """Both hold a matrix as (inputs, outputs). A word of GPTQ's has several inputs, and one of AWQ's eight outputs."""

    def __init__(self, module: Module, declared: Declared) -> None:
        self._words, self._stored_scales = module.matrix("qweight", _WORDS), module.matrix("scales", FLOATS)
        (groups, rows), (height, width) = self._stored_scales.shape, self._words.shape
        self._is_awq = width != rows
        # AWQ's width shows in its words. GPTQ's fill any number of inputs, so there it shows in its zero points'.
        packed_rows = width if self._is_awq else module.matrix("qzeros", _WORDS).shape[1]
        bits = _width(module, packed_rows, rows, (4,) if self._is_awq else (4, 8))
        columns = height if self._is_awq else height * 32 // bits
        self._stored_zeros = module.tensor("qzeros", _WORDS, (groups, packed_rows))
        self._places = _AWQ_PLACES if self._is_awq else None
        self._zero_offset = 0 if self._is_awq else declared.zero_offset
        # Some symmetric files are marked with the wrong version, and some asymmetric ones as symmetric.
        self._stored_middle: int | None = None
        if declared.symmetric:
            first = unpack_across(self._stored_zeros.rows(0, 1), bits)
            if (first == first[0, 0]).all() and 2 ** (bits - 1) - int(first[0, 0]) in (0, int(not self._is_awq)):
                self._stored_middle = int(first[0, 0])
        group = module.group_size(columns, groups, declared.group_sizes)
        super().__init__(module, (rows, columns), bits, group, self._stored_middle is None, "g_idx")

    def _unpacked(self, start: int, stop: int) -> np.ndarray:
        if not self._is_awq:
            return unpack_across(self._words.columns(start, stop).T, self._bits)
        first, end, wanted = covering(start, stop, 8)
        return unpack_down(self._words.columns(first, end).T, 4, _AWQ_PLACES)[wanted]

    def _scales(self, start: int, stop: int) -> np.ndarray:
        return self._module.scales("scales", self._stored_scales.columns(start, stop).T)

    def _zeros(self, start: int, stop: int) -> np.ndarray | None:
        first, end, wanted = covering(start, stop, 32 // self._bits)
        zeros = unpack_down(self._stored_zeros.columns(first, end).T, self._bits, self._places)[wanted]
        if self._stored_middle is None:
            # The first version stores one less. No writer makes a zero point past the largest code, so that is a 0.
            return (zeros + np.uint8(self._zero_offset)) & np.uint8(2**self._bits - 1)
        if (zeros != self._stored_middle).any():
            self._module.reject("has qzeros that differ, though its config says that it is symmetric")
        return None


class PackedIntegers(_Grouped):
    """compressed-tensors' `pack-quantized`. Its signed codes and zero points have half their range added."""

    def __init__(self, module: Module, declared: Declared) -> None:
        self._words = module.matrix("weight_packed", _WORDS)
        rows, width = self._words.shape
        *_, stated_rows, columns = module.tensor("weight_shape", _INDICES, (2,), (3,)).whole().tolist()
        if stated_rows != rows or not 0 < columns <= 32 * width:
            module.reject(f"has a weight_shape of {(stated_rows, columns)}, but {(rows, width)} words")
        bits = _width(module, width, columns, (4, 8))
        self._is_one_scale = math.prod(module.tensor("weight_scale", FLOATS).shape) == 1
        groups = 1 if self._is_one_scale else module.matrix("weight_scale", FLOATS).shape[1]
        if not self._is_one_scale:
            module.tensor("weight_scale", FLOATS, (rows, groups))
        # Early releases left the zero points unpacked.
        if has_zeros := "weight_zero_point" in module.tensors or declared.needs_zero_points:
            is_packed = module.tensor("weight_zero_point", (*_WORDS, "I8")).kind in _WORDS
            height = math.ceil(rows * bits / 32) if is_packed else rows
            module.tensor("weight_zero_point", (*_WORDS, "I8"), (height, groups))
        group = module.group_size(columns, groups, declared.group_sizes)
        super().__init__(module, (rows, columns), bits, group, has_zeros, "weight_g_idx")

    def _unpacked(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(unpack_across(self._words.rows(start, stop), self._bits)[:, : self.shape[1]])

    def _scales(self, start: int, stop: int) -> np.ndarray:
        stored = self._module.tensors["weight_scale"]
        values = np.resize(stored.whole(), (stop - start, 1)) if self._is_one_scale else stored.rows(start, stop)
        return self._module.scales("weight_scale", values)

    def _zeros(self, start: int, stop: int) -> np.ndarray | None:
        if not self.encoding.zero_point:
            return None
        stored = self._module.tensors["weight_zero_point"]
        if stored.kind in _WORDS:
            first, end, wanted = covering(start, stop, 32 // self._bits)
            return unpack_down(stored.rows(first, end), self._bits)[wanted]
        zeros = stored.rows(start, stop).view(np.uint8) + np.uint8(2 ** (self._bits - 1))
        if zeros.max() >= 2**self._bits:
            self._module.reject(f"has a weight_zero_point out of the range of {self._bits} bits")
        return zeros


def _width(module: Module, words: int, codes: int, widths: tuple[int, ...]) -> int:
    """The bits of a code, where so many words hold so many codes."""
    for bits in widths:
        if math.ceil(codes * bits / 32) == words:
            return bits
    module.refuse(f"a width of {32 * words / codes:.3g} bits")
