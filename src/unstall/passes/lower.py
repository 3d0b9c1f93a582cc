"""From a `ModelSpec` to a `Program`. The weights' names, which families map checkpoints onto, are fixed here.

    embedding, positions, project_in, embedding_norm, project_out, final_norm, head
    {token, hidden}_{norm, join}                    how a draft head begins
    layers.N.{qkv, out, gate, up, down}
    layers.N.{attention_norm, mlp_norm}             before each branch; after it in a post-norm layer
    layers.N.{attention_out_norm, mlp_out_norm}     after each branch, in a sandwich or with no norm before it
    layers.N.{query_norm, key_norm}                 over each head, or over all
    layers.N.sinks                                  one for each query head
    layers.N.qkvg                                   in place of `qkv`, where attention has a gate
    layers.N.{qk | q}                               in its place, where keys are values, or are another layer's
    layer_{table, projection, norm}                 what makes the layers' embeddings
    layers.N.embedding_{gate, up, out_norm}         the branch that reads one
    layers.N.scalar
    layers.N.{predictor_in, predictor_out, down_t}  with a predictor; `down_t` is `down` transposed, and replaces it
    layers.N.{bcx | qkvzba | zvkqa}                 in place of `qkv`: a short convolution's, DeltaNet's, Mamba-2's
    layers.N.taps                                   their convolution's, of (taps, channels) flattened
    layers.N.{decay_rates, step_bias, gated_norm}   a recurrence's; a decay rate is -exp(A_log)
    layers.N.skip                                   Mamba-2's D
    layers.N.{router, choice_bias, expert_scales}   a mixture's; its shared expert is `gate`, `up` and `down`
    layers.N.expert_{gate, up, down}                all experts' rows, stacked
    layers.N.shared_gate                            a matrix of one row
    layers.N.{to_experts, from_experts}             where the experts have a width of their own
    layers.N.{router, experts, experts_out, shared_out}_norm    the further norms of a mixture in a sandwich
    layers.N.{latent, key_up, ...}                  latent attention's, which `latent.py` lists

A bias is its weight's name followed by `.bias`, and `down_t` has `down.bias`. `qkv` has all query heads, then all key
heads, then all value heads. The other projections are named for their mixers' `parts` in the same way. A program may
also name runs of such parts, or a `down_t` that the checkpoint has as `down`; `sources.py` derives those.
"""

from dataclasses import replace
from functools import lru_cache

from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import FLOAT32, Blocks, Precision, lacks_sparse_kernels
from unstall.ir.operands import Buffer, Dimension, Matrix, Split, Vector, Weight, WeightedNorm
from unstall.ir.ops import Attend, Embed, Linear, Modulate, Normalize, Op, Pick, Recur, SparseDown, SparseUp
from unstall.ir.program import Program, layer_inputs_of, logits_of, stream_of
from unstall.ir.spec import (
    Attention,
    DeltaNet,
    GatedMlp,
    LatentAttention,
    LayerEmbedding,
    LayerSpec,
    Mamba2,
    Mixer,
    Mixture,
    Mlp,
    ModelSpec,
    Norm,
    Recurrence,
    ShortConvolution,
    Wiring,
)
from unstall.ir.stores import HeadStates, KeyValues
from unstall.passes.latent import latent_attention
from unstall.passes.mixtures import lower_mixture, sandwiched_mixture
from unstall.passes.weight_maker import WeightMaker, neurons

# Ops that read the residual stream and add to it. A program can be cut between any two. What crosses the cut beside
# the stream is `layer_inputs_of`, and the keys and values that layers share.
Branch = tuple[Op, ...]
# A branch before it is wired to the stream: its ops but the last, and the matmul that gives its result.
_Unwired = tuple[list[Op], Linear | SparseDown]
_Mixing = tuple[list[Op], Linear]

_QKV_DIMENSIONS: dict[str, Dimension] = {"q": "query_heads", "k": "kv_heads", "v": "kv_heads", "g": "query_heads"}
_RECURRENT_DIMENSIONS: dict[str, Dimension] = {
    "q": "keys",
    "k": "keys",
    "v": "values",
    "z": "values",
    "b": "value_heads",
    "a": "value_heads",
}


def lower(spec: ModelSpec, precision: Precision) -> Program:
    ops, starts = lower_embedding(spec, precision), []
    for layer in lower_layers(spec, precision):
        starts.append(len(ops))
        ops += layer
    return Program(spec, (*ops, *lower_head(spec, precision)), layer_starts=tuple(enumerate(starts)))


@lru_cache(maxsize=8)  # the planner asks many times
def lower_layers(spec: ModelSpec, precision: Precision) -> tuple[tuple[Op, ...], ...]:
    """The ops of each layer."""
    layers = (lower_layer(layer, index, stream_of(spec), precision) for index, layer in enumerate(spec.layers))
    return tuple(tuple(op for branch in branches for op in branch) for branches in layers)


def checkpoint_weights(spec: ModelSpec) -> tuple[Weight, ...]:
    """What a checkpoint must supply."""
    weights = lower(spec, Precision(FLOAT32, FLOAT32, FLOAT32)).weights
    return tuple(weight for weight in weights if not (isinstance(weight, Matrix) and weight.borrowed))


def weight_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {weight.name: weight.shape for weight in checkpoint_weights(spec)}


def lower_embedding(spec: ModelSpec, precision: Precision) -> list[Op]:
    if spec.embedding.joins:
        return _joined_embedding(spec, spec.embedding.joins, precision)
    stream, table = stream_of(spec), _table(spec, precision)
    embedded = stream if spec.embedding.width is None else Buffer("embedded", table.columns)
    ops: list[Op] = [Embed(embedded, table, "token", spec.embedding.scale)]
    if embedded is not stream:
        ops.append(WeightMaker(precision, "embedding").linear("project_in", stream, embedded))
    if spec.embedding.learned_positions:
        positions = WeightMaker(precision, "positions").matrix("positions", spec.context, spec.width)
        ops.append(Embed(stream, positions, "position", accumulate=True))
    if norm := spec.embedding.norm:
        ops.append(
            Normalize(stream, stream, WeightMaker(precision, "embedding").norm("embedding_norm", norm, spec.width))
        )
    if spec.layers and spec.layers[0].embedding:
        ops += _layer_embeddings(spec, spec.layers[0].embedding, precision)
    return ops


def _joined_embedding(spec: ModelSpec, norm: Norm, precision: Precision) -> list[Op]:
    """The stream begins with `Step.hidden`."""
    weights, stream = WeightMaker(precision, "embedding"), stream_of(spec)
    embedded, hidden = (Buffer(name, spec.width, dtype="float32") for name in ("embedded", "given"))
    of_token = weights.linear("token_join", stream, embedded, norm=weights.norm("token_norm", norm, spec.width))
    return [
        Embed(embedded, _table(spec, precision), "token"),
        Normalize(hidden, stream, weights.norm("hidden_norm", norm, spec.width)),
        weights.linear("hidden_join", stream, hidden),
        replace(of_token, accumulate=True),
    ]


def _layer_embeddings(spec: ModelSpec, embedding: LayerEmbedding, precision: Precision) -> list[Op]:
    weights, (looked_up, projected) = WeightMaker(precision, "embedding"), layer_inputs_of(spec.layers[0])
    table = weights.matrix("layer_table", spec.vocabulary, looked_up.width)
    if precision.rows_on_demand:  # it takes no memory, so nothing is gained by quantising it
        table = replace(table, encoding=precision.stored.get(table.name, precision.positions), on_demand=True)
    projection = weights.linear("layer_projection", projected, stream_of(spec))
    return [Embed(looked_up, table, "token", embedding.width**0.5), replace(projection, scale=spec.width**-0.5)]


def lower_head(spec: ModelSpec, precision: Precision) -> list[Op]:
    weights, table = WeightMaker(precision, "head"), _table(spec, precision)
    source = Buffer("picked", spec.width, "outputs", dtype="float32")
    ops: list[Op] = [Pick(source, stream_of(spec))]
    norm = weights.norm("final_norm", spec.final_norm, spec.width) if spec.final_norm else None
    if spec.embedding.width is not None:
        projected = Buffer("projected", table.columns, "outputs")
        ops.append(weights.linear("project_out", projected, source, norm=norm))
        source, norm = projected, None
    head = weights.linear("head", logits_of(spec), source, spec.head.bias, norm)
    weight = table if spec.head.tied else replace(head.weight, borrowed=table.borrowed)
    return [*ops, replace(head, weight=weight, scale=spec.head.scale, soft_cap=spec.head.soft_cap)]


def lower_layer(layer: LayerSpec, index: int, stream: Buffer, precision: Precision) -> list[Branch]:
    branches = _mixer_and_mlp(layer, index, stream, precision)
    weights = WeightMaker(precision, "mlp", index)
    if layer.embedding:
        branches.append(_embedding_branch(layer, layer.embedding, index, stream, precision))
    if layer.scalar:
        *others, last = branches[-1]
        assert isinstance(last, Normalize)
        branches[-1] = (*others, replace(last, scalar=weights.vector("scalar", 1)))
    return branches


def _embedding_branch(
    layer: LayerSpec, embedding: LayerEmbedding, index: int, stream: Buffer, precision: Precision
) -> Branch:
    weights, (looked_up, projected) = WeightMaker(precision, "embedding", index), layer_inputs_of(layer)
    gates, modulated = Buffer("embedding_gates", embedding.width), Buffer("modulated", embedding.width)
    norm = replace(weights, layer=None).norm("layer_norm", layer.norm, embedding.width)
    result = Buffer("branch", stream.width, dtype="float32")
    return (
        replace(weights.linear("embedding_gate", gates, stream), activation=embedding.activation),
        Modulate(modulated, gates, looked_up, projected, index * embedding.width, norm, 0.5**0.5),
        weights.linear("embedding_up", result, modulated),
        Normalize(stream, result, weights.norm("embedding_out_norm", layer.norm, stream.width), accumulate=True),
    )


def _mixer_and_mlp(layer: LayerSpec, index: int, stream: Buffer, precision: Precision) -> list[Branch]:
    """The mixer's branch and then the MLP's, or one for both where they run in parallel."""
    if layer.branch_scale != 1:
        precision = replace(precision, skips_zeros=False)  # the sparse ops have no scale
    of_mixer, of_mlp = WeightMaker(precision, "mixer", index), WeightMaker(precision, "mlp", index)
    mixer_norm = of_mixer.norm("attention_norm", layer.norm, stream.width)
    mlp_norm = of_mlp.norm("mlp_norm", layer.norm, stream.width)
    norms_first = layer.wiring not in (Wiring.POST_NORM, Wiring.OUT_NORM)

    def sandwiched(last: Linear | SparseDown, weights: WeightMaker, name: str) -> Branch:
        result = Buffer("branch", stream.width, dtype="float32")
        norm = weights.norm(name, layer.out_norm or layer.norm, stream.width)
        return replace(last, out=result, accumulate=False), Normalize(stream, result, norm, accumulate=True)

    if isinstance(layer.mlp, Mixture) and layer.wiring is Wiring.SANDWICH:
        assert layer.mixer and layer.out_norm is None and layer.branch_scale == 1
        attend, out = _mixer(layer.mixer, index, of_mixer, stream, mixer_norm)
        mixture = sandwiched_mixture(layer.mlp, of_mlp, stream, layer.norm)
        return [(*attend, *sandwiched(out, of_mixer, "attention_out_norm")), mixture]
    if isinstance(layer.mlp, Mixture):
        assert layer.wiring is Wiring.PRE_NORM
        mixture = lower_mixture(layer.mlp, of_mlp, stream, mlp_norm, layer.branch_scale)
        if layer.mixer is None:
            return [mixture]
        attend, out = _mixer(layer.mixer, index, of_mixer, stream, mixer_norm)
        return [(*attend, replace(out, scale=layer.branch_scale)), mixture]
    if layer.mixer is None or layer.mlp is None:
        assert layer.wiring is Wiring.PRE_NORM and layer.branch_scale == 1
        mixers = [_mixer(layer.mixer, index, of_mixer, stream, mixer_norm)] if layer.mixer else []
        mlps = [_mlp(layer.mlp, of_mlp, stream, mlp_norm)] if layer.mlp else []
        return [(*ops, last) for ops, last in (*mixers, *mlps)]
    attend, out = _mixer(layer.mixer, index, of_mixer, stream, mixer_norm if norms_first else None)
    up, down = _mlp(layer.mlp, of_mlp, stream, mlp_norm if norms_first else None)
    if layer.branch_scale != 1:
        if not isinstance(down, Linear):
            raise UnsupportedError("A model with predictors cannot also have a residual multiplier.")
        out, down = replace(out, scale=layer.branch_scale), replace(down, scale=layer.branch_scale)

    match layer.wiring:
        case Wiring.PRE_NORM:
            return [(*attend, out), (*up, down)]
        case Wiring.POST_NORM:
            after_mixer, after_mlp = Normalize(stream, stream, mixer_norm), Normalize(stream, stream, mlp_norm)
            return [(*attend, out, after_mixer), (*up, down, after_mlp)]
        case Wiring.SANDWICH | Wiring.OUT_NORM:
            return [
                (*attend, *sandwiched(out, of_mixer, "attention_out_norm")),
                (*up, *sandwiched(down, of_mlp, "mlp_out_norm")),
            ]
        case Wiring.PARALLEL:
            return [(*attend, *up, out, down)]  # both read the stream before either adds to it


def _mixer(mixer: Mixer, index: int, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None) -> _Mixing:
    match mixer:
        case Attention():
            return _attention(mixer, index, weights, stream, norm)
        case LatentAttention():
            return latent_attention(mixer, index, weights, stream, norm)
        case ShortConvolution():
            return _short_convolution(mixer, weights, stream, norm)
        case DeltaNet() | Mamba2():
            return _recurrence(mixer, index, weights, stream, norm)


def _attention(
    attention: Attention, index: int, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None
) -> _Mixing:
    dimensions = dict(_QKV_DIMENSIONS)
    if attention.gate == "head":
        dimensions["g"] = "head_gates"
    qkv, ops = weights.projection(attention.parts, dimensions, stream, attention.qkv_bias, norm)
    if wide := attention.wide_norm:
        queries, keys = attention.query_width, attention.kv_width
        ops.append(Normalize(qkv, qkv, weights.norm("query_norm", wide, queries)))
        ops.append(Normalize(qkv, qkv, weights.norm("key_norm", wide, keys), first_column=queries))
    attended = Buffer("attended", attention.query_width, split=("query_heads",))
    query_norm = key_norm = None
    if attention.head_norm:
        query_norm = weights.norm("query_norm", attention.head_norm, attention.head_size)
        key_norm = weights.norm("key_norm", attention.head_norm, attention.head_size) if attention.kv_parts else None
    owner = index if attention.shares is None else attention.shares
    store = KeyValues(owner, attention.kv_heads, attention.head_size, weights.precision.cache, attention.window)
    sinks = weights.vector("sinks", attention.heads, Split("rows", ("head_gates",))) if attention.sinks else None
    ops.append(Attend(attended, qkv, store, attention, query_norm, key_norm, sinks))
    return ops, replace(weights.linear("out", stream, attended, attention.out_bias), accumulate=True)


def _short_convolution(
    mixer: ShortConvolution, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None
) -> _Mixing:
    bcx, ops = weights.projection(mixer.parts, dict.fromkeys(mixer.parts, "channels"), stream, mixer.bias, norm)
    convolve = replace(weights.convolution(bcx, mixer.channels, ("channels",), mixer.taps, mixer.bias), gated=True)
    return [*ops, convolve], replace(weights.linear("out", stream, convolve.out, mixer.bias), accumulate=True)


def _recurrence(
    rule: Recurrence, index: int, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None
) -> _Mixing:
    def for_each_head(name: str) -> Vector:
        return weights.vector(name, rule.value_heads, Split("rows", ("value_heads",)))

    if isinstance(rule, Mamba2):
        bias, convolution_bias, skip = rule.bias, rule.convolution_bias, for_each_head("skip")
        norm_weight = weights.vector("gated_norm", rule.value_width, Split("rows", ("values",)))
        first_convolved = rule.value_width  # z comes first
    else:
        bias, convolution_bias, skip = False, False, None
        norm_weight = weights.vector("gated_norm", rule.value_size)
        first_convolved = 0
    projection, ops = weights.projection(rule.parts, _RECURRENT_DIMENSIONS, stream, bias, norm)
    split = tuple(_RECURRENT_DIMENSIONS[part] for part in rule.parts if part in "qkv")
    convolve = weights.convolution(projection, rule.channels, split, rule.taps, convolution_bias)
    recur = Recur(
        Buffer("attended", rule.value_width, split=("values",)),
        convolve.out,
        projection,
        HeadStates(index, rule.value_heads, rule.key_size, rule.value_size),
        rule,
        for_each_head("decay_rates"),
        for_each_head("step_bias"),
        WeightedNorm(Norm("rms", rule.epsilon), norm_weight, None),
        skip,
    )
    ops += [replace(convolve, activation="silu", source_column=first_convolved), recur]
    return ops, replace(weights.linear("out", stream, recur.out, bias), accumulate=True)


def _mlp(mlp: Mlp, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None) -> _Unwired:
    up, down = weights.mlp(mlp, stream, stream, norm)
    # Reading all of a file's own codes costs less than reading some of its rows as floats.
    can_skip = not (up.gate and lacks_sparse_kernels(up.weight.encoding))
    if mlp.predictor or (weights.precision.skips_zeros and mlp.activation == "relu" and can_skip):
        return _sparse_mlp(mlp, weights, stream, norm)
    return [up], down


def _sparse_mlp(mlp: Mlp, weights: WeightMaker, stream: Buffer, norm: WeightedNorm | None) -> _Unwired:
    """The same three matmuls, reading only the rows of the neurons that fire."""

    def sparse(dense: Linear, selector: Buffer, relu: bool, threshold: float | None = None) -> SparseUp:
        weight = replace(dense.weight, by_neuron=True)
        return SparseUp(dense.out, dense.source, selector, weight, dense.bias, dense.norm, relu, threshold)

    up = weights.linear("up", neurons("hidden", mlp.width), stream, mlp.bias, norm)
    gate = weights.linear("gate", neurons("gates", mlp.width), stream, mlp.bias, norm)
    down = replace(weights.linear("down", stream, up.out, mlp.bias), accumulate=True)
    first = gate if isinstance(mlp, GatedMlp) else up
    ops: list[Op] = [replace(first, activation="relu")]
    if mlp.predictor:
        of_predictor = replace(weights, role="predictor")
        hints, scores = Buffer("hints", mlp.predictor.rank), neurons("scores", mlp.width)
        ops = [
            replace(of_predictor.linear("predictor_in", hints, stream), activation="relu"),
            of_predictor.linear("predictor_out", scores, hints),
            sparse(first, scores, True, mlp.predictor.threshold),
        ]
    if isinstance(mlp, GatedMlp):
        ops.append(sparse(up, gate.out, mlp.relu_up))
    transposed = weights.matrix("down_t", mlp.width, stream.width, Split("rows", ("neurons",)))
    if transposed.name not in weights.precision.stored:
        encoding = down.weight.encoding
        if not mlp.predictor and isinstance(encoding, Blocks) and encoding.imported:
            return ops, down  # a file's own blocks cannot be transposed without changing their values
        transposed = replace(transposed, encoding=encoding)
    return ops, SparseDown(stream, up.out, replace(transposed, by_neuron=True), down.bias, accumulate=True)


def _table(spec: ModelSpec, precision: Precision) -> Matrix:
    table = WeightMaker(precision, "embedding").matrix("embedding", spec.vocabulary, spec.output_width)
    return replace(table, borrowed=spec.embedding.joins is not None)
