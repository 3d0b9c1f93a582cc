"""`ModelSpec`: what a model is. Frozen, per layer, and free of tensors and of any checkpoint's layout."""

from dataclasses import replace
from enum import Enum
from typing import ClassVar, Literal

from unstall.core.frozen import frozen

# "relu2" is ReLU squared. "clamped_swiglu" needs a gate, and changes both factors: it gives
# g x sigmoid(1.702 g) x (u + 1), where g = min(gate, 7) and u is `up` clamped to +-7.
Activation = Literal["silu", "relu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu"]

MAX_HEAD_SIZE = 512
MAX_LATENT_SIZE = 576  # with its rotated key. The latent alone is no larger than a head
MAX_TAPS = 16  # of a convolution
MAX_KEY_SIZE = 1024  # of a recurrence


@frozen
class Norm:
    kind: Literal["layer", "rms"]
    epsilon: float
    bias: bool = False


@frozen
class Rotary:
    """With n frequencies, rotates elements i and i + n of each query and key head; the rest pass unchanged.

    The angle is position x frequency, rounded to float32. Every kind of context scaling ends in these numbers.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the sine and the cosine


@frozen
class Alibi:
    """Adds slope x (key position - query position) to the scaled scores. One slope for each query head."""

    slopes: tuple[float, ...]


@frozen
class QueryGrowth:
    """Multiplies a query by 1 + rate x ln(1 + position // period)."""

    rate: float
    period: int


@frozen
class Attention:
    """Causal. In order: wide norm, clip, head norm, rotation, scale, soft cap, ALiBi, window, softmax, gate."""

    heads: int
    kv_heads: int  # query head h reads KV head h // (heads // kv_heads)
    head_size: int
    scale: float
    position: Rotary | Alibi | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # how many keys a query sees, its own included
    soft_cap: float | None = None  # scores become cap x tanh(score / cap)
    clip: float | None = None  # queries, keys and values are clamped to +-clip
    head_norm: Norm | None = None  # over each query and key head, with weights shared by the heads
    wide_norm: Norm | None = None  # in its place: one over all query heads together, and one over all key heads
    query_growth: QueryGrowth | None = None
    # The result is multiplied by sigmoid(g), where g is a projection with a value for each element or for each head.
    gate: Literal["element", "head"] | None = None
    value_epsilon: float | None = None  # each value head gets an RMS norm with no weights
    keys_are_values: bool = False  # one projection gives both, which then get their own norms
    shares: int | None = None  # an earlier layer of the same shape and window, whose keys and values it reads
    sinks: bool = False  # each query head has a learned score, not scaled, that joins the softmax with no value

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def kv_parts(self) -> int:
        """How many of the keys and the values are projected."""
        if self.shares is not None:
            return 0
        return 1 if self.keys_are_values else 2

    @property
    def parts(self) -> dict[str, int]:
        """The widths of the projection's parts, in order."""
        parts = {"q": self.query_width, **dict.fromkeys("kv"[: self.kv_parts], self.kv_width)}
        if self.gate:
            parts["g"] = self.heads if self.gate == "head" else self.query_width
        return parts


@frozen
class LatentAttention:
    """Each head's keys and values are projections of one narrow latent c, so only that is stored.

    c, r = norm(the first `rank` of latent(x)), and the rest of it
    key = key_up(c), then rotate(r), which all heads share.    value = value_up(c)
    query = q(x), or q(norm(query_latent(x))) with a `query_rank`. Its last `rotated_size` elements are rotated
    """

    heads: int
    rank: int
    unrotated_size: int  # of a head's query and key
    value_size: int
    scale: float
    position: Rotary
    norm: Norm
    query_rank: int | None = None
    neighbours: bool = True  # the rotation pairs elements 2i and 2i + 1
    bias: bool = False  # on the projections that read or write the stream, but for `q`
    query_growth: QueryGrowth | None = None

    @property
    def rotated_size(self) -> int:
        return 2 * len(self.position.frequencies)

    @property
    def query_size(self) -> int:
        return self.unrotated_size + self.rotated_size

    @property
    def stored_size(self) -> int:
        return self.rank + self.rotated_size

    @property
    def absorbed(self) -> Attention:
        """What it comes to once `key_up` is moved to the queries, and `value_up` to the results."""
        return Attention(self.heads, 1, self.stored_size, self.scale, query_growth=self.query_growth)


@frozen
class ShortConvolution:
    """out(c x convolve(b x x)), where b, c and x are projections. There is no activation."""

    channels: int
    taps: int
    bias: bool = False  # on both projections and on the convolution

    @property
    def parts(self) -> dict[str, int]:
        """The widths of the projection's parts, in order."""
        return dict.fromkeys("bcx", self.channels)


@frozen
class _Recurrence:
    """Each value head keeps a matrix S of (key_size, value_size) in place of its past keys and values.

    q, k and v are projections that have been through a short convolution and SiLU. z and a are plain projections.
    For each head, step = softplus(a + step_bias) and decay = exp(decay_rate x step).
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float  # of the gated norm

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """That are convolved."""
        return 2 * self.key_width + self.value_width


@frozen
class DeltaNet(_Recurrence):
    """Gated DeltaNet.

    q and k are divided by sqrt(their sum of squares + 1e-6), and q by sqrt(key_size) too
    S = decay x S, and then S += sigmoid(b) x k (v - S'k)'
    result = rms_norm(S'q) x silu(z), with a norm for each head, and weights that the heads share
    """

    tiled: bool = False  # value head h reads key head h % key_heads, and not h // (value_heads // key_heads)

    @property
    def parts(self) -> dict[str, int]:
        keys, values, heads = self.key_width, self.value_width, self.value_heads
        return {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}


@frozen
class Mamba2(_Recurrence):
    """Its papers say x, B, C and dt for v, k, q and a, groups for key heads, and state size for `key_size`.

    S = decay x S + step x k v'
    result = rms_norm((S'q + skip x v) x silu(z)), with a norm for each of `norm_groups`, and a weight for each column
    """

    norm_groups: int = 1
    convolution_bias: bool = True
    bias: bool = False  # on both projections

    @property
    def parts(self) -> dict[str, int]:
        keys, values = self.key_width, self.value_width
        return {"z": values, "v": values, "k": keys, "q": keys, "a": self.value_heads}


Recurrence = DeltaNet | Mamba2
# The branch of a layer through which a token learns of earlier ones.
Mixer = Attention | LatentAttention | ShortConvolution | Recurrence


@frozen
class Predictor:
    """Says which neurons of a ReLU MLP may fire. Those that score under the threshold count as zero.

    scores = predictor_out(relu(predictor_in(x))), where x is the MLP's input before its norm.
    """

    rank: int
    threshold: float = 0.0


@frozen
class PlainMlp:
    """down(activation(up(x)))"""

    width: int
    activation: Activation
    bias: bool = False
    predictor: Predictor | None = None


@frozen
class GatedMlp:
    """down(activation(gate(x)) * up(x))"""

    width: int
    activation: Activation
    bias: bool = False
    predictor: Predictor | None = None
    relu_up: bool = False  # up(x) passes through a ReLU too. Only with a predictor


Mlp = PlainMlp | GatedMlp


@frozen
class Router:
    """Chooses a token's experts, and weighs them.

    scores = softmax or sigmoid of (router(x) + bias)
    The experts with the highest scores + choice_bias are chosen, from the best groups alone. Ties go to the first.
    weights = their scores / (the sum of those + epsilon) x scale x expert_scales
    """

    scores: Literal["softmax", "sigmoid"]
    chosen: int
    epsilon: float | None = None  # None: the scores are not divided by their sum
    bias: bool = False
    choice_bias: bool = False
    groups: int = 1  # equal runs of experts
    chosen_groups: int = 1
    group_best: Literal[1, 2] = 1  # a group is ranked by the sum of so many of its best
    scale: float = 1.0
    expert_scales: bool = False


@frozen
class Mixture:
    """The weighted sum of the experts that the router chooses, plus a shared expert that every token goes through.

    In a sandwich, the router, the experts and the shared expert each have a norm of their own before them, and the
    last two have one after them, before they are added.
    """

    count: int
    expert: Mlp
    router: Router
    shared: Mlp | None = None
    shared_gate: bool = False  # the shared expert's result is multiplied by sigmoid(shared_gate(x))
    expert_inputs: int | None = None  # where the experts' width is not the model's, projections lead in and out

    predictor: ClassVar[None] = None

    @property
    def width(self) -> int:
        """Of one expert."""
        return self.expert.width

    @property
    def activation(self) -> Activation:
        return self.expert.activation


def share_chosen(chosen: int, total: int, tokens: int) -> float:
    """The share of a layer's experts that some token of a step needs, if tokens choose evenly and each by itself."""
    return 1 - (1 - chosen / total) ** tokens


class Wiring(Enum):
    """How a layer's norms and two branches meet the residual stream x."""

    PRE_NORM = "x += mixer(norm(x)); x += mlp(norm(x))"
    POST_NORM = "x = norm(x + mixer(x)); x = norm(x + mlp(x))"
    SANDWICH = "x += norm(mixer(norm(x))); x += norm(mlp(norm(x)))"
    OUT_NORM = "x += norm(mixer(x)); x += norm(mlp(x))"
    PARALLEL = "x += mixer(norm(x)) + mlp(norm(x))"


@frozen
class LayerEmbedding:
    """A third branch, which gives each layer an embedding of its own: x += norm(up(activation(gate(x)) x e)).

    e is the layer's columns of (sqrt(width) x table[token] + norm(projection(x0) / sqrt(x0's width))) / sqrt(2), where
    x0 is the stream before the first layer.
    """

    width: int  # of one layer's columns
    layers: int  # that have columns in the table and the projection: all of the model's
    activation: Activation


@frozen
class LayerSpec:
    wiring: Wiring
    norm: Norm
    mixer: Mixer | None  # a pre-norm layer may lack either of its branches
    mlp: Mlp | Mixture | None
    out_norm: Norm | None = None  # a sandwich's norms after its branches, where they differ from `norm`
    branch_scale: float = 1.0  # multiplies the results of the mixer and the MLP. Not with a predictor
    embedding: LayerEmbedding | None = None
    scalar: bool = False  # at its end, a learned number multiplies the stream. Only after a norm, as in a sandwich

    @property
    def dense_mlp(self) -> Mlp | None:
        """The MLP that every token passes through."""
        return self.mlp.shared if isinstance(self.mlp, Mixture) else self.mlp

    @property
    def neurons(self) -> int:
        return self.dense_mlp.width if self.dense_mlp else 0

    def with_neurons(self, neurons: int) -> "LayerSpec":
        mlp = replace(self.dense_mlp, width=neurons) if self.dense_mlp else None
        return replace(self, mlp=replace(self.mlp, shared=mlp) if isinstance(self.mlp, Mixture) else mlp)


@frozen
class Embedding:
    scale: float = 1.0
    learned_positions: bool = False  # a table of `ModelSpec.context` rows, added after any projection
    width: int | None = None  # when it differs from the model's, projections lead in and out
    norm: Norm | None = None  # comes last
    # A draft head's: token_join(norm(embedding)) + hidden_join(norm(h)), where each step brings its rows of h.
    joins: Norm | None = None


@frozen
class Head:
    tied: bool
    bias: bool = False
    soft_cap: float | None = None
    scale: float = 1.0  # multiplies the logits, before the soft cap


@frozen
class ModelSpec:
    vocabulary: int
    width: int
    context: int
    embedding: Embedding
    layers: tuple[LayerSpec, ...]
    final_norm: Norm | None
    head: Head

    @property
    def output_width(self) -> int:
        """Of the last hidden states, which the head reads."""
        return self.embedding.width or self.width
