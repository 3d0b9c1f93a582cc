"""A broken toolchain costs one warning that names the cause and the cure, and generation goes on."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.gpu.harness import open_tiny
from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.specs import make_step
from unstall.backends.torch import toolchain
from unstall.core.errors import CapacityError, UnstallWarning

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(toolchain, "wants_kernels", lambda device: True)


@pytest.fixture
def failing_launcher(monkeypatch):
    """Triton builds and loads a kernel's launcher in C when the kernel is first used."""
    from tests.gpu.no_gpu import pretend

    def fail_with(error):
        def launch(*_, **__):
            raise error

        monkeypatch.setattr("triton.runtime.jit.JITFunction.run", launch)

    with pretend(80):
        yield fail_with


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ImportError("launcher.so: undefined symbol: cuLaunchKernel"), "cuLaunchKernel.*TRITON_LIBCUDA_PATH.*delete"),
        (AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up"), "no libcuda.*TRITON_LIBCUDA_PATH"),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "no C compiler.*gcc"),
        (subprocess.CalledProcessError(1, ["gcc"]), r"Python\.h is missing.*python3\.\d+-dev"),
        (PermissionError("read-only file system"), "read-only.*TRITON_CACHE_DIR"),
    ],
)
def test_generation_goes_on_inside_a_graph(failing_launcher, monkeypatch, error, message):
    from tests.gpu.tape import capture

    failing_launcher(error)
    monkeypatch.setattr(toolchain, "_has_python_headers", lambda: False)
    with pytest.warns(UnstallWarning, match=message) as said:
        executed = compare_replays("cpu", capture, steps((5,), (1,) * 6))
    assert len(said) == 1 and "quantis" not in str(said[0].message)
    assert executed == 2 + 2  # the prompt, failed and repeated; one eager step and its capture


@pytest.mark.skipif(not shutil.which("gcc") or torch.cuda.is_available(), reason="needs gcc, and no real libcuda")
@pytest.mark.parametrize(
    ("variables", "message"),
    [({"PATH": ""}, "no C compiler"), ({"CC": "false"}, "could not build"), ({}, "wrong one.*undefined symbol: cu")],
)
def test_tritons_own_errors_are_recognised(tmp_path, monkeypatch, variables, message):
    """Triton really builds its helper module here, against a libcuda that has none of the driver's functions."""
    from triton.backends.nvidia import driver

    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so.1"], check=True)
    monkeypatch.setattr(driver, "library_dirs", lambda: [str(tmp_path)])
    monkeypatch.delenv("CC", raising=False)
    for name, value in {"TRITON_CACHE_DIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("unstall.backends.torch.kernels.matmul_ops._current_gpu", driver.CudaUtils)
    with pytest.warns(UnstallWarning, match=message):
        assert open_tiny(SPEC, device="cpu").ops.name == "plain PyTorch"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("Triton Error [CUDA]: out of memory", CapacityError),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", CapacityError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_the_gpus_own_troubles_are_not_blamed_on_the_toolchain(failing_launcher, message, raised):
    failing_launcher(RuntimeError(message))
    backend = open_tiny(SPEC, device="cpu")
    with pytest.raises(raised):
        backend.submit(make_step(([1], 0, [0])))
    assert backend.ops.name == "Triton"


def test_without_triton_the_warning_says_that_quantisation_costs_speed(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "unstall.backends.torch.kernels", raising=False)
    with pytest.warns(UnstallWarning, match="Triton is not installed.*pip install.*costs speed"):
        backend = open_tiny(SPEC, quantize="int4", device="cpu")
    assert {part.kernels for part in backend.placement.parts} == {"plain PyTorch"}
    assert "Triton is not installed" in str(backend.placement)
    assert backend.submit(make_step(([1], 0, [0]))).result()[0].logits.isfinite().all()


def test_a_gpu_too_old_for_triton(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    with pytest.raises(toolchain.GpuTooOld) as refusal:
        toolchain.open_kernels(type("State", (), {"device": torch.device("cuda:0")}))
    assert "capability 6.1. They need a GPU of 7.0" in toolchain.explain(refusal.value, quantized=False)
