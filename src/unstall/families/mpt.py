"""MPT and Replit. The settings are those of MosaicML's own code; transformers acts on only a few of them."""

from unstall.families.config import MAX_CONTEXT, MAX_HEADS, Config, Values
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings
from unstall.families.positions import alibi
from unstall.families.weight_map import Adjusted, Architecture, Entry
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring

_NORMS = {"layernorm": "layer", "low_precision_layernorm": "layer", "rmsnorm": "rms", "low_precision_rmsnorm": "rms"}
_EARLY_NAMES = {
    "ln_1": "norm_1",
    "ln_2": "norm_2",
    "ln_f": "norm_f",
    "mlp": "ffn",
    "mlp_up": "up_proj",
    "mlp_down": "down_proj",
}
_EARLY_ATTENTION_KEYS = {
    "alibi": "alibi",
    "alibi_bias_max": "alibi_bias_max",
    "attn_clip_qkv": "clip_qkv",
    "attn_impl": "attn_impl",
    "attn_pdrop": "attn_pdrop",
    "attn_qk_ln": "qk_ln",
    "attn_uses_sequence_id": "attn_uses_sequence_id",
    "prefix_lm": "prefix_lm",
    "softmax_scale": "softmax_scale",
}


def mpt(config: Config) -> Architecture:
    options, ffn = config.section("attn_config"), config.section("ffn_config")
    config.refuse_if_set("block_overrides", "final_logit_softcapping")
    options.refuse_if_set("qk_ln", "qk_gn", "prefix_lm", "rope", "attn_logit_softcapping")
    ffn.refuse_if_set("ffn_act_fn")
    ffn.choice("ffn_type", "mptmlp", {"mptmlp": None})
    if options.get("sliding_window_size", -1) != -1:
        options.refuse("sliding_window_size")

    width, bias = config.count("d_model"), not config.flag("no_bias", True)
    groups = options.count("kv_n_heads", 1, MAX_HEADS)
    kinds = {"multihead_attention": None, "multiquery_attention": 1, "grouped_query_attention": groups}
    heads, kv_heads, head_size = config.heads(
        width, "n_heads", options.choice("attn_type", "multihead_attention", kinds)
    )
    position = alibi(heads, options.number("alibi_bias_max", 8)) if options.flag("alibi", True) else None
    scale, clip = options.number("softmax_scale", head_size**-0.5), options.optional_number("clip_qkv")
    attention = Attention(heads, kv_heads, head_size, scale, position, bias, bias, clip=clip)
    kind = config.choice("norm_type", "layernorm", _NORMS)
    epsilon = config.number("norm_eps", config.number("layer_norm_epsilon", 1e-5))
    norm = Norm(kind, epsilon, bias and kind == "layer")
    mlp = PlainMlp(ffn.count("ffn_hidden_size", int(config.number("expansion_ratio", 4) * width)), "gelu", bias)
    spec = ModelSpec(
        config.count("vocab_size"),
        width,
        config.count("max_seq_len", 2048, MAX_CONTEXT),
        Embedding(learned_positions=position is None and config.flag("learned_pos_emb", True)),
        (LayerSpec(Wiring.PRE_NORM, norm, attention, mlp),) * config.layer_count("n_layers"),
        norm,
        Head(tied=config.flag("tie_word_embeddings", True)),
    )
    logit_scale = width**-0.5 if config.get("logit_scale") == "inv_sqrt_d_model" else config.number("logit_scale", 1)
    weights: dict[str, Entry] = {
        "embedding": "wte",
        "positions": "wpe",
        "N.attention_norm": "blocks.N.norm_1",
        "N.qkv": "blocks.N.attn.Wqkv",
        "N.out": "blocks.N.attn.out_proj",
        "N.mlp_norm": "blocks.N.norm_2",
        "N.up": "blocks.N.ffn.up_proj",
        "N.down": "blocks.N.ffn.down_proj",
        "final_norm": Adjusted("norm_f", scale=logit_scale),  # the head is linear, so this scales the logits
        "head": "lm_head",
    }
    return Architecture(spec, weights, _EARLY_NAMES)


def _modernise(values: Values) -> None:
    if values["model_type"] != "mpt":
        moved = {new: values.pop(old) for old, new in _EARLY_ATTENTION_KEYS.items() if old in values}
        values.setdefault("attn_config", {"alibi": False, **moved})
        values.setdefault("no_bias", False)
        values.pop("low_precision_layernorm", None)
    rename(values, mlp_ratio="expansion_ratio", hidden_size="d_model")
    rename(values, num_attention_heads="n_heads", num_hidden_layers="n_layers")


def _from_gguf(settings: GgufSettings) -> Values:
    bias_max = settings.optional_number("attention.max_alibi_bias")
    options: Values = {"alibi": bool(bias_max), "alibi_bias_max": bias_max or 8}
    if settings.kv_heads != settings.query_heads:
        options |= {"attn_type": "grouped_query_attention", "kv_n_heads": settings.kv_heads}
    return {
        "d_model": settings.width,
        "n_heads": settings.query_heads,
        "n_layers": settings.layers,
        "max_seq_len": settings.context,
        "layer_norm_epsilon": settings.layer_norm_epsilon(),
        "attn_config": {**options, "clip_qkv": settings.optional_number("attention.clamp_kqv")},
        "ffn_config": {"ffn_hidden_size": settings.mlp_width},
        "learned_pos_emb": settings.has("position_embd.weight"),
        "no_bias": not settings.has("blk.0.attn_norm.bias"),
    }


FAMILIES = (
    Family(
        "mpt",
        "MptForCausalLM",
        mpt,
        modernise=_modernise,
        old_types=("replit_lm", "mosaic_gpt"),
        old_class_names=("ReplitLM", "MosaicGPT"),
        activation_key=None,
        tokenizer_class="GPTNeoXTokenizer",
        gguf=(GgufForm("mpt", _from_gguf),),
    ),
)
