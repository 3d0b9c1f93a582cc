"""Random matrices in imported encodings. The gguf package says what the bytes of GGUF's mean."""

from dataclasses import replace

import gguf
import numpy as np

from tests.support.quantised import random_codes
from tests.support.specs import RMS, SPECS, random_weights, rotary
from unstall.ir.encodings import (
    INT8_ROWS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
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
    fp8,
    integers,
    nf4,
)
from unstall.ir.spec import Attention, GatedMlp, LayerSpec, Predictor, Wiring
from unstall.ir.weights import ArraySource
from unstall.quant.gguf_blocks import GgufBlocks

GGUF = (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4, Q4_1, Q5_1, Q2_K, Q3_K, IQ4_NL, IQ4_XS)
# Each kind of code and of scale that safetensors files have, and each span.
SAFETENSORS = (INT8_ROWS, NVFP4, fp8(128), nf4(64), integers(4, 32), integers(4, 128, True), integers(8, 64, True))
# Where a block's float16 factors lie, and how large each must be for values of about 1.
_FACTORS = {
    Q4_0: {0: 1 / 5},
    Q5_0: {0: 1 / 9},
    Q8_0: {0: 1 / 74},
    Q4_K: {0: 1 / 260, 2: 7.5 / 260},
    Q5_K: {0: 1 / 530, 2: 15.5 / 530},
    Q6_K: {208: 1 / 1400},
    MXFP4: {},
    Q4_1: {0: 1 / 5, 2: -7.5 / 5},
    Q5_1: {0: 1 / 9, 2: -15.5 / 9},
    Q2_K: {80: 1 / 14, 82: 1.5 / 14},
    Q3_K: {108: 1 / 43},
    IQ4_NL: {0: 1 / 67},
    IQ4_XS: {0: 1 / 1240},
}


class RandomBlocks:
    def __init__(self, encoding, shape, size=None, seed=0):
        self.shape, self.kind = shape, gguf.GGMLQuantizationType[encoding.name.upper()]
        rng, (span, block_bytes) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[self.kind]
        blocks = rng.integers(0, 256, (shape[0], shape[1] // span, block_bytes), np.uint8)
        signs = rng.choice([-1, 1], (*blocks.shape[:2], 1))
        for at, share in _FACTORS[encoding].items():
            factors = signs * rng.uniform(0.5, 1.5, signs.shape) * share * (size or shape[1] ** -0.5)
            blocks[..., at : at + 2] = factors.astype(np.float16).view(np.uint8)
        if encoding.powers_of_two:
            blocks[..., 0] = 124 + round(np.log2(size or shape[1] ** -0.5)) + rng.integers(0, 3, blocks.shape[:2])
        self.data = blocks.reshape(shape[0], -1)
        self.data.flags.writeable = False  # as a mapped file is

    def read_codes(self, encoding, start, stop):
        return GgufBlocks(encoding, self.data[start:stop])

    def read(self, start, stop):
        return gguf.quants.dequantize(self.data[start:stop], self.kind)

    def release(self):
        pass


class RandomCodes:
    """With scales that float16 could hold if it had the range, and an order of columns for each of `count` experts."""

    def __init__(self, encoding, shape, size=None, seed=0, count=1):
        self.shape, self.experts = shape, []
        for expert in range(count):
            codes = random_codes(encoding, shape[0] // count, shape[1], count * seed + expert)
            fractions, exponents = np.frexp(codes.factors * ((size or shape[1] ** -0.5) / codes.decode().std()))
            factors = np.ldexp(fractions.astype(np.float16).astype(np.float32), exponents)
            self.experts.append(replace(codes, factors=factors))

    def read_codes(self, encoding, start, stop):
        each = self.shape[0] // len(self.experts)
        owners, rows = np.divmod(np.arange(start, stop), each)
        first, *later = (self.experts[expert].pick(rows[owners == expert]) for expert in np.unique(owners))
        return first.followed_by(later)

    def read(self, start, stop):
        return np.concatenate([codes.decode() for codes in self.experts])[start:stop]

    def release(self):
        pass


def random_source(matrix, size=None, seed=0):
    if matrix.encoding in GGUF:
        return RandomBlocks(matrix.encoding, matrix.shape, size, seed)
    return RandomCodes(matrix.encoding, matrix.shape, size, seed, matrix.count)


class Stacked:
    """Q, K and V of one encoding, as one matrix."""

    def __init__(self, parts):
        self.parts, self.shape = parts, (sum(part.shape[0] for part in parts), parts[0].shape[1])

    def read_codes(self, encoding, start, stop):
        return GgufBlocks(encoding, np.concatenate([part.data for part in self.parts])[start:stop])

    def release(self):
        pass


def block_weights(spec, stored, others=None):
    """The weights of a one-layer model, with blocks for the matrices that `stored` names."""
    weights, widths = others or random_weights(spec), spec.layers[0].mixer.parts
    shapes = {name: source.shape for name, source in weights.items()}
    shapes |= {f"layers.0.{part}": (width, spec.width) for part, width in widths.items()}
    for seed, (name, encoding) in enumerate(stored.items()):
        if name in shapes:
            weights[name] = RandomBlocks(encoding, shapes[name], seed=seed)
    parts = {part: weights[f"layers.0.{part}"] for part in widths}
    weights |= {f"layers.0.{run}": Stacked([parts[part] for part in run]) for run in ("qk", "kv", "qkv")}
    if others is None:  # the reference reads it whole
        weights["layers.0.qkv"].read = ArraySource(np.concatenate([p.read(0, None) for p in parts.values()])).read
    return weights


def encodings(embedding, head, **layer):
    return {"embedding": embedding, "head": head} | {f"layers.0.{name}": kind for name, kind in layer.items()}


def _spec(mlp):
    layer = LayerSpec(Wiring.PRE_NORM, RMS, Attention(4, 2, 24, 0.2, rotary(24), qkv_bias=True), mlp)
    return replace(SPECS["grouped-rotary"], width=256, layers=(layer,))


def predicted(spec, neurons=None):
    layer = spec.layers[0]
    mlp = GatedMlp(neurons or layer.mlp.width, "relu", predictor=Predictor(1024))
    return replace(spec, layers=(replace(layer, mlp=mlp),))


EVERY_ENCODING = encodings(Q5_0, Q4_0, q=Q4_K, k=Q4_K, v=Q6_K, out=Q8_0, gate=Q5_K, up=Q5_K, down=Q5_0, down_t=Q4_K)
MIXED_SPECS = {"dense": _spec(GatedMlp(288, "silu")), "sparse": _spec(GatedMlp(139, "relu", True, Predictor(32)))}
MIXED = encodings(
    Q5_K, Q6_K, q=Q4_K, k=Q4_K, v=Q6_K, out=Q8_0, gate=Q5_K, up=Q5_K, down=Q5_0,
    predictor_in=Q4_0, predictor_out=Q4_0, down_t=Q4_K,
)  # fmt: skip
