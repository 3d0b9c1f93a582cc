"""The policy of `core.sampling` in plain PyTorch, for a batch of draws with different settings."""

import torch

from unstall.backends.torch.inputs import Inputs, Setting
from unstall.backends.torch.shapes import Stage
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.ir.sampling import NO_TOKEN

_WORD = 0xFFFFFFFF


def sample(state: State, inputs: Inputs) -> None:
    """From `state.logits` to `state.scores` and `state.drawn`."""
    draws, stages = inputs.shape.draws, inputs.shape.stages
    scores = state.logits[:draws]
    if Stage.OFFSETS in stages:
        scores = scores + state.offsets[:draws]
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    if Stage.PENALTIES in stages:
        scores = _penalise(scores, state, inputs)
    noisy = scores
    if Stage.NOISE in stages:
        temperature = _setting(inputs, Setting.TEMPERATURE)
        scores = scores / temperature.masked_fill(temperature == 0, 1)
        if Stage.TOP_K in stages:
            top_k = _setting(inputs, Setting.TOP_K).long()
            last = scores.sort(descending=True).values.gather(1, (top_k - 1).clamp(min=0))
            scores = scores.masked_fill((scores < last) & (top_k > 0), -torch.inf)
        if Stage.TOP_P in stages:
            scores = _keep_mass(scores, -scores, _setting(inputs, Setting.TOP_P))
        scores = keep_likely(scores, inputs)
        noisy = scores + _gumbel(inputs, scores.shape[1]) * (temperature > 0)
    state.scores[:draws] = scores
    best, tokens = noisy.max(1)
    state.drawn[:draws] = tokens.masked_fill(best == -torch.inf, NO_TOKEN)


def keep_likely(scores: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    """Min-p, then typical-p."""
    floor = scores.amax(1, keepdim=True) + _setting(inputs, Setting.MIN_P).log()
    scores = scores.masked_fill(scores < floor, -torch.inf)
    if Stage.TYPICAL not in inputs.shape.stages:
        return scores
    logprobs = scores.log_softmax(1)
    expected = (logprobs.exp() * logprobs).nansum(1, keepdim=True)
    return _keep_mass(scores, (logprobs - expected).abs(), _setting(inputs, Setting.TYPICAL_P))


def _setting(inputs: Inputs, column: Setting) -> torch.Tensor:
    settings = inputs.settings.view(torch.float32) if column >= Setting.TEMPERATURE else inputs.settings
    return settings[:, column : column + 1]


def _penalise(scores: torch.Tensor, state: State, inputs: Inputs) -> torch.Tensor:
    positions = torch.arange(inputs.shape.pages * PAGE_SIZE, device=scores.device)
    present = positions < _setting(inputs, Setting.LENGTH)
    pages = inputs.tables[_setting(inputs, Setting.TABLE) + positions * present // PAGE_SIZE]
    tokens = state.history[pages * PAGE_SIZE + positions % PAGE_SIZE].long()

    def count(counted: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter_add_(1, tokens, counted.float())

    repetition = _setting(inputs, Setting.REPETITION)
    scores = scores.where(count(present) == 0, torch.where(scores > 0, scores / repetition, scores * repetition))
    counts = count(present & (positions >= _setting(inputs, Setting.PROMPT_LENGTH)))
    return scores - (_setting(inputs, Setting.FREQUENCY) * counts + _setting(inputs, Setting.PRESENCE) * (counts > 0))


def _keep_mass(scores: torch.Tensor, rank: torch.Tensor, mass: torch.Tensor) -> torch.Tensor:
    """Keep tokens by ascending rank until they hold `mass`."""
    ranks, order = rank.sort()
    held = scores.softmax(1).gather(1, order).cumsum(1)
    last = ranks.gather(1, (held < mass).sum(1, keepdim=True).clamp(max=scores.shape[1] - 1))
    return scores.masked_fill((rank > last) & (mass < 1), -torch.inf)


def _gumbel(inputs: Inputs, vocabulary: int) -> torch.Tensor:
    def mix(x: torch.Tensor) -> torch.Tensor:
        x = (x ^ x >> 16) * 0x7FEB352D & _WORD
        x = (x ^ x >> 15) * 0x846CA68B & _WORD
        return x ^ x >> 16

    low, high = (_setting(inputs, half).long() & _WORD for half in (Setting.KEY_LOW, Setting.KEY_HIGH))
    hashed = mix(mix(torch.arange(vocabulary, device=low.device) ^ low) + high & _WORD)
    return -torch.log(-torch.log(((hashed >> 9).float() + 0.5) / 2**23))
