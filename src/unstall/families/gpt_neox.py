"""GPT-NeoX, which is also Pythia, Dolly 2 and RedPajama-INCITE."""

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings
from unstall.families.positions import rotary
from unstall.families.weight_map import Architecture, Entry, grouped_qkv
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring


def gpt_neox(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    width, bias = config.count("hidden_size"), config.flag("attention_bias", True)
    heads, kv_heads, head_size = config.heads(width)
    position, context = rotary(config, head_size, share=0.25)
    norm = Norm("layer", config.number("layer_norm_eps", 1e-5), bias=True)
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, position, bias, bias)
    mlp = PlainMlp(config.count("intermediate_size"), config.activation("hidden_act", "gelu"), bias=True)
    wiring = Wiring.PARALLEL if config.flag("use_parallel_residual", True) else Wiring.PRE_NORM
    layers = (LayerSpec(wiring, norm, attention, mlp),) * config.layer_count()
    head = Head(tied=config.flag("tie_word_embeddings"))
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head)
    weights: dict[str, Entry] = {
        "embedding": "embed_in",
        "N.attention_norm": "layers.N.input_layernorm",
        "N.qkv": grouped_qkv("layers.N.attention.query_key_value", attention),
        "N.out": "layers.N.attention.dense",
        "N.mlp_norm": "layers.N.post_attention_layernorm",
        "N.up": "layers.N.mlp.dense_h_to_4h",
        "N.down": "layers.N.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "lm_head",
    }
    return Architecture(spec, weights, renamed={"embed_out": "lm_head"})


def _modernise(values: Values) -> None:
    rename(values, rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor")
    if isinstance(rope := values.get("rope_scaling") or values.get("rope_parameters") or {}, dict):
        inner = {key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in values}
        values.pop("rope_scaling", None)
        values["rope_parameters"] = {**inner, **rope}


def _from_gguf(settings: GgufSettings) -> Values:
    values = {
        **settings.rope_keys(),
        "layer_norm_eps": settings.layer_norm_epsilon(),
        "use_parallel_residual": settings.flag("use_parallel_residual", True),
        "attention_bias": settings.has("blk.0.attn_qkv.bias"),
    }
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return values


FAMILIES = (
    Family(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        gpt_neox,
        modernise=_modernise,
        tokenizer_class="GPTNeoXTokenizer",
        gguf=(GgufForm("gptneox", _from_gguf),),
    ),
)
