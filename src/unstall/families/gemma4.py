"""Gemma 4's text models. Full layers have wider heads, the last may share keys and values, and all may have experts."""

from dataclasses import replace
from functools import partial

from unstall.families.config import MAX_CONTEXT, MAX_HEADS, Config, Values
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gemma import NORMS
from unstall.families.gguf_settings import GgufSettings, turning_share
from unstall.families.llama import WEIGHTS, rms_norm
from unstall.families.mixtures import MAX_EXPERTS
from unstall.families.positions import proportional_rotary, scaled_rotary, windows
from unstall.families.weight_map import Adjusted, Architecture, Entry, Stacked
from unstall.ir.spec import (
    MAX_HEAD_SIZE,
    Attention,
    Embedding,
    GatedMlp,
    Head,
    LayerEmbedding,
    LayerSpec,
    Mixture,
    ModelSpec,
    Router,
    Wiring,
)

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_WEIGHTS: dict[str, Entry] = {
    **WEIGHTS,
    **NORMS,
    "layer_table": "embed_tokens_per_layer",
    "layer_projection": "per_layer_model_projection",
    "layer_norm": "per_layer_projection_norm",
    "N.embedding_gate": "layers.N.per_layer_input_gate",
    "N.embedding_up": "layers.N.per_layer_projection",
    "N.embedding_out_norm": "layers.N.post_per_layer_input_norm",
    "N.scalar": "layers.N.layer_scalar",
    "N.expert_scales": "layers.N.router.per_expert_scale",
    "N.experts_norm": "layers.N.pre_feedforward_layernorm_2",
    "N.experts_out_norm": "layers.N.post_feedforward_layernorm_2",
    "N.shared_out_norm": "layers.N.post_feedforward_layernorm_1",
}
_BARE_PARAMETERS = {name: f"{name}.weight" for name in ("layer_scalar", "scale", "per_expert_scale")}
_LAYOUT = ExpertLayout("layers.N", router=("router.proj",), shared=None)
_GGUF_TENSORS = {
    "layer_table": ("per_layer_token_embd",),
    "layer_projection": ("per_layer_model_proj",),
    "layer_norm": ("per_layer_proj_norm",),
    "embedding_gate": ("inp_gate",),
    "embedding_up": ("proj",),
    "embedding_out_norm": ("post_norm",),
    "scalar": ("layer_output_scale",),
    "experts_norm": ("pre_ffw_norm_2",),
    "experts_out_norm": ("post_ffw_norm_2",),
    "shared_out_norm": ("post_ffw_norm_1",),
    **{part: (f"ffn_{part}",) for part in ("gate", "up", "down")},  # even where they are a shared expert's
}


def gemma4(config: Config) -> Architecture:
    return _text_model(
        config.with_defaults(max_position_embeddings=131072, sliding_window=512, hidden_size_per_layer_input=256)
    )


def gemma4_unified(config: Config) -> Architecture:
    config.refuse_if_set("hidden_size_per_layer_input", "enable_moe_block")
    return _text_model(config.with_defaults(max_position_embeddings=262144, sliding_window=1024))


def _text_model(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse_if_set("attn_logit_softcapping", "rope_scaling")
    if config.get("use_bidirectional_attention", "vision") != "vision":  # that is only among an image's tokens
        config.refuse("use_bidirectional_attention")
    width, vocabulary, norm = config.count("hidden_size"), config.count("vocab_size"), rms_norm(config)
    context = config.count("max_position_embeddings", most=MAX_CONTEXT)
    mlp = GatedMlp(config.count("intermediate_size"), config.activation("hidden_activation", "gelu_pytorch_tanh"))
    wide_mlp = replace(mlp, width=2 * mlp.width) if config.flag("use_double_wide_mlp") else mlp
    own, sharing = (_mixture(config, each) if config.flag("enable_moe_block") else each for each in (mlp, wide_mlp))
    attentions, embedding = _attentions(config, context), None
    if size := config.count("hidden_size_per_layer_input", 0, least=0):
        if config.count("vocab_size_per_layer_input", vocabulary) != vocabulary:
            config.refuse("vocab_size_per_layer_input", f"It must be the vocabulary's size, {vocabulary}.")
        embedding = LayerEmbedding(size, len(attentions), mlp.activation)
    layers = tuple(
        LayerSpec(Wiring.SANDWICH, norm, each, own if each.kv_parts else sharing, embedding=embedding, scalar=True)
        for each in attentions
    )
    head = Head(config.flag("tie_word_embeddings", True), soft_cap=config.optional_number("final_logit_softcapping"))
    spec = ModelSpec(vocabulary, width, context, Embedding(scale=width**0.5), layers, norm, head)

    weights, unused = dict(_WEIGHTS), set()
    if isinstance(own, Mixture):
        weights |= {**_LAYOUT.entries(own), "N.router_norm": Adjusted("layers.N.router.scale", scale=width**-0.5)}
    for index, attention in enumerate(attentions):
        prefix = f"layers.{index}.self_attn"
        heights = {f"{prefix}.{part}_proj": rows for part, rows in attention.parts.items()}
        weights[f"{index}.{''.join(attention.parts)}"] = Stacked(heights)
        if attention.shares is not None:  # the published checkpoints have these all the same
            unused |= {f"{prefix}.{module}" for module in ("k_proj", "v_proj", "k_norm")}
    return Architecture(spec, weights, _BARE_PARAMETERS, unused=frozenset(unused))


def _mixture(config: Config, shared: GatedMlp) -> Mixture:
    count = config.count("num_experts", most=MAX_EXPERTS)
    router = Router("softmax", config.count("top_k_experts", most=count), epsilon=0.0, expert_scales=True)
    return Mixture(count, replace(shared, width=config.count("moe_intermediate_size")), router, shared)


def _attentions(config: Config, context: int) -> list[Attention]:
    sizes = windows(config, lambda layer: (layer + 1) % 6 != 0)
    sizes[-1] = None  # transformers makes the last layer a full one, whatever the config says
    kinds = {window: _attention(config, window, context) for window in dict.fromkeys(sizes)}
    first_sharing = len(sizes) - config.count("num_kv_shared_layers", 0, len(sizes), least=0)
    owners = {window: index for index, window in enumerate(sizes[:first_sharing])}  # the last of each kind
    if len(owners) < len(kinds):
        config.reject("num_kv_shared_layers", "few enough to leave a layer of each type with keys of its own")
    return [
        replace(kinds[window], shares=None if index < first_sharing else owners[window])
        for index, window in enumerate(sizes)
    ]


def _attention(config: Config, window: int | None, context: int) -> Attention:
    keys_are_values, kv_heads = window is None and config.flag("attention_k_eq_v"), None
    if keys_are_values and config.get("num_global_key_value_heads") is not None:
        kv_heads = config.count("num_global_key_value_heads", most=MAX_HEADS)
    size = config.count("head_dim" if window else "global_head_dim")
    heads, kv_heads, size = config.with_values({"head_dim": size}).heads(config.count("hidden_size"), kv_heads=kv_heads)

    ropes = config.with_values({"rope_parameters": config.get("rope_parameters", _ROPES)}).section("rope_parameters")
    if set(ropes.values) - set(_ROPES):
        config.reject("rope_parameters", "keyed by sliding_attention and full_attention")
    rope = ropes.section("sliding_attention" if window else "full_attention")
    rope.number("rope_theta")  # it has no default here
    if rope.get("rope_type") == "proportional":
        position = proportional_rotary(rope, size)
    else:
        position = scaled_rotary(rope, size, context)[0]
    norm, bias = rms_norm(config), config.flag("attention_bias")
    attention = Attention(heads, kv_heads, size, 1.0, position, bias, bias, window, head_norm=norm)
    return replace(attention, value_epsilon=norm.epsilon, keys_are_values=keys_are_values)


def _modernise(values: Values) -> None:
    """transformers saves the full layers' sizes layer by layer. Any other use of that key stays, and is refused."""
    rename(values, expert_intermediate_size="moe_intermediate_size")
    by_layer, kinds = values.get("per_layer_config"), values.get("layer_types")
    if not isinstance(by_layer, dict) or not isinstance(kinds, list):
        return
    listed = {str(index).lstrip("0"): sizes for index, sizes in by_layer.items() if sizes}
    full = [str(index).lstrip("0") for index, kind in enumerate(kinds) if kind == "full_attention"]
    sizes: Values = next(iter(listed.values()), {})
    allowed = {"head_dim", "num_key_value_heads"} if values.get("attention_k_eq_v") else {"head_dim"}
    if listed and not (isinstance(sizes, dict) and set(sizes) <= allowed and listed == dict.fromkeys(full, sizes)):
        return
    del values["per_layer_config"]
    values["global_head_dim"] = sizes.get("head_dim", values.get("head_dim", _DEFAULTS["head_dim"]))
    values["num_global_key_value_heads"] = sizes.get("num_key_value_heads")


def _from_gguf(settings: GgufSettings) -> Values:
    layout = settings.window_keys(settings.window(), period=6)
    slides = [kind == "sliding_attention" for kind in layout["layer_types"]]
    if len(slides) != settings.layers or slides[-1]:
        settings.reject("attention.sliding_window_pattern", "a flag for each layer, of which the last is false")
    near_size = settings.count("attention.key_length_swa", most=MAX_HEAD_SIZE)
    settings.insist("attention.value_length_swa", near_size)
    settings.insist("rope.dimension_count_swa", near_size)
    settings.insist("rope.dimension_count", settings.head_size)
    settings.insist("rope.scaling.type", "none")
    sharing = settings.count("attention.shared_kv_layers", 0, settings.layers - 1, least=0)
    # A layer that differs from the first of its kind is caught by its tensors' shapes.
    widths, kv_heads = settings.by_layer("feed_forward_length"), settings.by_layer("attention.head_count_kv")
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": settings.number("rope.freq_base", 1e6),
            "partial_rotary_factor": turning_share(settings),
        },
    }
    return {
        **settings.size_keys(),
        **layout,
        **(_expert_keys(settings) if settings.get("expert_count") else {}),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": near_size,
        "global_head_dim": settings.head_size,
        "num_key_value_heads": kv_heads[slides.index(any(slides))],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": not any(
            settings.has(f"blk.{slides.index(False)}.attn_{part}.weight") for part in ("v", "qkv")
        ),
        "num_kv_shared_layers": sharing,
        "hidden_size_per_layer_input": settings.count("embedding_length_per_layer_input", 0, least=0),
        "rms_norm_eps": settings.rms_epsilon(),
        "rope_parameters": ropes,
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


def _expert_keys(settings: GgufSettings) -> Values:
    values = settings.expert_keys("num_experts")
    rename(values, num_experts_per_tok="top_k_experts")
    return {**values, "enable_moe_block": True, "moe_intermediate_size": settings.count("expert_feed_forward_length")}


_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
_family = partial(Family, modernise=_modernise, activation_key="hidden_activation", towers=_TOWERS)

FAMILIES = (
    _family(
        "gemma4_text",
        "Gemma4ForCausalLM",
        gemma4,
        multimodal_types=("gemma4",),
        has_experts=True,
        gguf=(GgufForm("gemma4", _from_gguf, tensors=_GGUF_TENSORS),),
    ),
    _family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", gemma4_unified, multimodal_types=("gemma4_unified",)),
)
