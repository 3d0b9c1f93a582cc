"""Ministral 3: Mistral, with queries that grow each time the position passes a multiple of the original context."""

from unstall.families.config import MAX_CONTEXT, ORIGINAL_CONTEXT, Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import PIXTRAL, llama_like
from unstall.families.positions import rope_section, windows
from unstall.families.weight_map import Architecture
from unstall.ir.spec import QueryGrowth

GROWTH_RATE = "llama_4_scaling_beta"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_CONTEXT: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    GROWTH_RATE: 0.1,
}


def ministral3(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5
    )
    config = config.with_values({"rope_parameters": config.get("rope_parameters", _ROPE)})
    config.refuse_if_set("layer_types")
    growth = query_growth(rope_section(config))
    return llama_like(config, windows(config, lambda layer: True), query_growth=growth)


def query_growth(rope: Config) -> QueryGrowth | None:
    rate = rope.optional_number(GROWTH_RATE)
    return QueryGrowth(rate, rope.count(ORIGINAL_CONTEXT, most=MAX_CONTEXT)) if rate else None


def _from_gguf(settings: GgufSettings) -> Values:
    """The architecture is also that of Mistral Small 3.1, whose text model is plain Mistral."""
    values = {**settings.llama_keys(), "sliding_window": settings.window()}
    if divisor := settings.optional_number("rope.scaling.yarn_log_multiplier"):
        values["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": divisor}  # no file has mscale: llama.cpp's guess
    if not (rate := settings.optional_number("attention.temperature_scale")):
        return {**values, "model_type": "mistral"}
    period = settings.count("rope.scaling.original_context_length", settings.context, MAX_CONTEXT)
    values["rope_parameters"] |= {GROWTH_RATE: rate, ORIGINAL_CONTEXT: period}
    return values


FAMILIES = (
    Family(
        "ministral3",
        "Ministral3ForCausalLM",
        ministral3,
        multimodal_types=("mistral3",),
        towers=PIXTRAL,
        overrules_tokenizer=True,
        gguf=(GgufForm("mistral3", _from_gguf, paired_rope=True),),
    ),
)
