"""Choosing between the Triton kernels and the plain ops, and saying why when it has to be the plain ops."""

import os
import subprocess
import sysconfig
from functools import partial

import torch

from unstall.backends.torch.config import COMPILE_OPTIONS
from unstall.backends.torch.device import LOADING_CURE, on_device
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.core import extras

FELL_BACK = "The fast GPU kernels cannot run, so slower plain PyTorch ops are used: "


class GpuTooOld(RuntimeError):
    pass


def wants_kernels(device: torch.device) -> bool:
    return device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"


def rounds_to_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older switch raises once a program has set the newer.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def open_kernels(state: State) -> PlainOps:
    """Raises whatever a broken toolchain raises, here or at the first launch."""
    _check_age(state.device)
    from unstall.backends.torch.kernels import TritonOps

    return TritonOps(state)


def compile_kernels(ops: PlainOps, stager: Stager) -> None:
    """All that any step can ask of the ops from `open_kernels`."""
    from unstall.backends.torch.kernels import TritonOps
    from unstall.backends.torch.kernels.rehearsal import rehearse

    assert isinstance(ops, TritonOps)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    setting = partial(on_device, ops.state.config, "loading the kernels", LOADING_CURE)
    ops.launcher.compile(rehearse(ops, stager.views), cores, setting)


def launch_a_kernel(device: str) -> None:
    """Build and run the smallest kernel there can be. Raises whatever a broken toolchain raises."""
    _check_age(torch.device(device))
    from unstall.backends.torch.trial_kernel import add_one

    values = torch.arange(16, dtype=torch.float32, device=device)
    add_one[(1,)](values, COUNT=16, **COMPILE_OPTIONS)
    if values.tolist() != list(range(1, 17)):
        raise RuntimeError("a kernel ran and gave the wrong result")


def explain(error: BaseException, quantized: bool) -> str:
    cause, cure = cause_and_cure(error)
    cost = " Until then quantisation saves memory but costs speed: quantize=None is faster." if quantized else ""
    return f"{FELL_BACK}{cause}. {cure}{cost}"


def cause_and_cure(error: BaseException) -> tuple[str, str]:
    lines = str(error).strip().splitlines()
    cause = f"{type(error).__name__}: {lines[-1][:200]}" if lines else type(error).__name__
    cache = os.environ.get("TRITON_CACHE_DIR", "~/.triton/cache")
    library = (
        "Set TRITON_LIBCUDA_PATH to the folder of the driver's own libcuda.so.1, not a stub's "
        f"(`ldconfig -p | grep libcuda` shows it), and delete {cache}."
    )
    if isinstance(error, GpuTooOld):
        cause, cure = str(error), "They need a GPU of 7.0 (V100) or later."
    elif isinstance(error, ModuleNotFoundError) and error.name == "triton":
        cause, cure = "Triton is not installed", f"{extras.install_hint([extras.TRITON])} (it needs Linux or WSL)."
    elif "C compiler" in str(error):
        cause, cure = "Triton found no C compiler", "Install gcc (apt install gcc), or set CC."
    elif isinstance(error, subprocess.CalledProcessError) and not _has_python_headers():
        cause, cure = "Python.h is missing", f"Install it (apt install python{sysconfig.get_python_version()}-dev)."
    elif isinstance(error, subprocess.CalledProcessError):
        cause, cure = "the C compiler could not build Triton's launcher", f"Check CC. {library}"
    elif "libcuda" in str(error) or "undefined symbol: cu" in str(error):
        cause, cure = f"Triton found no libcuda, or the wrong one ({cause})", library
    elif isinstance(error, OSError):
        cure = f"Check that CC, if set, names a compiler, and that {cache} is writable (or set TRITON_CACHE_DIR)."
    elif too_old := extras.shortfall(extras.TRITON):
        # Each CUDA build of PyTorch requires one version of Triton, so the two are replaced together.
        cause, cure = f"{too_old} ({cause})", extras.install_hint(extras.CUDA)
    else:
        cure = (
            f"Install the Triton that matches your PyTorch (pip install --force-reinstall torch), and delete {cache}."
        )
    return cause, cure


def _check_age(device: torch.device) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (7, 0):
        raise GpuTooOld(f"the GPU has compute capability {capability[0]}.{capability[1]}")


def _has_python_headers() -> bool:
    return os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
