"""The interchange form: what an importer yields, views keep and both back ends pack."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.gpu.blocks import GGUF, RandomBlocks
from tests.native.probes import feed, open_ops, outputs, stored
from tests.support.opening import open_whole
from tests.support.quantised import CodesSource, random_codes
from tests.support.specs import SPECS, random_weights
from unstall.backends.torch.matrices import upload_matrix
from unstall.backends.traits.torch_matrices import LAYOUTS
from unstall.core.errors import UnsupportedError
from unstall.ir import encodings
from unstall.ir.encodings import INT4, INT8, MXFP4, Q4_0, Q8_0, ROTATED8, Blocks
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.views import Columns, Joined, Picked
from unstall.ir.weights import ArraySource
from unstall.passes.shard import obstacle
from unstall.placement.settings import BackendSettings
from unstall.quant.gguf_blocks import GGUF_TYPES
from unstall.quant.mxfp4 import Mxfp4Pairs

# Found, and not listed, so that a new encoding is tested as soon as it has a name.
CODED = [known for known in vars(encodings).values() if isinstance(known, Blocks) and known != ROTATED8]
CODED += encodings.FLOAT_SCALED
CPU = torch.device("cpu")


def each(chosen):
    return pytest.mark.parametrize("encoding", chosen, ids=lambda encoding: encoding.name)


def on_torch(source, encoding, importance=None):
    matrix = upload_matrix(Matrix("w", *source.shape, encoding), source, CPU, importance=importance)
    return matrix.decode(slice(None), torch.float32).numpy()


@each(GGUF_TYPES)
def test_the_gguf_importer_agrees_with_the_gguf_package(encoding):
    file = RandomBlocks(encoding, (5, 768))
    np.testing.assert_array_equal(file.read_codes(encoding, 0, 5).unpack().decode(), file.read(0, 5))
    by_torch = file.read_codes(encoding, 0, 5).unpack(torch.tensor, torch)
    np.testing.assert_array_equal(by_torch.unpack().decode(), file.read(0, 5))


def test_the_table_of_8_bit_floats_is_e4m3():
    expected = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    expected[[127, 255]] = 480, -480
    np.testing.assert_array_equal(encodings.E4M3, expected)


@each(CODED)
def test_the_native_back_end_packs_codes_as_they_are(encoding):
    codes = random_codes(encoding, 37, 3 * (encoding.span or 25))
    table = feed(Buffer("rows", codes.shape[1]), range(37), encoding)
    found = outputs(open_ops([table], {"embedding": CodesSource(codes)}), [37])
    np.testing.assert_allclose(found, codes.decode(), atol=1e-6 * np.abs(found).max())


@each([encoding for encoding in CODED if encoding in LAYOUTS])
def test_the_torch_back_end_packs_codes_as_they_are(encoding):
    codes = random_codes(encoding, 37, 3 * (encoding.span or 25))
    if encoding == INT4:
        with pytest.raises(UnsupportedError, match="int4 takes scales and minimums from 0 to 127"):
            on_torch(CodesSource(codes), encoding)
        narrow = {"scales": codes.scales & 127, "minimums": codes.minimums & 127, "minimum_factors": -8 * codes.factors}
        codes = replace(codes, **narrow)
    if encoding.zero_point:  # which takes the lowest byte of its scale, as tests/gpu/test_matrices.py shows
        codes = replace(codes, factors=codes.factors.astype(np.float16).astype(np.float32))
    found = on_torch(CodesSource(codes), encoding)
    np.testing.assert_allclose(found, codes.decode(), atol=1e-6 * np.abs(found).max())


@each(CODED)
def test_views_keep_the_codes(encoding):
    sources = [CodesSource(random_codes(encoding, 9, 768))]
    if encoding in GGUF:
        sources.append(RandomBlocks(encoding, (9, 768)))
    for first in sources:
        for second in sources:
            joined = Joined([(first, range(2, 7)), (second, range(6))])
            view = Columns(Picked(joined, np.array([0, 3, 4, 8, 10])), range(256, 768))
            np.testing.assert_array_equal(view.read_codes(encoding, 1, 5).unpack().decode(), view.read(1, 5))
            view = Columns(joined, range(256), range(512, 768))
            np.testing.assert_array_equal(view.read_codes(encoding, 1, 8).unpack().decode(), view.read(1, 8))


def test_mxfp4_from_safetensors_is_packed_as_it_is_on_both_back_ends():
    codes = random_codes(MXFP4, 37, 160)
    exponents = (np.log2(codes.factors) + 127).astype(np.uint8)
    file = CodesSource(Mxfp4Pairs(codes.codes[:, ::2] | codes.codes[:, 1::2] << 4, exponents))
    view = Columns(Joined([(file, range(20)), (file, range(20, 37))]), range(32, 128))
    table = feed(Buffer("rows", 96), range(37), MXFP4)
    np.testing.assert_array_equal(outputs(open_ops([table], {"embedding": view}), [37]), codes.decode()[:, 32:128])
    np.testing.assert_array_equal(on_torch(view, MXFP4), codes.decode()[:, 32:128])


def test_permuted_columns_are_neither_joined_with_others_nor_cut():
    permuted = encodings.integers(4, 32, permuted=True)
    first, second = (random_codes(permuted, 4, 64, seed) for seed in (1, 2))
    np.testing.assert_array_equal(first.followed_by([first]).decode()[4:], first.decode())
    with pytest.raises(ValueError, match="different orders"):
        first.followed_by([second])
    with pytest.raises(ValueError, match="cannot be cut"):
        first.cut(range(32))
    assert "desc_act" in obstacle(SPECS["grouped-rotary"], {"layers.1.down": permuted}, 2)
    assert obstacle(SPECS["grouped-rotary"], {"layers.1.up": permuted}, 2) is None


def test_rows_of_which_only_some_have_codes_are_quantised_from_floats():
    codes = CodesSource(random_codes(INT8, 4, 64))
    mixed = Joined([(codes, range(4)), (ArraySource(codes.read(0, 4)), range(4))])
    assert mixed.read_codes(INT8, 0, 8) is None
    np.testing.assert_allclose(on_torch(mixed, INT8), mixed.read(0, 8), atol=0.01)
    with pytest.raises(UnsupportedError, match="w cannot be held in q8_0"):
        on_torch(mixed, Q8_0)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_encoding_that_a_back_end_lacks_is_refused_by_name(backend):
    spec, unheard_of = SPECS["grouped-rotary"], replace(Q4_0, name="q4_unheard_of")
    settings = BackendSettings("float32", 64, cache_tokens=64, stored={"layers.1.down": unheard_of})
    with pytest.raises(UnsupportedError, match="q4_unheard_of"):
        open_whole(backend, spec, random_weights(spec), settings)


@pytest.mark.parametrize("weighted", [False, True])
def test_both_back_ends_fit_int4_equally_well(weighted):
    rng = np.random.default_rng(0)
    values = rng.standard_t(6, (128, 512)).astype(np.float32)
    importance = np.exp(2 * rng.standard_normal(512, np.float32)) if weighted else np.ones(512, np.float32)
    native, ours = stored(values, INT4, importance), on_torch(ArraySource(values), INT4, importance)
    errors = [(importance * (found - values) ** 2).mean() for found in (ours, native)]
    assert errors[0] == pytest.approx(errors[1], rel=0.04)  # the scales have seven bits on torch, and eight on native


@each([INT8, INT4])
def test_damage_stays_in_its_row_on_the_torch_back_end(encoding):
    values = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    values[1, 3], values[2, 40] = np.nan, np.inf
    assert np.isfinite(on_torch(ArraySource(values), encoding)).all(1).tolist() == [True, False, False, True]
