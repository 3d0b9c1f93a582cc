"""MPT and Replit. The settings are those of MosaicML's own code; transformers acts on only a few of them."""

from unstall.families.config import MAX_CONTEXT, MAX_HEADS, Config
from unstall.families.layout import Adjusted, Architecture, Entry
from unstall.families.positions import alibi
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
