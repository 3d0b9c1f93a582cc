"""A share of the plan in torch's own terms."""

from dataclasses import dataclass

import torch

from unstall.core.errors import warn
from unstall.ir.program import Program
from unstall.ir.step import Limits
from unstall.placement.footprint import TORCH_LIMITS
from unstall.placement.layout import Partition
from unstall.placement.precision import arithmetic

PAGE_SIZE = TORCH_LIMITS.page_size


@dataclass(frozen=True)
class TorchConfig:
    program: Program
    device: torch.device
    dtype: torch.dtype  # of the operands of products
    cache_dtype: torch.dtype
    context: int
    limits: Limits
    threads: int | None = None  # None: as many as torch has been given


def config_for(partition: Partition) -> TorchConfig:
    settings, device = partition.settings, partition.device
    name = arithmetic(settings, device)
    if settings.dtype == "bfloat16" and name != "bfloat16":
        warn(f"{device.name} has no bfloat16 arithmetic, so the model runs in float16.")
    dtype = getattr(torch, name)
    cache_dtype = torch.float16 if name == "float32" and settings.dtype != "float32" else dtype
    context = min(settings.context, partition.cache_tokens)
    return TorchConfig(
        partition.program, torch.device(device.name), dtype, cache_dtype, context, partition.limits, device.threads
    )


def free_bytes(device: str) -> int:
    """Of a GPU. What torch has cached for this process counts as free."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
