"""Granite: Llama with four multipliers, and in some models a mixture of experts."""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama
from unstall.families.mixtures import mixture, with_experts
from unstall.families.weight_map import Architecture
from unstall.ir.spec import Attention, LayerSpec, Mixture, ModelSpec

LAYOUT = ExpertLayout(
    "layers.N.block_sparse_moe", router=("router.layer", "router"), shared=None, fused=("input_linear", "output_linear")
)
# Where images enter, and what the converter leaves of a hybrid config that has no Mamba layer.
_WITHOUT_EFFECT = {
    "deepstack_mapping",
    "expert_shared_feed_forward_length",
    "ssm.conv_kernel",
    "ssm.state_size",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.time_step_rank",
}


def granite(config: Config) -> Architecture:
    plain = llama(config)
    return replace(plain, spec=with_multipliers(config, plain.spec))


def granite_moe(config: Config) -> Architecture:
    config.refuse_if_set("mlp_bias", "shared_intermediate_size")
    return with_experts(granite(config), routed_experts(config), LAYOUT)


def routed_experts(config: Config) -> Mixture:
    return mixture(config.with_defaults(num_experts_per_tok=2), "intermediate_size", 8, normalised=True)


def with_multipliers(config: Config, spec: ModelSpec) -> ModelSpec:
    def scaled(layer: LayerSpec) -> LayerSpec:
        mixer = layer.mixer
        if isinstance(mixer, Attention):
            mixer = replace(mixer, scale=config.number("attention_multiplier", 1.0))
        return replace(layer, mixer=mixer, branch_scale=config.number("residual_multiplier", 1.0))

    return replace(
        spec,
        embedding=replace(spec.embedding, scale=config.number("embedding_multiplier", 1.0)),
        layers=tuple(map(scaled, spec.layers)),
        head=replace(spec.head, scale=1 / config.number("logits_scaling", 1.0)),
    )


def multiplier_keys(settings: GgufSettings) -> Values:
    return {
        "attention_multiplier": settings.optional_number("attention.scale") or settings.head_size**-0.5,
        "embedding_multiplier": settings.optional_number("embedding_scale") or 1.0,
        "residual_multiplier": settings.optional_number("residual_scale") or 1.0,
        "logits_scaling": settings.optional_number("logit_scale") or 1.0,
    }


def _from_gguf(settings: GgufSettings) -> Values:
    settings.insist("rope.scaling.finetuned", True)  # in this architecture, false turns the rotation off
    settings.unread -= _WITHOUT_EFFECT
    return {**settings.llama_keys(), **multiplier_keys(settings)}


def _moe_from_gguf(settings: GgufSettings) -> Values:
    return _from_gguf(settings) | settings.expert_keys("num_local_experts")


FAMILIES = (
    Family("granite", "GraniteForCausalLM", granite, gguf=(GgufForm("granite", _from_gguf, paired_rope=True),)),
    Family(
        "granitemoe",
        "GraniteMoeForCausalLM",
        granite_moe,
        has_experts=True,
        overrules_tokenizer=True,
        gguf=(GgufForm("granitemoe", _moe_from_gguf, paired_rope=True),),
    ),
)
