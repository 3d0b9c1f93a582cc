"""The experts of one layer of each of some published models, behind a small attention."""

from dataclasses import replace

from tests.support.specs import MIXTURE_SPECS
from unstall.ir.spec import GatedMlp, Mixture, PlainMlp, Router


def layer_of(mixture, width):
    spec = MIXTURE_SPECS["softmax-experts"]
    return replace(spec, width=width, context=2048, layers=(replace(spec.layers[0], mlp=mixture),))


def stored_in(encoding):
    return {f"layers.0.expert_{name}": encoding for name in ("gate", "up", "down")}


_BIASED = Router("sigmoid", 6, 1e-20, choice_bias=True, group_best=2, scale=2.5)
_SMALL = GatedMlp(512, "silu")
MIXTURES = {
    "Qwen3-30B-A3B": layer_of(Mixture(128, GatedMlp(768, "silu"), Router("softmax", 8, 0.0)), 2048),
    "Qwen3-Next-80B": layer_of(Mixture(512, _SMALL, Router("softmax", 10, 0.0), _SMALL, shared_gate=True), 2048),
    "gpt-oss-20b": layer_of(
        Mixture(32, GatedMlp(2880, "clamped_swiglu", bias=True), Router("softmax", 4, 0.0, bias=True)), 2880
    ),
    "Mixtral-8x7B": layer_of(Mixture(8, GatedMlp(14336, "silu"), Router("softmax", 2, 0.0)), 4096),
    "Nemotron-3-Nano": layer_of(Mixture(128, PlainMlp(1856, "relu2"), _BIASED), 2688),
    "DeepSeek-V3": layer_of(
        Mixture(256, GatedMlp(2048, "silu"), replace(_BIASED, chosen=8, groups=8, chosen_groups=4)), 7168
    ),
}
