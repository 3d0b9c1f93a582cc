"""SmolLM3: Llama, with no rotation in some layers."""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like
from unstall.families.positions import rotary, windows, with_positions
from unstall.families.weight_map import Architecture


def smollm3(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )
    period = config.count("no_rope_layer_interval", 4)
    # Whatever its name suggests, a 1 in this list means that the layer rotates.
    rotates = config.layer_flags("no_rope_layers", lambda layer: (layer + 1) % period != 0)
    slides, bias = config.flag("use_sliding_window"), config.flag("attention_bias")
    layer_windows = windows(config, lambda layer: slides and not rotates[layer])
    plain = llama_like(config, layer_windows, mlp_bias=config.flag("mlp_bias"), qkv_bias=bias, out_bias=bias)
    position, _ = rotary(config, config.heads(plain.spec.width)[2])
    return replace(plain, spec=with_positions(plain.spec, [position if each else None for each in rotates]))


def _from_gguf(settings: GgufSettings) -> Values:
    pattern = settings.get("attention.rope_pattern")  # older files lack it, and mean the default
    listed = [int(rotates is True) for rotates in pattern] if isinstance(pattern, list) else pattern
    return {**settings.llama_keys(), "no_rope_layers": listed}


FAMILIES = (
    Family("smollm3", "SmolLM3ForCausalLM", smollm3, gguf=(GgufForm("smollm3", _from_gguf, paired_rope=True),)),
)
