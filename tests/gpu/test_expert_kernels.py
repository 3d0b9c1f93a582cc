"""The kernels of `Route` and `Experts`, against the NumPy reference and the plain ops."""

from dataclasses import replace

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
from tests.support.matrix import FULL_MATRIX
from tests.support.specs import MIXTURE_SPECS
from unstall.backends.traits.torch_matrices import LAYOUTS
from unstall.ir.encodings import FLOAT32, INT4, Q4_K, Blocks, Floats, integers
from unstall.ir.operands import Buffer, Matrix, Vector
from unstall.ir.ops import Experts, Linear, Route
from unstall.ir.spec import Router

pytestmark = NEEDS_KERNELS
THOROUGH = FULL_MATRIX or not INTERPRETED

ROUTERS = {
    "softmax": (9, Router("softmax", 3, 0.0, bias=True, expert_scales=True)),
    "groups-by-their-best": (15, Router("softmax", 4, groups=5, chosen_groups=2, scale=16.0)),
    "groups-by-their-two-best": (
        18,
        Router("sigmoid", 4, 1e-20, choice_bias=True, groups=3, chosen_groups=2, group_best=2, scale=2.5),
    ),
}


def routing(name, width=70):
    total, router = ROUTERS[name]
    vectors = (
        Vector(part, total) if getattr(router, part) else None for part in ("bias", "choice_bias", "expert_scales")
    )
    out, source = Buffer("routes", 2 * router.chosen, dtype="float32"), Buffer("x", width, dtype="float32")
    return Route(out, source, Matrix("router", total, width, FLOAT32), router, *vectors)


def run_route(opened, op, x, padding=0):
    slots = [0] * (len(x) - padding) + [opened.ops.state.padding_slot] * padding
    return run_op(opened, op, {op.source: x}, slots=torch.tensor(slots, dtype=torch.int32, device=DEVICE))


def mixture(encoding, count, chosen, width, neurons, gated=True, **rest):
    up, gate = (Matrix(name, count * neurons, width, encoding, count=count) for name in ("up", "gate"))
    down = Matrix("down", count * 24, neurons, encoding, count=count)
    out, source = Buffer("out", 24, dtype="float32"), Buffer("x", width, dtype="float32")
    routes = Buffer("routes", 2 * chosen, dtype="float32")
    op = Experts(out, source, routes, up, down, "silu", count, gate if gated else None)
    return replace(op, **rest)


def random_routes(op, tokens, seed=0):
    rng = np.random.default_rng(seed)
    numbers = np.argsort(rng.random((tokens, op.total)) * np.arange(1, op.total + 1))[:, : op.chosen]  # not evenly
    return np.hstack([numbers, rng.uniform(0.2, 1, numbers.shape)])


def check_experts(opened, op, routes, dtype):
    x = np.random.default_rng(len(routes)).standard_normal((len(routes), op.source.width))
    for scratch in (opened.ops._hidden, opened.ops._results, opened.ops._partials):
        scratch.fill_(torch.nan)
    actual = run_op(opened, op, {op.source: x, op.routes: routes})
    assert_close(actual, reference.experts(x, routes, op, opened.values), TOLERANCE[dtype], f"{len(routes)} tokens")


@pytest.mark.parametrize("name", MIXTURE_SPECS)
def test_every_feature(name):
    spec = one_layer(MIXTURE_SPECS[name])
    backend = open_tiny(spec, "float16" if "shared" in name else "float32")
    compare_ops(backend, conversation(spec, (3,), (1,)), only=Route | Experts | Linear)


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("by_matmul", [False, True])
def test_routes_are_float32_whatever_the_arithmetic(name, by_matmul, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.MOST_ROUTED_SINGLY", 0 if by_matmul else 16)
    op = routing(name, width=600)  # so that several programs share a token
    opened, x = open_op(op, "bfloat16", monkeypatch), np.random.default_rng(0).standard_normal((4, 600))
    actual, expected = run_route(opened, op, x, padding=1), reference.route(x, op, opened.values)
    expected[-1, : op.router.chosen] = -1
    np.testing.assert_allclose(actual, expected, rtol=2e-5)
    assert_close(opened.ops._operand[: x.size], x.ravel(), TOLERANCE["bfloat16"])


@pytest.mark.parametrize("name", ROUTERS)
def test_ties_go_to_the_first_and_nan_still_chooses_distinct_experts(name, monkeypatch):
    op = replace(routing(name), bias=None, choice_bias=None)
    routes = run_route(open_op(op, "float32", monkeypatch), op, np.array([[0.0] * 70, [np.nan] * 70]))
    assert routes[:, : op.router.chosen].tolist() == [list(range(op.router.chosen))] * 2
    assert np.isnan(routes[1, op.router.chosen :]).all()


@pytest.mark.parametrize("name", ROUTERS)
def test_a_damaged_row_of_the_router_is_not_passed_over(name, monkeypatch):
    op = routing(name)
    opened = open_op(op, "float32", monkeypatch)
    opened.ops.state.matrices[op.weight.name].values[-1] = torch.nan
    assert np.isnan(run_route(opened, op, np.ones((1, 70)))).any()


@pytest.mark.parametrize(
    "encoding",
    [each for each in LAYOUTS if isinstance(each, Blocks)] if THOROUGH else [INT4, Q4_K],
    ids=lambda encoding: encoding.name,
)
@pytest.mark.parametrize("dtype", ["bfloat16"] if INTERPRETED else ["bfloat16", "float16", "float32"])
def test_every_encoding(encoding, dtype, monkeypatch):
    width, neurons = (256, 256) if encoding.span == 256 else (288, 32) if encoding.imported else (270, 21)
    op = mixture(encoding, 2, 1, width, neurons, gated=THOROUGH or encoding not in GGUF)
    opened = open_op(op, dtype, monkeypatch)
    for tokens in (1, 5, 70) if THOROUGH else (1, 5):
        check_experts(opened, op, np.tile([[1, 0.7], [0, 0.4]], (35, 1))[:tokens], dtype)


@pytest.mark.parametrize("tokens", [1, 5])
def test_each_expert_and_its_gate_have_their_own_order_of_columns(tokens, monkeypatch):
    op = mixture(integers(4, 32, True, permuted=True), 2, 2, 64, 16, first_expert=1, total=4)
    routes = np.float64([[2, 1, 0.7, 0.3], [0, 2, 0.4, 0.6], [1, 3, 0.5, 0.5]] * 2)[:tokens]
    check_experts(open_op(op, "float16", monkeypatch), op, routes, "float16")


@pytest.mark.parametrize("tokens", [1, 2, 40])
def test_a_run_of_the_experts_skips_other_choices(tokens, monkeypatch):
    op = mixture(FLOAT32, 3, 3, 20, 12, first_expert=1, total=24, scale=0.5, down_bias=Vector("bias", 3 * 24))
    routes = random_routes(op, tokens)
    routes[0, :3] = 3, 4, 0  # its last, and those on either side
    routes[1:2, :3] = -1
    check_experts(open_op(op, "float32", monkeypatch), op, routes, "float32")


def test_tiles_of_many_rows(monkeypatch):
    op = mixture(Floats("float16"), 2, 1, 20, 70)
    routes = np.float64([[token % 9 > 0, 1] for token in range(80)])  # one expert has two tiles
    check_experts(open_op(op, "float16", monkeypatch), op, routes, "float16")


@pytest.mark.parametrize("spread", ["one-expert", "one-over-each-tile", "none-held", "uneven"])
def test_sorting_fills_no_more_tiles_than_are_launched(spread):
    from unstall.backends.torch.kernels import routing
    from unstall.backends.traits.torch_tensors import most_tiles

    numbers = {
        "one-expert": np.full(85, 4),
        "one-over-each-tile": np.arange(85) % 5,
        "none-held": np.full(85, 5),
        "uneven": np.random.default_rng(0).geometric(0.4, 85) - 2,
    }[spread]
    routes = torch.tensor(np.stack([numbers, numbers * 0], 1), dtype=torch.float32, device=DEVICE)
    order, tiles, runs, counter = torch.zeros(4, 96, dtype=torch.int32, device=DEVICE)
    routing.group_choices[(5,)](
        order, tiles, runs, routes, 85, 0, 16, counter, CHOSEN=1, BLOCK=32, BLOCK_E=8, OVERLAP=False
    )
    count, *table = tiles.tolist()
    found = [
        (expert, order[start:stop][:16].tolist()) for expert, start, stop in np.reshape(table[: 3 * count], (-1, 3))
    ]
    theirs = [(expert, np.flatnonzero(numbers == expert).tolist()) for expert in range(5)]
    assert found == [(expert, own[at : at + 16]) for expert, own in theirs for at in range(0, len(own), 16)]
    assert count <= most_tiles(85, 5, 16) == 10 and not counter.any()
