"""Hybrid models as the contents of GGUF files, laid out as llama.cpp's converter does."""

import re

import numpy as np

from tests.support.expert_files import add_expert_settings, feed_forward_length, gguf_mixture_tensors
from tests.support.gguf_files import Contents, llama_vocabulary, pair_rows

_ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
}
_RENAMINGS = {
    r"^model\.(language_model\.)?": "",
    r"^layers": "blk",
    r"embed_tokens": "token_embd",
    r"^(embedding_)?norm": "output_norm",
    r"lm_head": "output",
    r"post_operator_norm": "post_attention_norm",
    r"post_ffn_norm": "post_ffw_norm",
    r"input_layernorm|operator_norm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.(o|out)_proj": "attn_output",
    r"linear_attn\.in_proj_qkvz": "ssm_in",
    r"linear_attn\.in_proj_ba": "ssm_ba",
    r"self_attn\.g_proj|linear_attn\.in_proj_z": "attn_gate",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_(layer)?norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"feed_forward\.w1": "ffn_gate",
    r"feed_forward\.w3": "ffn_up",
    r"feed_forward\.w2|shared_mlp\.output_linear": "ffn_down",
    r"\.conv\.(?=conv|in_proj|out_proj)": ".shortconv.",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"(linear_attn|mamba)\.": "ssm_",
    r"ssm_in_proj_b": "ssm_beta",
    r"ssm_in_proj_a": "ssm_alpha",
    r"ssm_(in|out)_proj": r"ssm_\1",
    r"A_log": "a",
    r"dt_bias": "dt.bias",
    r"ssm_D": "ssm_d",
}


def converted_hybrid(model):
    config = model.config.get_text_config()
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    contents = Contents(architecture, llama_vocabulary(config.vocab_size))
    for name, tensor in model.state_dict().items():
        if "visual" in name or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        if of_mixture := gguf_mixture_tensors(name, tensor.numpy()):
            contents.tensors |= of_mixture
            continue
        for old, new in _RENAMINGS.items():
            name = re.sub(old, new, name)
        values = tensor.numpy()[:, 0] if tensor.ndim == 3 else tensor.numpy()
        contents.tensors[name] = -np.exp(values) if name.endswith("ssm_a") else values
    contents.set(
        context_length=config.max_position_embeddings,
        embedding_length=config.hidden_size,
        block_count=config.num_hidden_layers,
        feed_forward_length=feed_forward_length(contents, config),
        attention__head_count=config.num_attention_heads,
        attention__head_count_kv=[config.num_key_value_heads * _attends(kind) for kind in config.layer_types],
        attention__key_length=getattr(config, "head_dim", None),
        attention__layer_norm_rms_epsilon=getattr(config, "norm_eps", None) or config.rms_norm_eps,
        rope__freq_base=config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"],
        shortconv__l_cache=getattr(config, "conv_L_cache", None),
    )
    add_expert_settings(contents, config)
    own = {"qwen35": _qwen35, "qwen3next": _qwen35, "lfm2": _lfm2, "lfm3": _lfm3, "granitehybrid": _granite}
    own[architecture.removesuffix("moe")](contents, config)
    return contents


def merge(contents, layer, merged, *parts):
    """As newer converters do."""
    stacked = [contents.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
    contents.tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate(stacked)


def _attends(kind):
    return kind in ("full_attention", "sliding_attention")


def _qwen35(contents, config):
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys = 2 * key_heads * config.linear_key_head_dim

    def tiled(rows):
        if config.model_type == "qwen3_next":
            return rows
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    for name, values in list(contents.tensors.items()):
        if name.endswith("norm.weight") and "ssm" not in name:
            values = values + 1
        elif re.search("attn_qkv|ssm_conv1d", name):
            values = np.concatenate([values[:keys], tiled(values[keys:])])
        elif re.search("attn_gate|ssm_(a|beta|dt)", name):
            values = tiled(values)
        elif "ssm_out" in name:
            values = tiled(values.T).T
        del contents.tensors[name]
        contents.tensors[name.replace("ffn_norm", "post_attention_norm")] = values
    contents.set(
        attention__head_count_kv=config.num_key_value_heads,
        attention__recurrent_layers=[not _attends(kind) for kind in config.layer_types],
        full_attention_interval=4,
        rope__dimension_count=int(config.head_dim * config.rope_parameters["partial_rotary_factor"]),
        rope__dimension_sections=[*sections, 0] if (sections := config.rope_parameters.get("mrope_section")) else None,
        ssm__conv_kernel=config.linear_conv_kernel_dim,
        ssm__state_size=config.linear_key_head_dim,
        ssm__group_count=key_heads,
        ssm__time_step_rank=value_heads,
        ssm__inner_size=value_heads * config.linear_value_head_dim,
    )


def _lfm2(contents, config):
    contents.tensors["token_embd_norm.weight"] = contents.tensors.pop("output_norm.weight")


def _lfm3(contents, config):
    pairs = config.head_dim // 2
    turning = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
    contents.tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < turning, 1, 1e30)
    contents.set(
        attention__sliding_window=config.sliding_window,
        attention__sliding_window_pattern=[kind == "sliding_attention" for kind in config.layer_types],
        rope__freq_base_swa=config.rope_parameters["sliding_attention"]["rope_theta"],
    )


def _granite(contents, config):
    tensors = contents.tensors
    for name, values in list(tensors.items()):
        if re.search(r"attn_[qk]\.", name):
            tensors[name] = pair_rows(values, config.hidden_size // config.num_attention_heads)
        elif name.endswith(("ssm_a", "ssm_d")):
            tensors[name] = values[:, None]
        elif "ssm_norm" in name:
            tensors[name] = values.reshape(config.mamba_n_groups, -1)
        elif "input_linear" in name:
            for part, half in zip(("ffn_gate", "ffn_up"), np.split(tensors.pop(name), 2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", part)] = half
    for name in [name for name in tensors if config.num_local_experts and re.search(r"ffn_(gate|up|down)\.", name)]:
        tensors[name.replace(".weight", "_shexp.weight")] = tensors.pop(name)
    contents.set(
        expert_count=config.num_local_experts,
        expert_shared_feed_forward_length=config.shared_intermediate_size,
        feed_forward_length=config.intermediate_size,
        attention__scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=config.logits_scaling,
        rope__scaling__finetuned=config.position_embedding_type == "rope",
        ssm__conv_kernel=config.mamba_d_conv,
        ssm__state_size=config.mamba_d_state,
        ssm__group_count=config.mamba_n_groups,
        ssm__time_step_rank=config.mamba_n_heads,
        ssm__inner_size=config.mamba_n_heads * config.mamba_d_head,
    )
