"""What a model will take on its device, decided before anything is read: precisions, step limits and the KV cache."""

from dataclasses import dataclass, replace

import psutil
import torch

from unstall.backends.torch.matrices import stored_bytes
from unstall.core.backend import BackendSettings, Limits
from unstall.core.encoding import FloatName
from unstall.core.errors import CapacityError, warn
from unstall.core.program import Program
from unstall.core.sizes import format_bytes
from unstall.core.spec import ModelSpec
from unstall.lowering import lower
from unstall.placement.precision import torch_precision

PAGE_SIZE = 16
_CACHE_SHARE = 0.4  # of what the weights leave; the rest stays with the user's program and any second model
_LEAST_CACHE = 256  # tokens
_CARD_RESERVE = 384 * 2**20  # graphs, the kernels' code and scratch, and temporaries while quantising


@dataclass(frozen=True)
class Budget:
    program: Program
    device: torch.device
    dtype: torch.dtype  # of the operands of products
    cache_dtype: torch.dtype
    context: int
    limits: Limits
    threads: int | None = None  # None: as many as torch has been given


def plan_budget(spec: ModelSpec, settings: BackendSettings) -> Budget:
    device = torch.device(settings.device)
    free = _free_bytes(device)
    name = _float_name(settings, device)
    if settings.dtype == "bfloat16" and name != "bfloat16":
        warn(f"{device} has no bfloat16 arithmetic, so the model runs in float16.")
    dtype = getattr(torch, name)
    cache_dtype = torch.float16 if name == "float32" and settings.dtype is None else dtype
    program = _lower(spec, settings, name)
    token_bytes = spec.kv_values_per_token * cache_dtype.itemsize + 4
    least = settings.cache_tokens or min(settings.context, _LEAST_CACHE)

    def needs(program: Program, limits: Limits) -> int:
        reserve = _CARD_RESERVE if device.type == "cuda" else 0
        return _weight_bytes(program) + _working_bytes(program, limits) + reserve

    small = Limits(PAGE_SIZE, 0, step_tokens=512, step_draws=64, runs_ahead=device.type != "cpu")
    large = replace(small, step_tokens=2048, step_draws=256)
    roomy = device.type != "cpu" and free - needs(program, large) - least * token_bytes > 4 * 2**30
    limits = large if roomy else small
    left = free - needs(program, limits)
    if left < least * token_bytes:
        cures = [
            f'quantize="{quantize}" ({format_bytes(_weight_bytes(smaller))} of weights)'
            for quantize in ("int8", "int4")
            if needs(smaller := _lower(spec, replace(settings, quantize=quantize), name), small) + least * token_bytes
            <= free
        ]
        if left >= PAGE_SIZE * token_bytes:
            cures.append(f"cache_tokens={left // token_bytes // PAGE_SIZE * PAGE_SIZE}")
        if device.type == "cuda" and _weight_bytes(program) < psutil.virtual_memory().available:
            cures.append('device="cpu"')
        raise CapacityError(
            f"The model does not fit on {device}, which has {format_bytes(free)} free: the weights take "
            f"{format_bytes(_weight_bytes(program))}, a KV cache of {least:,} tokens "
            f"{format_bytes(least * token_bytes)}, and working space "
            f"{format_bytes(needs(program, limits) - _weight_bytes(program))}. "
            + (f"These would fit: {'; '.join(cures)}." if cures else "Free some memory, or use a smaller model.")
        )
    # One whole context comes before the bounded share, and more than a full batch of them would never be used.
    share = max(int(left * _CACHE_SHARE) // token_bytes, min(settings.context, int(left * 0.9) // token_bytes), least)
    tokens = settings.cache_tokens or min(share, settings.context * limits.step_draws)
    limits = replace(limits, pages=-(-tokens // PAGE_SIZE))
    context = min(settings.context, limits.pages * PAGE_SIZE)
    return Budget(program, device, dtype, cache_dtype, context, limits, settings.threads)


def _float_name(settings: BackendSettings, device: torch.device) -> FloatName:
    name = settings.dtype or settings.stored_dtype
    if device.type == "cpu" or settings.dtype == "float32":
        return name
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "float16"
    return "bfloat16" if name == "float32" else name


def _lower(spec: ModelSpec, settings: BackendSettings, name: FloatName) -> Program:
    return lower(spec, torch_precision(settings, name))


def _weight_bytes(program: Program) -> int:
    return sum(map(stored_bytes, program.weights))


def _working_bytes(program: Program, limits: Limits) -> int:
    """Activations at four bytes a value, which covers cuBLAS's results too, and the sampler's three rows a draw."""
    rows = {"tokens": limits.step_tokens, "outputs": limits.step_draws}
    values = sum(rows[buffer.rows] * buffer.width for buffer in program.buffers)
    return 4 * (values + 3 * limits.step_draws * program.logits.width)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available if device.type == "cpu" else 80 * 2**30
