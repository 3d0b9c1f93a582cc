"""Tiny specs that between them use every feature of `ModelSpec`, with random weights and no checkpoint."""

from dataclasses import replace

import numpy as np

from unstall.ir.sampling import Sampling
from unstall.ir.spec import (
    Alibi,
    Attention,
    DeltaNet,
    Embedding,
    GatedMlp,
    Head,
    LatentAttention,
    LayerEmbedding,
    LayerSpec,
    Mamba2,
    Mixture,
    ModelSpec,
    Norm,
    PlainMlp,
    Predictor,
    QueryGrowth,
    Rotary,
    Router,
    ShortConvolution,
    Wiring,
)
from unstall.ir.step import NO_SLOT, Draw, Paging, Slots, Step
from unstall.ir.weights import ArraySource
from unstall.passes.lower import weight_shapes

RMS, LAYER = Norm("rms", 1e-5), Norm("layer", 1e-5, bias=True)
WINDOW = 11  # `make_step` gives its pool the same pages as the full one


def rotary(size, scale=1.0):
    return Rotary(tuple(float(np.float32(10000 ** (-i / size))) for i in range(0, size, 2)), scale)


def _spec(width, *layers, embedding=None, head=None, final=True):
    final_norm = layers[0].norm if final else None
    return ModelSpec(203, width, 512, embedding or Embedding(), layers, final_norm, head or Head(tied=True))


def _twice(*parts):
    return (LayerSpec(*parts),) * 2


def _sharing():
    """Its last two layers read the first two's keys and values."""
    near = Attention(4, 2, 16, 0.3, rotary(16), window=WINDOW, head_norm=RMS, value_epsilon=1e-3)
    far = Attention(4, 1, 40, 0.2, rotary(40), head_norm=RMS, value_epsilon=1e-3, keys_are_values=True)
    mixers = (near, far, replace(near, shares=0), replace(far, shares=1))
    extras = {"embedding": LayerEmbedding(20, len(mixers), "gelu_tanh"), "scalar": True}
    return _spec(48, *(LayerSpec(Wiring.SANDWICH, RMS, each, GatedMlp(64, "gelu_tanh"), **extras) for each in mixers))


SPECS = {
    "grouped-rotary": _spec(
        64,
        *_twice(Wiring.PRE_NORM, RMS, Attention(4, 2, 16, 0.25, rotary(16)), GatedMlp(160, "silu")),
        head=Head(tied=False),
    ),
    "multi-query-learned": _spec(
        72,
        *_twice(Wiring.PRE_NORM, LAYER, Attention(3, 1, 24, 0.2, None, True, True), PlainMlp(100, "gelu_tanh", True)),
        embedding=Embedding(learned_positions=True),
    ),
    "alibi-clipped": _spec(
        160,
        *_twice(
            Wiring.PRE_NORM,
            Norm("layer", 1e-5),
            Attention(2, 2, 80, 0.11, Alibi((0.25, 0.03)), clip=1.5),
            PlainMlp(96, "gelu"),
        ),
    ),
    "parallel-partial-rotary": _spec(
        50,
        *_twice(Wiring.PARALLEL, LAYER, Attention(5, 1, 10, 0.3, rotary(4, 1.1), True), GatedMlp(77, "relu", True)),
        head=Head(tied=False, bias=True),
    ),
    "post-norm-projected": _spec(
        64,
        *_twice(Wiring.POST_NORM, LAYER, Attention(2, 2, 32, 0.18, None, True, True), PlainMlp(128, "relu", True)),
        embedding=Embedding(learned_positions=True, width=40),
        final=False,
    ),
    "sandwich-windowed": _spec(
        48,
        *(
            LayerSpec(Wiring.SANDWICH, RMS, attention, GatedMlp(96, "gelu_tanh"))
            for attention in (
                Attention(4, 2, 32, 0.2, rotary(32), window=WINDOW, soft_cap=2.0, head_norm=RMS),
                Attention(4, 2, 32, 0.2, rotary(16), head_norm=RMS),
            )
        ),
        embedding=Embedding(scale=48**0.5),
        head=Head(tied=True, soft_cap=3.0),
    ),
    "gated-scaled": _spec(
        64,
        LayerSpec(
            Wiring.SANDWICH,
            RMS,
            Attention(4, 2, 24, 0.2, rotary(24), True, head_norm=RMS, query_growth=QueryGrowth(0.5, 5), gate="element"),
            GatedMlp(96, "silu"),
            out_norm=Norm("rms", 0.1),
        ),
        LayerSpec(
            Wiring.PRE_NORM,
            RMS,
            Attention(4, 2, 16, 0.25, out_bias=True, gate="head"),
            GatedMlp(96, "relu", True),
            branch_scale=0.6,
        ),
        embedding=Embedding(norm=RMS),
        head=Head(tied=True, soft_cap=3.0, scale=0.7),
    ),
    "sinks": _spec(
        48,
        *(
            LayerSpec(Wiring.PRE_NORM, RMS, attention, GatedMlp(96, "silu"))
            for attention in (
                Attention(4, 2, 16, 0.25, rotary(16), window=WINDOW, sinks=True),
                Attention(4, 1, 16, 0.25, rotary(16), sinks=True),
            )
        ),
    ),
    "out-norm-wide": _spec(
        48,
        *_twice(
            Wiring.OUT_NORM, RMS, Attention(4, 2, 10, 0.3, rotary(10), wide_norm=RMS, gate="head"), GatedMlp(96, "silu")
        ),
    ),
    "latent": _spec(
        64,
        *(
            LayerSpec(Wiring.PRE_NORM, RMS, attention, GatedMlp(96, "silu"))
            for attention in (
                LatentAttention(
                    4, 40, 20, 12, 0.2, rotary(6, 1.1), RMS, 24, bias=True, query_growth=QueryGrowth(0.5, 5)
                ),
                LatentAttention(2, 32, 16, 32, 0.2, rotary(16), RMS, neighbours=False),
            )
        ),
    ),
}
SHARING_SPEC = _sharing()

_ROTARY = Attention(4, 2, 16, 0.25, rotary(16))
PREDICTED_SPECS = {
    "predicted-gated": _spec(64, *_twice(Wiring.PRE_NORM, RMS, _ROTARY, GatedMlp(200, "relu", False, Predictor(32)))),
    "predicted-twice-rectified": _spec(
        64, *_twice(Wiring.PRE_NORM, RMS, _ROTARY, GatedMlp(96, "relu", False, Predictor(24, 0.2), relu_up=True))
    ),
    "predicted-plain-parallel": _spec(
        50, *_twice(Wiring.PARALLEL, LAYER, Attention(5, 1, 10, 0.3), PlainMlp(77, "relu", True, Predictor(20, -0.1)))
    ),
}


def _hybrid(width, *mixers):
    return _spec(width, *(LayerSpec(Wiring.PRE_NORM, RMS, mixer, GatedMlp(96, "silu")) for mixer in mixers))


# Their steps need slots to carry a sequence on: see `with_slots`.
HYBRID_SPECS = {
    "delta-net": _hybrid(64, DeltaNet(2, 4, 16, 32, 4, 1e-6), _ROTARY, DeltaNet(2, 4, 24, 20, 4, 1e-6, tiled=True)),
    "short-convolution": _hybrid(64, ShortConvolution(64, 3), _ROTARY, ShortConvolution(50, 2, bias=True)),
    "mamba": _hybrid(64, Mamba2(1, 4, 32, 16, 4, 1e-5), _ROTARY, Mamba2(2, 6, 12, 10, 3, 1e-5, 2, False, bias=True)),
}


def _mixtures(width, *mlps, **settings):
    return _spec(width, *(LayerSpec(Wiring.PRE_NORM, RMS, _ROTARY, mlp, **settings) for mlp in mlps))


_GROUPED = Router("sigmoid", 3, 1e-20, choice_bias=True, groups=4, chosen_groups=2, group_best=2, scale=2.5)
MIXTURE_SPECS = {
    "softmax-experts": _mixtures(
        64,
        Mixture(8, GatedMlp(32, "silu"), Router("softmax", 2, 0.0)),
        Mixture(5, GatedMlp(48, "gelu_tanh"), Router("softmax", 3, expert_scales=True)),
    ),
    "gated-shared-expert": _mixtures(
        64,
        Mixture(6, GatedMlp(24, "silu"), Router("softmax", 2), GatedMlp(72, "silu"), shared_gate=True),
        GatedMlp(96, "silu"),
        branch_scale=0.6,
    ),
    "grouped-ungated-experts": _mixtures(
        50,
        Mixture(12, PlainMlp(21, "relu2"), _GROUPED, PlainMlp(40, "relu2")),
        Mixture(6, GatedMlp(16, "silu"), Router("softmax", 2, groups=3, chosen_groups=2), GatedMlp(32, "silu")),
        branch_scale=0.8,
    ),
    "clamped-biased-experts": _mixtures(
        72, *[Mixture(4, GatedMlp(40, "clamped_swiglu", bias=True), Router("softmax", 2, 0.0, bias=True))] * 2
    ),
}


def random_weights(spec, seed=0):
    rng = np.random.default_rng(seed)

    def values(name, shape):
        noise = rng.standard_normal(shape, np.float32)
        if name.endswith((".expert_gate.bias", ".expert_up.bias")):
            return noise * np.float32(4)  # so that some reach a clamp
        if len(shape) == 2:
            return noise * np.float32(shape[1] ** -0.5)
        if name.endswith(".decay_rates"):
            return -np.exp(noise - 2)
        if name.endswith(".taps"):
            return noise * np.float32(0.5)
        return noise * np.float32(0.2) + np.float32(not name.endswith(".bias"))

    return {name: ArraySource(values(name, shape)) for name, shape in weight_shapes(spec).items()}


def make_step(*sequences, last_only=False, copies=(), sampling=None, **wanted):
    """A step from (new tokens, first position, pages) triples. Its draws keep their logits unless told otherwise."""
    starts = np.cumsum([0, *(len(tokens) for tokens, _, _ in sequences)], dtype=np.int32)
    tables = np.zeros((len(sequences), max(len(pages) for _, _, pages in sequences)), np.int32)
    draws = []
    for index, (_, _, pages) in enumerate(sequences):
        tables[index, : len(pages)] = pages
        rows = range(starts[index + 1] - 1 if last_only else starts[index], starts[index + 1])
        draws += [Draw(int(row), index, sampling or Sampling(), **{"keep_logits": True, **wanted}) for row in rows]
    return Step(
        np.concatenate([tokens for tokens, _, _ in sequences]).astype(np.int32),
        np.concatenate([first + np.arange(len(tokens)) for tokens, first, _ in sequences]).astype(np.int32),
        starts,
        tables,
        tuple(draws),
        tuple(copies),
        {WINDOW: Paging(tables, tuple(copies))},
        Slots(np.full(len(sequences), NO_SLOT, np.int32), np.full(starts[-1], NO_SLOT, np.int32)),
    )


def with_slots(step, *slots):
    """`make_step` starts each sequence from zeros and keeps no state. This takes a (read, write) pair for each.

    A write is the slot for the state after the last token, or a dict of slots by the index of a new token.
    """
    writes = np.full(len(step.tokens), NO_SLOT, np.int32)
    for (_, write), start, stop in zip(slots, step.starts[:-1], step.starts[1:], strict=True):
        for index, slot in (write if isinstance(write, dict) else {-1: write}).items():
            writes[start:stop][index] = slot
    return step._replace(slots=Slots(np.array([read for read, _ in slots], np.int32), writes))
