"""A transformers Nemotron-H as llama.cpp's converter lays it out."""

import re

import numpy as np

from tests.support.gguf_files import Contents, llama_vocabulary, pair_rows

_RENAMINGS = {
    r"^model\.layers": "blk",
    r"^model\.embeddings": "token_embd",
    r"^model\.norm_f": "output_norm",
    r"lm_head": "output",
    r"(?<=\d)\.norm": ".attn_norm",
    r"mixer\.o_proj": "attn_output",
    r"mixer\.(.)_proj": r"attn_\1",
    r"mixer\.(up|down)_proj": r"ffn_\1",
    r"mixer\.gate\.weight": "ffn_gate_inp.weight",
    r"mixer\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mixer\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mixer\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mixer\.fc1_latent_proj": "ffn_latent_down",
    r"mixer\.fc2_latent_proj": "ffn_latent_up",
    r"mixer\.A_log": "ssm_a",
    r"mixer\.D": "ssm_d",
    r"mixer\.dt_bias": "ssm_dt.bias",
    r"mixer\.(in|out|conv1d|norm)(_proj)?": r"ssm_\1",
}


def converted_nemotron(model):
    config, kinds = model.config, model.config.layers_block_type
    contents = Contents("nemotron_h_moe" if "moe" in kinds else "nemotron_h", llama_vocabulary(config.vocab_size))
    for name, tensor in model.state_dict().items():
        for old, new in _RENAMINGS.items():
            name = re.sub(old, new, name)
        contents.tensors[name] = _rearranged(name, tensor.numpy(), config)
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    if "moe" in kinds:
        contents.set(
            expert_count=config.n_routed_experts,
            expert_used_count=config.num_experts_per_tok,
            expert_feed_forward_length=config.moe_intermediate_size,
            expert_shared_feed_forward_length=config.moe_shared_expert_intermediate_size,
            expert_shared_count=1,
            expert_weights_norm=config.norm_topk_prob,
            expert_weights_scale=float(config.routed_scaling_factor),
            expert_group_count=config.n_group,
            expert_group_used_count=config.topk_group,
            moe_latent_size=config.moe_latent_size,
        )
    return contents.set(
        context_length=config.max_position_embeddings,
        embedding_length=config.hidden_size,
        block_count=len(kinds),
        feed_forward_length=[widths.get(kind, 0) for kind in kinds],
        attention__head_count=config.num_attention_heads,
        attention__head_count_kv=[config.num_key_value_heads * (kind == "full_attention") for kind in kinds],
        attention__key_length=config.head_dim,
        attention__value_length=config.head_dim,
        attention__layer_norm_epsilon=config.layer_norm_epsilon,
        rope__dimension_count=config.hidden_size // config.num_attention_heads,
        rope__scaling__finetuned=False,
        ssm__conv_kernel=config.conv_kernel,
        ssm__state_size=config.ssm_state_size,
        ssm__group_count=config.n_groups,
        ssm__time_step_rank=config.mamba_num_heads,
        ssm__inner_size=config.mamba_num_heads * config.mamba_head_dim,
    )


def _rearranged(name, values, config):
    match name.split(".", 2)[-1]:
        case "attn_q.weight" | "attn_k.weight":
            return pair_rows(values, config.head_dim)
        case "ssm_a":
            return -np.exp(values)[:, None]
        case "ssm_d":
            return values[:, None]
        case "ssm_conv1d.weight":
            return values[:, 0]
        case "ssm_norm.weight":
            return values.reshape(config.n_groups, -1)
    return values
