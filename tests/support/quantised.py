"""For tests of how far quantised models stray."""

import numpy as np

from unstall.quant.codes import Codes


class CodesSource:
    """A matrix as an importer supplies it."""

    def __init__(self, codes):
        self.codes, self.shape, self.encoding = codes, codes.shape, codes.encoding

    def read_codes(self, encoding, start, stop):
        return self.codes.pick(np.arange(start, stop)) if encoding == self.codes.encoding else None

    def read(self, start, stop):
        return self.codes.decode()[start:stop]

    def release(self):
        pass


def random_codes(encoding, rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 2**encoding.bits, (rows, columns), np.uint8)
    spans = -(-columns // (encoding.span or columns))
    dtype = np.float16 if encoding.span and not encoding.float32_factors else np.float32
    factors, minimum_factors = (rng.standard_normal((2, rows, spans)) / 256).astype(dtype)
    if encoding.powers_of_two:
        factors = np.ldexp(np.float32(1), rng.integers(-12, -4, (rows, spans)))
    if not encoding.group:
        return Codes(
            encoding,
            codes,
            factors,
            minimum_factors=minimum_factors if encoding.minimum else None,
            zeros=rng.integers(0, min(2**encoding.bits + 1, 256), (rows, spans), np.uint8)
            if encoding.zero_point
            else None,
            order=rng.permutation(columns).astype(np.int32) if encoding.permuted else None,
        )
    scales, minimums = rng.integers(-128, 128, (2, rows, -(-columns // encoding.group)), np.int8)
    if encoding.e4m3_scales:
        return Codes(encoding, codes, factors / 64, scales.view(np.uint8) % 127)
    if encoding.bits == 2:  # four bits each, and the minimums are subtracted
        return Codes(encoding, codes, factors, scales.view(np.uint8) & 15, minimum_factors, -(minimums & 15))
    if encoding.span and (encoding.bits == 3 or encoding.table):
        scales >>= 2  # six bits
    if not encoding.minimum:
        return Codes(encoding, codes, factors, scales)
    scales = scales.view(np.uint8) >> (2 if encoding.span else 0)  # under a span's factors, they have six bits
    return Codes(encoding, codes, factors, scales, minimum_factors, minimums)


def with_large_inputs(weights):
    """Random weights in which, as in a trained model, a few inputs of each layer dwarf the rest."""
    for name, source in weights.items():
        if name.endswith("_norm") and name != "final_norm":
            source.array[:] = np.where(np.arange(source.shape[0]) % 16 == 3, 4, 0.2)
    return weights


def relative_error(backend, reference, step):
    """The length of the difference between two back ends' logits, over the length of the reference's."""
    ours, theirs = (
        np.array([drawn.logits.tolist() for drawn in each.submit(step).result()]) for each in (backend, reference)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def divergence(reference, other):
    """KL(reference || other) in nats, as a mean over rows of logits."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (reference, other))
    return (np.exp(p) * (p - q)).sum(1).mean()
