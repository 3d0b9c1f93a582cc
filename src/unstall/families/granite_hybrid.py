"""Granite 4: Granite's multipliers, Mamba-2 in most layers, usually no rotation, and perhaps experts beside its MLP."""

from dataclasses import replace
from typing import Any

from unstall.families.config import MAX_HEADS, Config, Values, is_number
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings, rope_parameters
from unstall.families.granite import LAYOUT, multiplier_keys, routed_experts, with_multipliers
from unstall.families.llama import llama_like, rms_norm
from unstall.families.mixtures import with_experts
from unstall.families.weight_map import BARE_PARAMETERS, Architecture, DecayRates, Entry, Rows, Taps
from unstall.ir.spec import MAX_KEY_SIZE, MAX_TAPS, Attention, LayerSpec, Mamba2

_MAMBA, _FULL = "mamba", "attention"  # transformers 5 reads these names too, and 4 reads no others
_OTHER_NAMES = {"linear_attention": _MAMBA, "full_attention": _FULL}
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it. Other writers give a number past float32's range


def granite_hybrid(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    config.refuse_if_set("time_step_limit")
    config.choice("hidden_act", "silu", {"silu": "silu", "swish": "silu"})  # it is the convolution's too
    rotates = config.choice("position_embedding_type", "nope", {"nope": False, "rope": True})
    bias, neurons = config.flag("attention_bias"), config.count("shared_intermediate_size", 1024)
    plain = llama_like(config.with_values({"intermediate_size": neurons}), qkv_bias=bias, out_bias=bias)
    spec = with_multipliers(config, plain.spec)
    kinds = config.layer_types(_MAMBA, _FULL) or [_MAMBA] * config.layer_count()
    mamba = _mamba(config)

    def of_kind(layer: LayerSpec, kind: str) -> LayerSpec:
        assert isinstance(layer.mixer, Attention)
        attention = layer.mixer if rotates else replace(layer.mixer, position=None)
        return replace(layer, mixer=mamba if kind == _MAMBA else attention)

    weights: dict[str, Entry] = {
        **plain.weights,
        "N.zvkqa": "layers.N.mamba.in_proj",
        "N.taps": Taps("layers.N.mamba.conv1d", mamba.channels),
        "N.decay_rates": DecayRates("layers.N.mamba.A_log"),
        "N.step_bias": "layers.N.mamba.dt_bias",
        "N.skip": "layers.N.mamba.D",
        "N.gated_norm": "layers.N.mamba.norm",
        **{f"{index}.out": "layers.N.mamba.out_proj" for index, kind in enumerate(kinds) if kind == _MAMBA},
        "N.gate": Rows("layers.N.shared_mlp.input_linear", 2 * neurons, [range(neurons)]),
        "N.up": Rows("layers.N.shared_mlp.input_linear", 2 * neurons, [range(neurons, 2 * neurons)]),
        "N.down": "layers.N.shared_mlp.output_linear",
    }
    dense = Architecture(replace(spec, layers=tuple(map(of_kind, spec.layers, kinds))), weights, BARE_PARAMETERS)
    if config.get("num_local_experts") == 0:
        return dense
    return with_experts(dense, replace(routed_experts(config), shared=spec.layers[0].dense_mlp), LAYOUT)


def _mamba(config: Config) -> Mamba2:
    heads, groups = config.count("mamba_n_heads", 128, MAX_HEADS), config.count("mamba_n_groups", 1, MAX_HEADS)
    if heads % groups:
        config.reject("mamba_n_heads", f"a multiple of the {groups} groups")
    size = int(config.number("mamba_expand", 2) * config.count("hidden_size")) // heads
    sized = config.with_values({"mamba_d_head": size}) if config.get("mamba_d_head", "auto") == "auto" else config
    return Mamba2(
        groups,
        heads,
        config.count("mamba_d_state", 256, MAX_KEY_SIZE),
        sized.count("mamba_d_head", most=MAX_KEY_SIZE),
        config.count("mamba_d_conv", 4, MAX_TAPS, least=2),
        rms_norm(config).epsilon,
        norm_groups=groups,
        convolution_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
    )


def _modernise(values: Values) -> None:
    rename(values, layers_block_type="layer_types")
    if isinstance(kinds := values.get("layer_types"), list):
        values["layer_types"] = [_OTHER_NAMES.get(str(kind), kind) for kind in kinds]
    drop_idle_step_limit(values)


def drop_idle_step_limit(values: Values) -> None:
    """Mamba-2's configs all have one, which is nearly always from 0 to infinity."""
    if _limits_nothing(values.get("time_step_limit")):
        del values["time_step_limit"]


def _limits_nothing(limit: Any) -> bool:
    if not isinstance(limit, list | tuple) or len(limit) != 2:
        return False
    low, high = limit
    return is_number(low) and low <= 0 and (high == _INFINITY or (isinstance(high, int | float) and high >= 1e38))


def _kv_heads(settings: GgufSettings) -> list[int]:
    """For each layer; 0 for Mamba's. Under transformers 5 the converter writes 0 for all, and the keys must tell."""
    listed = settings.by_layer("attention.head_count_kv")
    if any(listed):
        return listed
    keys = [settings.model.tensors.get(f"blk.{index}.attn_k.weight") for index in range(settings.layers)]
    if all(keys):  # it has then also turned off a rotation that the model needs
        settings.refuse(
            "attention.head_count_kv", "The converter took its attention for Mamba. Load the original model."
        )
    return [tensor.shape[0] // settings.head_size if tensor else 0 for tensor in keys]


def _from_gguf(settings: GgufSettings) -> Values:
    kv_heads = _kv_heads(settings)
    heads, inner = settings.count("ssm.time_step_rank"), settings.count("ssm.inner_size")
    neurons = settings.count("expert_shared_feed_forward_length", 0, least=0) or settings.mlp_width
    return {
        **settings.size_keys(),
        **multiplier_keys(settings),
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        **(settings.expert_keys("num_local_experts") if settings.get("expert_count") else {}),
        "intermediate_size": settings.mlp_width,
        "shared_intermediate_size": neurons,
        "num_key_value_heads": max(kv_heads) or 1,
        "head_dim": settings.head_size,
        "layer_types": [_FULL if count else _MAMBA for count in kv_heads],
        "rms_norm_eps": settings.rms_epsilon(),
        "rope_parameters": rope_parameters(settings),
        # llama.cpp has borrowed this key to say whether the model rotates at all.
        "position_embedding_type": "rope" if settings.flag("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // settings.width,
        "mamba_n_groups": settings.count("ssm.group_count"),
        "mamba_d_state": settings.count("ssm.state_size"),
        "mamba_d_conv": settings.count("ssm.conv_kernel"),
    }


FAMILIES = (
    Family(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        granite_hybrid,
        modernise=_modernise,
        has_experts=True,
        activation_key=None,
        overrules_tokenizer=True,
        gguf=(GgufForm("granitehybrid", _from_gguf, paired_rope=True),),
    ),
)
