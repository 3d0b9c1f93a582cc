"""The types that a GGUF file holds tensors in."""

import ml_dtypes
import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.encodings import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Encoding,
)
from unstall.quant.gguf_blocks import GGUF_TYPES


@frozen
class Kind:
    number: int
    name: str
    block_values: int
    block_bytes: int
    encoding: Encoding | None = None  # None: no kernel runs it

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_values * self.block_bytes

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """From bytes of shape (rows, bytes). `NotImplementedError` for a type that is not a weight's."""
        if self.name in _FLOATS:
            return np.require(rows.view(_FLOATS[self.name]), np.float32 if self.name == "F64" else None, ["C", "A"])
        import gguf

        if not len(rows):  # the package cannot take none, and the question is whether it knows the type
            self.decode(np.zeros((1, self.block_bytes), np.uint8))
            return np.empty((0, rows.shape[1] // self.block_bytes * self.block_values), np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            return gguf.dequantize(rows, gguf.GGMLQuantizationType(self.number))


_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "F64": "<f8"}
# Listed here so that a file with no others loads without importing the gguf package, which takes 50 ms.
_COMMON = (
    Kind(0, "F32", 1, 4, FLOAT32),
    Kind(1, "F16", 1, 2, FLOAT16),
    Kind(30, "BF16", 1, 2, BFLOAT16),
    Kind(28, "F64", 1, 8, FLOAT32),
    *(
        Kind(known.number, encoding.name.upper(), known.block_columns, known.block_bytes, encoding)
        for encoding, known in GGUF_TYPES.items()
    ),
)
_BY_NUMBER = {kind.number: kind for kind in _COMMON}


def kind_numbered(number: int) -> Kind | None:
    if number in _BY_NUMBER:
        return _BY_NUMBER[number]
    import gguf

    sizes = gguf.GGML_QUANT_SIZES.items()
    return next((Kind(number, known.name, *size) for known, size in sizes if known == number), None)


def common_encoding(first: Encoding | None, second: Encoding | None) -> Encoding | None:
    """One that holds every value of both exactly, if any does without decoding."""
    pair = {first, second}
    if len(pair) == 1:
        return first
    if pair <= {Q4_0, Q5_0, Q8_0}:
        return Q8_0
    for narrower, wider in ((Q4_1, Q5_1), (Q4_K, Q5_K), (Q3_K, Q6_K)):
        if pair == {narrower, wider}:
            return wider
    return FLOAT32 if pair <= {FLOAT32, FLOAT16, BFLOAT16} else None
