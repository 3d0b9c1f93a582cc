"""Which tensors hold the weights of a mixture of experts."""

from collections.abc import Mapping
from typing import NamedTuple

from unstall.formats.gguf.header import Extent

MIXTURE_NAMES = {"router": "ffn_gate_inp", "gate": "ffn_gate_shexp", "up": "ffn_up_shexp", "down": "ffn_down_shexp"}
_VECTORS = {"choice_bias": "exp_probs_b.bias", "expert_scales": "ffn_down_exps.scale"}


class Holder(NamedTuple):
    tensor: str
    shape: tuple[int, ...]  # that the tensor must have
    start: int = 0  # counted through all experts' rows, one under another
    strips: tuple[int, int] | None = None  # as in `RowRun`
    scale: float = 1.0


def holders(
    tensors: Mapping[str, Extent], prefix: str, part: str, suffix: str, count: int, shape: tuple[int, ...]
) -> list[Holder]:
    """Those that share the weight's rows equally. None for a weight that is an ordinary tensor."""
    if part in _VECTORS:
        return [Holder(prefix + _VECTORS[part], shape)]
    if part == "router_norm":  # Gemma 4's
        return [Holder(f"{prefix}ffn_gate_inp.scale", shape, scale=shape[0] ** -0.5)]
    if part == "shared_gate":  # one row, which some converters save as a vector
        tensor = f"{prefix}ffn_gate_inp_shexp.weight"
        is_vector = tensor in tensors and len(tensors[tensor].shape) == 1
        return [Holder(tensor, shape[-1:] if is_vector else (1, shape[-1]))]
    if part in ("expert_gate", "expert_up", "expert_down"):
        return _of_experts(tensors, prefix, part.removeprefix("expert_"), suffix, count, shape)
    return []


def _of_experts(
    tensors: Mapping[str, Extent], prefix: str, part: str, suffix: str, count: int, shape: tuple[int, ...]
) -> list[Holder]:
    rows, rest = shape[0] // count, shape[1:]
    if part != "down" and f"{prefix}ffn_gate_up_exps.weight" in tensors:
        fused = f"{prefix}ffn_gate_up_exps.{suffix}"
        return [Holder(fused, (count, 2 * rows, *rest), rows if part == "up" else 0, (rows, 2 * rows))]
    if f"{prefix}ffn_{part}.0.weight" in tensors:  # the first Mixtral files
        return [Holder(f"{prefix}ffn_{part}.{index}.{suffix}", (rows, *rest)) for index in range(count)]
    return [Holder(f"{prefix}ffn_{part}_exps.{suffix}", (count, rows, *rest))]
