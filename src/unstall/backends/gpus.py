"""Choosing the device. On a machine with no NVIDIA driver this never imports torch."""

import ctypes
import re
import sys
from collections.abc import Callable, Iterator

from unstall.backends.traits import gpu
from unstall.core import extras
from unstall.core.errors import ArgumentError, warn
from unstall.core.frozen import frozen
from unstall.placement.hardware import Device

# CU_DEVICE_ATTRIBUTE_: MEMORY_CLOCK_RATE, GLOBAL_MEMORY_BUS_WIDTH and COMPUTE_CAPABILITY_*
_ATTRIBUTES = (36, 37, 75, 76)
_UNKNOWN_BANDWIDTH = 200e9  # where memory is shared with the CPU, the driver may report no clock


@frozen
class Driver:
    """What the NVIDIA driver reports."""

    cuda: tuple[int, int]  # the newest CUDA that it can run
    capabilities: tuple[tuple[int, int], ...]  # of each visible GPU
    gpus: tuple[Device, ...] = ()  # as if idle: asking what is free would take memory for a CUDA context


def choose_device(requested: str, own: int | None = None, launch: bool = True) -> str:
    """Turn "auto", "cpu", "cuda" or "cuda:N" into "cpu" or "cuda:N".

    `own` is the GPU that a launcher means this process to have. `launch` tries the GPU, which makes a CUDA context.
    """
    parsed = re.fullmatch(r"(auto|cpu)|cuda(?::([0-9]{1,4}))?", str(requested).strip().lower())
    if parsed is None:
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {requested!r}.')
    if parsed[1] == "cpu":
        return "cpu"
    automatic, index = parsed[1] == "auto", int(parsed[2] or own or 0)
    driver = find_driver()
    if driver is None or not driver.capabilities:
        if automatic:
            return "cpu"
        cause = "no NVIDIA driver is installed" if driver is None else "the NVIDIA driver shows no GPU"
        raise ArgumentError(
            f'device="{requested}" needs an NVIDIA GPU, but {cause}. '
            'Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu".'
        )
    if index >= len(driver.capabilities):
        choices = ", ".join(f'"cuda:{i}"' for i in range(len(driver.capabilities)))
        raise ArgumentError(f'device="{requested}" names a GPU that does not exist. Use {choices} or "cpu".')
    obstacles = []
    for candidate in range(len(driver.capabilities)) if automatic and own is None else [index]:
        obstacles.append(_obstacle(driver, candidate, launch))
        if obstacles[-1] is None:
            return f"cuda:{candidate}"
    obstacle = obstacles[0]
    if not automatic:
        raise ArgumentError(f'device="{requested}" cannot be used: {obstacle}')
    warn(f"This machine has an NVIDIA GPU, but the model will run on the CPU: {obstacle}")
    return "cpu"


def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    count = ask("cuDeviceGetCount") if cuda.cuInit(0) == 0 else 0
    version = ask("cuDriverGetVersion")

    def describe(index: int) -> Device:
        handle, name, total = ask("cuDeviceGet", index), ctypes.create_string_buffer(256), ctypes.c_size_t()
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(total), handle)
        kilohertz, bus_bits, major, minor = (ask("cuDeviceGetAttribute", which, handle) for which in _ATTRIBUTES)
        bandwidth = 2 * 1000 * kilohertz * bus_bits / 8 or _UNKNOWN_BANDWIDTH
        return gpu(index, name.value.decode(errors="replace"), total.value, bandwidth, (major, minor))

    gpus = tuple(map(describe, range(count)))
    capabilities = tuple(gpu.capability for gpu in gpus if gpu.capability)
    return Driver((version // 1000, version % 1000 // 10), capabilities, gpus)


def usable_gpus(wanted: Callable[[str], bool]) -> Iterator[str]:
    """Those that torch can run on. Trying one gives it a CUDA context, so each is tried only when it is asked for."""
    driver = find_driver()
    for index, visible in enumerate(driver.gpus if driver else ()):
        if driver and wanted(visible.name) and _obstacle(driver, index) is None:
            yield visible.name


def _obstacle(driver: Driver, index: int, launch: bool = True) -> str | None:
    """Why torch cannot use this GPU, and the cure."""
    capability = driver.capabilities[index]
    # CUDA 13 needs a driver of its own series, and has dropped the GPUs before Turing.
    if driver.cuda >= (13, 0) and capability >= (7, 5):
        build = "cu130"
    else:
        build = "cu128" if capability >= (10, 0) else "cu126"
    reinstall = f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"PyTorch cannot be imported ({error}). {extras.install_hint(extras.CUDA)}"
    if too_old := extras.shortfall(extras.TORCH):
        return f"{too_old}. Run: {reinstall}"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA. Run: {reinstall}"
    if int(torch.version.cuda.split(".")[0]) > driver.cuda[0]:
        cure = f", or run: {reinstall}" if driver.cuda[0] >= 12 else "."
        return (
            f"PyTorch is built for CUDA {torch.version.cuda}, and the driver stops at CUDA "
            f"{driver.cuda[0]}.{driver.cuda[1]}. Update the driver{cure}"
        )
    if not launch:
        return None
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except torch.OutOfMemoryError:
        return None  # the GPU works; the fit check will give the sizes
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "out of memory" in cause:
            return "other programs hold all of its memory. `nvidia-smi` lists them."
        return (
            f"PyTorch's CUDA {torch.version.cuda} build cannot run on a GPU of compute capability "
            f"{capability[0]}.{capability[1]} ({cause}). Run: {reinstall}"
        )
    return None
