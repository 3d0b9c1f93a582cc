"""Which GPUs a load looks at and takes, with a stand-in for the driver."""

import pytest

from benchmarks.gpu.models import REAL
from unstall.backends import devices as this_machine
from unstall.backends import gpus
from unstall.backends import torch as torch_backend
from unstall.backends.traits import gpu
from unstall.load_options import LoadOptions
from unstall.placement.settings import BackendSettings

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Four GPUs of 10 GiB. The list that is returned gains each GPU that is given a CUDA context."""
    touched, held = [], set()
    driver = gpus.Driver((13, 0), ((8, 6),) * 4, tuple(gpu(at, "a GPU", 10 * GIB, 8e11, (8, 6)) for at in range(4)))

    def obstacle(driver, index, launch=True):
        touched.extend([index] * launch)
        return "other programs hold all of its memory." if index in held else None

    monkeypatch.setattr(gpus, "find_driver", lambda: driver)
    monkeypatch.setattr(gpus, "_obstacle", obstacle)
    monkeypatch.setattr(torch_backend, "free_bytes", lambda name: touched.append(int(name[-1])) or 9 * GIB)
    monkeypatch.setattr(this_machine, "_bandwidth", lambda threads: 4e10)
    monkeypatch.setattr("unstall.backends.native.available_memory", lambda: 64 * GIB)
    return touched, held


def devices(quantize=None, **keywords):
    allowed = this_machine.allowed_devices(LoadOptions.checked(**keywords))
    layout = this_machine.plan_here(REAL["Llama-7B"].spec, BackendSettings("float16", 4096, quantize), allowed)
    return [partition.device.name for partition in layout.partitions]


@pytest.mark.parametrize(
    ("keywords", "used", "contexts"),
    [
        ({"quantize": "int4"}, ["cuda:0"], {0}),
        ({}, ["cuda:0", "cuda:1"], {0, 1}),
        ({"device": "cuda:2"}, ["cpu", "cuda:2"], {2}),
        ({"device": "cuda:1", "allowances": {"cuda:1": 9 * GIB, "cuda:3": 9 * GIB}}, ["cuda:1", "cuda:3"], {1, 3}),
        ({"tensor_parallel": 2}, ["cuda:0", "cuda:1"], set()),
    ],
)
def test_only_the_gpus_that_are_needed_are_touched(machine, keywords, used, contexts):
    assert devices(**keywords) == used
    assert set(machine[0]) == contexts


def test_a_gpu_that_is_taken_is_passed_over(machine):
    machine[1].update({0, 2})
    assert devices() == ["cuda:1", "cuda:3"]


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:3"])
def test_under_torchrun_a_process_takes_its_own_gpu(machine, monkeypatch, device):
    for name, value in {"RANK": "7", "LOCAL_RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert set(devices(device=device, tensor_parallel=8)) == {"cuda:3"}
    assert set(machine[0]) == {3}
