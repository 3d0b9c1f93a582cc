"""`SparseUp` and `SparseDown` against their NumPy definitions."""

import numpy as np
import pytest
import torch

from tests.gpu.blocks import GGUF
from tests.gpu.harness import (
    DEVICE,
    INTERPRETED,
    NEEDS_KERNELS,
    TOLERANCE,
    assert_close,
    compare_ops,
    conversation,
    one_layer,
    open_tiny,
)
from tests.gpu.one_op import open_op, run_op
from tests.support import reference
from tests.support.specs import PREDICTED_SPECS
from unstall.ir.encodings import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0
from unstall.ir.operands import Buffer, Matrix, Vector
from unstall.ir.ops import SparseDown, SparseUp

pytestmark = NEEDS_KERNELS

KINDS = [(FLOAT32, "float32"), (BFLOAT16, "bfloat16"), (INT8, "float16"), (INT4, "bfloat16"), (Q4_K, "float16")]
KINDS += [(Q8_0, "bfloat16")] if INTERPRETED else [(FLOAT16, "float16"), *((each, "bfloat16") for each in GGUF)]
every_kind = pytest.mark.parametrize(("encoding", "dtype"), KINDS, ids=lambda each: getattr(each, "name", each))
ROWS = (2, 12) if INTERPRETED else (1, 4, 8, 16, 100, 400)
NEURONS, WIDTH = (71, 256) if INTERPRETED else (4999, 2048)


def up(encoding, neurons=NEURONS, threshold=0.0):
    weight, out = Matrix("weight", neurons, WIDTH, encoding, by_neuron=True), Buffer("out", neurons)
    selector, bias = Buffer("selector", neurons), Vector("bias", neurons)
    return SparseUp(out, Buffer("x", WIDTH), selector, weight, bias, None, threshold is not None, threshold)


def down(encoding, neurons=NEURONS, width=WIDTH, accumulate=True):
    weight = Matrix("weight", neurons, width, encoding, by_neuron=True)
    return SparseDown(Buffer("out", width), Buffer("x", neurons), weight, Vector("bias", width), accumulate)


def check(op, dtype, row_counts, monkeypatch, cut=0.8, unread=False):
    """About a fifth of the neurons are chosen, unless `cut` moves. With `unread`, the others' weights are spoilt."""
    opened = open_op(op, dtype, monkeypatch)
    for rows in row_counts:
        rng = np.random.default_rng(rows)
        scores = rng.standard_normal((rows, op.weight.rows)) - cut
        if unread:
            stored = opened.ops.state.matrices["weight"]
            (stored.factors if stored.bits else stored.values)[torch.from_numpy(scores.max(0) < -0.1).to(DEVICE)] = (
                np.nan
            )
        if isinstance(op, SparseUp):
            x, selector = rng.standard_normal((rows, WIDTH)), scores.clip(0) if op.threshold is None else scores
            actual = run_op(opened, op, {op.source: x, op.selector: selector})
            expected = reference.sparse_up(x, selector, op, opened.values)
            assert not actual[selector == 0 if op.threshold is None else selector < op.threshold].any()
        else:
            x, before = scores.clip(0), rng.standard_normal((rows, op.out.width))
            actual = run_op(opened, op, {op.source: x, op.out: before})
            expected = reference.sparse_down(x, op, opened.values) + op.accumulate * before
        assert_close(actual, expected, TOLERANCE[dtype], f"{rows} rows")


@every_kind
@pytest.mark.parametrize("make", [up, down])
def test_every_encoding(make, encoding, dtype, monkeypatch):
    check(make(encoding), dtype, ROWS, monkeypatch)


@pytest.mark.parametrize("threshold", [None, 0.3])
def test_selectors(threshold, monkeypatch):
    check(up(Q5_K, threshold=threshold), "bfloat16", ROWS, monkeypatch)


@pytest.mark.parametrize("make", [up, down])
@pytest.mark.parametrize("encoding", [FLOAT16, Q4_0], ids=lambda encoding: encoding.name)
def test_the_weights_of_neurons_that_no_row_needs_play_no_part(make, encoding, monkeypatch):
    check(make(encoding), "float16", (2,), monkeypatch, unread=True)


@pytest.mark.parametrize("make", [up, down])
@pytest.mark.parametrize(
    ("neurons", "cut"), [(1, -9), (40, 9), (40, -9), (4200, 2.5)], ids=["one", "none", "all", "few"]
)
def test_any_count_of_neurons(make, neurons, cut, monkeypatch):
    check(make(FLOAT16, neurons), "float16", (1,), monkeypatch, cut)


def test_a_short_list_ignores_what_a_long_one_left(monkeypatch):
    op = down(FLOAT16, 40, 50, accumulate=False)
    opened, x = open_op(op, "float16", monkeypatch), np.eye(40)[7:8].copy()
    run_op(opened, op, {op.source: np.full((1, 40), np.inf)})
    assert_close(run_op(opened, op, {op.source: x}), reference.sparse_down(x, op, opened.values), 3e-3)


@pytest.mark.parametrize("op", [up(Q6_K, 150), up(FLOAT16, 150, None), down(INT4, 150), down(Q4_K, 150, 256, False)])
def test_through_cublas(op, monkeypatch):
    monkeypatch.setattr("unstall.backends.traits.torch_tensors.DECODED_VALUES", 64 * WIDTH)
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: True)
    check(op, "float16", (9,), monkeypatch)


def test_neurons_shared_among_programs(monkeypatch):
    check(down(INT8, 700, 100), "bfloat16", (2, 20), monkeypatch, cut=0)


@pytest.mark.parametrize("name", PREDICTED_SPECS)
def test_whole_models(name):
    spec = one_layer(PREDICTED_SPECS[name])
    compare_ops(open_tiny(spec), conversation(spec, (9,), (1,)), only=SparseUp | SparseDown)
