"""The activations in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

_FUNCTIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def activate(kind: str | None, up: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
    if gate is None:
        return _FUNCTIONS[kind](up)
    if kind == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return _FUNCTIONS[kind](gate) * up
