"""From a `ModelSpec` to a `Program`. The weights' names, which families map checkpoints onto, are fixed here.

    embedding, positions, project_in, project_out, final_norm, head
    layers.N.{qkv, out, gate, up, down}
    layers.N.{attention_norm, mlp_norm}             before each branch; after it in a post-norm layer
    layers.N.{attention_out_norm, mlp_out_norm}     after each branch in a sandwich
    layers.N.{query_norm, key_norm}

A bias is its weight's name followed by `.bias`. `qkv` has all query heads, then all key heads, then all value heads.
"""

from dataclasses import replace

from unstall.core.encoding import FLOAT32, Encoding, Precision
from unstall.core.program import (
    Attend,
    Buffer,
    Embed,
    Linear,
    Matrix,
    Normalize,
    Op,
    Pick,
    Program,
    Vector,
    WeightedNorm,
)
from unstall.core.spec import GatedMlp, LayerSpec, ModelSpec, Norm, Wiring


def lower(spec: ModelSpec, precision: Precision) -> Program:
    stream = Buffer("stream", spec.width)
    table = Matrix("embedding", spec.vocabulary, spec.embedding.width or spec.width, precision.head)
    ops = _embedding(spec, stream, table, precision)
    for index, layer in enumerate(spec.layers):
        ops += _layer(index, layer, stream, precision.layers)
    return Program(spec, (*ops, *_head(spec, stream, table)))


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """What a checkpoint must supply."""
    return {weight.name: weight.shape for weight in lower(spec, Precision(FLOAT32, FLOAT32, FLOAT32)).weights}


def _embedding(spec: ModelSpec, stream: Buffer, table: Matrix, precision: Precision) -> list[Op]:
    embedded = stream if spec.embedding.width is None else Buffer("embedded", table.columns)
    ops: list[Op] = [Embed(embedded, table, "token", spec.embedding.scale)]
    if embedded is not stream:
        ops.append(_linear("project_in", stream, embedded, precision.head))
    if spec.embedding.learned_positions:
        positions = Matrix("positions", spec.context, spec.width, precision.positions)
        ops.append(Embed(stream, positions, "position", accumulate=True))
    return ops


def _head(spec: ModelSpec, stream: Buffer, table: Matrix) -> list[Op]:
    source = Buffer("picked", spec.width, "outputs")
    ops: list[Op] = [Pick(source, stream)]
    norm = _norm("final_norm", spec.final_norm, spec.width) if spec.final_norm else None
    if spec.embedding.width is not None:
        projected = Buffer("projected", table.columns, "outputs")
        ops.append(replace(_linear("project_out", projected, source, table.encoding), norm=norm))
        source, norm = projected, None
    head = _linear("head", Buffer("logits", spec.vocabulary, "outputs"), source, table.encoding, spec.head.bias)
    return [
        *ops,
        replace(head, weight=table if spec.head.tied else head.weight, norm=norm, soft_cap=spec.head.soft_cap),
    ]


def _layer(index: int, layer: LayerSpec, stream: Buffer, encoding: Encoding) -> list[Op]:
    prefix = f"layers.{index}."
    qkv, attend, out = _attention(prefix, index, layer, stream, encoding)
    up, down = _mlp(prefix, layer, stream, encoding)

    def norm(name: str) -> WeightedNorm:
        return _norm(prefix + name, layer.norm, stream.width)

    def sandwiched(last: Linear, name: str) -> list[Op]:
        branch = Buffer("branch", stream.width)
        return [replace(last, out=branch, accumulate=False), Normalize(stream, branch, norm(name), accumulate=True)]

    if layer.wiring is Wiring.POST_NORM:
        after_attention, after_mlp = (Normalize(stream, stream, norm(name)) for name in ("attention_norm", "mlp_norm"))
        return [qkv, attend, out, after_attention, up, down, after_mlp]
    qkv, up = replace(qkv, norm=norm("attention_norm")), replace(up, norm=norm("mlp_norm"))
    if layer.wiring is Wiring.SANDWICH:
        return [qkv, attend, *sandwiched(out, "attention_out_norm"), up, *sandwiched(down, "mlp_out_norm")]
    if layer.wiring is Wiring.PARALLEL:
        return [qkv, attend, up, out, down]  # both branches read the stream before either adds to it
    return [qkv, attend, out, up, down]


def _attention(
    prefix: str, index: int, layer: LayerSpec, stream: Buffer, encoding: Encoding
) -> tuple[Linear, Attend, Linear]:
    attention = layer.attention
    qkv = Buffer("qkv", attention.query_width + 2 * attention.kv_width)
    attended = Buffer("attended", attention.query_width)
    query_norm, key_norm = (
        _norm(prefix + name, attention.head_norm, attention.head_size) if attention.head_norm else None
        for name in ("query_norm", "key_norm")
    )
    return (
        _linear(prefix + "qkv", qkv, stream, encoding, attention.qkv_bias),
        Attend(attended, qkv, index, attention, query_norm, key_norm),
        replace(_linear(prefix + "out", stream, attended, encoding, attention.out_bias), accumulate=True),
    )


def _mlp(prefix: str, layer: LayerSpec, stream: Buffer, encoding: Encoding) -> tuple[Linear, Linear]:
    mlp = layer.mlp
    hidden = Buffer("hidden", mlp.width)
    up = replace(_linear(prefix + "up", hidden, stream, encoding, mlp.bias), activation=mlp.activation)
    if isinstance(mlp, GatedMlp):
        gate = _linear(prefix + "gate", hidden, stream, encoding, mlp.bias)
        up = replace(up, gate=gate.weight, gate_bias=gate.bias)
    return up, replace(_linear(prefix + "down", stream, hidden, encoding, mlp.bias), accumulate=True)


def _linear(name: str, out: Buffer, source: Buffer, encoding: Encoding, bias: bool = False) -> Linear:
    weight = Matrix(name, out.width, source.width, encoding)
    return Linear(out, source, weight, Vector(name + ".bias", out.width) if bias else None)


def _norm(name: str, norm: Norm, size: int) -> WeightedNorm:
    return WeightedNorm(norm, Vector(name, size), Vector(name + ".bias", size) if norm.bias else None)
