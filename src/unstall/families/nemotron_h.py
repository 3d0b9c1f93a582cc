"""Nemotron-H and Nemotron 3. Each layer is one branch: Mamba-2, attention with no rotation, an MLP or experts."""

from dataclasses import replace

from unstall.families.config import MAX_CONTEXT, MAX_HEADS, MAX_LAYERS, Config, Values
from unstall.families.draft_heads import DraftHeadForm
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings
from unstall.families.granite_hybrid import drop_idle_step_limit
from unstall.families.mixtures import grouped_mixture
from unstall.families.weight_map import BARE_PARAMETERS, Architecture, DecayRates, Entry, Taps, separate_qkv
from unstall.ir.spec import (
    MAX_KEY_SIZE,
    MAX_TAPS,
    Attention,
    Embedding,
    Head,
    LayerSpec,
    Mamba2,
    Mixture,
    ModelSpec,
    Norm,
    PlainMlp,
    Wiring,
)

_MAMBA, _ATTENTION, _MLP, _EXPERTS = _KINDS = ("linear_attention", "full_attention", "mlp", "moe")
_OTHER_NAMES = {"M": _MAMBA, "mamba": _MAMBA, "*": _ATTENTION, "attention": _ATTENTION, "-": _MLP, "E": _EXPERTS}
_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "max_position_embeddings": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 21504,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "num_experts_per_tok": 2,
}
_BLOCK = "layers.N.mixer"  # whatever the layer's kind
_LAYOUT = ExpertLayout(_BLOCK)
_WEIGHTS: dict[str, Entry] = {
    "embedding": "embeddings",
    "N.attention_norm": "layers.N.norm",
    "N.mlp_norm": "layers.N.norm",
    "N.zvkqa": f"{_BLOCK}.in_proj",
    "N.decay_rates": DecayRates(f"{_BLOCK}.A_log"),
    "N.step_bias": f"{_BLOCK}.dt_bias",
    "N.skip": f"{_BLOCK}.D",
    "N.gated_norm": f"{_BLOCK}.norm",
    "N.out": f"{_BLOCK}.out_proj",
    "N.up": f"{_BLOCK}.up_proj",
    "N.down": f"{_BLOCK}.down_proj",
    "N.to_experts": f"{_BLOCK}.fc1_latent_proj",
    "N.from_experts": f"{_BLOCK}.fc2_latent_proj",
    "final_norm": "norm_f",
    "head": "lm_head",
}


def nemotron_h(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    # transformers ignores the first two, and the checkpoints' own code does not.
    config.refuse_if_set("attention_bias", "sliding_window", "time_step_limit")
    kinds, width = _layer_kinds(config), config.count("hidden_size")
    norm = Norm("rms", config.number("layer_norm_epsilon", 1e-5))
    bare = LayerSpec(Wiring.PRE_NORM, norm, None, None)
    layers, weights = {}, dict(_WEIGHTS)
    if _MAMBA in kinds:
        mamba = _mamba(config, norm)
        layers[_MAMBA], weights["N.taps"] = replace(bare, mixer=mamba), Taps(f"{_BLOCK}.conv1d", mamba.channels)
    if _ATTENTION in kinds:
        heads, kv_heads, size = config.heads(width)
        attention = Attention(heads, kv_heads, size, size**-0.5)
        layers[_ATTENTION], weights["N.qkv"] = replace(bare, mixer=attention), separate_qkv(_BLOCK, attention)
    if _MLP in kinds:
        layers[_MLP] = replace(bare, mlp=_mlp(config, "intermediate_size"))
    if _EXPERTS in kinds:
        experts = _mixture(config)
        layers[_EXPERTS] = replace(bare, mlp=experts)
        weights |= _LAYOUT.entries(experts)
    for index, kind in enumerate(kinds):
        if kind == _ATTENTION:
            weights[f"{index}.out"] = f"{_BLOCK}.o_proj"
        elif kind == _EXPERTS:
            weights |= _LAYOUT.shared_entries(index)

    vocabulary, context = config.count("vocab_size"), config.count("max_position_embeddings", most=MAX_CONTEXT)
    head = Head(config.flag("tie_word_embeddings"))
    spec = ModelSpec(vocabulary, width, context, Embedding(), tuple(layers[kind] for kind in kinds), norm, head)
    return Architecture(spec, weights, BARE_PARAMETERS)


def _layer_kinds(config: Config) -> list[str]:
    kinds = config.get("layers_block_type")
    if not isinstance(kinds, list) or not 0 < len(kinds) <= MAX_LAYERS:
        config.reject("layers_block_type", f"a list of up to {MAX_LAYERS} names, or given as hybrid_override_pattern")
    if any(kind not in _KINDS for kind in kinds):
        config.refuse("layers_block_type", f"The supported types are {', '.join(_KINDS)}.")
    return kinds


def _mamba(config: Config, norm: Norm) -> Mamba2:
    config.choice("mamba_hidden_act", "silu", {"silu": "silu", "swish": "silu"})
    heads, groups = config.count("mamba_num_heads", 128, MAX_HEADS), config.count("n_groups", 8, MAX_HEADS)
    if heads % groups:
        config.reject("mamba_num_heads", f"a multiple of the {groups} groups")
    return Mamba2(
        groups,
        heads,
        config.count("ssm_state_size", 128, MAX_KEY_SIZE),
        config.count("mamba_head_dim", 64, MAX_KEY_SIZE),
        config.count("conv_kernel", 4, MAX_TAPS, least=2),
        norm.epsilon,
        norm_groups=groups,
        convolution_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
    )


def _mlp(config: Config, width_key: str) -> PlainMlp:
    return PlainMlp(config.count(width_key), config.activation("mlp_hidden_act", "relu2"), config.flag("mlp_bias"))


def _mixture(config: Config) -> Mixture:
    if config.get("n_shared_experts", 1) != 1:
        config.refuse("n_shared_experts")
    expert_inputs = config.count("moe_latent_size", 0, least=0) or None
    if expert_inputs:
        config.refuse_if_set("mlp_bias")  # the projections would have one too
    return replace(
        grouped_mixture(config, 8),
        expert=replace(_mlp(config, "moe_intermediate_size"), bias=False),
        shared=_mlp(config, "moe_shared_expert_intermediate_size"),
        expert_inputs=expert_inputs,
    )


def _modernise(values: Values) -> None:
    rename(values, attention_head_dim="head_dim", mamba_n_groups="n_groups", mamba_d_conv="conv_kernel")
    rename(values, mamba_conv_bias="use_conv_bias", mamba_dt_limit="time_step_limit")
    rename(values, layer_types="layers_block_type", hybrid_override_pattern="layers_block_type")
    if isinstance(kinds := values.get("layers_block_type"), list | str):
        values["layers_block_type"] = [_OTHER_NAMES.get(str(kind), kind) for kind in kinds]
    drop_idle_step_limit(values)


def _kind_in_file(settings: GgufSettings, layer: int) -> str:
    """By its tensors, as the converter's counts are wrong for a model that has both MLPs and settings for experts."""
    telling = {
        _MAMBA: ("ssm_in", "ssm_out"),
        _ATTENTION: ("attn_q", "attn_output"),
        _EXPERTS: ("ffn_gate_inp", "ffn_up_exps"),
    }
    found = (kind for kind, names in telling.items() if any(settings.has(f"blk.{layer}.{n}.weight") for n in names))
    return next(found, _MLP)


def _from_gguf(settings: GgufSettings) -> Values:
    kinds = [_kind_in_file(settings, layer) for layer in range(settings.own_layers)]
    for key in ("rope.freq_base", "rope.dimension_count"):  # nothing rotates
        settings.get(key)
    heads, epsilon = settings.count("ssm.time_step_rank"), settings.get("attention.layer_norm_rms_epsilon")
    values = {
        **settings.size_keys(),
        "num_hidden_layers": len(kinds),
        "layers_block_type": kinds,
        "num_key_value_heads": max(settings.by_layer("attention.head_count_kv")) or 1,
        "head_dim": settings.head_size,
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon", epsilon),
        "mamba_num_heads": heads,
        "mamba_head_dim": settings.count("ssm.inner_size") // heads,
        "n_groups": settings.count("ssm.group_count"),
        "ssm_state_size": settings.count("ssm.state_size"),
        "conv_kernel": settings.count("ssm.conv_kernel"),
        "mlp_bias": any(name.endswith(("ffn_up.bias", "ffn_up_shexp.bias")) for name in settings.model.tensors),
    }
    if _MLP in kinds and (up := settings.model.tensors.get(f"blk.{kinds.index(_MLP)}.ffn_up.weight")):
        values["intermediate_size"] = up.shape[0]
    if settings.get("expert_count"):
        values |= settings.grouped_expert_keys()
        values["moe_shared_expert_intermediate_size"] = settings.count("expert_shared_feed_forward_length")
        values["moe_latent_size"] = settings.count("moe_latent_size", 0, least=0) or None
    return values


def _check_draft_layers(config: Config) -> None:
    for key in ("mtp_layers_block_type", "mtp_hybrid_override_pattern"):
        kinds = config.get(key, "*E")
        if not isinstance(kinds, list | str) or [_OTHER_NAMES.get(str(kind), kind) for kind in kinds] != _DRAFT_LAYERS:
            config.refuse(key, "A draft head must have attention and then experts. Use draft='lookup'.")


_DRAFT_LAYERS = [_ATTENTION, _EXPERTS]
_DRAFT_HEAD = DraftHeadForm(
    {"layers_block_type": _DRAFT_LAYERS},
    "layers.0.eh_proj",
    {"token_norm": "layers.0.enorm", "hidden_norm": "layers.0.hnorm", "final_norm": "layers.1.final_layernorm"},
    tower="mtp",
    usual_count=0,
    check=_check_draft_layers,
)
# The converter reorders the elements of queries and keys alike, which changes no score where nothing rotates.
_GGUF_TENSORS = {
    "mlp_norm": ("post_attention_norm", "attn_norm"),  # a draft head's two layers share a block
    "to_experts": ("ffn_latent_down",),
    "from_experts": ("ffn_latent_up",),
}

FAMILIES = (
    Family(
        "nemotron_h",
        "NemotronHForCausalLM",
        nemotron_h,
        modernise=_modernise,
        towers=("mtp",),
        has_experts=True,
        activation_key="mlp_hidden_act",
        gguf=tuple(GgufForm(name, _from_gguf, tensors=_GGUF_TENSORS) for name in ("nemotron_h", "nemotron_h_moe")),
        draft_head=_DRAFT_HEAD,
    ),
)
