"""A transformers model with latent attention as llama.cpp's converter lays it out."""

import gguf
import numpy as np

from tests.support.expert_files import add_expert_settings, gguf_mixture_tensors
from tests.support.gguf_files import Contents, llama_vocabulary


def converted_deepseek(model, split=True):
    """Without `split`, as before 2025: one `attn_kv_b`, and the sizes of the heads in place of the latent's."""
    config = model.config.get_text_config()
    rope = config.rope_parameters
    contents = Contents("mistral4" if config.model_type == "mistral4" else "deepseek2", llama_vocabulary())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config.num_hidden_layers)
    heads, rank, rotated = config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim
    for key, tensor in model.state_dict().items():
        if "vision_tower" in key or "multi_modal" in key:
            continue
        key = key.replace(".language_model.", ".")
        name, values = names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.numpy()
        if of_mixture := gguf_mixture_tensors(key, values):
            contents.tensors |= of_mixture
        elif split and "attn_kv_b" in name:
            keys, rest = np.split(values.reshape(heads, -1, rank), [config.qk_nope_head_dim], axis=1)
            contents.tensors |= {name.replace("kv", "k"): keys.swapaxes(1, 2), name.replace("kv", "v"): rest}
        else:
            contents.tensors[name] = values
    add_expert_settings(contents, config)
    if config.model_type == "glm4_moe_lite":
        contents.set(leading_dense_block_count=config.mlp_layer_types.count("dense"), expert_gating_func=None)
    if rope["rope_type"] == "yarn":
        contents.set(
            rope__scaling__type="yarn",
            rope__scaling__factor=rope["factor"],
            rope__scaling__original_context_length=rope["original_max_position_embeddings"],
            rope__scaling__yarn_log_multiplier=0.1 * rope["mscale_all_dim"],
            attention__temperature_scale=rope.get("llama_4_scaling_beta"),
        )
    if split:
        contents.set(attention__key_length_mla=config.qk_head_dim, attention__value_length_mla=config.v_head_dim)
    return contents.set(
        context_length=config.max_position_embeddings,
        embedding_length=config.hidden_size,
        block_count=config.num_hidden_layers,
        feed_forward_length=config.intermediate_size,
        attention__head_count=heads,
        attention__head_count_kv=1 if split else heads,
        attention__key_length=rank + rotated if split else config.qk_head_dim,
        attention__value_length=rank if split else config.v_head_dim,
        attention__q_lora_rank=config.q_lora_rank,
        attention__kv_lora_rank=rank,
        attention__layer_norm_rms_epsilon=config.rms_norm_eps,
        rope__dimension_count=rotated,
        rope__freq_base=float(rope["rope_theta"]),
    )
