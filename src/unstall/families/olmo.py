"""OLMo 2, whose norms come after the branches and span all heads, and OLMo 3, which adds sliding windows.

OLMoE has the norms that span all heads, in layers that are otherwise Mixtral's.
"""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like, rms_norm
from unstall.families.mixtures import mixture, with_experts
from unstall.families.positions import near_and_far_rotary, windows, with_positions
from unstall.families.weight_map import Architecture
from unstall.ir.spec import Wiring

_NORMS = {
    "N.attention_out_norm": "layers.N.post_attention_layernorm",
    "N.mlp_out_norm": "layers.N.post_feedforward_layernorm",
}


def olmo2(config: Config, layer_windows: list[int | None] | None = None) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)
    bias = config.flag("attention_bias")
    plain = llama_like(config, layer_windows, qkv_bias=bias, out_bias=bias, wide_norm=rms_norm(config))
    layers = tuple(replace(layer, wiring=Wiring.OUT_NORM) for layer in plain.spec.layers)
    return Architecture(replace(plain.spec, layers=layers), {**plain.weights, **_NORMS})


def olmo3(config: Config) -> Architecture:
    """Only the layers that see everything have their rotation scaled."""
    layer_windows = windows(config.with_defaults(sliding_window=4096), lambda layer: (layer + 1) % 4 != 0)
    plain = olmo2(config.with_values({"rope_parameters": None, "rope_scaling": None}), layer_windows)
    theta, head_size = config.get("rope_theta", 5e5), config.heads(plain.spec.width)[2]
    near, far, context = near_and_far_rotary(config, head_size, plain.spec.context, theta, theta)
    spec = with_positions(plain.spec, [near if window else far for window in layer_windows])
    return replace(plain, spec=replace(spec, context=context))


def olmoe(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8)
    bias, clip = config.flag("attention_bias"), config.optional_number("clip_qkv")
    dense = llama_like(config, qkv_bias=bias, out_bias=bias, clip=clip, wide_norm=rms_norm(config))
    experts = mixture(config, "intermediate_size", 64, normalised=config.flag("norm_topk_prob"))
    return with_experts(dense, experts, ExpertLayout())


def _olmoe_from_gguf(settings: GgufSettings) -> Values:
    return settings.llama_keys() | settings.expert_keys("num_experts")


def _from_gguf(settings: GgufSettings) -> Values:
    values = settings.llama_keys()
    if not (window := settings.window()):
        return values
    far = values["rope_parameters"]
    near = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", far["rope_theta"])}
    ropes = {"full_attention": far, "sliding_attention": near}
    return {**values, **settings.window_keys(window, period=4), "model_type": "olmo3", "rope_parameters": ropes}


FAMILIES = (
    Family("olmo2", "Olmo2ForCausalLM", olmo2, gguf=(GgufForm("olmo2", _from_gguf),)),
    Family("olmo3", "Olmo3ForCausalLM", olmo3),
    Family(
        "olmoe",
        "OlmoeForCausalLM",
        olmoe,
        has_experts=True,
        tokenizer_class="GPTNeoXTokenizer",
        gguf=(GgufForm("olmoe", _olmoe_from_gguf),),
    ),
)
