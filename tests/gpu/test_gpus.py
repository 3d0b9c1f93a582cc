"""Choosing a device, and deciding what fits on it."""

import subprocess
import sys

import pytest
import torch

from unstall.backends import gpus
from unstall.backends.gpus import Driver, choose_device
from unstall.core.errors import ArgumentError, UnstallWarning


@pytest.fixture
def machine(monkeypatch):
    def set_up(driver, torch_cuda="13.0", launch=lambda: torch.zeros(1)):
        monkeypatch.setattr(gpus, "find_driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch, "ones", lambda *_, **__: launch())

    return set_up


@pytest.mark.skipif(gpus.find_driver() is not None, reason="this machine has a driver")
def test_without_a_driver_torch_is_not_imported():
    script = "import sys; from unstall.backends.gpus import *; print(choose_device('auto'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cpu", "False"]


def test_a_working_gpu_is_taken(machine):
    machine(Driver((13, 0), ((9, 0), (9, 0))))
    assert [choose_device(name) for name in ("auto", " CUDA", "cuda:1", "cpu")] == ["cuda:0", "cuda:0", "cuda:1", "cpu"]


@pytest.mark.parametrize(
    ("driver", "device", "message"),
    [
        (None, "cuda", "no NVIDIA driver"),
        (Driver((13, 0), ()), "cuda:0", "CUDA_VISIBLE_DEVICES"),
        (Driver((13, 0), ((9, 0),)), "cuda:1", 'does not exist. Use "cuda:0" or "cpu"'),
        (None, "mps", "device must be"),
        (None, "cuda:-1", "device must be"),
    ],
)
def test_a_device_that_is_not_there(machine, driver, device, message):
    machine(driver)
    with pytest.raises(ArgumentError, match=message):
        choose_device(device)


def no_kernel_image():
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging...")


@pytest.mark.parametrize(
    ("driver", "build", "message"),
    [
        (Driver((13, 0), ((8, 6),)), "missing", 'cannot be imported.*pip install "torch>='),
        (Driver((13, 0), ((8, 6),)), None, "built without CUDA.*whl/cu130"),
        (Driver((12, 4), ((8, 6),)), "13.0", "driver stops at CUDA 12.4.*whl/cu126"),
        (Driver((13, 0), ((7, 0),)), "13.0", "capability 7.0.*no kernel image.*whl/cu126"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(machine, monkeypatch, driver, build, message):
    machine(driver, build, no_kernel_image)
    if build == "missing":
        monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.warns(UnstallWarning, match=message):
        assert choose_device("auto") == "cpu"
    with pytest.raises(ArgumentError, match=message):
        choose_device("cuda")
