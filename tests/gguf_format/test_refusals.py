"""Files that are damaged, that lie, or that hold a model which cannot be expressed."""

import random
import struct
import tracemalloc
import warnings

import numpy as np
import pytest

from tests.support.checkpoints import checkpoint_of
from tests.support.gguf_files import relu_llama, write_gguf
from unstall.core.errors import ArgumentError, CheckpointError, UnstallError, UnstallWarning, UnsupportedError
from unstall.formats.gguf.header import read_header

HUGE = struct.pack("<Q", 2**62)


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("sound") / "model.gguf", relu_llama(32, 32, 1), "Q8_0").read_bytes()


def after(content, text):
    return content.index(text) + len(text)


def header_bytes(content):
    header = read_header("model", len(content), lambda start, stop: content[start:stop])
    return min(extent.start for extent in header.tensors.values())


def test_a_file_cut_anywhere_is_refused(content, tmp_path):
    for length in (0, 3, 4, 23, *random.Random(0).sample(range(len(content)), 60), len(content) - 1):
        (path := tmp_path / f"{length}.gguf").write_bytes(content[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            checkpoint_of(path)


@pytest.mark.parametrize(
    ("mark", "skip", "lie", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "claims .* tensors"),
        (b"GGUF", 12, HUGE, "claims .* settings"),
        (b"GGUF", 20, HUGE, "header goes on"),
        (b"GGUF", 20, struct.pack("<Q", 2**29), "header of over"),
        (b"general.architecture", 0, b"\x63", "unknown type"),
        (b"ggml.tokens", 4, b"\x09", "unknown type"),
        (b"ggml.tokens", 8, HUGE, "claims a list"),
        (b"ggml.tokens", 16, HUGE, "header goes on"),
        (b"ggml.scores", 8, struct.pack("<Q", 2**27), "claims a list"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "dimensions"),
        (b"token_embd.weight", 4, HUGE, "ends at byte"),
        (b"token_embd.weight", 4, b"\x21", "not whole Q8_0 blocks"),
        (b"token_embd.weight", 20, b"\xff", "type 255"),
        (b"token_embd.weight", 24, HUGE, "ends at byte"),
        (b"token_embd.weight", 24, b"\x01", "misaligned"),
        (b"token_embd.weight", 24, b"\x20", "on top of another"),
        (b"blk.0.attn_", 0, b"morn", "no tensor blk.0.attn_norm"),
        (b"llama.embedding_length", 4, b"\x40", r"has shape \(320, 32\).*\(320, 64\)"),
        (b"llama.block_count", 4, b"\xff\xff\xff", r"llama\.block_count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_is_refused_in_bounded_memory_though_the_file_is_huge(mark, skip, lie, message, content, tmp_path):
    start = after(content, mark) + skip
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(content[:start] + lie + content[start + len(lie) :])
        file.truncate(2**30)
    if message == "type 255":
        import gguf  # noqa: F401 (its import is not to be counted)
    tracemalloc.start()
    try:
        with pytest.raises(UnstallError, match=message):
            checkpoint_of(tmp_path / "model.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_random_damage_to_the_header_is_refused_or_harmless(content, tmp_path):
    seeded, refused = random.Random(0), 0
    places = [*range(after(content, b"ggml.tokens") + 60), *range(content.index(b"ggml.bos"), header_bytes(content))]
    for index in range(400):
        damaged = bytearray(content)
        damaged[seeded.choice(places)] = seeded.choice([0, 1, 2, 8, 9, 255, seeded.randrange(256)])
        (path := tmp_path / f"{index}.gguf").write_bytes(damaged)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UnstallWarning)
                for source in checkpoint_of(path).open_weights().values():
                    assert source.read(0, source.shape[0]).shape == source.shape
        except UnstallError:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"llama.expert_group_count": 8}, "expert_group_count"),
        ({"llama.pooling_type": 4}, r"llama\.pooling_type"),
        ({"llama.attention.causal": False}, r"llama\.attention\.causal"),
        ({"llama.attention.value_length": 4}, "value_length"),
        ({"llama.attention.rope_pattern": [True, False]}, "rope_pattern"),
        ({"llama.rope.scaling.type": "new"}, r"rope\.scaling\.type"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"llama.hidden_activation": "mish"}, "mish"),
        ({"general.type": "adapter"}, "GGUF adapter"),
    ],
    ids=str,
)
def test_what_cannot_be_expressed_is_refused_by_name(settings, message, tmp_path):
    contents = relu_llama()
    contents.settings |= settings
    with pytest.raises(UnsupportedError, match=message):
        checkpoint_of(write_gguf(tmp_path / "model.gguf", contents))


@pytest.mark.parametrize(("architecture", "message"), [("mamba", "'mamba'.*It runs these"), ("clip", "companion")])
def test_other_architectures(architecture, message, tmp_path):
    contents = relu_llama()
    contents.architecture = architecture
    with pytest.raises(UnstallError, match=message):
        checkpoint_of(write_gguf(tmp_path / "model.gguf", contents))


def test_nothing_is_ignored_in_silence(tmp_path):
    with pytest.warns(UnstallWarning, match=r"llama\.residual_scale"):
        checkpoint_of(write_gguf(tmp_path / "model.gguf", relu_llama().set(residual_scale=0.5)))
    contents = relu_llama()
    contents.tensors["blk.1.attn_q_norm.weight"] = np.ones(16)
    with pytest.raises(UnsupportedError, match=r"blk\.1\.attn_q_norm"):
        checkpoint_of(write_gguf(tmp_path / "other.gguf", contents))


def test_keywords_that_do_not_go_with_the_source(folder, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", relu_llama())
    with pytest.raises(UnsupportedError, match="adapter="):
        checkpoint_of(path, adapter=tmp_path)
    assert checkpoint_of(path, activation="gelu_tanh").spec.layers[0].mlp.activation == "gelu_tanh"
    with pytest.raises(ArgumentError, match="activation must be"):
        checkpoint_of(path, activation="mish")
    with pytest.raises(ArgumentError, match="activation is for GGUF"):
        checkpoint_of(folder, activation="relu")


def test_an_ambiguous_yarn_factor_is_not_taken_for_the_attentions_scale(tmp_path):
    contents = relu_llama()
    contents.settings |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    contents.settings["llama.rope.scaling.yarn_attn_factor"] = 0.878
    with pytest.warns(UnstallWarning, match="yarn_attn_factor"):
        spec = checkpoint_of(write_gguf(tmp_path / "model.gguf", contents)).spec
    assert spec.layers[0].mixer.position.scale == pytest.approx(1 + 0.1 * np.log(4))
