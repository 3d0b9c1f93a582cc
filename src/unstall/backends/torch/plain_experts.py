"""`Route` and `Experts` in plain PyTorch.

Outside a graph, the host reads the routes and each expert meets only its own tokens. A graph cannot depend on them, so
there a few tokens gather their experts' rows, and more tokens go through every expert.
"""

from collections.abc import Iterator

import torch

from unstall.backends.torch.activations import activate
from unstall.backends.torch.state import State
from unstall.ir.operands import Matrix, Vector
from unstall.ir.ops import Experts, Route
from unstall.ir.spec import Router

NO_EXPERT = -1  # what the rows that pad a step choose, so that no weights are read for them
_TEMPORARY_VALUES = 2**24  # bounds the decoded weights and the results of the experts that run together

Picked = int | slice | torch.Tensor  # of the experts that an op holds


def route(state: State, op: Route, x: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor:
    router, bias, choice_bias = op.router, state.vector(op.bias), state.vector(op.choice_bias)
    logits = x @ state.matrices[op.weight.name].values.T
    logits = logits if bias is None else logits + bias
    scores = logits.softmax(1) if router.scores == "softmax" else logits.sigmoid()
    chosen = _best(_in_best_groups(scores if choice_bias is None else scores + choice_bias, router), router.chosen)
    weights = scores.gather(1, chosen)
    if router.epsilon is not None:
        weights = weights / (weights.sum(1, keepdim=True) + router.epsilon)
    if op.expert_scales:
        weights = weights * state.vectors[op.expert_scales.name][chosen]
    return torch.cat([chosen.masked_fill(is_padding[:, None], NO_EXPERT).float(), weights * router.scale], 1)


def _in_best_groups(ranks: torch.Tensor, router: Router) -> torch.Tensor:
    if router.groups == 1:
        return ranks
    groups = ranks.unflatten(1, (router.groups, -1))
    best = _best(groups.topk(min(router.group_best, groups.shape[2])).values.sum(2), router.chosen_groups)
    loses = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
    return groups.masked_fill(loses[..., None], -torch.inf).flatten(1)


def _best(ranks: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `topk`, a stable sort gives a tie to the first."""
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :count]


def experts(state: State, op: Experts, x: torch.Tensor, routes: torch.Tensor, in_graph: bool) -> torch.Tensor:
    if not in_graph:
        add_up = _expert_by_expert
    else:
        add_up = _choice_by_choice if len(x) * op.chosen <= op.up.count else _through_every_expert
    return add_up(state, op, x.to(state.config.dtype), routes).mul_(op.scale)


def tokens_by_expert(op: Experts, routes: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each held expert that was chosen, with its tokens and their weights. This waits for the device."""
    numbers, weights = (part.flatten() for part in _choices(op, routes))
    numbers, order = numbers.sort(stable=True)
    chosen, counts = (each.tolist() for each in numbers.unique_consecutive(return_counts=True))
    runs = zip(chosen, (order // op.chosen).split(counts), weights[order].split(counts), strict=True)
    return (run for run in runs if 0 <= run[0] < op.up.count)


def hidden_of(state: State, op: Experts, x: torch.Tensor, picked: Picked) -> torch.Tensor:
    """The inputs of `down`, in float32. With several experts, they are the first axis."""
    gate = None if op.gate is None else _product(state, x, op.gate, op.gate_bias, picked)
    return activate(op.activation, _product(state, x, op.up, op.up_bias, picked), gate)


def _expert_by_expert(state: State, op: Experts, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    total = state.zeros(len(x), op.out.width)
    for expert, tokens, weights in tokens_by_expert(op, routes):
        total.index_add_(0, tokens, _results(state, op, x[tokens], expert) * weights[:, None])
    return total


def _choice_by_choice(state: State, op: Experts, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    numbers, weights = _choices(op, routes)
    held = numbers.clamp(0, op.up.count - 1)
    inputs, run = x[:, None].expand(-1, op.chosen, -1).flatten(0, 1)[:, None], _most_together(op, 1)
    parts = [_results(state, op, *each) for each in zip(inputs.split(run), held.flatten().split(run), strict=True)]
    results = torch.cat(parts).view(len(x), op.chosen, -1) * weights[..., None]
    return results.masked_fill_((held != numbers)[..., None], 0).sum(1)


def _through_every_expert(state: State, op: Experts, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    numbers, weights = _choices(op, routes)
    total, run = state.zeros(len(x), op.out.width), _most_together(op, len(x))
    for start in range(0, op.up.count, run):
        stop = min(start + run, op.up.count)
        matches = numbers == torch.arange(start, stop, device=state.device)[:, None, None]
        results = _results(state, op, x, slice(start, stop)) * (weights * matches).sum(2, keepdim=True)
        total += results.masked_fill_(~matches.any(2, keepdim=True), 0).sum(0)  # one not chosen may have overflowed
    return total


def _choices(op: Experts, routes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The experts' numbers, counted from the first that the op holds, and their weights."""
    return routes[:, : op.chosen].long() - op.first_expert, routes[:, op.chosen :]


def _most_together(op: Experts, tokens: int) -> int:
    width, neurons = max(op.source.width, op.out.width), op.up.expert_rows
    return max(1, _TEMPORARY_VALUES // max(width * neurons, tokens * (width + neurons)))


def _results(state: State, op: Experts, x: torch.Tensor, picked: Picked) -> torch.Tensor:
    return _product(state, hidden_of(state, op, x, picked).to(x.dtype), op.down, op.down_bias, picked)


def _product(state: State, x: torch.Tensor, matrix: Matrix, bias: Vector | None, picked: Picked) -> torch.Tensor:
    size = matrix.expert_rows
    rows: slice | torch.Tensor
    experts: tuple[int, ...] = (-1,)
    if isinstance(picked, int):
        rows, experts = slice(picked * size, (picked + 1) * size), ()
    elif isinstance(picked, slice):
        rows = slice(picked.start * size, picked.stop * size)
    else:
        rows = (picked[:, None] * size + torch.arange(size, device=state.device)).flatten()
    y = x @ state.matrices[matrix.name].decode(rows, x.dtype).view(*experts, size, matrix.columns).mT
    return y.float() if bias is None else y + state.vectors[bias.name][rows].view(*experts, 1, size)
