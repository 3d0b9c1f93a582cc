"""Qwen2, which is Llama with biases on Q, K and V, and Qwen3 and Qwen3-VL, with a norm on each head instead."""

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like, rms_norm
from unstall.families.positions import windows
from unstall.families.weight_map import Architecture


def qwen2(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32768)
    return llama_like(config, _windows(config), qkv_bias=True)


def qwen3(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    bias = config.flag("attention_bias")
    return llama_like(config, _windows(config), qkv_bias=bias, out_bias=bias, head_norm=rms_norm(config))


def qwen3_vl(config: Config) -> Architecture:
    """Its rotation has an axis for time, height and width, but a token of text has one position on all three."""
    config.refuse_if_set("use_sliding_window")
    return qwen3(config.with_defaults(max_position_embeddings=128000, num_key_value_heads=32, rope_theta=5e5))


def vl_from_gguf(settings: GgufSettings) -> Values:
    settings.unread -= {"rope.dimension_sections", "n_deepstack_layers"}  # they matter only to images
    return settings.llama_keys()


def _windows(config: Config) -> list[int | None] | None:
    if not config.flag("use_sliding_window"):
        return None
    first = config.count("max_window_layers", 28, least=0)
    return windows(config.with_defaults(sliding_window=4096), lambda layer: layer >= first)


FAMILIES = (
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        qwen2,
        tokenizer_class="Qwen2Tokenizer",
        overrules_tokenizer=True,
        gguf=(GgufForm("qwen2", GgufSettings.llama_keys),),
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        qwen3,
        tokenizer_class="Qwen2Tokenizer",
        gguf=(GgufForm("qwen3", GgufSettings.llama_keys),),
    ),
    Family(
        "qwen3_vl_text",
        "Qwen3VLForConditionalGeneration",
        qwen3_vl,
        multimodal_types=("qwen3_vl",),
        towers=("visual",),
        tokenizer_class="Qwen2Tokenizer",
        gguf=(GgufForm("qwen3vl", vl_from_gguf),),
    ),
)
