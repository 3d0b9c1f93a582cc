"""GPT-2, and GPTBigCode (StarCoder), which has its names but not its transposed matrices."""

from collections.abc import Sequence

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm, rename
from unstall.families.gguf_settings import GgufSettings
from unstall.families.weight_map import Architecture, Conv1D, grouped_qkv
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring

_WEIGHTS = {
    "embedding": "wte",
    "positions": "wpe",
    "N.attention_norm": "h.N.ln_1",
    "N.mlp_norm": "h.N.ln_2",
    "final_norm": "ln_f",
    "head": "lm_head",
}
_MATRICES = {"N.qkv": "h.N.attn.c_attn", "N.out": "h.N.attn.c_proj", "N.up": "h.N.mlp.c_fc", "N.down": "h.N.mlp.c_proj"}


def gpt2(config: Config) -> Architecture:
    by_layer = config.flag("scale_attn_by_inverse_layer_idx")
    spec = _spec(config, None, [layer + 1 if by_layer else 1 for layer in range(config.layer_count("n_layer"))])
    return Architecture(spec, {**_WEIGHTS, **{name: Conv1D(module) for name, module in _MATRICES.items()}})


def gpt_bigcode(config: Config) -> Architecture:
    spec = _spec(config, 1 if config.flag("multi_query", True) else None, [1] * config.layer_count("n_layer"))
    attention = spec.layers[0].mixer
    assert isinstance(attention, Attention)
    qkv = grouped_qkv(_MATRICES["N.qkv"], attention)
    return Architecture(spec, {**_WEIGHTS, **_MATRICES, "N.qkv": qkv})


def _spec(config: Config, kv_heads: int | None, score_divisors: Sequence[int]) -> ModelSpec:
    config.refuse_if_set("add_cross_attention")
    width = config.count("n_embd")
    heads, kv_heads, head_size = config.heads(width, "n_head", kv_heads)
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    norm = Norm("layer", config.number("layer_norm_epsilon", 1e-5), bias=True)
    mlp = PlainMlp(config.count("n_inner", 4 * width), config.activation("activation_function", "gelu_new"), bias=True)
    layers = tuple(
        LayerSpec(Wiring.PRE_NORM, norm, Attention(heads, kv_heads, head_size, scale / divisor, None, True, True), mlp)
        for divisor in score_divisors
    )
    head = Head(tied=config.flag("tie_word_embeddings", True))
    context = config.count("n_positions", 1024)
    return ModelSpec(config.count("vocab_size"), width, context, Embedding(learned_positions=True), layers, norm, head)


def _modernise(values: Values) -> None:
    rename(values, hidden_size="n_embd", num_hidden_layers="n_layer")
    rename(values, num_attention_heads="n_head", max_position_embeddings="n_positions")


def _gpt2_from_gguf(settings: GgufSettings) -> Values:
    return {
        "n_embd": settings.width,
        "n_layer": settings.layers,
        "n_head": settings.query_heads,
        "n_inner": settings.mlp_width,
        "n_positions": settings.context,
        "layer_norm_epsilon": settings.layer_norm_epsilon(),
    }


def _starcoder_from_gguf(settings: GgufSettings) -> Values:
    settings.insist("attention.head_count_kv", 1)  # the converter does not regroup a multi-head model's rows
    return {**_gpt2_from_gguf(settings), "multi_query": True}


FAMILIES = (
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        gpt2,
        modernise=_modernise,
        activation_key="activation_function",
        tokenizer_class="GPT2Tokenizer",
        gguf=(GgufForm("gpt2", _gpt2_from_gguf),),
    ),
    Family(
        "gpt_bigcode",
        "GPTBigCodeForCausalLM",
        gpt_bigcode,
        modernise=_modernise,
        activation_key="activation_function",
        overrules_tokenizer=True,
        gguf=(GgufForm("starcoder", _starcoder_from_gguf),),
    ),
)
