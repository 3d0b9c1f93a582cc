"""`ModelSpec`: what a model is. Frozen, per layer, and free of tensors and of any checkpoint's layout."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]

MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]
    epsilon: float
    bias: bool = False


@dataclass(frozen=True)
class Rotary:
    """With n frequencies, rotates elements i and i + n of each query and key head; the rest pass unchanged.

    The angle is position x frequency, rounded to float32. Every kind of context scaling ends in these numbers.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the sine and the cosine


@dataclass(frozen=True)
class Alibi:
    """Adds slope x (key position - query position) to the scaled scores. One slope for each query head."""

    slopes: tuple[float, ...]


@dataclass(frozen=True)
class Attention:
    """Causal attention. In order: clip, head norm, rotation, scale, soft cap, ALiBi, window, softmax."""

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

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


Mixer = Attention  # the branch of a layer through which a token learns of earlier ones


@dataclass(frozen=True)
class Predictor:
    """Says which neurons of a ReLU MLP may fire. Those that score under the threshold count as zero.

    scores = predictor_out(relu(predictor_in(x))), where x is the MLP's input before its norm.
    """

    rank: int
    threshold: float = 0.0


@dataclass(frozen=True)
class PlainMlp:
    """down(activation(up(x)))"""

    width: int
    activation: Activation
    bias: bool = False
    predictor: Predictor | None = None


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(x)) * up(x))"""

    width: int
    activation: Activation
    bias: bool = False
    predictor: Predictor | None = None
    relu_up: bool = False  # up(x) passes through a ReLU too. Only with a predictor


class Wiring(Enum):
    """How a layer's norms and two branches meet the residual stream x."""

    PRE_NORM = "x += mixer(norm(x)); x += mlp(norm(x))"
    POST_NORM = "x = norm(x + mixer(x)); x = norm(x + mlp(x))"
    SANDWICH = "x += norm(mixer(norm(x))); x += norm(mlp(norm(x)))"
    PARALLEL = "x += mixer(norm(x)) + mlp(norm(x))"


@dataclass(frozen=True)
class LayerSpec:
    wiring: Wiring
    norm: Norm
    mixer: Mixer
    mlp: PlainMlp | GatedMlp


@dataclass(frozen=True)
class Embedding:
    scale: float = 1.0
    learned_positions: bool = False  # a table of `ModelSpec.context` rows, added after any projection
    width: int | None = None  # when it differs from the model's, projections lead in and out


@dataclass(frozen=True)
class Head:
    tied: bool
    bias: bool = False
    soft_cap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    width: int
    context: int
    embedding: Embedding
    layers: tuple[LayerSpec, ...]
    final_norm: Norm | None
    head: Head
