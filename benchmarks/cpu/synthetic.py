"""ReLU models with 7B-sized layers and random weights, made so that a chosen share of their neurons is active."""

import zlib
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist

import numpy as np

from unstall.backends.native.backend import NativeBackend, ThreadPool
from unstall.backends.native.host import reserve
from unstall.backends.native.packing import divide, pack_weights, total_size
from unstall.backends.traits.native import LIMITS
from unstall.ir.encodings import Blocks, Precision
from unstall.ir.ops import SparseDown
from unstall.ir.program import Program
from unstall.ir.sampling import Sampling
from unstall.ir.spec import (
    Attention,
    Embedding,
    GatedMlp,
    Head,
    LayerSpec,
    ModelSpec,
    Norm,
    PlainMlp,
    Predictor,
    Rotary,
    Wiring,
)
from unstall.ir.step import Draw, Step
from unstall.passes.lower import lower
from unstall.placement.settings import BackendSettings
from unstall.quant.codes import Codes

HEAD_SIZE = 128
WORDS_PER_LAYER = 1000  # so that the head has the share of the work that it has in 32 layers
CONTEXT = LIMITS.step_tokens
PAGES = CONTEXT // LIMITS.page_size


@dataclass(frozen=True)
class Shape:
    width: int
    neurons: int
    active: float
    gated: bool = True
    rank: int | None = None  # of the predictor

    def spec(self, layers: int, predicted: bool) -> ModelSpec:
        heads, norm = self.width // HEAD_SIZE, Norm("rms", 1e-5)
        rotary = Rotary(tuple(10000 ** (-i / HEAD_SIZE) for i in range(0, HEAD_SIZE, 2)))
        predictor = Predictor(self.rank, NormalDist().inv_cdf(1 - self.active)) if predicted and self.rank else None
        mlp = (GatedMlp if self.gated else PlainMlp)(self.neurons, "relu", True, predictor)
        layer = LayerSpec(Wiring.PRE_NORM, norm, Attention(heads, heads, HEAD_SIZE, HEAD_SIZE**-0.5, rotary), mlp)
        return ModelSpec(
            WORDS_PER_LAYER * layers, self.width, CONTEXT, Embedding(), (layer,) * layers, norm, Head(False)
        )


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2**23 + 2**20, np.float32)


class RandomWeight:
    """Each layer adds little to the stream, so scores and gates stay standard normal, and follow the token."""

    def __init__(self, name: str, shape: tuple[int, ...], model: Shape) -> None:
        self.shape, self._name, self._model = shape, name, model

    def read(self, start: int, stop: int) -> np.ndarray:
        kind, model, columns = self._name.split(".", 2)[-1], self._model, self.shape[-1]
        if len(self.shape) == 1:
            if kind == ("gate.bias" if model.gated else "up.bias"):
                # A neuron that the predictor chooses always fires, so nothing else saves any reading.
                return np.full(columns, 8 if model.rank else NormalDist().inv_cdf(model.active), np.float32)
            return np.full(columns, not kind.endswith("bias"), np.float32)
        first = zlib.crc32(f"{self._name} {start}".encode()) % 2**20
        rows = _noise()[first : first + (stop - start) * columns].reshape(-1, columns)
        if kind == "predictor_out":  # the hints are never negative, and their mean must favour no neuron
            rows = np.hstack([rows[:, : columns // 2], -rows[:, : columns // 2]]) / np.float32(
                (0.5 - 0.5 / np.pi) ** 0.5
            )
        gain = {"embedding": columns**0.5, "out": 0.01, "down": 0.001, "down_t": 0.001}.get(kind, 1)
        return rows * np.float32(gain * columns**-0.5)

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> Codes | None:
        """Random codes, for an encoding that no quantiser makes. A few rows are repeated."""
        if not encoding.imported:
            return None
        random, rows, columns = np.random.default_rng(0), 16, self.shape[1]
        codes = random.integers(0, 2**encoding.bits, (rows, columns), np.uint8)
        factors = np.full((rows, columns // (encoding.span or columns)), 2.0**-14, np.float32)
        scales = random.integers(1, 16, (rows, columns // encoding.group), np.int8) if encoding.group else None
        few = Codes(
            encoding,
            codes,
            factors,
            scales,
            minimum_factors=factors if encoding.minimum else None,
            minimums=-scales if encoding.minimum and scales is not None else None,
            zeros=codes[:, : factors.shape[1]] if encoding.zero_point else None,
            order=random.permutation(columns).astype(np.int32) if encoding.permuted else None,
        )
        return few.pick(np.arange(start, stop) % rows)

    def release(self) -> None:
        """It holds nothing."""


class SyntheticModel:
    def __init__(self, pool: ThreadPool, shape: Shape, layers: int, precision: Precision, sparse: bool) -> None:
        spec = shape.spec(layers, predicted=sparse)
        self.program = lower(spec, replace(precision, skips_zeros=sparse))
        self._pool, self._packed = pool, _pack(pool, self.program, shape)
        self.sizes = {name: packed.size for name, packed in self._packed.items()}
        self.backend = self._open(self.program)

    def step(self, ids: list[int], position: int = 0) -> Step:
        tokens = [token % self.program.spec.vocabulary for token in ids]
        arrays = (tokens, range(position, position + len(ids)), (0, len(ids)), [range(PAGES)])
        return Step(*(np.array(values, np.int32) for values in arrays), (Draw(len(ids) - 1, 0, Sampling()),))

    def active_neurons(self, ids: list[int]) -> np.ndarray:
        """Whether each reaches the down product, by layer, token and neuron."""
        backend, active = self._open(replace(self.program, whole=False)), []
        backend.begin(self.step(ids))
        for index, op in enumerate(self.program.ops):
            backend.advance(index, index + 1)
            if isinstance(op, SparseDown):
                active.append(backend.send(op.source)() != 0)
        return np.array(active)

    def _open(self, program: Program) -> NativeBackend:
        return NativeBackend(
            self._pool, program, self._packed, BackendSettings("bfloat16", CONTEXT), replace(LIMITS, pages=PAGES)
        )


def _pack(pool: ThreadPool, program: Program, shape: Shape) -> dict[str, np.ndarray]:
    """Quantising is slow, so later layers get copies of the first one's bytes, under predictors of their own."""
    packed = divide(program, reserve(total_size(program)))
    first = {}
    for op in program.ops:
        weights = {weight.name: RandomWeight(weight.name, weight.shape, shape) for weight in op.weights}
        kinds = tuple(name.split(".", 2)[-1] for name in weights)
        if kinds not in first or "predictor_in" in kinds:
            first[kinds] = pack_weights(pool.machine, Program(program.spec, (op,)), weights)
        for name, values in zip(weights, first[kinds].values(), strict=True):
            packed[name][:] = values
    return packed
