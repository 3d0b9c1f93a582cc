"""Quantising on the device, and the packed layout."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.gpu.blocks import GGUF, SAFETENSORS, random_source
from tests.support.opening import open_whole
from tests.support.quantised import CodesSource, random_codes, relative_error, with_large_inputs
from tests.support.specs import SPECS, make_step, random_weights
from unstall.backends.torch import matrices
from unstall.backends.torch.quantize import quantize
from unstall.backends.traits import TORCH
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import BFLOAT16, INT4, INT8, INT8_ROWS, NVFP4, fp8, integers, nf4
from unstall.ir.operands import Matrix
from unstall.ir.weights import ArraySource
from unstall.placement.settings import BackendSettings
from unstall.quant.gguf_blocks import GGUF_TYPES

VALUES = np.random.default_rng(0).standard_normal((40, 512), np.float32)
PERMUTED = integers(4, 64, True, permuted=True)


def round_trip(values, encoding, importance=None):
    matrix = Matrix("w", *values.shape, encoding)
    stored = matrices.upload_matrix(matrix, ArraySource(values), torch.device("cpu"), importance=importance)
    return stored, stored.decode(slice(None), torch.float32).numpy()


@pytest.mark.parametrize(("encoding", "error"), [(BFLOAT16, 0.002), (INT8, 0.008), (INT4, 0.078)])
@pytest.mark.parametrize("columns", [512, 77])
def test_values_survive(encoding, error, columns, monkeypatch):
    monkeypatch.setattr(matrices, "_CPU_CHUNK_VALUES", 1000)
    values = VALUES[:, :columns]
    assert np.sqrt(np.mean((round_trip(values, encoding)[1] - values) ** 2)) < error


def test_int4_is_of_the_shared_family_and_takes_four_and_a_half_bits():
    rows = quantize(torch.from_numpy(VALUES), INT4).unpack(np.asarray)
    stored, decoded = round_trip(VALUES, INT4)
    np.testing.assert_allclose(decoded, rows.decode(), atol=1e-5)
    assert stored.nbytes == VALUES.size * 4.5 / 8 + 4 * len(VALUES)


@pytest.mark.parametrize("size", [1e-5, 0.02, 1e4])  # factors that are subnormal, usual, and too large to lift
@pytest.mark.parametrize("encoding", [*GGUF, *SAFETENSORS, PERMUTED], ids=lambda encoding: encoding.name)
def test_repacking_changes_no_value(encoding, size, monkeypatch):
    monkeypatch.setattr(matrices, "_CPU_CHUNK_VALUES", 3000)
    matrix = Matrix("w", 14, 3 * encoding.span if encoding in GGUF else 208, encoding, count=2)
    source = random_source(matrix, size)
    stored = matrices.upload_matrix(matrix, source, torch.device("cpu"))
    np.testing.assert_array_equal(stored.decode(slice(None), torch.float32), source.read(0, 14))
    np.testing.assert_array_equal(stored.decode(torch.tensor([7, 2]), torch.float32), source.read(0, 14)[[7, 2]])


def test_a_float32_scale_gives_its_lowest_byte_to_the_zero_point():
    codes = random_codes(integers(8, 32, True), 9, 256)
    stored = matrices.upload_matrix(Matrix("w", 9, 256, codes.encoding), CodesSource(codes), torch.device("cpu"))
    np.testing.assert_allclose(stored.decode(slice(None), torch.float32), codes.decode(), rtol=2**-16 + 2**-22)


# For a weight, with scales of 16 bits or, for nf4, nested ones of 8.
FILE_BITS = {
    **{encoding: 8 * kind.block_bytes / kind.block_columns for encoding, kind in GGUF_TYPES.items()},
    **{integers(bits, span): bits + 16 / span for bits in (4, 8) for span in (32, 64, 128)},
    **{integers(bits, span, True): bits + (16 + bits) / span for bits in (4, 8) for span in (32, 64, 128)},
    INT8_ROWS: 8,
    fp8(128): 8,
    NVFP4: 4.5,
    nf4(64): 4.125,
}


@pytest.mark.parametrize("encoding", FILE_BITS, ids=lambda encoding: encoding.name)
def test_a_matrix_takes_little_more_than_in_its_file(encoding):
    for columns in (576, 768, 896, 2880, 4096):
        if columns % encoding.column_multiple == 0:
            held = TORCH.weight_bytes(Matrix("w", 256, columns, encoding))
            assert 8 * held / (256 * columns) <= 1.15 * FILE_BITS[encoding]


def test_an_op_that_cannot_gather_its_inputs_refuses_permuted_columns():
    spec = SPECS["grouped-rotary"]
    settings = BackendSettings("float32", 64, cache_tokens=64, stored={"embedding": PERMUTED})
    with pytest.raises(UnsupportedError, match="cannot run embedding with its columns reordered"):
        open_whole("torch", spec, random_weights(spec), settings)


@pytest.mark.parametrize("encoding", [*GGUF, *SAFETENSORS, PERMUTED], ids=lambda encoding: encoding.name)
def test_repacked_sizes_are_those_that_the_planner_counts(encoding):
    for columns in (768, 4096, 11008):
        matrix = Matrix("w", 64, columns, encoding)
        assert matrices.allocate(matrix, torch.device("meta")).nbytes == TORCH.weight_bytes(matrix)


def test_importance_moves_the_error_to_other_columns():
    importance = np.ones(512, np.float32)
    importance[::32] = 1000
    plain, weighted = (
        np.abs(round_trip(VALUES, INT4, given)[1] - VALUES)[:, ::32].mean() for given in (None, importance)
    )
    assert weighted < 0.6 * plain


@pytest.mark.parametrize("encoding", [INT8, INT4])
def test_flat_and_one_sided_rows(encoding):
    values = np.stack([np.zeros(64), np.full(64, 3.0), np.full(64, -2.0), np.linspace(1, 2, 64)]).astype(np.float32)
    np.testing.assert_allclose(round_trip(values, encoding)[1], values, atol=0.08)


@pytest.mark.filterwarnings("error")
def test_read_only_bfloat16_is_taken_as_it_is():
    values = VALUES.astype(ml_dtypes.bfloat16)
    values.flags.writeable = False
    np.testing.assert_array_equal(round_trip(values, BFLOAT16)[1], values.astype(np.float32))


def test_calibration_brings_int4_closer_when_some_inputs_are_large():
    spec = SPECS["grouped-rotary"]
    weights, rng = with_large_inputs(random_weights(spec)), np.random.default_rng(0)
    step = make_step((rng.integers(0, 203, 60), 0, range(4)))

    def opened(quantize, calibration=()):
        settings = BackendSettings("float32", 64, quantize, "float32", cache_tokens=64)
        return open_whole("torch", spec, weights, settings, calibration=calibration)

    text = tuple(tuple(rng.integers(0, 203, length)) for length in (200, 90))  # longer than the model's own cache
    exact = opened(None)
    assert relative_error(opened("int4", text), exact, step) < 0.8 * relative_error(opened("int4"), exact, step)
