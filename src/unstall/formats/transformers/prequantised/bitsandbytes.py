"""bitsandbytes' nf4: all of a matrix's codes in one run, the first of each pair in the high bits."""

import copy
import json
import math

import numpy as np

from unstall.families.config import MAX_SIZE, Config
from unstall.files.tensor_file import FLOATS, StoredTensor
from unstall.formats.transformers.prequantised.module import Module, QuantisedMatrix, covering, span_for
from unstall.ir.encodings import NF4, SPANS, Blocks, nf4
from unstall.quant.codes import Codes

STATE = "weight.quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096


class Nf4(QuantisedMatrix):
    """It is a `Stack` too, if its shape has an axis for experts."""

    def __init__(self, module: Module) -> None:
        self._module, self._first_row = module, 0
        state = _state(module)
        self.shape = _shape(module, state)
        weights, self._block = math.prod(self.shape), state.count("blocksize")
        # Blocks run on from one row into the next.
        span = span_for(math.gcd(self._block, self.shape[-1]))
        if span < SPANS[0]:
            module.refuse(f"a group size of {self._block} over rows of {self.shape[-1]}, not multiples of {SPANS[0]}")
        self.encoding = nf4(span)
        # For FSDP, the bytes may be saved as floats.
        self._pairs = module.tensor("weight", ("U8", *FLOATS))
        if 2 * self._pairs.nbytes != weights or self._pairs.shape[1:] not in ((), (1,)):
            module.reject(f"has a weight of shape {self._pairs.shape}, which does not hold {self.shape} codes")
        if not np.allclose(module.tensor("weight.quant_map", FLOATS, (16,)).whole().astype(np.float32), NF4, atol=4e-3):
            module.refuse("a quant_map that is not nf4's")
        blocks, is_nested = math.ceil(weights / self._block), "nested_blocksize" in state.values
        self._maxima = module.tensor("weight.absmax", ("U8",) if is_nested else FLOATS, (blocks,))
        self._nested = _Nested(module, state, blocks) if is_nested else None

    def member(self, index: int) -> "Nf4":
        one = copy.copy(self)
        one.shape, one._first_row = self.shape[1:], index * self.shape[1]
        return one

    def _codes(self, encoding: Blocks, start: int, stop: int) -> Codes:
        first, end = ((self._first_row + row) * self.shape[1] for row in (start, stop))
        pairs = self._pairs.read_bytes(first // 2, end // 2).astype(np.uint16)
        codes = ((pairs >> 4 | pairs << 8) & 0x0F0F).view(np.uint8)
        first_block, end_block, _ = covering(first, end, self._block)
        maxima = self._maxima.rows(first_block, end_block)
        maxima = self._nested.decode(maxima, first_block) if self._nested else maxima
        factors = self._module.scales("absmax", maxima)[
            np.arange(first, end, encoding.span) // self._block - first_block
        ]
        return Codes(encoding, codes.reshape(stop - start, -1), factors.reshape(stop - start, -1))


class _Nested:
    """Double quantisation: each block's largest size is itself a byte, under a table and a scale."""

    def __init__(self, module: Module, state: Config, blocks: int) -> None:
        self._block, self._offset = state.count("nested_blocksize"), state.optional_number("nested_offset") or 0.0
        self._table = module.tensor("weight.nested_quant_map", FLOATS, (256,))
        self._maxima = module.tensor("weight.nested_absmax", FLOATS, (math.ceil(blocks / self._block),))

    def decode(self, codes: np.ndarray, first: int) -> np.ndarray:
        start, stop, _ = covering(first, first + len(codes), self._block)
        maxima = self._maxima.rows(start, stop)[np.arange(first, first + len(codes)) // self._block - start]
        return self._table.whole().astype(np.float32)[codes] * maxima.astype(np.float32) + np.float32(self._offset)


def _state(module: Module) -> Config:
    if f"{STATE}fp4" in module.tensors:
        module.refuse("bitsandbytes' fp4")
    tensor: StoredTensor = module.tensor(f"{STATE}nf4", ("U8",))
    try:
        values = json.loads(tensor.read_bytes(0, min(tensor.nbytes, _MAX_STATE_BYTES)).tobytes())
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        module.reject("has a quant_state that is not a JSON object")
    return Config(f"{module.name:.200} in {module.checkpoint}", values, prefix="quant_state.")


def _shape(module: Module, state: Config) -> tuple[int, ...]:
    shape = state.get("shape")
    if not isinstance(shape, list) or len(shape) not in (2, 3):
        module.reject("has a quant_state with no matrix's shape")
    return tuple(state.with_values({"shape": size}).count("shape", most=MAX_SIZE) for size in shape)
