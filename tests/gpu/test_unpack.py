"""The inline PTX that turns codes into floats, for every possible word."""

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("triton")

from tests.gpu.ptx import evaluate
from unstall.backends.torch.kernels.codes import CHOICES, centring_code
from unstall.backends.torch.kernels.unpack import field_code

WORDS = np.arange(2**16, dtype=np.uint16)


def evaluated(code, words, bfloat, *rest):
    return evaluate(code, words.view(np.uint32), *rest).view(ml_dtypes.bfloat16 if bfloat else np.float16).astype(float)


@pytest.mark.parametrize("bfloat", [False, True])
@pytest.mark.parametrize(
    ("shift", "width", "times"),
    [(0, 4, 1), (4, 4, 1), (8, 4, 1), (12, 4, 1), (0, 7, 1), (8, 7, -8), (0, 8, 1), (8, 8, 1)],
)
def test_each_field_becomes_its_exact_value(shift, width, times, bfloat):
    words = np.random.default_rng(0).permutation(WORDS)
    field = (words >> shift & 2**width - 1).astype(np.uint8).view(np.int8)
    values = evaluated(field_code(shift, width, width == 8, times, bfloat), words, bfloat)
    np.testing.assert_array_equal(values, field * float(times))


@pytest.mark.parametrize("bfloat", [False, True])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_each_of_ggufs_codes_becomes_its_exact_value(bits, bfloat):
    codes = np.random.default_rng(0).permutation(WORDS).view(np.uint8) >> 8 - bits
    offset = np.full(2, -(128 if bfloat else 1024) - 2 ** (bits - 1), ml_dtypes.bfloat16 if bfloat else np.float16)
    for half, choice in enumerate(CHOICES.value):
        values = evaluated(centring_code(choice, bits, bfloat), codes, bfloat, offset.view(np.uint32))
        np.testing.assert_array_equal(values, codes.reshape(-1, 2, 2)[:, half].ravel() - 2.0 ** (bits - 1))
