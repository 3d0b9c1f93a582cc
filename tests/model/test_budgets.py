"""`vram_budget` and `tensor_parallel` as people type them. The torch back end stands in for a GPU."""

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import tiny
from unstall import UnstallError, UnstallWarning
from unstall.load_options import LoadOptions

STAND_IN = {"backend": "torch", "device": "cpu", "dtype": "float32", "cache_tokens": 64}


@pytest.mark.parametrize(
    ("typed", "size"),
    [(5, 5 * 2**30), ("5", 5 * 2**30), (0.5, 2**29), (" 5 GiB ", 5 * 2**30), ("5gb", 5e9), ("4500M", 4.5e9), (0, 0)],
)
def test_sizes(typed, size):
    assert LoadOptions.checked(vram_budget=typed).vram_budget == size


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vram_budget": -1}, "vram_budget must be"),
        ({"vram_budget": float("nan")}, "vram_budget must be"),
        ({"vram_budget": True}, "vram_budget must be"),
        ({"vram_budget": "5,5 GB"}, "GiB as a number"),
        ({"vram_budget": 4500}, "counts GiB.*'4500M'"),
        ({"tensor_parallel": 0}, "tensor_parallel must be"),
        ({"tensor_parallel": "2"}, "tensor_parallel must be"),
    ],
)
def test_bad_values(folder, keywords, message):
    with pytest.raises(ValueError, match=message):
        unstall.load(folder, **keywords)


@pytest.mark.parametrize("budget", [0, "10KB"])
def test_a_budget_too_small_for_one_layer_runs_on_the_cpu(folder, budget):
    with pytest.warns(UnstallWarning, match="runs on the CPU.*one layer needs"):
        model = unstall.load(folder, vram_budget=budget, **STAND_IN)
    assert model.placement.backend == "native" and "one layer needs" in str(model.placement)
    assert len(model.generate("Hello", max_new_tokens=3, ignore_eos=True).token_ids) == 3


def test_a_draft_model_counts_towards_the_budget(folder):
    with unstall.load(folder, **STAND_IN) as whole:
        (alone,), expected = whole.placement.devices, whole.generate("Hello", max_new_tokens=20).token_ids
    with pytest.warns(UnstallWarning, match="Of the draft model.*CPU"):
        model = unstall.load(folder, vram_budget=f"{alone.total * 3 // 2}B", draft=folder, **STAND_IN)
    (target,) = model.placement.devices
    assert model.placement.backend == "torch" and alone.total == target.total <= target.budget < 1.5 * alone.total
    assert model.generate("Hello", max_new_tokens=20).token_ids == expected


@pytest.mark.parametrize(("backend", "layout"), [("torch", "split"), ("native", "native")])
def test_heads_that_do_not_divide_take_another_way(backend, layout):
    folder, ids = tiny("llama").folder, list(range(20))
    with pytest.warns(UnstallWarning, match="do not divide among 3 ranks.*tensor_parallel=2 would work"):
        model = unstall.load(folder, tensor_parallel=3, **STAND_IN | {"backend": backend})
    assert model.placement.backend == layout
    with model, unstall.load(folder, **STAND_IN) as whole:
        np.testing.assert_allclose(model.logits(ids), whole.logits(ids), atol=1e-4)


def test_a_launcher_with_another_count_is_refused(folder, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnstallError, match="torchrun has started 4 processes"):
        unstall.load(folder, tensor_parallel=2, device="cpu")


def test_a_model_in_memory_cannot_be_sharded():
    with pytest.raises(UnstallError, match="Load it by name"):
        unstall.hf.accelerate(tiny("llama").model, tensor_parallel=2)
