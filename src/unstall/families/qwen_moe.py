"""Qwen's mixtures of experts. Each is a dense Qwen with other MLPs, and the later ones add a gated shared expert."""

from dataclasses import replace
from functools import partial

from unstall.families import qwen, qwen3_5
from unstall.families.config import Config, Values
from unstall.families.draft_heads import QWEN_HEAD
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like, rms_norm
from unstall.families.mixtures import mixture, with_experts
from unstall.families.positions import windows
from unstall.families.weight_map import Architecture, Interleaved
from unstall.ir.spec import Mixture

_LAYOUT = ExpertLayout(shared="shared_expert")
_QWEN2 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 16,
    "sliding_window": 4096,
    "intermediate_size": 5632,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
_QWEN3 = {**_QWEN2, "num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_NEXT = {
    "num_key_value_heads": 2,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def qwen2_moe(config: Config) -> Architecture:
    config, layer_windows = config.with_defaults(**_QWEN2), None
    if config.flag("use_sliding_window"):
        last = config.count("max_window_layers", 28, least=0)
        layer_windows = windows(config, lambda layer: layer % 2 == 0 and layer < last)
    dense = llama_like(config, layer_windows, qkv_bias=config.flag("qkv_bias", True))
    return _in_layers(config, dense, _with_shared(config, _routed(config, 60, config.flag("norm_topk_prob"))))


def qwen3_moe(config: Config) -> Architecture:
    config = config.with_defaults(**_QWEN3)
    window = config.optional_count("sliding_window") if config.flag("use_sliding_window") else None
    return _in_layers(config, _qwen3(config, window), _routed(config, 128, config.flag("norm_topk_prob")))


def qwen3_vl_moe(config: Config) -> Architecture:
    config = config.with_defaults(**_QWEN2 | {"max_position_embeddings": 128000}, rope_theta=5e5)
    config.refuse_if_set("use_sliding_window")
    return _in_layers(config, _qwen3(config), _always_normalised(config, 60), replace(_LAYOUT, transposed=True))


def qwen3_next(config: Config) -> Architecture:
    """Qwen3.5's layers came from it. Its DeltaNet's projections are stored key head by key head."""
    config = config.with_defaults(**_QWEN3_NEXT, vocab_size=151936, num_experts_per_tok=10)
    dense, delta = qwen3_5.qwen3_5(config), qwen3_5.delta_net(config)
    modules = {f"layers.N.linear_attn.in_proj_{parts}": [delta.parts[p] for p in parts] for parts in ("qkvz", "ba")}
    dense = replace(dense, weights={**dense.weights, "N.qkvzba": Interleaved(modules, delta.key_heads)})
    return _in_layers(config, dense, _with_shared(config, _routed(config, 512, config.flag("norm_topk_prob", True))))


def qwen3_5_moe(config: Config) -> Architecture:
    config = config.with_defaults(**_QWEN3_NEXT, num_experts_per_tok=8)
    config.refuse_if_set("mlp_only_layers")
    return with_experts(qwen3_5.qwen3_5(config), _with_shared(config, _always_normalised(config, 256)), _LAYOUT)


def _qwen3(config: Config, window: int | None = None) -> Architecture:
    bias = config.flag("attention_bias")
    return llama_like(config, [window] * config.layer_count(), qkv_bias=bias, out_bias=bias, head_norm=rms_norm(config))


def _routed(config: Config, usual_count: int, normalised: bool) -> Mixture:
    return mixture(config, "moe_intermediate_size", usual_count, normalised=normalised)


def _always_normalised(config: Config, usual_count: int) -> Mixture:
    if not config.flag("norm_topk_prob", True):  # transformers ignores it, and other engines follow it
        config.refuse("norm_topk_prob")
    return _routed(config, usual_count, normalised=True)


def _with_shared(config: Config, routed: Mixture) -> Mixture:
    shared = replace(routed.expert, width=config.count("shared_expert_intermediate_size"))
    return replace(routed, shared=shared, shared_gate=True)


def _in_layers(config: Config, dense: Architecture, experts: Mixture, layout: ExpertLayout = _LAYOUT) -> Architecture:
    step, without = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(without, list | tuple):
        config.reject("mlp_only_layers", "a list of layer numbers")
    return with_experts(dense, experts, layout, lambda layer: layer not in without and (layer + 1) % step == 0)


def _expert_keys(settings: GgufSettings, normalised: bool = True) -> Values:
    return {
        **settings.expert_keys("num_experts"),
        "moe_intermediate_size": settings.expert_width,
        "shared_expert_intermediate_size": settings.count("expert_shared_feed_forward_length", settings.mlp_width),
        "norm_topk_prob": settings.flag("expert_weights_norm", normalised),
    }


def _from_gguf(settings: GgufSettings, normalised: bool = True) -> Values:
    return settings.llama_keys() | _expert_keys(settings, normalised)


def _vl_from_gguf(settings: GgufSettings) -> Values:
    return qwen.vl_from_gguf(settings) | _expert_keys(settings)


def _hybrid_from_gguf(settings: GgufSettings) -> Values:
    return qwen3_5.from_gguf(settings) | _expert_keys(settings)


_family = partial(Family, has_experts=True, tokenizer_class="Qwen2Tokenizer")

FAMILIES = (
    _family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        qwen2_moe,
        gguf=(GgufForm("qwen2moe", partial(_from_gguf, normalised=False)),),
    ),
    _family("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe, gguf=(GgufForm("qwen3moe", _from_gguf),)),
    _family(
        "qwen3_vl_moe_text",
        "Qwen3VLMoeForConditionalGeneration",
        qwen3_vl_moe,
        multimodal_types=("qwen3_vl_moe",),
        towers=("visual",),
        gguf=(GgufForm("qwen3vlmoe", _vl_from_gguf),),
    ),
    _family(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        qwen3_next,
        towers=("mtp",),
        activation_key=None,
        gguf=(replace(qwen3_5.GGUF, name="qwen3next", config=_hybrid_from_gguf, tiled_heads=False),),
        draft_head=QWEN_HEAD,
    ),
    _family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        qwen3_5_moe,
        multimodal_types=("qwen3_5_moe",),
        towers=("visual", "mtp"),
        activation_key=None,
        tokenizer_class="Qwen3_5Tokenizer",
        overrules_tokenizer=True,
        gguf=(replace(qwen3_5.GGUF, name="qwen35moe", config=_hybrid_from_gguf),),
        draft_head=QWEN_HEAD,
    ),
)
