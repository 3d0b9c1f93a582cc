"""Gemma 2 and Gemma 3's text model: four norms a layer, each stored as its weight minus one."""

from collections.abc import Sequence

from unstall.families.config import MAX_CONTEXT, Config
from unstall.families.layout import Adjusted, Architecture, separate_qkv
from unstall.families.llama import WEIGHTS
from unstall.families.positions import rotary, scaled_rotary, windows
from unstall.ir.spec import Attention, Embedding, GatedMlp, Head, LayerSpec, ModelSpec, Norm, Rotary, Wiring

# Multimodal checkpoints leave out every setting that has its default value.
_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_NORMS = {
    "N.attention_norm": "layers.N.input_layernorm",
    "N.query_norm": "layers.N.self_attn.q_norm",
    "N.key_norm": "layers.N.self_attn.k_norm",
    "N.attention_out_norm": "layers.N.post_attention_layernorm",
    "N.mlp_norm": "layers.N.pre_feedforward_layernorm",
    "N.mlp_out_norm": "layers.N.post_feedforward_layernorm",
    "final_norm": "norm",
}


def gemma2(config: Config) -> Architecture:
    config = config.with_defaults(
        **_DEFAULTS,
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    position, context = rotary(config, config.heads(config.count("hidden_size"))[2])
    layers = [(window, position) for window in windows(config, lambda layer: layer % 2 == 0)]
    return _gemma(config, layers, context, head_norms=False)


def gemma3(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS, vocab_size=262208)
    config.refuse_if_set("attn_logit_softcapping")
    head_size = config.heads(config.count("hidden_size"))[2]
    context = config.count("max_position_embeddings", 131072, MAX_CONTEXT)
    ropes = config.section("rope_parameters")
    if set(ropes.values) - {"sliding_attention", "full_attention"}:
        config.reject("rope_parameters", "keyed by sliding_attention and full_attention")
    near = ropes.section("sliding_attention").with_defaults(rope_theta=config.get("rope_local_base_freq"))
    far = ropes.section("full_attention").with_defaults(rope_theta=config.get("rope_theta", 1e6))
    far.values = {**far.values, **config.section("rope_scaling").values}
    local, overall = (scaled_rotary(rope, head_size, context)[0] for rope in (near, far))
    period = config.count("sliding_window_pattern", 6)
    layers = [(w, local if w else overall) for w in windows(config, lambda layer: (layer + 1) % period != 0)]
    return _gemma(config, layers, context, head_norms=True)


def _gemma(config: Config, layers: Sequence[tuple[int | None, Rotary]], context: int, head_norms: bool) -> Architecture:
    config.refuse_if_set("use_bidirectional_attention")
    width, bias = config.count("hidden_size"), config.flag("attention_bias")
    norm = Norm("rms", config.number("rms_norm_eps", 1e-6))
    mlp = GatedMlp(config.count("intermediate_size"), config.activation("hidden_activation", "gelu_pytorch_tanh"))
    attentions = [
        Attention(
            *config.heads(width),
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            position=position,
            qkv_bias=bias,
            out_bias=bias,
            window=window,
            soft_cap=config.optional_number("attn_logit_softcapping"),
            head_norm=norm if head_norms else None,
        )
        for window, position in layers
    ]
    head = Head(config.flag("tie_word_embeddings", True), soft_cap=config.optional_number("final_logit_softcapping"))
    stack = tuple(LayerSpec(Wiring.SANDWICH, norm, attention, mlp) for attention in attentions)
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(scale=width**0.5), stack, norm, head)
    norms = {name: Adjusted(module, offset=1.0) for name, module in _NORMS.items()}
    return Architecture(spec, {**WEIGHTS, **norms, "N.qkv": separate_qkv("layers.N.self_attn", attentions[0])})
