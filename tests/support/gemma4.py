"""A transformers Gemma 4 as llama.cpp's converter lays it out."""

import gguf
import numpy as np

from tests.support.gguf_files import Contents, llama_vocabulary

_SCALES = {"scale": "ffn_gate_inp", "per_expert_scale": "ffn_down_exps"}


def converted_gemma4(model):
    config, layers = model.config, range(model.config.num_hidden_layers)
    contents = Contents("gemma4", llama_vocabulary(config.vocab_size))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(layers))
    for key, tensor in model.state_dict().items():
        if scaled := _SCALES.get(key.partition(".router.")[2]):
            contents.tensors[f"blk.{key.split('.')[2]}.{scaled}.scale"] = tensor.numpy()
        elif key != "lm_head.weight":
            key += ".weight" * (not key.endswith(".weight"))
            contents.tensors[names.get_name(key, try_suffixes=(".weight",))] = tensor.numpy()
    near, far = (config.per_layer_config[kind].head_dim for kind in ("sliding_attention", "full_attention"))
    contents.tensors["rope_freqs.weight"] = np.where(np.arange(far // 2) < far // 8, 1, 1e30)
    return contents.set(
        context_length=config.max_position_embeddings,
        embedding_length=config.hidden_size,
        embedding_length_per_layer_input=getattr(config, "hidden_size_per_layer_input", 0),
        block_count=len(layers),
        feed_forward_length=[layer.mlp.intermediate_size for layer in model.model.layers],
        expert_count=getattr(config, "num_experts", None),
        expert_used_count=getattr(config, "top_k_experts", None),
        expert_feed_forward_length=getattr(config, "moe_intermediate_size", None),
        final_logit_softcapping=config.final_logit_softcapping,
        attention__head_count=config.num_attention_heads,
        attention__head_count_kv=[config.per_layer_config[index].num_key_value_heads for index in layers],
        attention__layer_norm_rms_epsilon=config.rms_norm_eps,
        attention__shared_kv_layers=config.num_kv_shared_layers,
        attention__sliding_window=config.sliding_window,
        attention__sliding_window_pattern=[kind == "sliding_attention" for kind in config.layer_types],
        attention__key_length=far,
        attention__value_length=far,
        attention__key_length_swa=near,
        attention__value_length_swa=near,
        rope__dimension_count=far,
        rope__dimension_count_swa=near,
        rope__freq_base=1e6,
        rope__freq_base_swa=1e4,
    )
