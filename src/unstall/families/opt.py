"""OPT, including the 350m with its narrow embedding and its norms after each branch."""

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.weight_map import Architecture, Entry, Ones, Rows, separate_qkv
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring

_POSITION_OFFSET = 2  # the table's first rows once stood for padding


def opt(config: Config) -> Architecture:
    width, context = config.count("hidden_size"), config.count("max_position_embeddings", 2048)
    heads, kv_heads, head_size = config.heads(width)
    bias, affine = config.flag("enable_bias", True), config.flag("layer_norm_elementwise_affine", True)
    norm_first = config.flag("do_layer_norm_before", True)
    norm = Norm("layer", 1e-5, bias=affine)
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, None, bias, bias)
    mlp = PlainMlp(config.count("ffn_dim"), config.activation("activation_function", "relu"), bias)
    embedding_width = config.count("word_embed_proj_dim", width)
    spec = ModelSpec(
        config.count("vocab_size"),
        width,
        context,
        Embedding(learned_positions=True, width=None if embedding_width == width else embedding_width),
        (LayerSpec(Wiring.PRE_NORM if norm_first else Wiring.POST_NORM, norm, attention, mlp),) * config.layer_count(),
        norm if norm_first and not config.flag("_remove_final_layer_norm") else None,
        Head(tied=config.flag("tie_word_embeddings", True)),
    )
    rows = _POSITION_OFFSET + context
    weights: dict[str, Entry] = {
        "embedding": "embed_tokens",
        "project_in": "project_in",
        "positions": Rows("embed_positions", rows, [range(_POSITION_OFFSET, rows)]),
        "N.attention_norm": "layers.N.self_attn_layer_norm" if affine else Ones(),
        "N.qkv": separate_qkv("layers.N.self_attn", attention),
        "N.out": "layers.N.self_attn.out_proj",
        "N.mlp_norm": "layers.N.final_layer_norm" if affine else Ones(),
        "N.up": "layers.N.fc1",
        "N.down": "layers.N.fc2",
        "final_norm": "final_layer_norm" if affine else Ones(),
        "project_out": "project_out",
        "head": "lm_head",
    }
    return Architecture(spec, weights)


def _from_gguf(settings: GgufSettings) -> Values:
    """PowerInfer's. Its context counts the rows of the position table that no token uses."""
    settings.insist("attention.layer_norm_epsilon", 1e-5)
    context = settings.context - _POSITION_OFFSET
    return {**settings.size_keys(), "ffn_dim": settings.mlp_width, "max_position_embeddings": context}


FAMILIES = (
    Family(
        "opt",
        "OPTForCausalLM",
        opt,
        activation_key="activation_function",
        tokenizer_class="GPT2Tokenizer",
        gguf=(GgufForm("opt", _from_gguf, position_offset=_POSITION_OFFSET),),
    ),
)
