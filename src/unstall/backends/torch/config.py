"""A partition in torch's own terms."""

import torch

from unstall.backends.traits.torch import arithmetic, longest_sequence
from unstall.core.errors import warn
from unstall.core.frozen import frozen
from unstall.ir.encodings import FloatName
from unstall.ir.program import Program
from unstall.ir.step import Limits
from unstall.ir.stores import StoreEncoding
from unstall.placement.layout import Partition

# For every launch. Triton 3.10 fuses a multiply and an add only if asked, and 3.9 warns of that wherever it is not.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


@frozen
class TorchConfig:
    program: Program
    device: torch.device
    arithmetic: FloatName  # the type of the operands of matmuls
    context: int
    limits: Limits
    threads: int | None = None  # None: as many as torch has been given

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.arithmetic)

    def dtype_of(self, encoding: StoreEncoding) -> torch.dtype:
        if encoding == "float32":
            return torch.float32
        return torch.float16 if self.arithmetic == "float32" else self.dtype


def config_for(partition: Partition) -> TorchConfig:
    settings, device = partition.settings, partition.device
    name = arithmetic(settings, device)
    if settings.dtype == "bfloat16" and name != "bfloat16":
        warn(f"{device.name} has no bfloat16 arithmetic, so the model runs in float16.")
    context = longest_sequence(settings)
    return TorchConfig(partition.program, torch.device(device.name), name, context, partition.limits, device.threads)


def free_bytes(device: str) -> int:
    """Of a GPU. What torch has cached for this process counts as free."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
