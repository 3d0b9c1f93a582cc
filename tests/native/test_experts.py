"""The ops of a mixture of experts, and whole models that have them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native.probes import error, feed, logits, open_model, open_ops, outputs, stored
from tests.native.test_gguf_blocks import FACTORS, FileMatrix
from tests.support import reference
from tests.support.specs import MIXTURE_SPECS, random_weights
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import BFLOAT16, FLOAT16, FLOAT32, INT4, INT6, INT8, ROTATED8
from unstall.ir.operands import Buffer, Matrix, Vector
from unstall.ir.ops import Embed, Experts, Route
from unstall.ir.spec import Router

SOURCE = Buffer("source", 300)
pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore:Running on the portable")]


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def route_op(router, experts=24):
    vectors = {"bias": router.bias, "choice_bias": router.choice_bias, "expert_scales": router.expert_scales}
    extras = [Vector(name, experts) if wanted else None for name, wanted in vectors.items()]
    op = Route(Buffer("routes", 2 * router.chosen), SOURCE, Matrix("router", experts, 300, FLOAT32), router, *extras)
    values = {name: normal(experts, seed=seed) / 4 for seed, name in enumerate(vectors)}
    return op, {**values, "router": normal(experts, 300) / 17}


def run_route(op, values, rows):
    return outputs(open_ops([feed(SOURCE, rows), op], {**values, "embedding": rows}), [1, 5, len(rows) - 6])


def experts_op(encoding=FLOAT32, activation="silu", gated=True, count=5, width=37, outputs=530):
    shapes = {"up": (width, 300), "down": (outputs, width), **({"gate": (width, 300)} if gated else {})}
    fields, values = {}, {}
    for seed, (name, (rows, columns)) in enumerate(shapes.items()):
        fields[name] = Matrix(name, count * rows, columns, encoding, count=count)
        fields[f"{name}_bias"] = Vector(f"{name}_bias", count * rows)
        values[name] = normal(count * rows, columns, seed=seed) * np.float32(4 * columns**-0.5)
        values[f"{name}_bias"] = normal(count * rows, seed=seed)
    return Experts(
        Buffer("out", outputs), SOURCE, Buffer("routes", 4), activation=activation, total=count, **fields
    ), values


def run_experts(op, values, rows, routes, chunks, threads=2):
    given = Embed(op.routes, Matrix("routes", *routes.shape, FLOAT32), "position")
    backend = open_ops(
        [feed(op.source, rows), given, op], {**values, "embedding": rows, "routes": routes}, threads=threads
    )
    return outputs(backend, chunks)


def run_every_way(op, values, rows, routes):
    """Gives the result for 128 tokens, having checked that it has the same bits in any steps and on any threads."""
    together = run_experts(op, values, rows, routes, [128])
    for threads, chunks in ((1, [1] * 20 + [108]), (3, [1, 2, 3, 5, 12, 13, 92])):
        np.testing.assert_array_equal(run_experts(op, values, rows, routes, chunks, threads), together)
    return together


def uneven_routes(tokens):
    """Expert 0 gets every token, which is several batches, and expert 4 gets none."""
    others = np.random.default_rng(0).choice([1, 2, 3], tokens, p=[0.8, 0.15, 0.05])
    return np.column_stack([others, np.zeros(tokens), np.abs(normal(tokens, 2))]).astype(np.float32)


@pytest.mark.parametrize(
    "router",
    [
        Router("softmax", 4),
        Router("softmax", 24, 0.0, bias=True, expert_scales=True),
        Router("sigmoid", 3, 0.5, choice_bias=True, scale=2.5),
        Router("softmax", 5, groups=4, chosen_groups=2),
        Router("sigmoid", 6, 1e-20, choice_bias=True, groups=8, chosen_groups=3, group_best=2),
    ],
)
def test_a_router_chooses_and_weighs_as_the_reference_does(router):
    (op, values), rows = route_op(router), normal(60, 300)
    rows[7] = 0  # without a bias, all are tied
    np.testing.assert_allclose(run_route(op, values, rows), reference.route(rows.astype(float), op, values), atol=1e-5)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.any_set
def test_damaged_logits_still_choose_distinct_experts(scores):
    (op, values), rows = route_op(Router(scores, 4, 0.0, groups=4, chosen_groups=2, group_best=2)), normal(9, 300)
    rows[0], rows[1, 3], rows[2], values["router"][5] = np.nan, np.inf, 1e37, np.nan
    routes = run_route(op, values, rows)
    assert all(len(set(row) & set(range(24))) == 4 for row in routes[:, :4].tolist())
    assert np.isnan(routes[:, 4:]).all()  # one damaged row of the router is never passed over


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("clamped_swiglu", True), ("relu2", False)])
def test_experts_match_the_reference(activation, gated):
    (op, values), rows, routes = experts_op(FLOAT32, activation, gated), normal(128, 300), uneven_routes(128)
    op = replace(op, scale=0.3)
    assert error(run_experts(op, values, rows, routes, [128]), reference.experts(rows, routes, op, values)) < 1e-5


@pytest.mark.parametrize(
    "encoding", [FLOAT32, BFLOAT16, FLOAT16, INT8, ROTATED8, INT6, INT4], ids=lambda each: each.name
)
def test_each_encoding_gives_the_same_bits_however_tokens_and_threads_are_divided(encoding):
    (op, values), rows, routes = experts_op(encoding, outputs=70), normal(128, 300), uneven_routes(128)
    decoded = {name: stored(each, encoding) if each.ndim == 2 else each for name, each in values.items()}
    assert error(run_every_way(op, values, rows, routes), reference.experts(rows, routes, op, decoded)) < 0.02


@pytest.mark.parametrize("encoding", FACTORS, ids=lambda each: each.name)
def test_so_does_each_encoding_of_a_file(encoding):
    source, rows, routes = Buffer("source", 512), normal(128, 512), uneven_routes(128)
    shapes = {"up": (5 * encoding.span, 512), "gate": (5 * encoding.span, 512), "down": (5 * 70, encoding.span)}
    files = {name: FileMatrix.random(encoding, *shape, seed) for seed, (name, shape) in enumerate(shapes.items())}
    matrices = {name: Matrix(name, *shape, encoding, count=5) for name, shape in shapes.items()}
    op = Experts(Buffer("out", 70), source, Buffer("routes", 4), activation="silu", total=5, **matrices)
    wanted = reference.experts(rows, routes, op, {name: file.values() for name, file in files.items()})
    assert error(run_every_way(op, files, rows, routes), wanted) < 0.02


@pytest.mark.any_set
def test_a_choice_of_an_expert_that_the_op_lacks_adds_nothing():
    (op, values), rows, routes = experts_op(count=2), normal(20, 300), uneven_routes(20)
    op = replace(op, first_expert=2, total=5)
    routes[:6, 1] = np.nan, np.inf, -1, 4, 1e30, 3
    routes[6] = 2, 2, 0.5, 0.25
    wanted = np.stack(
        [reference.experts(rows, np.where([i, 1 - i, 0, 0], -1, routes), op, values) for i in (0, 1)]
    ).sum(0)
    assert not wanted[0].any() and wanted[5].any()
    assert error(run_experts(op, values, rows, routes, [1, 19]), wanted) < 1e-5


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda op: {"first_expert": 1}, "first_expert must be"),
        (lambda op: {"total": 4}, "count must be"),
        (lambda op: {"down": replace(op.down, count=1)}, "the rows of its experts"),
        (lambda op: {"gate": replace(op.gate, encoding=INT8)}, "gate differs"),
        (lambda op: {"down_bias": op.up_bias}, "vector has the wrong size"),
        (lambda op: {"gate": None, "activation": "clamped_swiglu"}, "needs a gate"),
        (lambda op: {"out": replace(op.out, name="source")}, "buffers do not suit"),
    ],
)
@pytest.mark.any_set
def test_experts_of_the_wrong_size_are_refused(change, complaint):
    op, values = experts_op()
    with pytest.raises(UnsupportedError, match=complaint):
        run_experts(replace(op, **change(op)), values, normal(2, 300), uneven_routes(2), [2])


@pytest.mark.parametrize(
    ("router", "complaint"),
    [
        (Router("softmax", 25), "chosen must be from 1 to 24"),
        (Router("softmax", 7, groups=4), "chosen must be from 1 to 6"),
        (Router("softmax", 2, groups=5), "do not divide"),
        (Router("softmax", 2, groups=4, chosen_groups=5), "chosen_groups must be"),
    ],
)
@pytest.mark.any_set
def test_so_is_a_router_that_cannot_choose(router, complaint):
    with pytest.raises(UnsupportedError, match=complaint):
        run_route(*route_op(router), normal(9, 300))


@pytest.mark.parametrize("name", MIXTURE_SPECS)
def test_a_model_matches_the_reference(name):
    spec, prompts = MIXTURE_SPECS[name], [(range(40), 0, range(10)), (range(9, 0, -1), 0, range(10, 20))]
    weights = random_weights(spec)
    wanted = logits(reference.ReferenceBackend(spec, weights), *prompts)
    assert error(logits(open_model(spec, weights), *prompts), wanted) < 1e-4


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("name", MIXTURE_SPECS)
def test_a_model_gives_the_same_bits_alone_batched_and_drafted(name, precision):
    spec, tokens = MIXTURE_SPECS[name], np.arange(30) * 7 % 200
    weights = random_weights(spec)
    batched = logits(open_model(spec, weights, precision, threads=3), (range(90), 0, [1, 2, 3]), (tokens, 0, [0]))[90:]
    alone = open_model(spec, weights, precision, threads=1)
    np.testing.assert_array_equal(logits(alone, (tokens[:20], 0, [0]), last_only=True), batched[19:20])
    for start, stop in ((20, 21), (21, 22), (22, 27), (27, 30)):  # a step with drafts draws from every row
        np.testing.assert_array_equal(logits(alone, (tokens[start:stop], start, [0])), batched[start:stop])
