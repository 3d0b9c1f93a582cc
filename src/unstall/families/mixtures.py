"""From a config to a mixture of experts, and from a dense architecture to one that has it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from unstall.families.config import MAX_LAYERS, Config
from unstall.families.expert_weights import ExpertLayout
from unstall.families.weight_map import Architecture
from unstall.ir.spec import GatedMlp, Mixture, Router

COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")  # transformers takes one for another
MAX_EXPERTS = 4096


def mixture(
    config: Config,
    width_key: str,
    usual_count: int,
    normalised: bool,
    scores: Literal["softmax", "sigmoid"] = "softmax",
    epsilon: float = 0.0,
    **details: Any,
) -> Mixture:
    """Gated experts, with no shared one. `details` are fields of `Router`."""
    count = expert_count(config, usual_count)
    router = Router(scores, config.count("num_experts_per_tok", most=count), epsilon if normalised else None, **details)
    return Mixture(count, GatedMlp(config.count(width_key), config.activation("hidden_act", "silu")), router)


def expert_count(config: Config, usual: int) -> int:
    counts = {key: config.count(key, most=MAX_EXPERTS) for key in COUNT_KEYS if config.get(key) is not None}
    if len(set(counts.values())) > 1:
        first, *_, last = counts
        config.reject(last, f"the same as {first}")
    return next(iter(counts.values()), usual)


def grouped_mixture(config: Config, usual_count: int) -> Mixture:
    """DeepSeek-V3's, which GLM has too: a sigmoid router that chooses with a bias and by groups, and shared experts."""
    normalised, scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1.0)
    routed = mixture(config, "moe_intermediate_size", usual_count, normalised, "sigmoid", 1e-20, choice_bias=True)
    routed = in_groups(config, replace(routed, router=replace(routed.router, scale=scale)), group_best=2)
    return with_shared_experts(config, routed)


def with_shared_experts(config: Config, routed: Mixture) -> Mixture:
    """They are stored as one MLP of their joint width."""
    shared = config.count("n_shared_experts", 1, MAX_EXPERTS, least=0)
    return replace(routed, shared=replace(routed.expert, width=shared * routed.expert.width) if shared else None)


def in_groups(config: Config, routed: Mixture, group_best: Literal[1, 2]) -> Mixture:
    """With the router's choice kept to the best `topk_group` of `n_group`."""
    groups = config.count("n_group", 1, routed.count)
    chosen = config.count("topk_group", 1, groups)
    if chosen == groups:
        return routed
    size, spare = divmod(routed.count, groups)
    if spare or size < group_best:
        config.reject(
            "n_group", f"a number that divides the {routed.count} experts into groups of {group_best} or more"
        )
    if chosen * size < routed.router.chosen:
        config.reject("topk_group", f"enough groups to hold the {routed.router.chosen} experts that a token chooses")
    return replace(routed, router=replace(routed.router, groups=groups, chosen_groups=chosen, group_best=group_best))


def with_experts(
    dense: Architecture, experts: Mixture, layout: ExpertLayout, is_sparse: Callable[[int], bool] = lambda layer: True
) -> Architecture:
    """With the mixture in place of those layers' MLPs."""
    layers, weights = list(dense.spec.layers), {**dense.weights, **layout.entries(experts)}
    for index in filter(is_sparse, range(len(layers))):
        layers[index] = replace(layers[index], mlp=experts)
        weights |= layout.shared_entries(index)
    return replace(dense, spec=replace(dense.spec, layers=tuple(layers)), weights=weights)


def with_drafting_layers(config: Config, architecture: Architecture) -> Architecture:
    """Some checkpoints go on with the layers of a draft head. Those change no logits, and are read apart."""
    own = len(architecture.spec.layers)
    drafting = config.count("num_nextn_predict_layers", 1, MAX_LAYERS, least=0)
    return replace(architecture, towers=tuple(f"layers.{index}" for index in range(own, own + drafting)))
