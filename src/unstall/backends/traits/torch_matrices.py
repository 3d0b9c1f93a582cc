"""The tensors in which the PyTorch back end holds a matrix, for its allocator and for the planner.

backends/torch/layouts/ says what they hold.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from unstall.backends.traits.torch_tensors import Tensor
from unstall.core.errors import UnsupportedError
from unstall.core.sizes import round_up
from unstall.ir import encodings
from unstall.ir.encodings import Encoding, Floats
from unstall.ir.operands import Matrix
from unstall.ir.ops import Op

LayoutName = Literal["floats", "words", "planes", "e2m1"]

GROUP, SPAN = 32, 256  # the columns under each item of `scales`, and of `spans`
COLUMN_MULTIPLE = 256  # to which rows of codes are padded. It keeps each row of scales on a 16-byte boundary
ALIGNMENT = 512  # of a tensor in staging memory, as of one that torch allocates

# Every encoding that the back end runs.
LAYOUTS: dict[Encoding, LayoutName] = {
    encodings.FLOAT32: "floats",
    encodings.BFLOAT16: "floats",
    encodings.FLOAT16: "floats",
    encodings.INT8: "words",
    encodings.INT4: "words",
    encodings.Q4_0: "planes",
    encodings.Q5_0: "planes",
    encodings.Q8_0: "planes",
    encodings.Q4_K: "planes",
    encodings.Q5_K: "planes",
    encodings.Q6_K: "planes",
    encodings.MXFP4: "e2m1",
}


def layout_of(matrix: Matrix) -> LayoutName:
    if matrix.encoding not in LAYOUTS:
        raise UnsupportedError(
            f"{matrix.name} is in {matrix.encoding.name}, for which the torch back end has no kernels. "
            "Use backend='native', or a file of another type."
        )
    return LAYOUTS[matrix.encoding]


def matrix_tensors(matrix: Matrix) -> dict[str, Tensor]:
    """By the field of `DeviceMatrix` that each is."""
    layout, encoding, rows = layout_of(matrix), matrix.encoding, matrix.rows
    if isinstance(encoding, Floats):
        return {"values": Tensor(matrix.shape, encoding.name)}
    columns = round_up(matrix.columns, COLUMN_MULTIPLE)
    tensors = {"factors": Tensor((rows,))}
    if layout == "e2m1":  # only the exponents are padded, to 16 bytes a row
        exponents = Tensor((rows, round_up(matrix.columns // GROUP, 16) // 2), "int16")
        return {"values": Tensor((rows, matrix.columns // 8), "int32"), "scales": exponents, **tensors}
    if encoding.group or encoding.span:
        tensors["scales"] = Tensor((rows, columns // GROUP), "int16")
    if layout == "words":
        return {"values": Tensor((rows, columns * encoding.bits // 16), "int16"), **tensors}
    low = low_bits(encoding.bits)
    tensors["values"] = Tensor((rows, columns * low // 32), "int32")
    if encoding.bits > low:
        tensors["high"] = Tensor((rows, columns * (encoding.bits - low) // 32), "int32")
    if encoding.span == SPAN:
        tensors["spans"] = Tensor((rows, columns // SPAN), "int32")
    return tensors


def staged_bytes(matrix: Matrix) -> int:
    return sum(round_up(tensor.nbytes, ALIGNMENT) for tensor in matrix_tensors(matrix).values())


def staging_places(op: Op) -> dict[str, int]:
    """The byte of staging memory at which each of its streamed matrices starts."""
    sizes = {matrix.name: staged_bytes(matrix) for matrix in op.matrices if matrix.streamed}
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def staging_bytes(ops: Sequence[Op]) -> int:
    return max((sum(staged_bytes(matrix) for matrix in op.matrices if matrix.streamed) for op in ops), default=0)


def low_bits(bits: int) -> int:
    """Those of a code that are in the first of the planes."""
    return 8 if bits == 8 else 4
