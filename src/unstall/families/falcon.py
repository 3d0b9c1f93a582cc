"""Falcon: the 7B's decoder with one norm a layer, the 40B's with two, and the sequential ALiBi one."""

from unstall.families.config import MAX_CONTEXT, MAX_HEADS, Config, Values
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings, rope_parameters
from unstall.families.positions import alibi, rotary
from unstall.families.weight_map import Architecture, Entry, grouped_qkv
from unstall.ir.spec import Alibi, Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Rotary, Wiring


def falcon(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    width, bias = config.count("hidden_size"), config.flag("bias")
    new_decoder, parallel = config.flag("new_decoder_architecture"), config.flag("parallel_attn", True)
    if new_decoder and not parallel:
        config.refuse("parallel_attn")
    # Each decoder ignores the other's key, which real configs fill with a misleading default.
    groups = config.count("num_attention_heads", most=MAX_HEADS)
    if new_decoder:
        groups = config.count("num_kv_heads", groups, MAX_HEADS)
    elif config.flag("multi_query", True):
        groups = 1
    heads, kv_heads, head_size = config.heads(width, kv_heads=groups)
    position: Rotary | Alibi
    if config.flag("alibi"):
        position = alibi(heads, scale=head_size**-0.5)  # Falcon adds the bias before it scales the scores
        context = config.count("max_position_embeddings", most=MAX_CONTEXT)
    else:
        position, context = rotary(config, head_size)
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, position, bias, bias)
    norm = Norm("layer", config.number("layer_norm_epsilon", 1e-5), bias=True)
    mlp = PlainMlp(config.count("ffn_hidden_size", 4 * width), config.activation("activation", "gelu"), bias)
    layers = (LayerSpec(Wiring.PARALLEL if parallel else Wiring.PRE_NORM, norm, attention, mlp),) * config.layer_count()
    head = Head(tied=config.flag("tie_word_embeddings", True))

    if new_decoder and config.count("num_ln_in_parallel_attn", 2, most=2) == 2:
        attention_norm, mlp_norm = "ln_attn", "ln_mlp"
    else:
        attention_norm, mlp_norm = "input_layernorm", "input_layernorm" if parallel else "post_attention_layernorm"
    weights: dict[str, Entry] = {
        "embedding": "word_embeddings",
        "N.attention_norm": f"h.N.{attention_norm}",
        "N.qkv": grouped_qkv("h.N.self_attention.query_key_value", attention),
        "N.out": "h.N.self_attention.dense",
        "N.mlp_norm": f"h.N.{mlp_norm}",
        "N.up": "h.N.mlp.dense_h_to_4h",
        "N.down": "h.N.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return Architecture(ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head), weights)


def _modernise(values: Values) -> None:
    if values["model_type"] == "refinedweb":
        values.setdefault("new_decoder_architecture", True)
    elif values["model_type"] == "refinedwebmodel":
        values.setdefault("multi_query", False)  # the defaults of the launch-day code
        values.setdefault("parallel_attn", False)
    rename(values, n_layer="num_hidden_layers", n_embed="hidden_size")
    rename(values, n_head="num_attention_heads", n_head_kv="num_kv_heads")


def _from_gguf(settings: GgufSettings) -> Values:
    two_norms = settings.has("blk.0.attn_norm_2.weight")
    return {
        **settings.size_keys(),
        "rope_parameters": rope_parameters(settings),
        "ffn_hidden_size": settings.mlp_width,
        "layer_norm_epsilon": settings.layer_norm_epsilon(),
        "new_decoder_architecture": two_norms or settings.kv_heads > 1,
        "num_kv_heads": settings.kv_heads,
        "num_ln_in_parallel_attn": 2 if two_norms else 1,
    }


_GGUF_NORMS = {"attention_norm": ("attn_norm_2", "attn_norm"), "mlp_norm": ("attn_norm",)}

FAMILIES = (
    Family(
        "falcon",
        "FalconForCausalLM",
        falcon,
        modernise=_modernise,
        old_types=("refinedweb", "refinedwebmodel"),
        old_class_names=("RWForCausalLM",),
        activation_key="activation",
        gguf=(GgufForm("falcon", _from_gguf, tensors=_GGUF_NORMS),),
    ),
)
