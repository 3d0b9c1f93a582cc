"""Mixtral: Mistral with a mixture of experts in every layer. Its GGUF files call themselves Llama's."""

from unstall.families.config import Config
from unstall.families.expert_weights import ExpertLayout
from unstall.families.family import Family
from unstall.families.llama import mistral
from unstall.families.mixtures import mixture, with_experts
from unstall.families.weight_map import Architecture

LAYOUT = ExpertLayout("layers.N.block_sparse_moe", separate=("w1", "w3", "w2"))
RENAMED = {"mlp": "block_sparse_moe"}  # transformers 5 has its own name for the block


def mixtral(config: Config) -> Architecture:
    config = config.with_defaults(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2)
    dense = mistral(config)
    experts = mixture(config, "intermediate_size", 8, normalised=True)
    return with_experts(Architecture(dense.spec, dense.weights, RENAMED), experts, LAYOUT)


FAMILIES = (Family("mixtral", "MixtralForCausalLM", mixtral, has_experts=True, overrules_tokenizer=True),)
