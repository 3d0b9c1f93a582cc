"""StarCoder2: Llama's attention, with layer norms, biases and a plain MLP."""

from dataclasses import replace

from unstall.families.config import Config, Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.llama import WEIGHTS
from unstall.families.positions import rotary, windows
from unstall.families.weight_map import Architecture, separate_qkv
from unstall.ir.spec import Attention, Embedding, Head, LayerSpec, ModelSpec, Norm, PlainMlp, Wiring


def starcoder2(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=4096, num_key_value_heads=2)
    width, bias = config.count("hidden_size"), config.flag("use_bias", True)
    heads, kv_heads, head_size = config.heads(width)
    position, context = rotary(config, head_size)
    norm = Norm("layer", config.number("norm_epsilon", 1e-5), bias=True)
    attention = Attention(heads, kv_heads, head_size, head_size**-0.5, position, bias, bias)
    mlp = PlainMlp(config.count("intermediate_size"), config.activation("hidden_act", "gelu_pytorch_tanh"), bias)
    layers = tuple(
        LayerSpec(Wiring.PRE_NORM, norm, replace(attention, window=window), mlp)
        for window in windows(config, lambda layer: True)
    )
    head = Head(tied=config.flag("tie_word_embeddings", True))
    spec = ModelSpec(config.count("vocab_size"), width, context, Embedding(), layers, norm, head)
    qkv = separate_qkv("layers.N.self_attn", attention)
    return Architecture(spec, {**WEIGHTS, "N.qkv": qkv, "N.up": "layers.N.mlp.c_fc", "N.down": "layers.N.mlp.c_proj"})


def _from_gguf(settings: GgufSettings) -> Values:
    settings.get("attention.layer_norm_rms_epsilon")  # the converter writes the one epsilon under both names
    return {
        **settings.rope_keys(),
        "num_key_value_heads": settings.kv_heads,
        "norm_epsilon": settings.layer_norm_epsilon(),
        "sliding_window": settings.window(),
    }


FAMILIES = (
    Family(
        "starcoder2",
        "Starcoder2ForCausalLM",
        starcoder2,
        tokenizer_class="GPT2Tokenizer",
        gguf=(GgufForm("starcoder2", _from_gguf),),
    ),
)
