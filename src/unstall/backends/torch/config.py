"""A partition in torch's own terms."""

import os

import torch

from unstall.backends.traits.torch import arithmetic, longest_sequence
from unstall.core.errors import ArgumentError, warn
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
    fold_norms: bool = True  # kernels/operands.py. It rounds as often and as finely as a norm of its own does
    int8_prefill: bool = False  # int8_prefill.py. It rounds more coarsely, and only in long steps, so it is asked for
    graphs: bool = True  # CUDA lets no thread wait for the whole GPU during a capture, so some programs can have none

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.arithmetic)

    def dtype_of(self, encoding: StoreEncoding) -> torch.dtype:
        if encoding != "operand":
            return getattr(torch, encoding)
        return torch.float16 if self.arithmetic == "float32" else self.dtype


def config_for(partition: Partition) -> TorchConfig:
    settings, device = partition.settings, partition.device
    name = arithmetic(settings, device)
    if settings.dtype == "bfloat16" and name != "bfloat16":
        warn(f"{device.name} has no bfloat16 arithmetic, so the model runs in float16.")
    context = longest_sequence(settings)
    int8_prefill = _switch("UNSTALL_INT8_PREFILL", TorchConfig.int8_prefill)
    if int8_prefill and device.is_gpu and (name == "float32" or device.best_effort):
        int8_prefill = False
        warn("UNSTALL_INT8_PREFILL is ignored: it needs a 16-bit dtype, and compute capability 8.0 or more.")
    return TorchConfig(
        partition.program, torch.device(device.name), name, context, partition.limits, device.threads,
        _switch("UNSTALL_FOLD_NORMS", TorchConfig.fold_norms), int8_prefill,
        _switch("UNSTALL_CUDA_GRAPHS", TorchConfig.graphs),
    )  # fmt: skip


def _switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    if value:
        raise ArgumentError(f"{variable} is {value!r}. Set it to 1 or 0.")
    return default


def free_bytes(device: str) -> int:
    """Of a GPU. What torch has cached for this process counts as free."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
