"""Qwen3.5, and later releases with its layers: most are a gated DeltaNet, and the rest gate their attention."""

from dataclasses import replace

from unstall.families.config import MAX_HEADS, Config, Values
from unstall.families.draft_heads import QWEN_HEAD
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import WEIGHTS, llama_like, rms_norm
from unstall.families.weight_map import (
    BARE_PARAMETERS,
    Adjusted,
    Architecture,
    DecayRates,
    Entry,
    GatedQueries,
    Stacked,
    Taps,
)
from unstall.ir.spec import MAX_KEY_SIZE, MAX_TAPS, DeltaNet

_DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
_OFFSET_NORMS = ("N.attention_norm", "N.query_norm", "N.key_norm", "N.mlp_norm", "final_norm")  # not the gated one
_SILU = {"silu": "silu", "swish": "silu"}
_LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    for key in ("hidden_act", "output_gate_type"):  # the first is the convolution's too
        config.choice(key, "silu", _SILU)
    if not config.flag("attn_output_gate", True):
        config.refuse("attn_output_gate")
    bias = config.flag("attention_bias")
    plain = llama_like(
        config, rotary_share=0.25, qkv_bias=bias, out_bias=bias, head_norm=rms_norm(config), gate="element"
    )
    kinds = config.layer_types(_LINEAR, _FULL) or _every(
        config.count("full_attention_interval", 4), config.layer_count()
    )
    delta = delta_net(config)
    layers = tuple(
        replace(layer, mixer=delta) if kind == _LINEAR else layer
        for layer, kind in zip(plain.spec.layers, kinds, strict=True)
    )

    heads, kv_heads, head_size = config.heads(plain.spec.width)
    heights = {"qkv": delta.channels, "z": delta.value_width, "b": delta.value_heads, "a": delta.value_heads}
    weights: dict[str, Entry] = {
        **WEIGHTS,
        **{name: Adjusted(str(WEIGHTS[name]), offset=1.0) for name in _OFFSET_NORMS},
        "N.qkvg": GatedQueries("layers.N.self_attn", heads, kv_heads, head_size),
        "N.qkvzba": Stacked({f"layers.N.linear_attn.in_proj_{parts}": rows for parts, rows in heights.items()}),
        "N.taps": Taps("layers.N.linear_attn.conv1d", delta.channels),
        "N.decay_rates": DecayRates("layers.N.linear_attn.A_log"),
        "N.step_bias": "layers.N.linear_attn.dt_bias",
        "N.gated_norm": "layers.N.linear_attn.norm",
        **{f"{index}.out": "layers.N.linear_attn.out_proj" for index, kind in enumerate(kinds) if kind == _LINEAR},
    }
    return Architecture(replace(plain.spec, layers=layers), weights, renamed=BARE_PARAMETERS)


def _every(interval: int, layers: int) -> list[str]:
    return [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)]


def delta_net(config: Config) -> DeltaNet:
    key_heads = config.count("linear_num_key_heads", 16, MAX_HEADS)
    value_heads = config.count("linear_num_value_heads", 32, MAX_HEADS)
    if value_heads % key_heads:
        config.reject("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    return DeltaNet(
        key_heads,
        value_heads,
        config.count("linear_key_head_dim", 128, MAX_KEY_SIZE),
        config.count("linear_value_head_dim", 128, MAX_KEY_SIZE),
        config.count("linear_conv_kernel_dim", 4, MAX_TAPS, least=2),
        rms_norm(config).epsilon,
    )


def from_gguf(settings: GgufSettings) -> Values:
    settings.get("rope.dimension_sections")  # for text, every section has the same position
    layers = settings.own_layers
    kinds = _every(settings.count("full_attention_interval", 4), layers)
    if settings.get("attention.recurrent_layers") is not None:
        kinds = [_LINEAR if recurs else _FULL for recurs in settings.flags("attention.recurrent_layers")[:layers]]
    values = settings.llama_keys()
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    value_heads = settings.count("ssm.time_step_rank")
    return {
        **values,
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
    }


GGUF = GgufForm(
    "qwen35", from_gguf, tensors={"mlp_norm": ("post_attention_norm",)}, gated_queries=True, tiled_heads=True
)

FAMILIES = (
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        qwen3_5,
        multimodal_types=("qwen3_5",),
        towers=("visual", "mtp"),
        activation_key=None,
        tokenizer_class="Qwen3_5Tokenizer",
        gguf=(GGUF,),
        draft_head=QWEN_HEAD,
    ),
)
