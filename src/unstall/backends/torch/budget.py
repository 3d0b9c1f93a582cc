"""A share of the plan in torch's own terms."""

from dataclasses import dataclass

import torch

from unstall.core.backend import Limits
from unstall.core.errors import warn
from unstall.core.program import Program
from unstall.placement.footprint import TORCH_LIMITS
from unstall.placement.plan import Share
from unstall.placement.precision import arithmetic

PAGE_SIZE = TORCH_LIMITS.page_size


@dataclass(frozen=True)
class Budget:
    program: Program
    device: torch.device
    dtype: torch.dtype  # of the operands of products
    cache_dtype: torch.dtype
    context: int
    limits: Limits
    threads: int | None = None  # None: as many as torch has been given


def budget_for(share: Share) -> Budget:
    settings, device = share.settings, share.device
    name = arithmetic(settings, device)
    if settings.dtype == "bfloat16" and name != "bfloat16":
        warn(f"{device.name} has no bfloat16 arithmetic, so the model runs in float16.")
    dtype = getattr(torch, name)
    cache_dtype = torch.float16 if name == "float32" and settings.dtype != "float32" else dtype
    context = min(settings.context, share.cache_tokens)
    return Budget(share.program, torch.device(device.name), dtype, cache_dtype, context, share.limits, device.threads)


def free_bytes(device: str) -> int:
    """Of a card. What torch has cached for this process counts as free."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
