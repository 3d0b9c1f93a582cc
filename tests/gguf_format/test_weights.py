"""What back ends are given: each matrix's encoding, its own bytes in the program's order, and its values."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import unstall
from tests.support.checkpoints import assert_same_logits, checkpoint_of, reference_logits, some_ids
from tests.support.gguf_files import encode, pair_rows, relu_llama, write_gguf, write_powerinfer
from unstall.core.errors import UnstallWarning, UnsupportedError
from unstall.ir.encodings import FLOAT16, FLOAT32, Q4_K, Q5_1, Q5_K, Q6_K, Q8_0

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")


@pytest.fixture(scope="module")
def contents():
    return relu_llama(width=256, mlp_width=256, layers=1)


def decoded(blocks, kind):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])


@pytest.mark.parametrize(
    "kind", ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
)
def test_blocks_come_unchanged_in_the_programs_order_and_run(kind, contents, tmp_path):
    checkpoint = checkpoint_of(path := write_gguf(tmp_path / "model.gguf", contents, kind, {"attn_v": "Q6_K"}))
    encodings = {name: encoding.name for name, encoding in checkpoint.stored.items()}
    matrices = ["embedding", "head", *(f"layers.0.{name}" for name in ("q", "k", "out", "gate", "up", "down"))]
    assert encodings == {**dict.fromkeys(matrices, kind.lower()), "layers.0.v": "q6_k"}
    qkv = checkpoint.open_weights()["layers.0.qkv"]
    stored = checkpoint.stored["layers.0.q"]
    blocks = np.concatenate([qkv.read_codes(stored, *run).data for run in ((0, 100), (100, 384))])
    written = np.concatenate([encode(contents.tensors[f"blk.0.attn_{part}.weight"], kind) for part in "qk"])
    assert np.array_equal(pair_rows(blocks, 64), written)
    assert np.array_equal(qkv.read(0, 512)[:384], decoded(blocks, kind))

    expected = reference_logits(checkpoint, some_ids(8))
    with unstall.load(path, device="cpu") as model:
        assert np.abs(model.logits(some_ids(8)) - expected).max() < 0.03 * np.ptp(expected)
        assert model.placement.weight_bytes < 1.2 * path.stat().st_size


def test_a_mix_of_types_runs_on_the_torch_back_end(contents, tmp_path):
    kinds = {"attn_k": "Q3_K", "attn_v": "Q6_K", "ffn_up": "Q5_K", "ffn_down": "IQ4_XS", "embd": "Q8_0"}
    path = write_gguf(tmp_path / "model.gguf", contents, "Q4_K", kinds)
    expected = reference_logits(checkpoint_of(path), some_ids(8))
    with unstall.load(path, device="cpu", backend="torch") as model:
        assert np.abs(model.logits(some_ids(8)) - expected).max() < 0.03 * np.ptp(expected)


@pytest.mark.parametrize(
    ("gate", "up", "shared"),
    [
        ("Q4_0", "Q5_0", Q8_0),
        ("Q8_0", "Q4_0", Q8_0),
        ("Q4_K", "Q5_K", Q5_K),
        ("Q5_1", "Q4_1", Q5_1),
        ("Q3_K", "Q6_K", Q6_K),
    ],
)
def test_a_gate_and_an_up_of_two_types_are_widened_exactly(gate, up, shared, contents, tmp_path):
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents, "F16", {"ffn_gate": gate, "ffn_up": up}))
    for name, kind in (("gate", gate), ("up", up)):
        assert checkpoint.stored[f"layers.0.{name}"] == shared
        values = checkpoint.open_weights()[f"layers.0.{name}"].read_codes(shared, 0, 256).unpack().decode()
        assert np.array_equal(values, decoded(encode(contents.tensors[f"blk.0.ffn_{name}.weight"], kind), kind))
    expected = reference_logits(checkpoint, some_ids(8))
    with unstall.load(tmp_path / "model.gguf", device="cpu") as model:
        assert np.abs(model.logits(some_ids(8)) - expected).max() < 0.03 * np.ptp(expected)


@pytest.mark.parametrize(
    ("kinds", "floats", "message"),
    [
        (
            {"ffn_down": "IQ3_S", "attn_k": "TQ2_0"},
            {"down", "k"},
            "for IQ3_S, TQ2_0, so 2 .* 192.0 KiB instead of 35.8",
        ),
        ({"ffn_up": "Q6_K"}, {"gate", "up"}, "a gate and an up"),
    ],
)
def test_other_types_load_as_floats_with_one_warning(kinds, floats, message, contents, tmp_path):
    checkpoint = checkpoint_of(path := write_gguf(tmp_path / "model.gguf", contents, "Q4_K", kinds))
    assert {name.split(".")[-1] for name, kept in checkpoint.stored.items() if kept != Q4_K} == floats
    assert set(checkpoint.stored.values()) == {Q4_K, FLOAT16}
    with pytest.warns(UnstallWarning, match=message) as caught, unstall.load(path, device="cpu") as model:
        logits = model.logits(some_ids(8))
    assert len(caught) == 1
    with pytest.warns(UnstallWarning):
        expected = reference_logits(checkpoint, some_ids(8))
    assert np.abs(logits - expected).max() < 0.03 * np.ptp(expected)


def test_a_type_that_cannot_be_decoded_is_refused_by_name(contents, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", contents)
    content = bytearray(path.read_bytes())
    content[content.index(b"token_embd.weight") + 17 + 4 + 16] = gguf.GGMLQuantizationType.I32
    path.write_bytes(content)
    with pytest.raises(UnsupportedError, match=r"token_embd.* I32"):
        checkpoint_of(path)


@pytest.mark.parametrize(("kind", "name"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_floats_keep_their_type(kind, name, contents, tmp_path):
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents, kind, {"token_embd": "F32"}))
    assert checkpoint.stored_dtype == checkpoint.stored["layers.0.down"].name == name
    assert checkpoint.stored["embedding"] == FLOAT32
    assert checkpoint.open_weights()["layers.0.qkv"].read(0, 512).dtype.name == name


def test_quantize_narrows_a_wider_file_and_the_parity_mode_decodes_it(contents, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", contents, "Q8_0", {"output.": "Q6_K"})
    assert checkpoint_of(path).stored["head"] == Q6_K
    expected = reference_logits(checkpoint_of(path), some_ids(8))
    with unstall.load(path, device="cpu", dtype="float32") as model:
        assert_same_logits(model.logits(some_ids(8)), expected)
    with pytest.warns(UnstallWarning, match="already quantised.*a second time"):
        model = unstall.load(path, device="cpu", quantize="int4")
    with model:
        assert model.placement.weight_bytes < 0.75 * path.stat().st_size
        narrowed = model.logits(some_ids(8))
    # The codes must be those that the same values give when they come as floats.
    in_q8_0 = {name: values for name, values in contents.tensors.items() if values.ndim == 2 and "output." not in name}
    floats = {name: decoded(encode(values, "Q8_0"), "Q8_0") for name, values in in_q8_0.items()}
    same = replace(contents, tensors=contents.tensors | floats)
    as_floats = write_gguf(tmp_path / "floats.gguf", same, "F32", {"output.": "Q6_K"})
    with pytest.warns(UnstallWarning, match="already quantised"):
        model = unstall.load(as_floats, device="cpu", quantize="int4")
    with model:
        np.testing.assert_array_equal(narrowed, model.logits(some_ids(8)))
    assert np.linalg.norm(narrowed - expected) < 0.2 * np.linalg.norm(expected)


def test_rows_are_read_on_their_own(tmp_path):
    weights = checkpoint_of(write_gguf(tmp_path / "model.gguf", relu_llama())).open_weights()
    qkv = weights["layers.0.qkv"]
    whole = qkv.read(0, qkv.shape[0])
    for start, stop in ((0, 0), (3, 5), (15, 17), (60, 101)):
        assert np.array_equal(qkv.read(start, stop), whole[start:stop])


@pytest.mark.parametrize("kind", ["MXFP4", "IQ4_XS"])
def test_a_relu_mlp_stays_packed_in_a_type_that_the_sparse_kernels_lack(kind, contents, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", contents, kind)
    expected = reference_logits(checkpoint_of(path, activation="relu"), some_ids())
    with unstall.load(path, activation="relu", backend="native") as model:
        assert np.abs(model.logits(some_ids()) - expected).max() < 0.03 * np.ptp(expected)
        assert model.placement.weight_bytes < 1.05 * path.stat().st_size


def test_behind_a_predictor_such_a_type_is_decoded_with_one_warning(tmp_path):
    path = write_powerinfer(tmp_path, "Q4_1", all_active=True, layers=1).path
    with pytest.warns(UnstallWarning, match="no kernels for Q4_1 behind a predictor, so 3 of the matrices") as caught:
        with unstall.load(path, backend="native") as model:
            logits = model.logits(some_ids())
        assert len(caught) == 1
        expected = reference_logits(checkpoint_of(path), some_ids())
    assert np.abs(logits - expected).max() < 0.03 * np.ptp(expected)
