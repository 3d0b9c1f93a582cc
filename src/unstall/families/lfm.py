"""LFM2, where most layers are a gated short convolution, and LFM3, which adds windows, gates and two more norms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unstall.families.config import MAX_CONTEXT, MAX_SIZE, Config, Values
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings, rope_parameters, turning_share
from unstall.families.mixtures import mixture, with_experts
from unstall.families.positions import proportional_rotary, rotary, scaled_rotary
from unstall.families.weight_map import Architecture, Entry, Taps, separate_qkv
from unstall.ir.spec import (
    MAX_TAPS,
    Attention,
    Embedding,
    GatedMlp,
    Head,
    LayerSpec,
    ModelSpec,
    Norm,
    Rotary,
    ShortConvolution,
    Wiring,
)

_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"
_ATTENTION = "layers.N.self_attn"
_WEIGHTS: dict[str, Entry] = {
    "embedding": "embed_tokens",
    "N.attention_norm": "layers.N.operator_norm",
    "N.bcx": "layers.N.conv.in_proj",
    "N.attention_out_norm": "layers.N.post_operator_norm",
    "N.mlp_norm": "layers.N.ffn_norm",
    "N.gate": "layers.N.feed_forward.w1",
    "N.up": "layers.N.feed_forward.w3",
    "N.down": "layers.N.feed_forward.w2",
    "N.mlp_out_norm": "layers.N.post_ffn_norm",
    "final_norm": "embedding_norm",
    "head": "lm_head",
}
_EXPERTS = ExpertLayout("layers.N.feed_forward", choice_bias="expert_bias", separate=("w1", "w3", "w2"))
_LFM3_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def lfm2(config: Config) -> Architecture:
    config = config.with_defaults(
        vocab_size=65536, max_position_embeddings=128000, num_key_value_heads=8, rope_theta=1e6, conv_L_cache=3
    )
    heads, kv_heads, size = config.heads(config.count("hidden_size"))
    position, context = rotary(config, size)
    attention = Attention(heads, kv_heads, size, size**-0.5, position, head_norm=_norm(config))
    weights: dict[str, Entry] = {
        "N.qkv": separate_qkv(_ATTENTION, attention),
        "N.query_norm": f"{_ATTENTION}.q_layernorm",
        "N.key_norm": f"{_ATTENTION}.k_layernorm",
        "N.out": f"{_ATTENTION}.out_proj",
    }
    attentions = [None if kind == _CONV else attention for kind in _lfm2_layer_types(config)]
    return _model(config, attentions, weights, Wiring.PRE_NORM, _lfm2_mlp_width(config), context)


def lfm2_moe(config: Config) -> Architecture:
    config = config.with_defaults(moe_intermediate_size=1792, num_experts_per_tok=4)
    experts = mixture(
        config.with_values({"hidden_act": "silu"}),
        "moe_intermediate_size",
        32,
        scores="sigmoid",
        choice_bias=config.flag("use_expert_bias", True),
        normalised=config.flag("norm_topk_prob", True),
        epsilon=1e-6,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    dense = lfm2(config.with_values({"block_auto_adjust_ff_dim": False}))
    first = config.count("num_dense_layers", 2, least=0)
    return with_experts(dense, experts, _EXPERTS, lambda layer: layer >= first)


def lfm3(config: Config) -> Architecture:
    config = config.with_defaults(
        vocab_size=128000, num_key_value_heads=4, head_dim=128, conv_L_cache=7, sliding_window=256
    )
    config.refuse_if_set("rope_scaling")
    is_gated, bias = config.flag("use_attention_gate", True), config.flag("attention_bias")
    if is_gated and bias:  # the gate would have none, and it shares their matmul
        config.refuse("attention_bias")
    heads, kv_heads, size = config.heads(config.count("hidden_size"))
    context = config.count("max_position_embeddings", 128000, MAX_CONTEXT)
    plain = Attention(
        heads, kv_heads, size, size**-0.5, None, bias, bias, head_norm=_norm(config), gate="head" if is_gated else None
    )
    usual = [_FULL if i % 4 == 2 else _SLIDING if i and i % 4 == 0 else _CONV for i in range(config.layer_count())]
    kinds = config.layer_types(_CONV, _FULL, _SLIDING) or usual
    windows = {_FULL: None, _SLIDING: config.optional_count("sliding_window")}
    by_kind = {
        kind: replace(plain, window=window, position=_lfm3_rotary(config, kind, size, context))
        for kind, window in windows.items()
        if kind in kinds
    }
    weights: dict[str, Entry] = {
        f"N.{''.join(plain.parts)}": separate_qkv(_ATTENTION, plain, gate="g_proj"),
        "N.query_norm": f"{_ATTENTION}.q_norm",
        "N.key_norm": f"{_ATTENTION}.k_norm",
        "N.out": f"{_ATTENTION}.o_proj",
    }
    wiring = Wiring.SANDWICH if config.flag("use_sandwich_norm", True) else Wiring.PRE_NORM
    attentions = [by_kind.get(kind) for kind in kinds]
    architecture = _model(config, attentions, weights, wiring, config.count("intermediate_size"), context)
    return replace(architecture, renamed={"gate_proj": "g_proj"})


def _model(
    config: Config,
    attentions: Sequence[Attention | None],
    attention_weights: Mapping[str, Entry],
    wiring: Wiring,
    mlp_width: int,
    context: int,
) -> Architecture:
    """A layer with no attention has the convolution."""
    width, norm = config.count("hidden_size"), _norm(config)
    taps = config.count("conv_L_cache", most=MAX_TAPS, least=2)
    convolution, mlp = ShortConvolution(width, taps, config.flag("conv_bias")), GatedMlp(mlp_width, "silu")
    layers = tuple(LayerSpec(wiring, norm, attention or convolution, mlp) for attention in attentions)
    head = Head(tied=config.flag("tie_word_embeddings", True))
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head)
    outs = {f"{index}.out": "layers.N.conv.out_proj" for index, attention in enumerate(attentions) if not attention}
    return Architecture(spec, {**_WEIGHTS, **attention_weights, **outs, "N.taps": Taps("layers.N.conv.conv", width)})


def _norm(config: Config) -> Norm:
    return Norm("rms", config.number("norm_eps", 1e-5))


def _lfm2_layer_types(config: Config) -> list[str]:
    if listed := config.layer_types(_CONV, _FULL):
        return listed
    layers = range(config.layer_count())
    attending = config.get("full_attn_idxs", layers)
    if not isinstance(attending, list | range):
        config.reject("full_attn_idxs", "a list of layer numbers")
    return [_FULL if index in attending else _CONV for index in layers]


def _lfm2_mlp_width(config: Config) -> int:
    width = config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if multiplier := config.with_defaults(block_ffn_dim_multiplier=1.0).optional_number("block_ffn_dim_multiplier"):
        multiple = config.count("block_multiple_of", 256)
        width = -(-int(multiplier * width) // multiple) * multiple
    if not 0 < width <= MAX_SIZE:
        config.reject("intermediate_size", f"a width that block_auto_adjust_ff_dim leaves between 1 and {MAX_SIZE:,}")
    return width


def _lfm3_rotary(config: Config, kind: str, head_size: int, context: int) -> Rotary:
    ropes = config.with_values({"rope_parameters": config.get("rope_parameters", _LFM3_ROPES)})
    rope = ropes.section("rope_parameters").section(kind)
    rope.number("rope_theta")  # it has no default here
    if rope.get("rope_type") == "proportional":
        return proportional_rotary(rope, head_size)
    return scaled_rotary(rope, head_size, context)[0]


def _modernise_lfm2(values: Values) -> None:
    """The old keys win, as they do in transformers."""
    for old, new in (("block_ff_dim", "intermediate_size"), ("tie_embedding", "tie_word_embeddings")):
        if (value := values.pop(old, None)) is not None:
            values[new] = value


def _modernise_lfm3(values: Values) -> None:
    if (epsilon := values.pop("rms_norm_eps", None)) is not None:
        values["norm_eps"] = epsilon


def _common_keys(settings: GgufSettings) -> Values:
    kv_heads = settings.by_layer("attention.head_count_kv")
    return {
        **settings.size_keys(),
        "intermediate_size": settings.mlp_width,
        "num_key_value_heads": max(kv_heads) or 1,
        "head_dim": settings.head_size,
        "layer_types": [_FULL if count else _CONV for count in kv_heads],
        "conv_L_cache": settings.count("shortconv.l_cache"),
        "norm_eps": settings.rms_epsilon(),
    }


def _lfm2_from_gguf(settings: GgufSettings) -> Values:
    settings.insist("attention.sliding_window", 0)
    return {**_common_keys(settings), "block_auto_adjust_ff_dim": False, "rope_parameters": rope_parameters(settings)}


def _lfm2_moe_from_gguf(settings: GgufSettings) -> Values:
    return {
        **_lfm2_from_gguf(settings),
        **settings.expert_keys("num_experts", "sigmoid"),
        "moe_intermediate_size": settings.expert_width,
        "num_dense_layers": settings.count("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": settings.optional_number("expert_weights_scale") or 1.0,
        "use_expert_bias": settings.has(f"blk.{settings.layers - 1}.exp_probs_b.bias"),
    }


def _lfm3_from_gguf(settings: GgufSettings) -> Values:
    settings.insist("rope.dimension_count", settings.head_size)
    settings.insist("rope.scaling.type", "none")
    values = _common_keys(settings)
    pairs = zip(values["layer_types"], settings.flags("attention.sliding_window_pattern"), strict=True)
    near = {"rope_theta": settings.number("rope.freq_base_swa", 1e4)}
    far = {"rope_theta": settings.number("rope.freq_base", 1e4), "partial_rotary_factor": turning_share(settings)}
    return {
        **values,
        "layer_types": [_SLIDING if slides and kind == _FULL else kind for kind, slides in pairs],
        "sliding_window": settings.window(),
        "rope_parameters": {_SLIDING: _LFM3_ROPES[_SLIDING] | near, _FULL: _LFM3_ROPES[_FULL] | far},
        "use_sandwich_norm": settings.has("blk.0.post_attention_norm.weight"),
        "use_attention_gate": any(settings.has(f"blk.{index}.attn_gate.weight") for index in range(settings.layers)),
    }


FAMILIES = (
    Family(
        "lfm2",
        "Lfm2ForCausalLM",
        lfm2,
        modernise=_modernise_lfm2,
        multimodal_types=("lfm2_vl",),
        towers=("vision_tower", "multi_modal_projector"),
        activation_key=None,
        gguf=(GgufForm("lfm2", _lfm2_from_gguf, tensors={"final_norm": ("token_embd_norm",)}),),
    ),
    Family(
        "lfm2_moe",
        "Lfm2MoeForCausalLM",
        lfm2_moe,
        modernise=_modernise_lfm2,
        has_experts=True,
        activation_key=None,
        gguf=(GgufForm("lfm2moe", _lfm2_moe_from_gguf, tensors={"final_norm": ("token_embd_norm",)}),),
    ),
    Family(
        "lfm3",
        "Lfm3ForCausalLM",
        lfm3,
        modernise=_modernise_lfm3,
        multimodal_types=("lfm3_vl",),
        towers=("vision_tower", "multi_modal_projector"),
        activation_key=None,
        gguf=(GgufForm("lfm3", _lfm3_from_gguf),),
    ),
)
