"""Choosing a device, and deciding what fits on it."""

import subprocess
import sys

import pytest
import torch

from benchmarks.card.models import REAL
from unstall.backends import cards
from unstall.backends.cards import Driver, choose_device
from unstall.backends.torch import budget
from unstall.core.backend import BackendSettings
from unstall.core.errors import ArgumentError, CapacityError, UnstallWarning

GIB = 2**30
LLAMA = REAL["Llama-7B"].spec


@pytest.fixture
def machine(monkeypatch):
    def set_up(driver, torch_cuda="13.0", launch=lambda: torch.zeros(1)):
        monkeypatch.setattr(cards, "find_driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch, "ones", lambda *_, **__: launch())

    return set_up


@pytest.fixture
def plan(monkeypatch):
    def on_card(free, capability=(8, 6), stored="float16", **settings):
        monkeypatch.setattr(budget, "_free_bytes", lambda device: int(free * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return budget.plan_budget(LLAMA, BackendSettings(stored, 4096, device="cuda:0", **settings))

    return on_card


@pytest.mark.skipif(cards.find_driver() is not None, reason="this machine has a driver")
def test_without_a_driver_torch_is_not_imported():
    script = "import sys; from unstall.backends.cards import *; print(choose_device('auto'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cpu", "False"]


def test_a_working_card_is_taken(machine):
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
        (Driver((13, 0), ((8, 6),)), "missing", r"cannot be imported.*pip install '\.\[cuda\]'"),
        (Driver((13, 0), ((8, 6),)), None, "built without CUDA.*whl/cu130"),
        (Driver((12, 4), ((8, 6),)), "13.0", "driver stops at CUDA 12.4.*whl/cu126"),
        (Driver((13, 0), ((7, 0),)), "13.0", "capability 7.0.*no kernel image.*whl/cu126"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(machine, monkeypatch, driver, build, message):
    machine(driver, build, no_kernel_image)
    if build == "missing":
        monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.warns(UnstallWarning, match=message):
        assert choose_device("auto") == "cpu"
    with pytest.raises(ArgumentError, match=message):
        choose_device("cuda")


def test_a_model_too_large_is_told_what_would_fit(plan):
    with pytest.raises(CapacityError, match=r'6\.00 GiB free.*12\.55 GiB.*would fit: quantize="int4"'):
        plan(6)
    assert plan(6, quantize="int4").context > 2048


def test_a_cache_too_large_is_told_a_size_that_fits(plan):
    with pytest.raises(CapacityError, match=r"cache_tokens=\d+") as refusal:
        plan(24, cache_tokens=10**6)
    tokens = int(str(refusal.value).partition("cache_tokens=")[2].split(";")[0].rstrip("."))
    assert plan(24, cache_tokens=tokens).limits.pages * 16 == tokens > 16000


def test_the_cache_takes_a_bounded_share_but_holds_a_whole_context(plan):
    token_bytes = 2 * LLAMA.kv_values_per_token
    assert 20 * GIB < plan(80).limits.pages * 16 * token_bytes < (80 - 12.55) / 2 * GIB
    assert plan(16).context == 4096


def test_the_float_type_suits_the_card(plan):
    assert plan(80, stored="float32").dtype == torch.bfloat16
    assert plan(80, stored="float32", dtype="float32").cache_dtype == torch.float32
    assert plan(80, (7, 5), stored="bfloat16").dtype == torch.float16
    with pytest.warns(UnstallWarning, match="no bfloat16"):
        assert plan(80, (7, 5), dtype="bfloat16").dtype == torch.float16
