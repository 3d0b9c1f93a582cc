"""The interpreter cannot run inline PTX, so these few instructions are evaluated here, for every possible word."""

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("triton")

from unstall.backends.torch.kernels.unpack import field_code

WORDS = np.arange(2**16, dtype=np.uint16)


def evaluate(code, words):
    registers = {"$1": words.view(np.uint32)}
    for instruction in code.strip("{ }").split(";")[1:-1]:
        name, target, *operands = instruction.replace(",", "").split()
        values = [registers[x] if x in registers else np.uint32([int(x, 0)]) for x in operands]
        if name == "mov.b32":
            result = values[0]
        elif name == "shr.u32":
            result = values[0] >> values[1]
        elif name == "lop3.b32":
            a, b, c, table = values
            result = sum(
                (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                for row in range(8)
                if table[0] >> row & 1
            )
        else:
            kind = {"fma.rn.bf16x2": ml_dtypes.bfloat16, "fma.rn.f16x2": np.float16}[name]
            a, b, c = (x.view(kind).astype(float).reshape(-1, 2) for x in values)
            result = (a * b + c).astype(kind).ravel()
        registers[target] = result
    return registers["$0"].astype(float)


@pytest.mark.parametrize("bfloat", [False, True])
@pytest.mark.parametrize(
    ("shift", "width", "times"),
    [(0, 4, 1), (4, 4, 1), (8, 4, 1), (12, 4, 1), (0, 7, 1), (8, 7, -8), (0, 8, 1), (8, 8, 1)],
)
def test_each_field_becomes_its_exact_value(shift, width, times, bfloat):
    words = np.random.default_rng(0).permutation(WORDS)
    field = (words >> shift & 2**width - 1).astype(np.uint8).view(np.int8)
    np.testing.assert_array_equal(
        evaluate(field_code(shift, width, width == 8, times, bfloat), words), field * float(times)
    )
