"""Mixtures of experts in each layout that their files have."""

import re

import numpy as np

_BLOCK = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.(?:mlp|block_sparse_moe|feed_forward)\.(.+)")
_GGUF_NAMES = {
    r"(gate|router)\.weight": "ffn_gate_inp.weight",
    r"(gate\.)?e_score_correction_bias|expert_bias": "exp_probs_b.bias",
    r"shared_expert_gate\.weight": "ffn_gate_inp_shexp.weight",
    r"shared_experts?\.(\w+)_proj\.weight": r"ffn_\1_shexp.weight",
    r"experts\.(\w+)_proj": r"ffn_\1_exps.weight",
}
_SIGMOID = 2


def gguf_mixture_tensors(key, values):
    """What the converter makes of a tensor of a transformers model in memory. Empty unless it is a mixture's."""
    block = _BLOCK.fullmatch(key)
    for old, new in _GGUF_NAMES.items():
        if block and (match := re.fullmatch(old, block[2])):
            name = f"blk.{block[1]}.{match.expand(new)}"
            if "gate_up" in name:
                halves = np.split(values, 2, axis=1)
                return {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
            return {name: values[0] if "inp_shexp" in name else values}
    return {}


def gpt_oss_tensors(key, values):
    """The same for gpt-oss's experts, which are transposed, and whose gate and up take turns."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj(_bias)?", key)
    if not match:
        return {}
    parts, suffix, values = match[2].split("_"), "bias" if match[3] else "weight", np.moveaxis(values, -1, 1)
    return {f"blk.{match[1]}.ffn_{part}_exps.{suffix}": values[:, at :: len(parts)] for at, part in enumerate(parts)}


def add_expert_settings(contents, config):
    routers = [values for name, values in contents.tensors.items() if name.endswith("ffn_gate_inp.weight")]
    if not routers:
        return
    contents.set(
        expert_count=len(routers[0]),
        expert_used_count=config.num_experts_per_tok,
        expert_feed_forward_length=getattr(config, "moe_intermediate_size", None),
        expert_shared_feed_forward_length=getattr(config, "shared_expert_intermediate_size", None),
        leading_dense_block_count=getattr(config, "first_k_dense_replace", getattr(config, "num_dense_layers", None)),
        expert_gating_func=_SIGMOID if any("exp_probs_b" in name for name in contents.tensors) else None,
    )
    if config.model_type in ("minimax_m2", "gpt_oss"):
        contents.set(expert_feed_forward_length=config.intermediate_size)
    if hasattr(config, "n_group"):
        contents.set(expert_group_count=config.n_group, expert_group_used_count=config.topk_group)
        contents.set(expert_weights_scale=config.routed_scaling_factor, expert_weights_norm=config.norm_topk_prob)
        contents.set(expert_shared_count=config.n_shared_experts)


def feed_forward_length(contents, config):
    down = contents.tensors.get("blk.0.ffn_down.weight")
    return getattr(config, "intermediate_size", None) if down is None else down.shape[1]
