"""From a `ModelSpec` to a `Program`. The weights' names, which families map checkpoints onto, are fixed here.

    embedding, positions, project_in, project_out, final_norm, head
    layers.N.{qkv, out, gate, up, down}
    layers.N.{attention_norm, mlp_norm}             before each branch; after it in a post-norm layer
    layers.N.{attention_out_norm, mlp_out_norm}     after each branch in a sandwich
    layers.N.{query_norm, key_norm}
    layers.N.{predictor_in, predictor_out, down_t}  with a predictor; `down_t` is `down` transposed, and replaces it

A bias is its weight's name followed by `.bias`, and `down_t` has `down.bias`. `qkv` has all query heads, then all key
heads, then all value heads. A program may also name runs of `qkv`, or a `down_t` that the checkpoint has as `down`;
`sources.py` derives those.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby

from unstall.ir.encodings import FLOAT32, Blocks, Precision
from unstall.ir.program import (
    Attend,
    Buffer,
    Embed,
    Linear,
    Matrix,
    Normalize,
    Op,
    Pick,
    Program,
    SparseDown,
    SparseUp,
    Vector,
    WeightedNorm,
)
from unstall.ir.spec import Attention, GatedMlp, LayerSpec, ModelSpec, Norm, Wiring


def lower(spec: ModelSpec, precision: Precision) -> Program:
    layers = [op for layer in lower_layers(spec, precision) for op in layer]
    return Program(spec, (*lower_embedding(spec, precision), *layers, *lower_head(spec, precision)))


@lru_cache(maxsize=8)  # the planner asks many times
def lower_layers(spec: ModelSpec, precision: Precision) -> tuple[tuple[Op, ...], ...]:
    return tuple(tuple(lower_layer(spec, index, precision)) for index in range(len(spec.layers)))


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """What a checkpoint must supply."""
    return {weight.name: weight.shape for weight in lower(spec, Precision(FLOAT32, FLOAT32, FLOAT32)).weights}


def stream_of(spec: ModelSpec) -> Buffer:
    return Buffer("stream", spec.width)


def qkv_widths(attention: Attention) -> dict[str, int]:
    return {"q": attention.query_width, "k": attention.kv_width, "v": attention.kv_width}


def lower_embedding(spec: ModelSpec, precision: Precision) -> list[Op]:
    stream, table = stream_of(spec), _table(spec, precision)
    embedded = stream if spec.embedding.width is None else Buffer("embedded", table.columns)
    ops: list[Op] = [Embed(embedded, table, "token", spec.embedding.scale)]
    if embedded is not stream:
        ops.append(_linear("project_in", stream, embedded, precision))
    if spec.embedding.learned_positions:
        positions = Matrix("positions", spec.context, spec.width, precision.own.get("positions", precision.positions))
        ops.append(Embed(stream, positions, "position", accumulate=True))
    return ops


def lower_head(spec: ModelSpec, precision: Precision) -> list[Op]:
    source, table = Buffer("picked", spec.width, "outputs"), _table(spec, precision)
    ops: list[Op] = [Pick(source, stream_of(spec))]
    norm = _norm("final_norm", spec.final_norm, spec.width) if spec.final_norm else None
    if spec.embedding.width is not None:
        projected = Buffer("projected", table.columns, "outputs")
        ops.append(replace(_linear("project_out", projected, source, precision), norm=norm))
        source, norm = projected, None
    head = _linear("head", Buffer("logits", spec.vocabulary, "outputs"), source, precision, spec.head.bias)
    return [
        *ops,
        replace(head, weight=table if spec.head.tied else head.weight, norm=norm, soft_cap=spec.head.soft_cap),
    ]


def lower_layer(spec: ModelSpec, index: int, precision: Precision) -> list[Op]:
    prefix, layer, stream = f"layers.{index}.", spec.layers[index], stream_of(spec)

    def norm(name: str) -> WeightedNorm:
        return _norm(prefix + name, layer.norm, stream.width)

    def sandwiched(last: Linear | SparseDown, name: str) -> list[Op]:
        branch = Buffer("branch", stream.width)
        return [replace(last, out=branch, accumulate=False), Normalize(stream, branch, norm(name), accumulate=True)]

    before = layer.wiring is not Wiring.POST_NORM
    attend, out = _attention(prefix, index, layer, stream, precision, norm("attention_norm") if before else None)
    up, down = _mlp(prefix, layer, stream, precision, norm("mlp_norm") if before else None)
    if layer.wiring is Wiring.POST_NORM:
        after_attention, after_mlp = (Normalize(stream, stream, norm(name)) for name in ("attention_norm", "mlp_norm"))
        return [*attend, out, after_attention, *up, down, after_mlp]
    if layer.wiring is Wiring.SANDWICH:
        return [*attend, *sandwiched(out, "attention_out_norm"), *up, *sandwiched(down, "mlp_out_norm")]
    if layer.wiring is Wiring.PARALLEL:
        return [*attend, *up, out, down]  # both branches read the stream before either adds to it
    return [*attend, out, *up, down]


def _attention(
    prefix: str, index: int, layer: LayerSpec, stream: Buffer, precision: Precision, norm: WeightedNorm | None
) -> tuple[list[Op], Linear]:
    attention = layer.attention
    widths = qkv_widths(attention)
    qkv, attended = Buffer("qkv", sum(widths.values())), Buffer("attended", attention.query_width)
    ops: list[Op] = []
    first = 0
    # One product, unless the file has kept some of the three in more bits than the others.
    for encoding, run in groupby(widths, lambda part: precision.own.get(prefix + part, precision.layers)):
        parts = "".join(run)
        weight = Matrix(prefix + parts, sum(widths[part] for part in parts), stream.width, encoding)
        bias = Vector(weight.name + ".bias", weight.rows) if attention.qkv_bias else None
        ops.append(Linear(qkv, stream, weight, bias, norm, first_column=first))
        first += weight.rows
    query_norm, key_norm = (
        _norm(prefix + name, attention.head_norm, attention.head_size) if attention.head_norm else None
        for name in ("query_norm", "key_norm")
    )
    out = _linear(prefix + "out", stream, attended, precision, attention.out_bias)
    return [*ops, Attend(attended, qkv, index, attention, query_norm, key_norm)], replace(out, accumulate=True)


def _mlp(
    prefix: str, layer: LayerSpec, stream: Buffer, precision: Precision, norm: WeightedNorm | None
) -> tuple[list[Op], Linear | SparseDown]:
    mlp = layer.mlp
    hidden = Buffer("hidden", mlp.width)
    up = replace(_linear(prefix + "up", hidden, stream, precision, mlp.bias), norm=norm)
    gate = replace(_linear(prefix + "gate", Buffer("gates", mlp.width), stream, precision, mlp.bias), norm=norm)
    down = replace(_linear(prefix + "down", stream, hidden, precision, mlp.bias), accumulate=True)
    if mlp.predictor is None and not (precision.skips_zeros and mlp.activation == "relu"):
        gated = replace(up, gate=gate.weight, gate_bias=gate.bias) if isinstance(mlp, GatedMlp) else up
        return [replace(gated, activation=mlp.activation)], down

    def sparse(dense: Linear, selector: Buffer, relu: bool, threshold: float | None = None) -> SparseUp:
        weight = replace(dense.weight, by_neuron=True)
        return SparseUp(dense.out, stream, selector, weight, dense.bias, norm, relu, threshold)

    first = gate if isinstance(mlp, GatedMlp) else up
    ops: list[Op] = [replace(first, activation="relu")]
    if mlp.predictor is not None:
        hints, scores = Buffer("hints", mlp.predictor.rank), Buffer("scores", mlp.width)
        ops = [
            replace(_linear(prefix + "predictor_in", hints, stream, precision), activation="relu"),
            _linear(prefix + "predictor_out", scores, hints, precision),
            sparse(first, scores, True, mlp.predictor.threshold),
        ]
    if isinstance(mlp, GatedMlp):
        ops.append(sparse(up, gate.out, mlp.relu_up))
    if mlp.predictor is None and isinstance(down.weight.encoding, Blocks) and down.weight.encoding.span:
        return ops, down  # a file's own blocks cannot be transposed without changing their values
    encoding = precision.own.get(prefix + "down_t", down.weight.encoding)
    transposed = Matrix(prefix + "down_t", mlp.width, stream.width, encoding, by_neuron=True)
    return ops, SparseDown(stream, hidden, transposed, down.bias, accumulate=True)


def _table(spec: ModelSpec, precision: Precision) -> Matrix:
    encoding = precision.own.get("embedding", precision.head)
    return Matrix("embedding", spec.vocabulary, spec.embedding.width or spec.width, encoding)


def _linear(name: str, out: Buffer, source: Buffer, precision: Precision, bias: bool = False) -> Linear:
    encoding = precision.own.get(name, precision.layers if name.startswith("layers.") else precision.head)
    weight = Matrix(name, out.width, source.width, encoding)
    return Linear(out, source, weight, Vector(name + ".bias", out.width) if bias else None)


def _norm(name: str, norm: Norm, size: int) -> WeightedNorm:
    return WeightedNorm(norm, Vector(name, size), Vector(name + ".bias", size) if norm.bias else None)
