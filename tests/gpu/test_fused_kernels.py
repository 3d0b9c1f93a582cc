"""Norms that are folded into matmuls, and long steps in int8."""

import numpy as np
import pytest
import torch

from tests.gpu.blocks import RandomBlocks
from tests.gpu.harness import NEEDS_KERNELS, TOLERANCE, assert_close, conversation, open_tiny
from tests.gpu.one_op import open_op, run_op
from tests.gpu.test_gguf_kernels import IMPORTED, THOROUGH, linear
from tests.support import reference
from tests.support.reference import ReferenceBackend
from tests.support.specs import SPECS, random_weights
from unstall.backends.torch.int8_prefill import int8_product
from unstall.ir.encodings import INT4, INT8, IQ4_XS, Q4_0, integers
from unstall.ir.operands import Vector
from unstall.ir.step import Limits
from unstall.ir.weights import ArraySource

pytestmark = NEEDS_KERNELS
INT8_ERROR = 0.02  # of a product, relative to its length. A long row has a higher peak, and so coarser steps


def launched(ops, monkeypatch):
    """A list that gets the name of each kernel."""
    names, launch = [], ops._launch

    def noting(kernel, *arguments, **constants):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(ops, "_launch", noting)
    return names


def error(actual, expected):
    """Of the worst row."""
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def logits(backend, step):
    return np.stack([torch.as_tensor(drawn.logits).cpu() for drawn in backend.submit(step).result()])


def test_folded_norms_save_launches_and_lose_nothing(monkeypatch):
    spec = SPECS["grouped-rotary"]
    step = next(conversation(spec, (3,)))
    exact = logits(ReferenceBackend(spec, random_weights(spec), Limits(16, 8, 64, 64)), step)
    norms, errors = [], []
    for switch in "01":
        monkeypatch.setenv("UNSTALL_FOLD_NORMS", switch)
        backend = open_tiny(spec, "bfloat16")
        names = launched(backend.ops, monkeypatch)
        errors.append(error(logits(backend, step), exact))
        norms.append(names.count("normalize"))
    assert norms[0] - norms[1] == 2 * len(spec.layers) - 1  # the first follows the embedding
    assert errors[1] < 1.5 * errors[0] < TOLERANCE["bfloat16"] * 2


def test_matmuls_that_share_an_operand_each_finish_its_norm(monkeypatch):
    spec, stored = SPECS["grouped-rotary"], {"layers.1.v": Q4_0}
    weights = random_weights(spec)
    weights["layers.1.qk"] = ArraySource(weights["layers.1.qkv"].read(0, 96))
    weights["layers.1.v"] = RandomBlocks(Q4_0, (32, 64))
    step, results = next(conversation(spec, (2,))), []
    for switch in "01":
        monkeypatch.setenv("UNSTALL_FOLD_NORMS", switch)
        backend = open_tiny(spec, "bfloat16", weights=weights, stored=stored)
        results.append(logits(backend, step))
    assert {"layers.1.qk", "layers.1.v"} <= backend.ops._folded.finished
    assert_close(*results, TOLERANCE["bfloat16"])


@pytest.fixture
def every_step_is_long(monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.int8_prefill.MOST_UNROUNDED_ROWS", 0)


def awkward_inputs(rows, columns):
    """Rows of very different sizes. One has an outlier, and one is all positive."""
    x = np.random.default_rng(0).standard_normal((rows, columns))
    x[0, 5], x[1] = 2000, np.abs(x[1])
    return x * np.geomspace(1e-3, 10, rows)[:, None]


@pytest.mark.usefixtures("every_step_is_long")
@pytest.mark.parametrize(
    "encoding",
    [INT8, INT4, *(IMPORTED if THOROUGH else [IQ4_XS, Q4_0, integers(4, 128, True)])],
    ids=lambda encoding: encoding.name,
)
def test_int8_products_are_within_the_stated_error(encoding, monkeypatch):
    op = linear(encoding, 64, {256: 256, 32: 4128, 1: 200}[encoding.column_multiple])
    opened, x = open_op(op, "bfloat16", monkeypatch, int8_prefill=True), awkward_inputs(5, op.source.width)
    names = launched(opened.ops, monkeypatch)
    actual = run_op(opened, op, {op.source: x})
    assert names == ["round_inputs", "round_weights", "matmul_int8"]
    exact = reference.linear(x, op, opened.values)
    plain = int8_product(torch.from_numpy(x), torch.from_numpy(opened.values["weight"])).numpy()
    assert error(actual, exact) < min(INT8_ERROR, 1.3 * error(plain, exact))


@pytest.mark.usefixtures("every_step_is_long")
@pytest.mark.parametrize("encoding", [Q4_0, integers(4, 32, permuted=True)], ids=["plain", "permuted"])
def test_int8_with_a_gate_and_biases_a_part_at_a_time(encoding, monkeypatch):
    monkeypatch.setattr("unstall.backends.traits.torch_tensors.DECODED_VALUES", 64 * 128)
    biases = {"bias": Vector("bias", 70), "gate_bias": Vector("gate_bias", 70)}
    op = linear(encoding, 70, 128, gated=True, width=96, first_column=16, scale=0.5, **biases)
    opened, x = open_op(op, "float16", monkeypatch, int8_prefill=True), np.random.default_rng(0).normal(size=(4, 128))
    x[2], x[3, 7] = 0, np.nan
    names = launched(opened.ops, monkeypatch)
    actual, expected = run_op(opened, op, {op.source: x}), np.full((4, 96), np.nan)
    expected[:, 16:86] = reference.linear(x, op, opened.values)
    assert names.count("matmul_int8") == 2
    assert_close(actual, expected, 0.015)
