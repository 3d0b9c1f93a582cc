"""The machine's check. Its child process is real; the driver and NVML are stand-ins."""

import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.doctor.cases import GIB, ONE_CORE, ids
from unstall.doctor import machine, nvml
from unstall.doctor.records import GpuInfo
from unstall.doctor.report import Report

DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGet(int* GPU, int index) { *GPU = index; return 0; }
int cuDeviceGetAttribute(int* value, int which, int GPU) {
    *value = which == 75 ? 7 : which == 76 ? 5 : which == 36 ? 5000000 : 256;
    return 0;
}
int cuDeviceGetName(char* name, int size, int GPU) { strcpy(name, "Tesla T4"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int GPU) { *bytes = (size_t)15 << 30; return 0; }
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setitem(sys.modules, "pynvml", None)


@pytest.fixture
def listed_by_nvml(monkeypatch):
    library = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.65",
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={"GPU-a": 20, "GPU-b": 15}.get,
        nvmlDeviceGetName=lambda handle: "Tesla T4",
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(total=15 * GIB, free=14 * GIB),
        nvmlDeviceGetCudaComputeCapability=lambda handle: (7, 5),
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=handle),
    )
    monkeypatch.setitem(sys.modules, "pynvml", library)


@pytest.fixture
def childs_torch(tmp_path, monkeypatch):
    """The child imports this source in place of PyTorch."""
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "torch.py").write_text


def test_a_containers_limits_are_reported(tmp_path, monkeypatch):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in {"cpu.max": "150000 100000", "memory.max": str(GIB), "memory.current": "0"}.items():
        (tmp_path / "sys/fs/cgroup" / name).write_text(text)
    monkeypatch.setattr(machine.native, "measure_bandwidth", lambda threads, undisturbed: 7e9 * threads)
    text = str(Report(machine.examine_machine(tmp_path)))
    assert text.startswith("Ready: 1 core at 7.0 GB/s")
    assert "allows 1.5 CPUs" in text and "allows 1.00 GiB" in text


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="builds a stand-in for the driver")
def test_a_gpu_that_the_installed_torch_cannot_use(tmp_path, monkeypatch, childs_torch):
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(machine, "_has_driver", lambda: True)
    childs_torch("__version__ = '2.13.0+cpu'\nclass version: cuda = None")
    examined = machine.with_gpus(ONE_CORE)
    assert examined.cards == (GpuInfo("Tesla T4", 15 * GIB, None, "7.5", 3.2e11),)
    assert examined.driver == "CUDA 13.0"
    (found,) = Report(examined).findings
    assert found.id == "gpu-unused" and found.evidence.endswith("built without CUDA.")
    assert found.fix.startswith("pip install") and found.fix.endswith("cu130")


def test_a_hidden_gpu(listed_by_nvml):
    examined = machine.with_gpus(ONE_CORE)
    assert (examined.driver, examined.cards) == ("580.65", (GpuInfo("Tesla T4", 15 * GIB, 14 * GIB, "7.5", 3.2e11),))
    assert [(found.id, found.fix) for found in Report(examined).findings] == [
        ("gpu-unused", "unset CUDA_VISIBLE_DEVICES")
    ]


def test_utilization_is_summed_over_a_pipelines_gpus(listed_by_nvml):
    with nvml.sampling_utilization(["a", "b"]) as samples:
        while not samples:
            time.sleep(0.01)
    assert set(samples) == {0.35}


def test_a_working_toolchain_launches_a_kernel(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    examined = machine.with_gpus(ONE_CORE)
    assert (examined.triton_launched_on, Report(examined).findings) == ("cpu", [])


def test_a_crash_in_the_child_is_a_finding(monkeypatch, childs_torch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    childs_torch("import os, sys; print('free(): invalid pointer', file=sys.stderr, flush=True); os._exit(134)")
    report = Report(machine.with_gpus(ONE_CORE))
    assert ids(report) == ["toolchain-broken"]
    assert "status 134 (free(): invalid pointer)" in report.findings[0].evidence


def test_a_child_that_hangs_is_ended(monkeypatch, childs_torch, listed_by_nvml):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(machine, "PROBE_SECONDS", 1)
    childs_torch("import time; time.sleep(600)")
    assert "had not finished after 1 seconds" in " ".join(
        one.evidence for one in Report(machine.with_gpus(ONE_CORE)).findings
    )
