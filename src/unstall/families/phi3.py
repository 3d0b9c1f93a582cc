"""Phi-3 and Phi-4: Llama with Q, K and V in one matrix, and the gate and up in another."""

from unstall.families.config import ORIGINAL_CONTEXT, Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import WEIGHTS, llama_like
from unstall.families.positions import windows
from unstall.families.weight_map import Architecture, Rows


def phi3(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    spec = llama_like(config, windows(config, lambda layer: True), rotary_share=1.0).spec
    rows, fused = spec.layers[0].neurons, "layers.N.mlp.gate_up_proj"
    gate, up = (Rows(fused, 2 * rows, [range(start, start + rows)]) for start in (0, rows))
    return Architecture(spec, {**WEIGHTS, "N.qkv": "layers.N.self_attn.qkv_proj", "N.gate": gate, "N.up": up})


def _modernise(values: Values) -> None:
    for rope in (values.get("rope_scaling"), values.get("rope_parameters")):
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            rope["rope_type"] = "longrope"  # its two earlier names


def _from_gguf(settings: GgufSettings) -> Values:
    values = settings.llama_keys()
    original = values["rope_parameters"].get(ORIGINAL_CONTEXT, settings.context)
    return {**values, ORIGINAL_CONTEXT: original, "sliding_window": settings.window()}


FAMILIES = (
    Family(
        "phi3",
        "Phi3ForCausalLM",
        phi3,
        modernise=_modernise,
        overrules_tokenizer=True,
        gguf=(GgufForm("phi3", _from_gguf, fused_gate_up=True),),
    ),
)
