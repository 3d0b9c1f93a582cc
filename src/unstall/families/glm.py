"""GLM-4.5 to 4.7: Llama with half of each head rotated, and DeepSeek-V3's experts after the first layers."""

from unstall.families.config import Config, Values
from unstall.families.draft_heads import DEEPSEEK_HEAD
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama_like, rms_norm
from unstall.families.mixtures import grouped_mixture, with_drafting_layers, with_experts
from unstall.families.weight_map import Architecture

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
}


def glm4_moe(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    head_norm = rms_norm(config) if config.flag("use_qk_norm") else None
    dense = llama_like(config, rotary_share=0.5, qkv_bias=config.flag("attention_bias"), head_norm=head_norm)
    first = config.count("first_k_dense_replace", 1, least=0)
    sparse = with_experts(dense, grouped_mixture(config, 128), ExpertLayout(), lambda layer: layer >= first)
    return with_drafting_layers(config, sparse)


def _from_gguf(settings: GgufSettings) -> Values:
    values = settings.llama_keys()
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return {
        **values,
        **settings.grouped_expert_keys(),
        "num_hidden_layers": settings.own_layers,
        "use_qk_norm": settings.has("blk.0.attn_q_norm.weight"),
        "attention_bias": settings.has("blk.0.attn_q.bias"),
    }


FAMILIES = (
    Family(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        glm4_moe,
        has_experts=True,
        overrules_tokenizer=True,
        gguf=(GgufForm("glm4moe", _from_gguf, tensors={"mlp_norm": ("post_attention_norm",)}),),
        draft_head=DEEPSEEK_HEAD,
    ),
)
