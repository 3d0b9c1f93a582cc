"""Gemma, Gemma 2 and Gemma 3's text model, which store each norm as its weight minus one."""

from collections.abc import Sequence
from dataclasses import replace

from unstall.families.config import MAX_CONTEXT, Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import WEIGHTS, llama_like
from unstall.families.positions import near_and_far_rotary, rotary, windows
from unstall.families.weight_map import Adjusted, Architecture, separate_qkv
from unstall.ir.spec import Attention, Embedding, GatedMlp, Head, LayerSpec, ModelSpec, Norm, Rotary, Wiring

# Multimodal checkpoints leave out every setting that has its default value.
_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
NORMS = {
    "N.attention_norm": "layers.N.input_layernorm",
    "N.query_norm": "layers.N.self_attn.q_norm",
    "N.key_norm": "layers.N.self_attn.k_norm",
    "N.attention_out_norm": "layers.N.post_attention_layernorm",
    "N.mlp_norm": "layers.N.pre_feedforward_layernorm",
    "N.mlp_out_norm": "layers.N.post_feedforward_layernorm",
    "final_norm": "norm",
}


def gemma(config: Config) -> Architecture:
    """Llama's layers, with their two norms."""
    config = config.with_defaults(
        max_position_embeddings=8192,
        num_key_value_heads=16,
        head_dim=256,
        hidden_act="gelu_pytorch_tanh",
        tie_word_embeddings=True,
    )
    config.refuse_if_set("use_bidirectional_attention")
    bias = config.flag("attention_bias")
    plain = llama_like(config, qkv_bias=bias, out_bias=bias)
    spec = replace(plain.spec, embedding=Embedding(scale=plain.spec.width**0.5))
    norms = {
        name: Adjusted(str(WEIGHTS[name]), offset=1.0) for name in ("N.attention_norm", "N.mlp_norm", "final_norm")
    }
    return Architecture(spec, {**plain.weights, **norms})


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
    return _four_norms(config, layers, context, head_norms=False)


def gemma3(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS, vocab_size=262208)
    config.refuse_if_set("attn_logit_softcapping")
    head_size = config.heads(config.count("hidden_size"))[2]
    context = config.count("max_position_embeddings", 131072, MAX_CONTEXT)
    bases = config.get("rope_local_base_freq"), config.get("rope_theta", 1e6)
    local, overall, _ = near_and_far_rotary(config, head_size, context, *bases)
    period = config.count("sliding_window_pattern", 6)
    layers = [(w, local if w else overall) for w in windows(config, lambda layer: (layer + 1) % period != 0)]
    return _four_norms(config, layers, context, head_norms=True)


def _four_norms(
    config: Config, layers: Sequence[tuple[int | None, Rotary]], context: int, head_norms: bool
) -> Architecture:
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
    norms = {name: Adjusted(module, offset=1.0) for name, module in NORMS.items()}
    return Architecture(spec, {**WEIGHTS, **norms, "N.qkv": separate_qkv("layers.N.self_attn", attentions[0])})


def _modernise_gemma(values: Values) -> None:
    if values.get("hidden_act") == "gelu":  # as the first releases say, though they were trained with the tanh form
        values["hidden_act"] = "gelu_pytorch_tanh"


def _query_scalar(settings: GgufSettings, layers_of_27b: int) -> int:
    """No file records this. Only the 27B models depart from the head size, and llama.cpp too goes by their depth."""
    return settings.width // settings.query_heads if settings.layers == layers_of_27b else settings.head_size


def _gemma2_from_gguf(settings: GgufSettings) -> Values:
    values = settings.llama_keys()
    settings.insist("rope.freq_base_swa", values["rope_parameters"]["rope_theta"])
    return {
        **values,
        **settings.window_keys(settings.window(4096), period=2),
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=46),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 30.0),
    }


def _gemma3_from_gguf(settings: GgufSettings) -> Values:
    values = settings.llama_keys()
    near = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10000.0)}
    return {
        **values,
        **settings.window_keys(settings.window(), period=6),
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=62),
        "rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": near},
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


FAMILIES = (
    Family(
        "gemma",
        "GemmaForCausalLM",
        gemma,
        modernise=_modernise_gemma,
        tokenizer_class="GemmaTokenizer",
        gguf=(GgufForm("gemma", GgufSettings.llama_keys),),
    ),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        gemma2,
        activation_key="hidden_activation",
        tokenizer_class="GemmaTokenizer",
        gguf=(GgufForm("gemma2", _gemma2_from_gguf),),
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        gemma3,
        multimodal_types=("gemma3",),
        towers=("vision_tower", "multi_modal_projector"),
        activation_key="hidden_activation",
        tokenizer_class="GemmaTokenizer",
        gguf=(GgufForm("gemma3", _gemma3_from_gguf),),
    ),
)
