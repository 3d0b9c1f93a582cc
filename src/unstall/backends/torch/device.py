"""The setting in which all work on a device is done. It changes only what belongs to the calling thread."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from unstall.backends.torch import driver
from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.faults import is_out_of_memory
from unstall.backends.torch.graphs import empty_torchs_cache
from unstall.backends.torch.threads import own_thread_count
from unstall.core.errors import CapacityError
from unstall.core.sizes import format_bytes

LOADING_CURE = "Free some memory, or set quantize or a smaller cache_tokens."


@contextmanager
def on_device(config: TorchConfig, doing: str, cure: str) -> Iterator[None]:
    """Shields the work from the calling thread's own torch settings."""
    device = config.device
    gpu = _default_stream(device) if device.type == "cuda" else nullcontext()
    exact = torch.autocast(device.type, enabled=False) if device.type != "meta" else nullcontext()
    with driver.beside_captures(device):
        try:
            with gpu, own_thread_count(config.threads), exact, torch.inference_mode(False), torch.no_grad():
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            sizes = ""
            if device.type == "cuda":
                empty_torchs_cache()
                free, total = torch.cuda.mem_get_info(device)
                sizes = f" ({format_bytes(free)} of {format_bytes(total)} is free)"
            raise CapacityError(f"{device} ran out of memory while {doing}{sizes}. {cure}") from error


def after_the_caller(device: torch.device) -> None:
    """Our work is to follow what the calling thread has queued on its own stream, which may be making the weights."""
    if device.type == "cuda":
        torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds the tensors."""
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
