"""Granite: Llama with four multipliers."""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import llama
from unstall.families.weight_map import Architecture
from unstall.ir.spec import Attention, LayerSpec, ModelSpec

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


FAMILIES = (
    Family("granite", "GraniteForCausalLM", granite, gguf=(GgufForm("granite", _from_gguf, paired_rope=True),)),
)
