"""From a GGUF file's settings to the transformers config that its converter read, as far as the file records it."""

import re
from collections.abc import Callable

from unstall.core.errors import ArgumentError, CheckpointError, UnsupportedError, warn
from unstall.families.config import MAX_CONTEXT
from unstall.files.recognise import USE_ORIGINAL
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.settings import ORIGINAL, GgufSettings, Values, rope_parameters
from unstall.ir.spec import ModelSpec

_RMS, _LAYER = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_RELU = re.compile(r"(?<![a-z])(?i:relu(?!ct)|prosparse)|ReLU")
_ACTIVATION_KEYS = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "opt"), "activation_function"),
    **dict.fromkeys(("gemma2", "gemma3_text"), "hidden_activation"),
    "falcon": "activation",
}


def architecture_name(model: Gguf) -> str:
    name, sort = model.settings.get("general.architecture"), model.settings.get("general.type", "model")
    if sort == "adapter":
        raise UnsupportedError(f"{model.name} is a GGUF adapter, not a model. Use its PEFT original as adapter=.")
    if sort != "model" or name in ("clip", "generic.gpu_index"):
        raise CheckpointError(f"{model.name} is not a model but a companion of one. Name the model's own GGUF file.")
    if not isinstance(name, str):
        raise CheckpointError(f"{model.name} does not set general.architecture. Convert or download it again.")
    if name not in _ARCHITECTURES:
        raise UnsupportedError(
            f"{model.name} is a GGUF model of the architecture {name!r:.80}, which unstall does not support. "
            f"It runs these: {', '.join(_ARCHITECTURES)}."
        )
    return name


def is_sparse(model: Gguf) -> bool:
    """PowerInfer goes by the magic. The tensors also tell a file whose magic was changed to please another tool."""
    return model.magic == b"PWRI" or "blk.0.ffn_down_t.weight" in model.tensors


def config_of(model: Gguf) -> Values:
    name = architecture_name(model)
    settings = GgufSettings(model, name)
    if settings.get("expert_count", 0) not in (0, 1):
        raise UnsupportedError(f"{model.name} is a mixture-of-experts model, which unstall does not support.")
    settings.insist("pooling_type", 0)
    settings.insist("attention.causal", True)
    settings.insist("attention.value_length", settings.head_size)
    settings.insist("attention.rope_pattern", [True] * settings.layers)
    if name == "bamboo" and not is_sparse(model):
        raise UnsupportedError(f"{model.name} is Bamboo without its predictors. Use its .powerinfer.gguf file.")
    table = model.tensors.get("token_embd.weight")
    if table is None:
        raise CheckpointError(f"{model.name} has no weights, or lacks token_embd.weight. Name a model's GGUF file.")
    values = {
        **_ARCHITECTURES[name](settings),
        "vocab_size": table.shape[0],
        "tie_word_embeddings": not settings.has("output.weight"),
    }
    if named := settings.get("hidden_activation"):
        values = with_activation(model, values, named)
    if settings.unread:
        keys = ", ".join(f"{name}.{key:.80}" for key in sorted(settings.unread)[:5])
        warn(f"{model.name} sets {keys}, which unstall does not act on. If its text is poor: {USE_ORIGINAL}")
    return with_activation(model, values, "relu") if is_sparse(model) else values


def with_activation(model: Gguf, values: Values, activation: str) -> Values:
    if values["model_type"] == "mpt" or (is_sparse(model) and activation != "relu"):
        raise ArgumentError(f"The activation of {model.name} cannot be changed. Leave out activation.")
    key = _ACTIVATION_KEYS.get(values["model_type"], "hidden_act")
    return {**values, key: "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation}


def warn_if_relu(model: Gguf, spec: ModelSpec) -> None:
    """llama.cpp's converter drops the activation, so a ReLU model's file looks like that of its SiLU original."""
    about = [value for key, value in model.settings.items() if key.startswith("general.") and "descr" not in key]
    assumed = spec.layers[0].mlp.activation
    if assumed != "relu" and _RELU.search(f"{model.name} {model.files.folder.name} {model.file_name} {about}"):
        warn(
            f"{model.name} is named like a ReLU model, but a GGUF file does not say its activation, so it runs with "
            f"{assumed}. Load it with activation='relu' (--activation), or activation={assumed!r} if that is right."
        )


def _sizes(s: GgufSettings, kind: str, class_name: str) -> Values:
    return {
        "model_type": kind,
        "architectures": [f"{class_name}ForCausalLM"],
        "hidden_size": s.width,
        "num_hidden_layers": s.layers,
        "num_attention_heads": s.query_heads,
        "max_position_embeddings": s.context,
    }


def _rotating(s: GgufSettings, kind: str, class_name: str) -> Values:
    return {**_sizes(s, kind, class_name), "intermediate_size": s.mlp_width, "rope_parameters": rope_parameters(s)}


def _grouped(s: GgufSettings, kind: str, class_name: str) -> Values:
    heads = {"num_key_value_heads": s.kv_heads, "head_dim": s.head_size}
    return {**_rotating(s, kind, class_name), **heads, "rms_norm_eps": s.number(_RMS)}


def _window(s: GgufSettings, default: int = 0) -> int | None:
    return s.count("attention.sliding_window", default, MAX_CONTEXT, least=0) or None


def _llama(s: GgufSettings) -> Values:
    if window := _window(s):
        return {**_grouped(s, "mistral", "Mistral"), "sliding_window": window}
    biases = {"attention_bias": s.has("blk.0.attn_q.bias"), "mlp_bias": s.has("blk.0.ffn_up.bias")}
    return {**_grouped(s, "llama", "Llama"), **biases}


def _phi2(s: GgufSettings) -> Values:
    values = {**_rotating(s, "phi", "Phi"), "num_key_value_heads": s.kv_heads, "layer_norm_eps": s.number(_LAYER)}
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return {**values, "qk_layernorm": s.has("blk.0.attn_q_norm.weight")}


def _phi3(s: GgufSettings) -> Values:
    values = _grouped(s, "phi3", "Phi3")
    return {**values, ORIGINAL: values["rope_parameters"].get(ORIGINAL, s.context), "sliding_window": _window(s)}


def _gemma(s: GgufSettings, values: Values, window: int | None, period: int, layers_of_27b: int) -> Values:
    slides = s.get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = s.count("attention.sliding_window_pattern", period)
        slides = [(layer + 1) % period for layer in range(s.layers)]
    return {
        **values,
        "sliding_window": window or s.context,
        "layer_types": ["sliding_attention" if window and sliding else "full_attention" for sliding in slides],
        # No file records this. Only the 27B models depart from the head size, and llama.cpp too goes by their depth.
        "query_pre_attn_scalar": s.width // s.query_heads if s.layers == layers_of_27b else s.head_size,
    }


def _gemma2(s: GgufSettings) -> Values:
    values = _gemma(s, _grouped(s, "gemma2", "Gemma2"), _window(s, 4096), 2, 46)
    s.insist("rope.freq_base_swa", values["rope_parameters"]["rope_theta"])
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return {**values, **{key: s.get(key, default) for key, default in caps.items()}}


def _gemma3(s: GgufSettings) -> Values:
    values = _gemma(s, _grouped(s, "gemma3_text", "Gemma3"), _window(s), 6, 62)
    near = {"rope_type": "default", "rope_theta": s.number("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": values["rope_parameters"], "sliding_attention": near}
    return {**values, "rope_parameters": ropes, "final_logit_softcapping": s.optional_number("final_logit_softcapping")}


def _gpt_neox(s: GgufSettings) -> Values:
    values = {**_rotating(s, "gpt_neox", "GPTNeoX"), "layer_norm_eps": s.number(_LAYER)}
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    parallel = s.flag("use_parallel_residual", True)
    return {**values, "use_parallel_residual": parallel, "attention_bias": s.has("blk.0.attn_qkv.bias")}


def _starcoder2(s: GgufSettings) -> Values:
    values = {**_rotating(s, "starcoder2", "Starcoder2"), "num_key_value_heads": s.kv_heads}
    s.get(_RMS)  # the converter writes the one epsilon under both names
    return {**values, "norm_epsilon": s.number(_LAYER), "sliding_window": _window(s)}


def _gpt2(s: GgufSettings) -> Values:
    sizes = {"n_embd": s.width, "n_layer": s.layers, "n_head": s.query_heads, "n_inner": s.mlp_width}
    kind = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    return {**kind, **sizes, "n_positions": s.context, "layer_norm_epsilon": s.number(_LAYER)}


def _starcoder(s: GgufSettings) -> Values:
    s.insist("attention.head_count_kv", 1)  # the converter does not regroup a multi-head model's rows
    return {**_gpt2(s), "model_type": "gpt_bigcode", "architectures": ["GPTBigCodeForCausalLM"], "multi_query": True}


def _mpt(s: GgufSettings) -> Values:
    bias_max = s.optional_number("attention.max_alibi_bias")
    options: Values = {"alibi": bool(bias_max), "alibi_bias_max": bias_max or 8}
    if s.kv_heads != s.query_heads:
        options |= {"attn_type": "grouped_query_attention", "kv_n_heads": s.kv_heads}
    return {
        "model_type": "mpt",
        "architectures": ["MptForCausalLM"],
        "d_model": s.width,
        "n_heads": s.query_heads,
        "n_layers": s.layers,
        "max_seq_len": s.context,
        "layer_norm_epsilon": s.number(_LAYER),
        "attn_config": {**options, "clip_qkv": s.optional_number("attention.clamp_kqv")},
        "ffn_config": {"ffn_hidden_size": s.mlp_width},
        "learned_pos_emb": s.has("position_embd.weight"),
        "no_bias": not s.has("blk.0.attn_norm.bias"),
    }


def _falcon(s: GgufSettings) -> Values:
    two_norms = s.has("blk.0.attn_norm_2.weight")
    return {
        **_sizes(s, "falcon", "Falcon"),
        "rope_parameters": rope_parameters(s),
        "ffn_hidden_size": s.mlp_width,
        "layer_norm_epsilon": s.number(_LAYER),
        "new_decoder_architecture": two_norms or s.kv_heads > 1,
        "num_kv_heads": s.kv_heads,
        "num_ln_in_parallel_attn": 1 + two_norms,
    }


def _opt(s: GgufSettings) -> Values:
    """PowerInfer's. Its context counts the two rows of the position table that no token uses."""
    s.insist(_LAYER, 1e-5)
    return {**_sizes(s, "opt", "OPT"), "ffn_dim": s.mlp_width, "max_position_embeddings": s.context - 2}


_ARCHITECTURES: dict[str, Callable[[GgufSettings], Values]] = {
    "bamboo": _llama,
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "llama": _llama,
    "mpt": _mpt,
    "opt": _opt,
    "phi2": _phi2,
    "phi3": _phi3,
    "qwen2": lambda s: _grouped(s, "qwen2", "Qwen2"),
    "qwen3": lambda s: _grouped(s, "qwen3", "Qwen3"),
    "starcoder": _starcoder,
    "starcoder2": _starcoder2,
}
