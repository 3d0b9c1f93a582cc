"""Convolve and Recur against NumPy, and their promise of the same bits however tokens are grouped into steps."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native.probes import SLOTS, error, feed, logits, open_model, open_ops
from tests.support import reference
from tests.support.opening import whole_partition
from tests.support.specs import HYBRID_SPECS, make_step, random_weights, with_slots
from unstall.backends.traits.native import NATIVE
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.ir.encodings import FLOAT32, Floats, Precision
from unstall.ir.ops import Convolve, Recur
from unstall.ir.spec import DeltaNet, Mamba2, ShortConvolution
from unstall.ir.step import NO_SLOT, Slots
from unstall.passes.lower import lower
from unstall.placement.settings import BackendSettings

TOKENS = 40
MIXERS = {
    "delta": DeltaNet(2, 4, 128, 128, 4, 1e-6),
    "delta-tiled-ragged": DeltaNet(3, 18, 21, 19, 2, 1e-3, tiled=True),
    "delta-smallest": DeltaNet(1, 1, 1, 1, 2, 1e-3),
    "mamba": Mamba2(1, 4, 128, 64, 4, 1e-5),
    "mamba-grouped-ragged": Mamba2(2, 6, 7, 10, 16, 1e-5, norm_groups=3, convolution_bias=False),
    "short": ShortConvolution(1100, 3),
    "short-ragged": ShortConvolution(10, 3, bias=True),
}


class Probe:
    """A mixer between its projections. Position p's projection is row p of a table."""

    def __init__(self, mixer, spread=1):
        base = HYBRID_SPECS["delta-net"]
        spec = replace(base, layers=(replace(base.layers[0], mixer=mixer),))
        self.ops = [op for op in lower(spec, Precision(FLOAT32, FLOAT32, FLOAT32)).ops if op.kind == "mixer"]
        weights = random_weights(spec)
        self.values = {
            weight.name: weights[weight.name].read(0, weight.size) for op in self.ops for weight in op.weights
        }
        self.rows = spread * np.random.default_rng(0).standard_normal((TOKENS, self.ops[0].source.width), np.float32)

    def open(self, threads=2):
        ops = [feed(self.ops[0].source, self.rows), *self.ops]
        return open_ops(ops, {**self.values, "embedding": self.rows}, threads=threads)

    def wanted(self):
        results, states = [], [np.zeros(op.store.shape) for op in self.ops]
        for row in self.rows.astype(float):
            result, states[0] = reference.convolve(row, states[0], self.ops[0], self.values)
            if len(self.ops) == 2:
                result, states[1] = reference.recur(result, row, states[1], self.ops[1], self.values)
            results.append(result)
        return np.stack(results)


def step_of(*runs):
    """Each run is a sequence's first position, its last + 1, the slot that it reads, and what it writes."""
    step = make_step(*(([0] * (stop - start), start, [0, 1]) for start, stop, _, _ in runs))
    return with_slots(step, *(run[2:] for run in runs))


def run(backend, *runs):
    return np.array([drawn.logits for drawn in backend.submit(step_of(*runs)).result()])


@pytest.mark.parametrize("name", MIXERS)
def test_a_mixer_matches_numpy_with_the_same_bits_in_any_steps(kernels, name):
    probe = Probe(MIXERS[name])
    whole = run(probe.open(threads=1), (0, TOKENS, NO_SLOT, NO_SLOT))
    assert error(whole, probe.wanted()) < 1e-5

    backend = probe.open(threads=3)
    # States are kept from inside a chunk, as snapshots and drafts need.
    assert np.array_equal(run(backend, (0, 21, NO_SLOT, {0: 0, 6: 1, 7: 2, 20: 3})), whole[:21])
    batch = [(1, 2, 0, 4), (7, 30, 1, 5), (7, 8, 1, NO_SLOT), (0, 3, NO_SLOT, 6), (8, 10, 2, 7), (21, 22, 3, 8)]
    for _ in range(2):  # a step leaves what it reads as it was
        assert np.array_equal(run(backend, *batch), np.concatenate([whole[start:stop] for start, stop, _, _ in batch]))
    for position, read, write in [(30, 5, 0), (31, 0, 5), (32, 5, SLOTS - 1), (33, SLOTS - 1, 0), (2, 4, 0)]:
        assert np.array_equal(run(backend, (position, position + 1, read, write))[0], whole[position])


@pytest.mark.parametrize("name", ["delta-tiled-ragged", "mamba-grouped-ragged"])
@pytest.mark.parametrize("step_bias", [-12, 120])
def test_steps_that_are_tiny_or_huge_keep_their_precision(kernels, name, step_bias):
    probe = Probe(MIXERS[name], spread=5)
    probe.values["layers.0.step_bias"] += step_bias
    if "layers.0.skip" in probe.values:
        probe.values["layers.0.skip"] *= 0  # or it would hide what the state adds
    assert error(run(probe.open(), (0, TOKENS, NO_SLOT, NO_SLOT)), probe.wanted()) < 2e-5


@pytest.mark.any_set
def test_a_step_with_bad_slots_is_refused_and_changes_nothing(kernels):
    backend = Probe(MIXERS["delta-tiled-ragged"]).open()
    wanted = run(backend, (0, 4, NO_SLOT, {1: 0}))[2:]
    good = step_of((2, 4, 0, 1))
    for step, complaint in [
        (good._replace(slots=None), "needs a slot to read"),
        (good._replace(slots=Slots(good.slots.reads, good.slots.writes[:1])), "needs a slot to read"),
        (step_of((2, 4, SLOTS, 0)), "outside the stores"),
        (step_of((2, 4, -2, 0)), "outside the stores"),
        (step_of((2, 4, 1, {0: 0, 1: SLOTS})), "outside the stores"),
        (step_of((2, 4, 1, {0: 0, 1: 0})), "writes a slot twice"),
        (step_of((2, 4, 0, 1), (0, 1, NO_SLOT, 0)), "writes a slot that it reads"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            backend.submit(step)
    assert np.array_equal(run(backend, (2, 4, 0, 1)), wanted)


@pytest.mark.any_set
@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        (Convolve, lambda op: {"source_column": op.source.width - op.out.width + 1}, "buffers do not suit it"),
        (Convolve, lambda op: {"store": replace(op.store, channels=3)}, "store does not suit it"),
        (Convolve, lambda op: {"store": replace(op.store, count=2)}, "vector has the wrong size"),
        (Convolve, lambda op: {"store": replace(op.store, count=16)}, "count must be from 1 to 15"),
        (Recur, lambda op: {"store": replace(op.store, key_size=1025)}, "key_size must be from 1 to 1024"),
        (Recur, lambda op: {"store": replace(op.store, value_size=20)}, "inputs are too narrow"),
        (Recur, lambda op: {"rule": replace(op.rule, key_heads=4)}, "do not divide among its key heads"),
        (Recur, lambda op: {"rule": replace(op.rule, norm_groups=7)}, "do not divide among its norm's groups"),
        (Recur, lambda op: {"skip": None}, "lacks its field skip"),
    ],
)
def test_an_op_whose_sizes_disagree_is_refused_at_load(kernels, kind, change, complaint):
    probe = Probe(MIXERS["mamba-grouped-ragged"])
    probe.ops = [replace(op, **change(op)) if isinstance(op, kind) else op for op in probe.ops]
    with pytest.raises(UnsupportedError, match=complaint):
        probe.open()


@pytest.mark.parametrize("name", MIXERS)
def test_the_slots_take_the_bytes_that_were_planned(name):
    probe = Probe(MIXERS[name])
    backend = probe.open()
    history = backend.limits.pages * backend.limits.page_size * 4
    assert backend.placement.cache_bytes - history == SLOTS * sum(NATIVE.slot_bytes(op.store) for op in probe.ops)


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_a_hybrid_model_matches_the_reference(name):
    spec, prompts = HYBRID_SPECS[name], [(range(20), 0, range(5)), (range(9), 0, range(5, 10))]
    weights = random_weights(spec)
    wanted = logits(reference.ReferenceBackend(spec, weights), *prompts)
    assert error(logits(open_model(spec, weights), *prompts), wanted) < 1e-4


def test_int4_leaves_only_the_rates_in_floats():
    settings = BackendSettings("float32", 64, "int4", cache_tokens=64)
    matrices = whole_partition("native", HYBRID_SPECS["delta-net"], settings).program.matrices
    assert [matrix.name for matrix in matrices if isinstance(matrix.encoding, Floats)] == ["layers.0.ba", "layers.2.ba"]
