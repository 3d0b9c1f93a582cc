"""The ceiling that decode speed is judged against."""

import time

import torch


def measure_bandwidth(device: str) -> float:
    """Bytes a second of a large copy within the device, counting those read and those written."""
    on_gpu = torch.device(device).type == "cuda"
    size = min(2**31, torch.cuda.mem_get_info(device)[0] // 3) if on_gpu else 2**27
    source = torch.empty(size // 4, device=device).uniform_(generator=torch.Generator(device))
    target = torch.empty_like(source)

    def seconds(copies: int) -> float:
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        if on_gpu:
            torch.cuda.current_stream(device).synchronize()
        return (time.perf_counter() - start) / copies

    seconds(1)
    return 2 * source.nbytes / min(seconds(20 if on_gpu else 1) for _ in range(3))
