"""Muse Glimmer's text model: gated attention between two norms, and no rotation in the layers that see everything."""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import WEIGHTS, rms_norm
from unstall.families.positions import rope_section, rotary, windows
from unstall.families.weight_map import Adjusted, Architecture, Ones, separate_qkv
from unstall.ir.spec import Attention, Embedding, GatedMlp, Head, LayerSpec, ModelSpec, Norm, Wiring

_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
}
_OFFSET_NORMS = {
    "N.attention_norm": "layers.N.input_layernorm",
    "N.attention_out_norm": "layers.N.post_attention_layernorm",
    "N.mlp_norm": "layers.N.pre_feedforward_layernorm",
    "N.mlp_out_norm": "layers.N.post_feedforward_layernorm",
}


def muse_glimmer(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse_if_set("attention_bias")  # the gate, which shares the projection, would have none
    width, count, norm = config.count("hidden_size"), config.layer_count(), rms_norm(config)
    heads, kv_heads, head_size = config.heads(width)
    position, context = rotary(config, head_size)
    scale = config.number("qk_scale_factor", 3.87) * head_size**-0.5
    attention = Attention(heads, kv_heads, head_size, scale, head_norm=norm, gate="element")
    mlp = GatedMlp(config.count("intermediate_size"), config.activation("hidden_activation", "silu"))
    out_norm = Norm("rms", config.number("post_norm_eps", 1e-8))

    def is_local(layer: int) -> bool:
        return (count - 1 - layer) % 4 != 0

    # transformers asks only whether a layer's base is 0, so another one would be ignored there.
    rotating = config.layer_flags("layer_rope_theta", is_local, on=rope_section(config).number("rope_theta", 10000.0))
    mixers = [
        replace(attention, window=window, position=position if rotates else None)
        for window, rotates in zip(windows(config, is_local), rotating, strict=True)
    ]
    layers = tuple(LayerSpec(Wiring.SANDWICH, norm, mixer, mlp, out_norm=out_norm) for mixer in mixers)
    head = Head(
        config.flag("tie_word_embeddings"),
        soft_cap=config.optional_number("final_logit_softcapping"),
        scale=config.number("output_multiplier", 26**-0.5),
    )
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(norm=norm), layers, norm, head)
    weights = {
        **WEIGHTS,
        **{name: Adjusted(module, offset=1.0) for name, module in _OFFSET_NORMS.items()},
        **dict.fromkeys(("embedding_norm", "N.query_norm", "N.key_norm"), Ones()),
        "N.qkvg": separate_qkv("layers.N.self_attn", attention),
    }
    return Architecture(spec, weights)


def _from_gguf(settings: GgufSettings) -> Values:
    values = {**settings.llama_keys(), **settings.window_keys(settings.window(), period=4)}
    theta = values["rope_parameters"]["rope_theta"]
    settings.insist("rope.freq_base_swa", theta)
    return {
        **values,
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in values["layer_types"]],
        "qk_scale_factor": 1.0,  # the file has it in the weights of the queries' norm
        "output_multiplier": settings.number("logit_scale"),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0),
    }


FAMILIES = (
    Family(
        "muse_glimmer_text",
        "MuseGlimmerForConditionalGeneration",
        muse_glimmer,
        multimodal_types=("muse_glimmer",),
        towers=("vision_tower", "vision_adapter", "vision_projection"),
        activation_key="hidden_activation",
        gguf=(GgufForm("muse-glimmer", _from_gguf, paired_rope=True, weightless=("embedding_norm",)),),
    ),
)
