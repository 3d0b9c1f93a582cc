"""Llama, Mistral and Ministral, and `llama_like`, for the families that are Llama with a detail changed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings
from unstall.families.positions import rotary, windows
from unstall.families.weight_map import Architecture, Entry, separate_qkv
from unstall.ir.spec import Attention, Embedding, GatedMlp, Head, LayerSpec, ModelSpec, Norm, Wiring

WEIGHTS: dict[str, Entry] = {
    "embedding": "embed_tokens",
    "N.attention_norm": "layers.N.input_layernorm",
    "N.query_norm": "layers.N.self_attn.q_norm",
    "N.key_norm": "layers.N.self_attn.k_norm",
    "N.out": "layers.N.self_attn.o_proj",
    "N.mlp_norm": "layers.N.post_attention_layernorm",
    "N.gate": "layers.N.mlp.gate_proj",
    "N.up": "layers.N.mlp.up_proj",
    "N.down": "layers.N.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
PIXTRAL = ("vision_tower", "multi_modal_projector")  # Mistral's image encoder


def llama_like(
    config: Config,
    layer_windows: Sequence[int | None] | None = None,
    rotary_share: float | None = None,
    mlp_bias: bool = False,
    **details: Any,
) -> Architecture:
    """`details` are fields of `Attention`."""
    width = config.count("hidden_size")
    heads, kv_heads, head_size = config.heads(width)
    position, context = rotary(config, head_size, rotary_share)
    norm = rms_norm(config)
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, position, **details)
    mlp = GatedMlp(config.count("intermediate_size"), config.activation("hidden_act", "silu"), mlp_bias)
    layers = tuple(
        LayerSpec(Wiring.PRE_NORM, norm, replace(attention, window=window), mlp)
        for window in layer_windows or [None] * config.layer_count()
    )
    head = Head(tied=config.flag("tie_word_embeddings"))
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head)
    return Architecture(spec, {**WEIGHTS, "N.qkv": separate_qkv("layers.N.self_attn", attention)})


def llama(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    config.refuse_if_set("rope_interleaved")
    bias = config.flag("attention_bias")
    return llama_like(config, mlp_bias=config.flag("mlp_bias"), qkv_bias=bias, out_bias=bias)


def mistral(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return llama_like(config, windows(config, lambda layer: True))


def rms_norm(config: Config) -> Norm:
    return Norm("rms", config.number("rms_norm_eps", 1e-6))


def _modernise(values: Values) -> None:
    rename(values, max_sequence_length="max_position_embeddings")


def _from_gguf(settings: GgufSettings) -> Values:
    if settings.values.get("expert_count", 0) not in (0, 1):
        experts = settings.expert_keys("num_local_experts")
        return {**settings.llama_keys(), **experts, "model_type": "mixtral", "sliding_window": settings.window()}
    if window := settings.window():
        return {**settings.llama_keys(), "model_type": "mistral", "sliding_window": window}
    biases = {"attention_bias": settings.has("blk.0.attn_q.bias"), "mlp_bias": settings.has("blk.0.ffn_up.bias")}
    return {**settings.llama_keys(), **biases}


FAMILIES = (
    Family(
        "llama",
        "LlamaForCausalLM",
        llama,
        modernise=_modernise,
        gguf=(
            GgufForm("llama", _from_gguf, paired_rope=True),
            GgufForm("bamboo", _from_gguf, paired_rope=True, relu_up=True),
        ),
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        mistral,
        multimodal_types=("mistral3",),
        towers=PIXTRAL,
        overrules_tokenizer=True,
    ),
    # Mistral with `layer_types`, which `windows` reads for any family.
    Family("ministral", "MinistralForCausalLM", mistral, overrules_tokenizer=True),
)
