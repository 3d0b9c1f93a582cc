"""Old and multimodal configs, rewritten in today's keys. What decides is the content, never the repository's name."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

Values = dict[str, Any]

_REMOTE_CODE = ("auto_map", "custom_pipelines")
_EARLY_MPT_ATTENTION = {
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


def modernise(config: Mapping[str, Any]) -> Values:
    """A copy that transformers can build its own config class from. Doing it twice changes nothing."""
    values = {key: copy.deepcopy(value) for key, value in config.items() if key not in _REMOTE_CODE}
    _rename(values, torch_dtype="dtype")
    if values.get("dtype") is not None:
        values["dtype"] = str(values["dtype"]).removeprefix("torch.")
    kind = values.get("model_type")
    if kind is None and "llamaforcausallm" in str(values.get("architectures")).lower():
        kind = "llama"
    if isinstance(kind, str):
        values["model_type"] = kind = kind.strip().lower()
        if kind in _REWRITES:
            _REWRITES[kind](values)
    return values


def _rename(values: Values, **new_names: str) -> None:
    """Today's key wins when both are set, and a null counts as unset."""
    for old, new in new_names.items():
        value = values.pop(old, None)
        if value is not None and values.get(new) is None:
            values[new] = value


def _respell(values: Values, old: tuple[str, ...], new: str) -> None:
    if isinstance(names := values.get("architectures"), list):
        values["architectures"] = [new if str(name).lower() in old else name for name in names]


def _llama(values: Values) -> None:
    _rename(values, max_sequence_length="max_position_embeddings")
    _respell(values, ("llamaforcausallm",), "LlamaForCausalLM")


def _gpt2(values: Values) -> None:
    _rename(
        values,
        hidden_size="n_embd",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        max_position_embeddings="n_positions",
    )


def _falcon(values: Values) -> None:
    if values["model_type"] == "refinedweb":
        values.setdefault("new_decoder_architecture", True)
    elif values["model_type"] == "refinedwebmodel":
        values.setdefault("multi_query", False)  # the defaults of the launch-day code
        values.setdefault("parallel_attn", False)
    values["model_type"] = "falcon"
    _rename(
        values,
        n_layer="num_hidden_layers",
        n_head="num_attention_heads",
        n_head_kv="num_kv_heads",
        n_embed="hidden_size",
    )
    _respell(values, ("rwforcausallm",), "FalconForCausalLM")


def _mpt(values: Values) -> None:
    if values["model_type"] != "mpt":
        moved = {new: values.pop(old) for old, new in _EARLY_MPT_ATTENTION.items() if old in values}
        values.setdefault("attn_config", {"alibi": False, **moved})
        values.setdefault("no_bias", False)
        values.pop("low_precision_layernorm", None)
    values["model_type"] = "mpt"
    _rename(values, mlp_ratio="expansion_ratio", hidden_size="d_model", num_attention_heads="n_heads")
    _rename(values, num_hidden_layers="n_layers")
    _respell(values, ("mptforcausallm", "replitlm", "mosaicgpt"), "MptForCausalLM")


def _gpt_neox(values: Values) -> None:
    _rename(values, rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor")
    if isinstance(rope := values.get("rope_scaling") or values.get("rope_parameters") or {}, dict):
        inner = {key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in values}
        values.pop("rope_scaling", None)
        values["rope_parameters"] = {**inner, **rope}


def _phi3(values: Values) -> None:
    for rope in (values.get("rope_scaling"), values.get("rope_parameters")):
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            rope["rope_type"] = "longrope"  # its two earlier names


def _gemma3(values: Values) -> None:
    """Only the text model runs, so the config becomes that model's."""
    text = values.get("text_config")
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "tie_word_embeddings", "quantization_config")
    outer = {key: values[key] for key in (*kept, "quantization") if values.get(key) is not None}
    values.clear()
    values.update(modernise({**text, "model_type": "gemma3_text"}) if isinstance(text, dict) else {})
    values.update(outer, model_type="gemma3_text", architectures=["Gemma3ForCausalLM"])


_REWRITES: dict[str, Callable[[Values], None]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt2,
    "falcon": _falcon,
    "refinedweb": _falcon,
    "refinedwebmodel": _falcon,
    "mpt": _mpt,
    "replit_lm": _mpt,
    "mosaic_gpt": _mpt,
    "gpt_neox": _gpt_neox,
    "phi3": _phi3,
    "gemma3": _gemma3,
}
