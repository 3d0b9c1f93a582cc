"""MiniMax-M2: Mixtral's layout, with norms that span all heads, a partial rotation and a sigmoid router."""

from dataclasses import replace

from unstall.families import mixtral
from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings, share_of
from unstall.families.llama import llama_like, rms_norm
from unstall.families.mixtures import mixture, with_experts
from unstall.families.weight_map import Architecture

_DEFAULTS = {
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_experts_per_tok": 8,
}
# The published configs have these for their own code. transformers computes what these values say.
_FIXED = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
_LAYOUT = replace(mixtral.LAYOUT, choice_bias="e_score_correction_bias")


def minimax_m2(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse_if_set("sliding_window", "shared_intermediate_size")
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            config.refuse(key)
    size = config.count("head_dim")
    share = share_of(config.count("rotary_dim", size, most=size), size)
    dense = llama_like(config, rotary_share=share, wide_norm=rms_norm(config))
    experts = mixture(config, "intermediate_size", 256, scores="sigmoid", choice_bias=True, normalised=True)
    return with_experts(replace(dense, renamed=mixtral.RENAMED), experts, _LAYOUT)


def _from_gguf(settings: GgufSettings) -> Values:
    experts = settings.expert_keys("num_local_experts", "sigmoid")
    return {**settings.llama_keys(), **experts, "intermediate_size": settings.expert_width}


FAMILIES = (
    Family(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        minimax_m2,
        has_experts=True,
        overrules_tokenizer=True,
        gguf=(GgufForm("minimax-m2", _from_gguf),),
    ),
)
