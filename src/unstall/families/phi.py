"""Phi-1, Phi-1.5 and Phi-2: one norm feeds both branches, and the head has a bias."""

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.positions import rotary
from unstall.families.weight_map import Architecture, Entry, separate_qkv
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring


def phi(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    width = config.count("hidden_size")
    heads, kv_heads, head_size = config.heads(width)
    position, context = rotary(config, head_size, share=0.5)
    norm = Norm("layer", config.number("layer_norm_eps", 1e-5), bias=True)
    head_norm = norm if config.flag("qk_layernorm") else None
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, position, True, True, head_norm=head_norm)
    mlp = PlainMlp(config.count("intermediate_size"), config.activation("hidden_act", "gelu_new"), bias=True)
    layers = (LayerSpec(Wiring.PARALLEL, norm, attention, mlp),) * config.layer_count()
    head = Head(tied=config.flag("tie_word_embeddings"), bias=True)
    weights: dict[str, Entry] = {
        "embedding": "embed_tokens",
        "N.attention_norm": "layers.N.input_layernorm",
        "N.qkv": separate_qkv("layers.N.self_attn", attention),
        "N.query_norm": "layers.N.self_attn.q_layernorm",
        "N.key_norm": "layers.N.self_attn.k_layernorm",
        "N.out": "layers.N.self_attn.dense",
        "N.mlp_norm": "layers.N.input_layernorm",
        "N.up": "layers.N.mlp.fc1",
        "N.down": "layers.N.mlp.fc2",
        "final_norm": "final_layernorm",
        "head": "lm_head",
    }
    return Architecture(ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head), weights)


def _from_gguf(settings: GgufSettings) -> Values:
    values = {
        **settings.rope_keys(),
        "num_key_value_heads": settings.kv_heads,
        "layer_norm_eps": settings.layer_norm_epsilon(),
        "qk_layernorm": settings.has("blk.0.attn_q_norm.weight"),
    }
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return values


FAMILIES = (
    Family(
        "phi",
        "PhiForCausalLM",
        phi,
        tokenizer_class="GPT2Tokenizer",
        gguf=(GgufForm("phi2", _from_gguf, tensors={"mlp_norm": ("attn_norm",)}),),
    ),
)
