"""Writing and reading the KV cache in plain PyTorch, in any encoding. ir/stores.py defines the 8-bit one."""

import torch

from unstall.backends.torch.state import State
from unstall.ir.stores import KeyValues, Latents

_HALF = torch.finfo(torch.float16)


def spread(heads: torch.Tensor, store: KeyValues | Latents) -> torch.Tensor:
    """Queries or keys as this store needs them. Twice over, it changes nothing."""
    if store.encoding != "int8":
        return heads
    size = heads.shape[-1]
    counts = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return torch.cat([_hadamard(run) for run in heads.split(counts, -1)], -1)


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    count = x.shape[-1]
    for _ in range(count.bit_length() - 1):
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x * count**-0.5


def write(
    state: State, store: KeyValues | Latents, slots: torch.Tensor, first: torch.Tensor, second: torch.Tensor
) -> None:
    """Keys and values, or latents and their rotated keys. Each is (tokens, heads, size), in float32."""
    cache = state.cache[store]
    if store.encoding == "int8":
        largest = torch.stack([first.abs().amax(-1), second.abs().amax(-1)], -1)
        scales = (largest * (1.001 / 127) + 2**-24).clamp(max=_HALF.max).half()
        state.scales[store][0, slots] = scales
        first, second = ((x / scales[..., at, None]).round().clamp(-127, 127) for at, x in enumerate((first, second)))
    joined = torch.stack([first, second]) if isinstance(store, KeyValues) else torch.cat([first, second], -1)[None]
    cache[:, slots] = joined.to(cache.dtype)


def read(state: State, store: KeyValues | Latents, slots: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys, and values of this size. Each is (*slots.shape, heads, its size), in float32."""
    stored = state.cache[store][:, slots].float()
    keys, values = stored[0], stored[-1, ..., :size]
    if store.encoding == "int8":
        scales = state.scales[store][0, slots]
        first, second = (keys, values) if isinstance(store, KeyValues) else (values, keys[..., size:])
        first *= scales[..., :1]
        second *= scales[..., 1:]
    return keys, values
