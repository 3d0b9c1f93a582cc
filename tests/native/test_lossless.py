"""bfloat16 in 12 bits: the packed bytes against a reader in NumPy, and the kernels against those for 16 bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.native.probes import feed, open_ops, outputs, stored
from tests.native.test_matrices import normal, product
from unstall.backends import native
from unstall.backends.native import packing
from unstall.backends.native.machine import start_machine
from unstall.backends.native.serialize import SerializedProgram
from unstall.ir.encodings import BFLOAT16, LOSSLESS
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.ops import Linear

pytestmark = pytest.mark.usefixtures("kernels")


def trained(rows, columns, seed=0):
    """Each row has its own scale, and one weight in 300 lies far outside its window."""
    far = np.random.default_rng(seed).choice([1, 0, -0.0, 1e-9, 1e6], (rows, columns), p=[0.997, *[0.00075] * 4])
    scales = 10.0 ** np.linspace(-8, 6, rows)[:, None]
    return (normal(rows, columns, seed=seed) * scales * far).astype(ml_dtypes.bfloat16)


def read_back(packed, rows, columns):
    """The 16 bits of each weight."""
    padded, place = columns + -columns % 32, np.arange(64)
    row_of, column_of = place // 16 * 4 + place % 8 // 2, place % 16 // 8 * 2 + place % 2
    panel_bytes, words = 64 + 24 * padded, np.zeros((rows + -rows % 16, padded), np.uint16)
    for index, out in enumerate(np.split(words, len(words) // 16)):
        panel = packed[index * panel_bytes :]
        octets = panel[64:panel_bytes].reshape(-1, 3, 64).astype(np.uint16)
        nibbles = octets[:, 0]
        high = np.stack([nibbles & 0x87, nibbles >> 3 & 7 | nibbles << 1 & 0x80], 1) + panel[2 * row_of]
        exceptions = np.frombuffer(panel, np.uint32, panel[40:44].view(np.uint32)[0], panel[32:40].view(np.int64)[0])
        high.reshape(-1)[exceptions >> 8] = exceptions & 0xFF
        out[row_of, np.arange(0, padded, 4)[:, None] + column_of] = (high << 8 | octets[:, 1:]).reshape(-1, 64)
    return words[:rows, :columns]


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_every_bit_pattern_survives(order):
    """NaNs, infinities, subnormals and negative zero: in windows of their own when sorted, and else as exceptions."""
    words = np.arange(226 * 290).astype(np.uint16)
    words = (words if order == "sorted" else np.random.default_rng(0).permutation(words)).reshape(226, 290)
    packed, panels = np.zeros(6 * words.size, np.uint8), 15 * (64 + 24 * 320)
    machine = start_machine(native.instruction_set(), 2)
    end = machine.pack_lossless(words.view(np.uint8), "bfloat16", 290, packed, panels)
    np.testing.assert_array_equal(read_back(packed[:end], *words.shape), words)


@pytest.mark.parametrize("shape", [(5, 70), (37, 333), (130, 1030)])
def test_products_and_rows_have_the_bits_of_bfloat16(shape, monkeypatch):
    monkeypatch.setattr(packing, "_CHUNK_VALUES", 2**13)  # so that a matrix is packed in several calls
    weight, chunks = trained(*shape), [*range(1, 15), 100]
    inputs = normal(sum(chunks), shape[1])
    assert saved_by(LOSSLESS, weight=weight) > 0
    ours, plain = (product(inputs, weight, encoding, chunks) for encoding in (LOSSLESS, BFLOAT16))
    assert ours.tobytes() == plain.tobytes()
    assert stored(weight, LOSSLESS).tobytes() == stored(weight, BFLOAT16).tobytes()


def test_nan_and_infinity_reach_only_their_own_outputs():
    weight, inputs = trained(20, 300), np.abs(normal(20, 300))
    weight[[2, 3, 17], [0, 299, 130]] = np.nan, np.inf, -np.inf
    ours, plain = (product(inputs, weight, encoding, [1, 3, 16]) for encoding in (LOSSLESS, BFLOAT16))
    np.testing.assert_array_equal(ours, plain)
    assert np.isnan(ours[:, 2]).all() and (ours[:, [3, 17]] == [np.inf, -np.inf]).all()
    assert np.isfinite(np.delete(ours, [2, 3, 17], 1)).all()


def open_linear(encoding, **weights):
    rows, columns = weights["weight"].shape
    source, inputs = Buffer("source", columns), normal(8, columns)
    matrices = {name: Matrix(name, rows, columns, encoding) for name in weights}
    linear = Linear(Buffer("out", rows), source, activation="silu", **matrices)
    return open_ops([feed(source, inputs), linear], {"embedding": inputs, **weights})


def saved_by(encoding, **weights):
    return sum(part.saved_bytes for part in open_linear(encoding, **weights).placement.parts)


@pytest.mark.any_set
@pytest.mark.parametrize("pruned", [None, "weight", "gate"])
def test_a_matrix_that_does_not_compress_stays_with_its_partner(pruned):
    weights = {"weight": trained(64, 512), "gate": trained(64, 512, seed=1)}
    if pruned:
        weights[pruned][48:, ::2] = 0
    share = saved_by(LOSSLESS, **weights) / (2 * weights["gate"].nbytes)
    assert share == 0 if pruned else 0.22 < share < 0.25
    ours, plain = (outputs(open_linear(encoding, **weights), [1, 7]) for encoding in (LOSSLESS, BFLOAT16))
    assert ours.tobytes() == plain.tobytes()


@pytest.mark.any_set
@pytest.mark.parametrize("field", [32, 39, 43], ids=["start", "far start", "count"])
def test_exceptions_outside_the_matrix_are_refused(field, monkeypatch):
    serialize = SerializedProgram.__init__

    def damaged(self, *arguments):
        serialize(self, *arguments)
        (panels,) = (weight[-1] for weight in self.weights if weight[0] == "lossless")
        panels[field] = 255

    monkeypatch.setattr(SerializedProgram, "__init__", damaged)
    with pytest.raises(ValueError, match="a packed matrix has the wrong size"):
        open_linear(LOSSLESS, weight=trained(16, 256))
