"""The kernels on imported encodings, against the values that the gguf package or `Codes` decodes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from tests.gpu.blocks import GGUF, MIXED, MIXED_SPECS, SAFETENSORS, block_weights
from tests.gpu.harness import (
    DEVICE,
    INTERPRETED,
    NEEDS_KERNELS,
    TOLERANCE,
    assert_close,
    compare_ops,
    conversation,
    open_tiny,
)
from tests.gpu.one_op import open_op, run_op
from tests.support import reference
from tests.support.matrix import FULL_MATRIX
from unstall.ir.encodings import INT4, NF4, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, integers
from unstall.ir.operands import Buffer, Matrix, Vector
from unstall.ir.ops import Embed, Linear, LinearByHead

pytestmark = NEEDS_KERNELS
THOROUGH = FULL_MATRIX or not INTERPRETED
IMPORTED = (*GGUF, *SAFETENSORS)
every_encoding = pytest.mark.parametrize("encoding", IMPORTED, ids=lambda encoding: encoding.name)


def linear(encoding, outputs, columns, gated=False, width=None, **rest):
    gate = Matrix("gate", outputs, columns, encoding) if gated else None
    weight, out = Matrix("weight", outputs, columns, encoding), Buffer("out", width or outputs)
    return Linear(out, Buffer("x", columns), weight, gate=gate, activation="silu" if gated else None, **rest)


def check_matmul(op, dtype, row_counts, monkeypatch):
    opened, written = open_op(op, dtype, monkeypatch), np.s_[op.first_column : op.first_column + op.weight.rows]
    for rows in row_counts:
        x = np.random.default_rng(rows).standard_normal((rows, op.source.width))
        actual, expected = run_op(opened, op, {op.source: x}), np.full((rows, op.out.width), np.nan)
        expected[:, written] = reference.linear(x, op, opened.values)
        assert_close(actual, expected, TOLERANCE[dtype], f"{rows} rows")


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    # The embeddings' test and the one of rounding take every encoding through the other two types.
    [*product(IMPORTED, ["bfloat16"]), *product(IMPORTED if THOROUGH else GGUF[:7], ["float16", "float32"])],
    ids=lambda each: getattr(each, "name", each),
)
def test_matmuls(encoding, dtype, monkeypatch):
    # Several blocks of columns, of which the last is part empty.
    op = linear(encoding, 19, {256: 1280, 32: 1120, 1: 1112}[encoding.column_multiple], gated=not INTERPRETED)
    rows = {"bfloat16": (1, 16), "float16": (3,), "float32": (1,)}[dtype] if INTERPRETED else (1, 3, 16, 70, 300)
    check_matmul(op, dtype, rows, monkeypatch)


@pytest.mark.parametrize(("encoding", "dtype"), [(Q5_K, "bfloat16"), (Q6_K, "float32"), (Q8_0, "float16")])
def test_gated_matmuls_of_many_rows(encoding, dtype, monkeypatch):
    check_matmul(linear(encoding, 30, 256, gated=True), dtype, (1, 20), monkeypatch)


@pytest.mark.parametrize(("gated", "cublas"), [(False, False), (True, False), (True, True)])
def test_inputs_are_gathered_for_permuted_columns(gated, cublas, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: cublas)
    check_matmul(linear(integers(4, 64, True, permuted=True), 16, 200, gated), "float16", (3,), monkeypatch)


@pytest.mark.parametrize(("encoding", "columns"), [(Q5_0, 192), (Q4_K, 512)])
def test_matmuls_by_head(encoding, columns, monkeypatch):
    op = LinearByHead(Buffer("out", 40), Buffer("x", 2 * (columns + 8)), Matrix("weight", 40, columns, encoding), 2)
    opened, x = open_op(op, "float16", monkeypatch), np.random.default_rng(0).standard_normal((3, op.source.width))
    assert_close(
        run_op(opened, op, {op.source: x}), reference.linear_by_head(x, op, opened.values), TOLERANCE["float16"]
    )


@pytest.mark.parametrize("cublas", [False, True])
@pytest.mark.parametrize("bias", [None, Vector("bias", 24)])
def test_a_matmul_fills_only_its_own_columns(cublas, bias, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: cublas)
    check_matmul(linear(Q6_K, 24, 256, width=80, first_column=40, bias=bias), "float16", (3,), monkeypatch)


@pytest.mark.parametrize("encoding", [*IMPORTED, INT4], ids=lambda encoding: encoding.name)
def test_embeddings_are_exact(encoding, monkeypatch):
    op = Embed(Buffer("out", 1280), Matrix("table", 9, 1280, encoding), "token", 2.0)
    opened = open_op(op, "float32", monkeypatch)
    actual = run_op(opened, op, {}, tokens=torch.tensor([8, 3], dtype=torch.int32, device=DEVICE))
    assert_close(actual, 2 * opened.values["table"][[8, 3]], 2e-7)


@every_encoding
@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 1e4), ("float16", 2e-5), *[("bfloat16", 0.02), ("float16", 0.02)] * THOROUGH]
)
def test_weights_lose_little_more_than_one_rounding(encoding, dtype, size, monkeypatch):
    """A matmul with the identity shows each weight as the tensor cores saw it. int4's are rounded exactly once."""
    op = replace(linear(encoding, 64, 256), out=Buffer("out", 64, dtype="float32"))
    opened = open_op(op, dtype, monkeypatch, size)
    seen = run_op(opened, op, {op.source: np.eye(256)[::4].copy()})
    exact = opened.values["weight"].T[::4]
    lift = 1 if dtype == "bfloat16" else 2.0**16  # clear of float16's subnormal numbers
    rounded = torch.from_numpy(exact * lift).to(getattr(torch, dtype)).double().numpy() / lift
    # float16 has three more bits, so its steps are not split in two.
    allowed = {"bfloat16": 1.05, "float16": 1.6 if encoding.span == 256 else 1.01}[dtype]
    if encoding.table == NF4:  # which is rounded too
        allowed = 1.6
    assert np.linalg.norm(seen - exact) <= allowed * np.linalg.norm(rounded - exact)


def test_a_model_of_mixed_encodings():
    spec = MIXED_SPECS["dense"]
    backend = open_tiny(spec, "bfloat16", weights=block_weights(spec, MIXED), stored=MIXED)
    assert sum(isinstance(op, Linear) and op.out.name == "qkv" for op in backend.state.config.program.ops) == 2
    compare_ops(backend, conversation(spec, (5,)))
