"""GGUF's encodings, repacked and multiplied, against the gguf package's decoder."""

from dataclasses import dataclass

import gguf
import numpy as np
import pytest

from tests.native.probes import error, feed, open_ops, outputs
from tests.native.test_matrices import normal, survives_rounding
from tests.support import reference
from tests.support.quantised import CodesSource
from unstall.backends import native
from unstall.backends.native.machine import start_machine
from unstall.backends.native.packing import pack_matrix
from unstall.backends.traits import NATIVE
from unstall.core.errors import CheckpointError
from unstall.ir.encodings import (
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Blocks,
)
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.ops import Linear, LinearByHead
from unstall.quant.gguf_blocks import GgufBlocks

FACTORS = {Q8_0: [0], Q4_0: [0], Q5_0: [0], Q4_K: [0, 1], Q5_K: [0, 1], Q6_K: [104]}  # among a block's 16-bit words
FACTORS |= {Q4_1: [0, 1], Q5_1: [0, 1], Q2_K: [40, 41], Q3_K: [54], IQ4_NL: [0], IQ4_XS: [0]}
FACTORS[MXFP4] = [0]  # a byte, which is the exponent of a float32
# The inputs that are rounded under one scale.
INPUT_GROUPS = dict.fromkeys(FACTORS, 32) | dict.fromkeys((Q2_K, Q3_K, Q4_K, Q5_K), 256)
pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("encoding", FACTORS, ids=lambda encoding: encoding.name),
]


@dataclass
class FileMatrix:
    encoding: Blocks
    blocks: np.ndarray  # (rows, blocks in a row, bytes)

    @classmethod
    def random(cls, encoding, rows, columns, seed=0):
        size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding.name.upper()]][1]
        blocks = np.random.default_rng(seed).integers(0, 256, (rows, columns // encoding.span, size), np.uint8)
        matrix = cls(encoding, blocks)
        matrix.set_factors(normal(*blocks.shape[:2], len(FACTORS[encoding])) / 64)
        return matrix

    def set_factors(self, values, where=(slice(None), slice(None))):
        at = (*where, FACTORS[self.encoding])
        if self.encoding.powers_of_two:
            self.blocks[at] = np.float32(values).view(np.uint32) >> 23 & 255
        else:
            self.blocks.view(np.float16)[at] = values

    @property
    def shape(self):
        return len(self.blocks), self.blocks.shape[1] * self.encoding.span

    def values(self):
        kind = gguf.GGMLQuantizationType[self.encoding.name.upper()]
        return gguf.quants.dequantize(self.blocks.reshape(len(self.blocks), -1), kind)

    def read_codes(self, encoding, start, stop):
        return GgufBlocks(self.encoding, self.blocks.reshape(len(self.blocks), -1)[start:stop])

    def release(self):
        pass


def survives_pairing(rows, columns):
    """As `survives_rounding`, with neighbours of opposite signs. A table of whole bytes also bounds each pair's sum."""
    inputs = np.abs(survives_rounding(rows, columns))
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (rows, columns // 2, 1)) * np.float32([1, -1])
    return inputs * signs.reshape(rows, columns)


def product(inputs, weight, chunks, gate=None):
    source, out = Buffer("source", weight.shape[1]), Buffer("out", weight.shape[0])
    matrix, gated = (Matrix(name, *weight.shape, weight.encoding) for name in ("weight", "gate"))
    op = Linear(out, source, matrix, gate=gate and gated, activation=gate and "relu")
    values = {"embedding": inputs, "weight": weight, "gate": gate or weight}
    return outputs(open_ops([feed(source, inputs), op], values), chunks)


def test_no_value_changes(encoding):
    table = FileMatrix.random(encoding, 37, 3 * encoding.span)
    table.set_factors(6e-8, (0, 0))
    table.set_factors(65504, (1, 1))
    table.set_factors(0, (2, 2))
    backend = open_ops([feed(Buffer("rows", table.shape[1]), range(37), encoding)], {"embedding": table})
    # MXFP4's least exponent counts as zero.
    np.testing.assert_allclose(outputs(backend, [37]), table.values(), rtol=0, atol=1e-37)


def test_the_short_cut_packs_what_the_importers_codes_do(encoding):
    file, matrix = FileMatrix.random(encoding, 37, 768), Matrix("weight", 37, 768, encoding)
    machine = start_machine(native.instruction_set(), 1)
    quick, general = (np.zeros(NATIVE.weight_bytes(matrix), np.uint8) for _ in range(2))
    pack_matrix(machine, matrix, file, quick)
    pack_matrix(machine, matrix, CodesSource(file.read_codes(encoding, 0, 37).unpack()), general)
    whole_panels = len(quick) // 3 * 2  # the rows that fill out the last one are zeros by either way, in other codes
    np.testing.assert_array_equal(general[:whole_panels], quick[:whole_panels])


def test_takes_hardly_more_memory_than_the_file(encoding):
    size = FileMatrix.random(encoding, 32, 512).blocks.size
    assert size <= NATIVE.weight_bytes(Matrix("weight", 32, 512, encoding)) < 1.04 * size


@pytest.mark.parametrize(("rows", "columns", "chunks"), [(1, 32, [1, 13]), (83, 288, [1, 2, 3, 4, 5, 11, 14, 17])])
def test_product(encoding, rows, columns, chunks):
    weight = FileMatrix.random(encoding, rows, columns + -columns % encoding.span)
    inputs = survives_rounding(sum(chunks), weight.shape[1], INPUT_GROUPS[encoding])
    if encoding in (IQ4_NL, IQ4_XS):
        inputs = survives_pairing(*inputs.shape)
    wanted = inputs.astype(float) @ weight.values().T
    assert error(product(inputs, weight, chunks), wanted) < (1e-4 if encoding == Q8_0 else 3e-6)


def test_an_outlier_coarsens_its_own_group_of_inputs_and_no_other(encoding):
    weight, inputs = FileMatrix.random(encoding, 20, 512), np.ones((17, 512), np.float32)
    inputs[:, 0], inputs[:, 1::2] = 1e5, -1
    kept = inputs.astype(float)
    kept[:, 1 : INPUT_GROUPS[encoding]] = 0
    got = product(inputs, weight, [1, 3, 13])
    assert error(got, kept @ weight.values().T) < 1e-6 < 1e-5 < error(got, inputs.astype(float) @ weight.values().T)


def test_gated_product_has_the_same_bits_in_any_step(encoding):
    weight, gate = (FileMatrix.random(encoding, 40, 512, seed) for seed in (1, 2))
    inputs = normal(27, 512) * np.exp(normal(27, 1))
    most = 0.03 if INPUT_GROUPS[encoding] == 32 else 0.05
    got = product(inputs, weight, [27], gate)
    assert max(map(error, got, inputs @ weight.values().T * np.maximum(inputs @ gate.values().T, 0))) < most
    np.testing.assert_array_equal(product(inputs, weight, [1, 2, 3, 4, 5, 12], gate), got)


def test_extreme_codes_do_not_saturate(encoding):
    """Rows of one byte repeated have the lowest and highest codes, under the largest scales of either sign."""
    weight = FileMatrix.random(encoding, 6, 256)
    weight.blocks[:] = np.uint8([0, 0xFF, 0x80, 0x7F, 0, 0xFF])[:, None, None]
    if encoding == Q6_K:
        weight.blocks[:2, :, 192:208], weight.blocks[4:, :, 192:208] = 0x80, 0x7F
    elif encoding in (Q4_K, Q5_K):
        weight.blocks[4, :, 4:16] = 0xFF
    elif encoding == MXFP4:
        weight.blocks[4] = 0x77
    weight.set_factors(1)
    inputs = np.float32([np.resize(signs, 256) for signs in ([1], [-1], [1, 1, -1, -1], [-1] + [1] * 31)] * 5)
    assert error(product(inputs, weight, [1, 1, 4, 14]), inputs.astype(float) @ weight.values().T) < 1e-6


def test_damage_is_neither_hidden_nor_spread(encoding):
    weight, inputs = FileMatrix.random(encoding, 4, 512), normal(17, 512)
    weight.set_factors(np.nan, (1, 1))
    weight.set_factors(np.inf, (2, 0))
    inputs[[2, 9], 300] = np.nan
    wanted = np.outer(np.isfinite(inputs).all(1), [True, False, False, True])
    np.testing.assert_array_equal(np.isfinite(product(inputs, weight, [1, 3, 13])), wanted)


@pytest.mark.any_set
def test_wrong_sizes_are_refused(encoding):
    machine, name = start_machine(native.instruction_set(), 1), encoding.name
    matrix, file = Matrix("weight", 20, 512, encoding), FileMatrix.random(encoding, 20, 512)
    out, rows, alike = np.zeros(NATIVE.weight_bytes(matrix), np.uint8), file.blocks.ravel(), np.empty(0, np.float32)
    with pytest.raises(CheckpointError, match="not whole"):
        NATIVE.weight_bytes(Matrix("weight", 20, 512 + 16, encoding))
    for shape in ((19, 512), (20, 256), (40, 256)):
        with pytest.raises(CheckpointError, match=r"the config implies \(20, 512\)"):
            pack_matrix(machine, matrix, FileMatrix.random(encoding, *shape), out)
    for arguments, complaint in [
        ((rows[:-1], "gguf_blocks", 512, alike, name, out), "not whole rows"),
        ((rows, "gguf_blocks", 512, alike, name, out[:-4]), "do not fit"),
        ((rows, "gguf_blocks", 16, alike, name, out), "not whole blocks"),
        ((rows, "float16", 512, alike, name, out), f"{name} cannot be made"),
        ((rows, "gguf_blocks", 512, alike, "int4", out), "int4 cannot be made"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            machine.pack(*arguments)
    assert not out.any()


def test_each_head_has_its_own_rows(encoding):
    matrix, x = FileMatrix.random(encoding, 3 * 24, 256), normal(20, 3 * 264)
    op = LinearByHead(Buffer("out", 3 * 24), Buffer("x", 3 * 264), Matrix("weight", 3 * 24, 256, encoding), 3)
    backend = open_ops([feed(op.source, x), op], {"embedding": x, "weight": matrix})
    assert error(outputs(backend, [1, 4, 15]), reference.linear_by_head(x, op, {"weight": matrix.values()})) < 0.03
