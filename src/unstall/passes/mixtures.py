"""Lowers a mixture of experts.

Its input is normalised once, into a buffer of its own. So the router, the experts and the shared expert read nothing
that another of them writes to, and the experts can run on another device while the shared expert runs.
"""

from dataclasses import replace

from unstall.ir.operands import Buffer, Matrix, Split, Vector, WeightedNorm
from unstall.ir.ops import Experts, Normalize, Op, Route
from unstall.ir.spec import GatedMlp, Mixture, Mlp, Norm, Router
from unstall.passes.weight_maker import WeightMaker


def lower_mixture(
    mixture: Mixture, weights: WeightMaker, stream: Buffer, norm: WeightedNorm, scale: float
) -> tuple[Op, ...]:
    normed = Buffer("normed", stream.width, dtype="float32")
    routing = route(mixture, weights, normed)
    shared = shared_expert(mixture, weights, stream, normed, scale)
    if mixture.expert_inputs:
        inputs, results = (Buffer(name, mixture.expert_inputs, dtype="float32") for name in ("narrowed", "routed"))
        lead_in = weights.linear("to_experts", inputs, normed)
        routed = replace(experts(mixture, weights, results, inputs, routing.out), accumulate=False)
        lead_out = replace(weights.linear("from_experts", stream, results), scale=scale, accumulate=True)
        return Normalize(normed, stream, norm), routing, lead_in, routed, *shared, lead_out
    routed = replace(experts(mixture, weights, stream, normed, routing.out), scale=scale)
    # The two ops that add to the stream come together, so that ranks need one sum for both.
    return Normalize(normed, stream, norm), routing, *shared[:-1], routed, *shared[-1:]


def sandwiched_mixture(mixture: Mixture, weights: WeightMaker, stream: Buffer, norm: Norm) -> tuple[Op, ...]:
    assert mixture.shared and not mixture.shared_gate and not mixture.expert_inputs
    normed, routed, result = (Buffer(name, stream.width, dtype="float32") for name in ("normed", "routed", "branch"))

    def named(name: str) -> WeightedNorm:
        return weights.norm(name, norm, stream.width)

    routing = route(mixture, weights, normed)
    up, down = weights.mlp(mixture.shared, result, stream, named("mlp_norm"))
    return (
        Normalize(normed, stream, named("router_norm")),
        routing,
        Normalize(normed, stream, named("experts_norm")),
        replace(experts(mixture, weights, routed, normed, routing.out), accumulate=False),
        up,
        replace(down, accumulate=False),
        Normalize(result, result, named("shared_out_norm")),
        Normalize(result, routed, named("experts_out_norm"), accumulate=True),
        Normalize(stream, result, named("mlp_out_norm"), accumulate=True),
    )


def route(mixture: Mixture, weights: WeightMaker, source: Buffer) -> Route:
    weights, router = replace(weights, role="router"), mixture.router

    def for_each_expert(name: str, wanted: bool) -> Vector | None:
        return weights.vector(name, mixture.count) if wanted else None

    return Route(
        Buffer("routes", 2 * router.chosen, dtype="float32"),
        source,
        weights.matrix("router", mixture.count, source.width),
        router,
        for_each_expert("router.bias", router.bias),
        for_each_expert("choice_bias", router.choice_bias),
        for_each_expert("expert_scales", router.expert_scales),
    )


def experts(mixture: Mixture, weights: WeightMaker, out: Buffer, source: Buffer, routes: Buffer) -> Experts:
    """Adds to `out`."""
    return _stacked(mixture.expert, mixture.count, replace(weights, role="expert"), "expert_", out, source, routes)


def shared_expert(mixture: Mixture, weights: WeightMaker, out: Buffer, source: Buffer, scale: float) -> list[Op]:
    """Adds to `out`."""
    if mixture.shared is None:
        return []
    if not mixture.shared_gate:
        up, down = weights.mlp(mixture.shared, out, source)
        return [up, replace(down, scale=scale)]
    # A sigmoid's gate is a router with one expert to choose.
    gate = replace(weights, role="router").matrix("shared_gate", 1, source.width)
    routing = Route(Buffer("shared_routes", 2, dtype="float32"), source, gate, Router("sigmoid", 1))
    return [routing, replace(_stacked(mixture.shared, 1, weights, "", out, source, routing.out), scale=scale)]


def _stacked(
    mlp: Mlp, count: int, weights: WeightMaker, prefix: str, out: Buffer, source: Buffer, routes: Buffer
) -> Experts:
    def stack(name: str, rows: int, columns: int) -> tuple[Matrix, Vector | None]:
        by_neurons = Split("columns" if name == "down" else "rows", ("neurons",))  # a shared expert, as any MLP
        split = Split("rows", ("experts",)) if weights.role == "expert" else by_neurons
        matrix = replace(weights.matrix(prefix + name, count * rows, columns, split), count=count)
        bias = weights.vector(f"{prefix}{name}.bias", count * rows, split if split.axis == "rows" else None)
        return matrix, bias if mlp.bias else None

    up, up_bias = stack("up", mlp.width, source.width)
    gate, gate_bias = stack("gate", mlp.width, source.width) if isinstance(mlp, GatedMlp) else (None, None)
    down, down_bias = stack("down", out.width, mlp.width)
    return Experts(
        out, source, routes, up, down, mlp.activation, count, gate, up_bias, gate_bias, down_bias, accumulate=True
    )
