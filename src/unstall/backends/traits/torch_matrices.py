"""The tensors in which the PyTorch back end holds a matrix, for its allocator and for the planner.

backends/torch/layouts/ says what they hold.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from unstall.backends.traits.torch_tensors import Tensor
from unstall.core.errors import UnsupportedError
from unstall.core.sizes import divide_up, round_up
from unstall.ir import encodings
from unstall.ir.encodings import Blocks, Encoding, Floats
from unstall.ir.operands import Matrix
from unstall.ir.ops import Op

GROUP, SPAN = 32, 256  # the columns under each item of `scales`, and under the factors of GGUF's K types
ALIGNMENT = 512  # of a tensor in staging memory, as of one that torch allocates


class Planes(NamedTuple):
    """One form of layouts/planes.py. The kinds of scale are:

                in `scales`, for each group              in `spans`, for each span
    half        a float16
    exponent    a float32's exponent, in half the item
    e4m3        two 8-bit floats
    single                                               a float32
    zeroed                                               a float32 whose lowest byte is given to a zero point
    halves                                               two float16: the factor, and minus that of the minimums
    one         a scale                                  the same
    two         a scale for each half of the group       the same
    minimum     a scale and a minimum                    the same
    nibbles     both of those for each half              the same
    """

    codes: str  # "integers", "e2m1", "e4m3", or one of `TABLES`
    scales: str
    span: int = 0  # none

    @property
    def name(self) -> str:
        """Kernels are told their layout by a string, which any version of Triton can take as a constant."""
        return f"planes_{self.codes}_{self.scales}_{self.span}"

    @classmethod
    def named(cls, name: str) -> "Planes":
        _, codes, scales, span = name.split("_")
        return cls(codes, scales, int(span))

    @property
    def step_columns(self) -> int:
        if self.scales in _ONLY_SPANS:
            return self.span
        return GROUP // 2 if self.scales in ("e4m3", "two", "nibbles") else GROUP


TABLES = {"iq4": encodings.IQ4, "nf4": encodings.NF4}  # any sixteen values will do
_CODES = {None: "integers", encodings.E2M1: "e2m1", encodings.E4M3: "e4m3"} | {t: name for name, t in TABLES.items()}
_ONLY_SPANS = ("single", "zeroed", "halves")
_SCALES = {
    **dict.fromkeys((encodings.Q4_0, encodings.Q5_0, encodings.Q8_0, encodings.IQ4_NL), "half"),
    encodings.MXFP4: "exponent",
    encodings.NVFP4: "e4m3",
    **{encoding: "zeroed" if encoding.zero_point else "single" for encoding in encodings.FLOAT_SCALED},
    **dict.fromkeys((encodings.Q4_1, encodings.Q5_1), "halves"),
    encodings.IQ4_XS: "one",
    **dict.fromkeys((encodings.Q3_K, encodings.Q6_K), "two"),
    **dict.fromkeys((encodings.Q4_K, encodings.Q5_K), "minimum"),
    encodings.Q2_K: "nibbles",
}


def _planes_of(encoding: Blocks) -> Planes:
    scales = _SCALES[encoding]
    span = None if scales in ("half", "exponent") else encoding.span
    return Planes(_CODES[encoding.table], scales, span or 0)


# Every encoding that the back end runs. Those in planes may also be permuted.
LAYOUTS: dict[Encoding, str] = {
    **dict.fromkeys((encodings.FLOAT32, encodings.BFLOAT16, encodings.FLOAT16), "floats"),
    **dict.fromkeys((encodings.INT8, encodings.INT8_ROWS, encodings.INT4), "words"),
    **{encoding: _planes_of(encoding).name for encoding in _SCALES},
}


def layout_of(matrix: Matrix) -> str:
    encoding = matrix.encoding
    if isinstance(encoding, Blocks) and encoding.permuted and replace(encoding, permuted=False) in _SCALES:
        encoding = replace(encoding, permuted=False)
    if encoding not in LAYOUTS:
        raise UnsupportedError(
            f"{matrix.name} is in {encoding.name}, for which the torch back end has no kernels. "
            "Use backend='native', or a file of another type."
        )
    return LAYOUTS[encoding]


def matrix_tensors(matrix: Matrix) -> dict[str, Tensor]:
    """By the field of `DeviceMatrix` that each is."""
    layout, encoding, rows = layout_of(matrix), matrix.encoding, matrix.rows
    if isinstance(encoding, Floats):
        return {"values": Tensor(matrix.shape, encoding.name)}
    if layout != "words":
        return _plane_tensors(matrix, encoding, Planes.named(layout))
    columns = round_up(matrix.columns, 8 * GROUP if encoding.group else 2 * GROUP)  # 16 bytes of scales, or two runs
    tensors = {"values": Tensor((rows, columns * encoding.bits // 16), "int16"), "factors": Tensor((rows,))}
    if encoding.group:
        tensors["scales"] = Tensor((rows, columns // GROUP), "int16")
    return tensors


def _plane_tensors(matrix: Matrix, encoding: Blocks, planes: Planes) -> dict[str, Tensor]:
    """The rows of codes and of `scales` are padded to 16 bytes."""
    rows, groups, low = matrix.rows, divide_up(matrix.columns, GROUP), low_bits(encoding.bits)
    tensors = {"values": Tensor((rows, groups * low), "int32"), "factors": Tensor((rows,))}
    if encoding.bits > low:
        tensors["high"] = Tensor((rows, round_up(groups * (encoding.bits - low), 4)), "int32")
    if planes.scales not in _ONLY_SPANS:
        items = divide_up(groups, 2) if planes.scales == "exponent" else groups
        tensors["scales"] = Tensor((rows, round_up(items, 8)), "int16")
    if planes.span:
        tensors["spans"] = Tensor((rows, divide_up(matrix.columns, planes.span)), "int32")
    if planes.codes in TABLES:
        tensors["table"] = Tensor((16,))
    if encoding.permuted:
        tensors["order"] = Tensor((matrix.count, matrix.columns), "int32")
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
    return 1 << bits.bit_length() - 1
