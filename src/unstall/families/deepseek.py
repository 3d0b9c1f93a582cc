"""DeepSeek-V2 and V3, and the models built like them: latent attention, and experts after the first layers."""

import math
from collections.abc import Callable
from typing import Any

from unstall.core.errors import warn
from unstall.families.config import MAX_CONTEXT, MAX_HEADS, ORIGINAL_CONTEXT, Config, Values
from unstall.families.draft_heads import DEEPSEEK_HEAD
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import PIXTRAL, WEIGHTS, rms_norm
from unstall.families.ministral3 import GROWTH_RATE, query_growth
from unstall.families.mixtures import (
    grouped_mixture,
    in_groups,
    mixture,
    with_drafting_layers,
    with_experts,
    with_shared_experts,
)
from unstall.families.positions import rope_section, scaled_rotary, yarn_gain
from unstall.families.weight_map import Architecture, Entry, Rows, TransposedRuns
from unstall.ir.spec import (
    MAX_HEAD_SIZE,
    MAX_LATENT_SIZE,
    Embedding,
    GatedMlp,
    Head,
    LatentAttention,
    LayerSpec,
    Mixture,
    ModelSpec,
    Norm,
    Wiring,
)

_ATTENTION = "layers.N.self_attn"
_COMMON = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}
_V2 = {**_COMMON, "max_position_embeddings": 2048, "moe_intermediate_size": 1407, "n_shared_experts": 2}
_V3 = {
    **_COMMON,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_GLM = {
    **_COMMON,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1536,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
_MISTRAL = {
    **_COMMON,
    "kv_lora_rank": 256,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "max_position_embeddings": 1048576,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 4,
}
_MISTRAL_ROPE = {
    "rope_type": "yarn",
    "factor": 128.0,
    ORIGINAL_CONTEXT: 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    GROWTH_RATE: 0.1,
}
# Files from before the converter wrote the groups, by their layers and experts: DeepSeek-V2 and V2.5; V3 and R1.
_UNRECORDED_GROUPS = {(60, 160): {"n_group": 8, "topk_group": 3}, (61, 256): {"n_group": 8, "topk_group": 4}}


def deepseek_v2(config: Config) -> Architecture:
    config = config.with_defaults(**_V2)
    config.refuse_if_set("mlp_bias")
    if config.flag("norm_topk_prob"):
        config.notes.append(
            f"{config.name} sets norm_topk_prob. transformers ignores it for DeepSeek-V2, and so does unstall. "
            "If the model was trained with it, use a GGUF file of the model."
        )
    experts = _softmax_mixture(config, 64, normalised=False)
    if config.choice("topk_method", "greedy", {"greedy": False, "group_limited_greedy": True}):
        experts = in_groups(config, experts, group_best=1)
    return _latent_model(config, experts, _after_the_first(config))


def deepseek_v3(config: Config) -> Architecture:
    config = config.with_defaults(**_V3)
    experts = _sigmoid_mixture(config, 256)
    return _latent_model(config, experts, _after_the_first(config), neighbours=config.flag("rope_interleave"))


def glm4_moe_lite(config: Config) -> Architecture:
    config = config.with_defaults(**_GLM)
    kinds = (
        config.layer_types("dense", "sparse", key="mlp_layer_types") or ["dense"] + ["sparse"] * config.layer_count()
    )
    experts = _sigmoid_mixture(config, 64)
    return _latent_model(
        config, experts, lambda layer: kinds[layer] == "sparse", neighbours=config.flag("rope_interleave")
    )


def mistral4(config: Config) -> Architecture:
    config = config.with_defaults(**_MISTRAL)
    rope = config.section("rope_parameters").with_defaults(**({} if config.get("rope_parameters") else _MISTRAL_ROPE))
    rotated = config.count("qk_rope_head_dim")
    share = rotated / (rotated + config.count("qk_nope_head_dim"))
    if not math.isclose(rope.number("partial_rotary_factor", share), share):  # its config says so a second time
        rope.refuse("partial_rotary_factor")
    config = config.with_values({"rope_parameters": {**rope.values, "partial_rotary_factor": 1.0}})
    experts = in_groups(config, _softmax_mixture(config, 128, config.flag("norm_topk_prob", True)), group_best=2)
    details = {"neighbours": config.flag("rope_interleave"), "query_growth": query_growth(rope_section(config))}
    return _latent_model(config, experts, _after_the_first(config), **details)


def _after_the_first(config: Config) -> Callable[[int], bool]:
    first = config.count("first_k_dense_replace", 0, least=0)
    return lambda layer: layer >= first


def _sigmoid_mixture(config: Config, usual_count: int) -> Mixture:
    config.choice("scoring_func", "sigmoid", {"sigmoid": None})
    config.choice("topk_method", "noaux_tc", {"noaux_tc": None})
    return grouped_mixture(config, usual_count)


def _softmax_mixture(config: Config, usual_count: int, normalised: bool) -> Mixture:
    config.choice("scoring_func", "softmax", {"softmax": None})
    scale = config.number("routed_scaling_factor", 1.0)
    routed = mixture(config, "moe_intermediate_size", usual_count, normalised, epsilon=1e-20, scale=scale)
    return with_shared_experts(config, routed)


def _latent_model(config: Config, experts: Mixture, is_sparse: Callable[[int], bool], **details: Any) -> Architecture:
    """`details` are fields of `LatentAttention`."""
    if config.get("moe_layer_freq", 1) != 1:
        config.refuse("moe_layer_freq")
    attention, context = _attention(config, **details)
    norm, mlp = rms_norm(config), GatedMlp(config.count("intermediate_size"), config.activation("hidden_act", "silu"))
    layers = (LayerSpec(Wiring.PRE_NORM, norm, attention, mlp),) * config.layer_count()
    head = Head(tied=config.flag("tie_word_embeddings"))
    spec = ModelSpec(config.count("vocab_size"), config.count("hidden_size"), context, Embedding(), layers, norm, head)
    dense = Architecture(spec, {**WEIGHTS, **_weights(attention)})
    return with_drafting_layers(config, with_experts(dense, experts, ExpertLayout(), is_sparse))


def _attention(config: Config, **details: Any) -> tuple[LatentAttention, int]:
    """With the context that its rotation allows."""
    rank, unrotated = (config.count(key, most=MAX_HEAD_SIZE) for key in ("kv_lora_rank", "qk_nope_head_dim"))
    rotated = config.count("qk_rope_head_dim", most=MAX_LATENT_SIZE - rank)
    if rotated % 2:
        config.reject("qk_rope_head_dim", "even")
    rope = rope_section(config)
    position, context = scaled_rotary(rope, rotated, config.count("max_position_embeddings", most=MAX_CONTEXT))
    scale = (unrotated + rotated) ** -0.5
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_gain(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
    attention = LatentAttention(
        config.count("num_attention_heads", most=MAX_HEADS),
        rank,
        unrotated,
        config.count("v_head_dim", most=MAX_HEAD_SIZE),
        scale,
        position,
        Norm("rms", 1e-6),  # whatever `rms_norm_eps` says
        None if config.get("q_lora_rank") is None else config.count("q_lora_rank"),
        bias=config.flag("attention_bias"),
        **details,
    )
    return attention, context


def _weights(attention: LatentAttention) -> dict[str, Entry]:
    """`kv_b_proj` has, for each head in turn, the rows of its key and then those of its value."""
    both, each = f"{_ATTENTION}.kv_b_proj", attention.unrotated_size + attention.value_size
    height, keys = attention.heads * each, attention.unrotated_size
    return {
        "N.latent": f"{_ATTENTION}.kv_a_proj_with_mqa",
        "N.latent_norm": f"{_ATTENTION}.kv_a_layernorm",
        "N.query_latent": f"{_ATTENTION}.q_a_proj",
        "N.query_norm": f"{_ATTENTION}.q_a_layernorm",
        "N.q": f"{_ATTENTION}.q_b_proj" if attention.query_rank else f"{_ATTENTION}.q_proj",
        "N.key_up": TransposedRuns(both, height, [range(start, start + keys) for start in range(0, height, each)]),
        "N.value_up": Rows(both, height, [range(start + keys, start + each) for start in range(0, height, each)]),
    }


def _from_gguf(settings: GgufSettings) -> Values:
    """One architecture holds all these families, so the router tells them apart."""
    # GLM's files do not name their router's function. Only a sigmoid router has a bias.
    sigmoid = any(settings.has(f"blk.{layer}.exp_probs_b.bias") for layer in range(settings.own_layers))
    values = {
        **settings.rope_keys(),
        **settings.grouped_expert_keys("sigmoid" if sigmoid else "softmax"),
        **_attention_keys(settings),
        "num_hidden_layers": settings.own_layers,
        "rms_norm_eps": settings.rms_epsilon(),
    }
    if settings.get("expert_group_count") is None:
        values |= _UNRECORDED_GROUPS.get((settings.own_layers, values["n_routed_experts"]), {})
    rope = values["rope_parameters"]
    rope.pop("partial_rotary_factor", None)
    if tenth := settings.optional_number("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)  # no file has mscale: llama.cpp's guess
    if sigmoid:
        return {**values, "model_type": "deepseek_v3"}
    if rate := settings.optional_number("attention.temperature_scale"):
        period = settings.count("rope.scaling.original_context_length", settings.context, MAX_CONTEXT)
        settings.insist("attention.temperature_length", period)
        rope |= {GROWTH_RATE: rate, ORIGINAL_CONTEXT: period}
    if rate or values["norm_topk_prob"]:
        return {
            **values,
            "model_type": "mistral4",
            "rope_parameters": {GROWTH_RATE: 0.0, ORIGINAL_CONTEXT: settings.context, **rope},
        }
    return {**values, "model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}


def _mistral_from_gguf(settings: GgufSettings) -> Values:
    values = _from_gguf(settings)
    rope = values["rope_parameters"]
    if rope["rope_type"] == "yarn" and not rope.get(GROWTH_RATE):
        warn(
            f"{settings.name} does not record how Mistral 4 scales its queries, so after {rope[ORIGINAL_CONTEXT]:,} "
            "tokens its logits differ from the original's. For longer texts, load the original model."
        )
    return values


def _attention_keys(settings: GgufSettings) -> Values:
    """Newer files give the latent's sizes as a head's, and a head's own under other keys."""
    rotated, value_size = settings.count("rope.dimension_count"), settings.count("attention.value_length")
    return {
        "num_key_value_heads": settings.query_heads,
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "q_lora_rank": settings.count("attention.q_lora_rank", 0, least=0) or None,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": settings.count("attention.key_length_mla", settings.head_size) - rotated,
        "v_head_dim": settings.count("attention.value_length_mla", value_size),
        "attention_bias": settings.has("blk.0.attn_kv_a_mqa.bias"),
    }


FAMILIES = (
    Family("deepseek_v2", "DeepseekV2ForCausalLM", deepseek_v2, has_experts=True),
    Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        deepseek_v3,
        old_types=("kimi_k2",),
        has_experts=True,
        gguf=(GgufForm("deepseek2", _from_gguf),),
        draft_head=DEEPSEEK_HEAD,
    ),
    Family("glm4_moe_lite", "Glm4MoeLiteForCausalLM", glm4_moe_lite, has_experts=True, draft_head=DEEPSEEK_HEAD),
    Family(
        "mistral4",
        "Mistral4ForCausalLM",
        mistral4,
        multimodal_types=("mistral3",),
        towers=PIXTRAL,
        has_experts=True,
        gguf=(GgufForm("mistral4", _mistral_from_gguf),),
    ),
)
