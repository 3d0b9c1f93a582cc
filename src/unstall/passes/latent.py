"""Lowering latent attention. No key or value of a head is ever made.

A score is q . key_up(c), which is key_up'(q) . c, and a result is the sum of p x value_up(c), which is value_up of the
sum of p x c. So the heads attend to the stored latents themselves, in a prompt as in a decode. The weights are:

    layers.N.{latent, latent_norm}        `latent` has the latent's rows, then the rotated key's
    layers.N.{query_latent, query_norm}   before `q`, where the queries have a latent too
    layers.N.{q, out}
    layers.N.key_up                       each head's matrix transposed: (heads x rank, unrotated size)
    layers.N.value_up                     (heads x value size, rank)
"""

from dataclasses import replace

from unstall.ir.operands import Buffer, Split, WeightedNorm
from unstall.ir.ops import AttendLatent, Linear, LinearByHead, Op
from unstall.ir.spec import LatentAttention
from unstall.ir.stores import Latents
from unstall.passes.weight_maker import WeightMaker


def latent_attention(
    spec: LatentAttention, index: int, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None
) -> tuple[list[Op], Linear]:
    """Its ops but the last, and the matmul that gives its result."""

    def by_head(name: str, out: Buffer, source: Buffer, columns: int) -> LinearByHead:
        return LinearByHead(out, source, weights.matrix(name, out.width, columns, Split("rows", out.split)), spec.heads)

    latents = Buffer("latents", spec.stored_size)
    queries = Buffer("q", spec.heads * spec.query_size, split=("query_heads",))
    absorbed = Buffer("absorbed", spec.heads * spec.rank, split=("latent_heads",))
    mixed = replace(absorbed, name="mixed_latents")
    attended = Buffer("attended", spec.heads * spec.value_size, split=("values",))

    ops: list[Op] = [weights.linear("latent", latents, stream, spec.bias, norm)]
    if spec.query_rank is None:
        ops.append(weights.linear("q", queries, stream, norm=norm))
    else:
        narrow = Buffer("query_latents", spec.query_rank)
        ops.append(weights.linear("query_latent", narrow, stream, spec.bias, norm))
        ops.append(weights.linear("q", queries, narrow, norm=weights.norm("query_norm", spec.norm, narrow.width)))
    store = Latents(index, spec.stored_size, weights.precision.cache)
    ops += [
        by_head("key_up", absorbed, queries, spec.unrotated_size),
        AttendLatent(mixed, absorbed, queries, latents, store, spec, weights.norm("latent_norm", spec.norm, spec.rank)),
        by_head("value_up", attended, mixed, spec.rank),
    ]
    return ops, replace(weights.linear("out", stream, attended, spec.bias), accumulate=True)
