"""gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from unstall.families.config import ORIGINAL_CONTEXT, Config, Values
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like
from unstall.families.mixtures import mixture, with_experts
from unstall.families.positions import windows
from unstall.families.weight_map import Architecture

_LAYOUT = ExpertLayout(router=("router",), transposed=True, alternating=True)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # the kernels have no others


def gpt_oss(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=131072,
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        num_experts_per_tok=4,
    )
    config = config.with_values({"rope_parameters": config.get("rope_parameters", _YARN)})  # a null means it too
    for key, usual in _SWIGLU.items():
        if config.number(key, usual) != usual:
            config.refuse(key)
    bias = config.flag("attention_bias", True)
    dense = llama_like(config, windows(config, lambda layer: layer % 2 == 0), qkv_bias=bias, out_bias=bias, sinks=True)
    weights = {**dense.weights, "N.sinks": "layers.N.self_attn.sinks"}
    routed = mixture(config, "intermediate_size", 128, normalised=True, bias=True)
    routed = replace(routed, expert=replace(routed.expert, activation="clamped_swiglu", bias=True))
    return with_experts(Architecture(dense.spec, weights, {"sinks": "sinks.weight"}), routed, _LAYOUT)


def _modernise(values: Values) -> None:
    if values.get("quantization_config") and not values.get("dtype"):
        values["dtype"] = "bfloat16"  # the published configs name none, and a plan is made before any tensor is seen


def _from_gguf(settings: GgufSettings) -> Values:
    keys = settings.llama_keys()
    if keys["rope_parameters"]["rope_type"] == "yarn":
        keys["rope_parameters"].setdefault("truncate", False)  # older files have no key for it
    return {
        **keys,
        **settings.window_keys(settings.window(), 2),
        **settings.expert_keys("num_local_experts"),
        "intermediate_size": settings.expert_width,
    }


FAMILIES = (
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        gpt_oss,
        modernise=_modernise,
        has_experts=True,
        activation_key=None,
        gguf=(
            GgufForm("gpt-oss", _from_gguf, tensors={"mlp_norm": ("post_attention_norm",), "sinks": ("attn_sinks",)}),
        ),
    ),
)
