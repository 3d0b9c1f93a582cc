"""A PowerInfer file on a small GPU, with PowerInfer's own flags. Here the torch back end stands in for the GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest

import unstall
from tests.support.gguf_files import write_powerinfer
from tests.support.real_configs import write_config
from unstall import UnstallWarning

SIZES = {"width": 256, "mlp_width": 1024, "layers": 3}
FLAGS = ["-n", "128", "-t", "8", "--vram-budget", "5", "-p", "Once upon a time"]
IDS = list(range(3, 40))


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "unstall", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module", params=[False, True], ids=["no statistics", "statistics"])
def file(request, tmp_path_factory):
    return write_powerinfer(tmp_path_factory.mktemp("powerinfer"), statistics=request.param, **SIZES)


def with_half_a_gpu(path, **keywords):
    """The budget holds the working space and about two thirds of the weights."""
    keywords |= {"backend": "torch", "device": "cpu", "cache_tokens": 256}
    with unstall.load(path, **keywords) as whole:
        (needed,) = whole.placement.devices
    budget = needed.total - needed.working // 2 - needed.weights // 3
    with pytest.warns(UnstallWarning, match="so the CPU holds") as said:
        model = unstall.load(path, vram_budget=f"{budget}B", **keywords)
    assert len(said) == 1
    return model, budget


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_file_runs_with_those_flags(file, quantize):
    done = command("run", "-m", file.path, *FLAGS, *["--quantize", quantize] * bool(quantize))
    with unstall.load(file.path, quantize=quantize, device="cpu") as model:
        on_cpu = "vram_budget has no effect" in done.stderr
        assert on_cpu != ("cuda:0" in done.stderr)  # never in silence
        assert not on_cpu or done.stdout == model.generate("Once upon a time", max_new_tokens=128).text + "\n"
        assert {part.encoding for part in model.placement.parts if "layers" in part.name} == {quantize or "float16"}


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_budget_holds_and_is_filled(file, quantize):
    model, budget = with_half_a_gpu(file.path, quantize=quantize)
    with model:
        host, gpu = model.placement.devices
        assert gpu.total <= budget
        # Attention saves most for its bytes, so it goes first. The CPU's cache is left with an id for each token.
        assert host.cache == 4 * model.placement.cache_tokens
        assert file.counts is None or gpu.total > 0.7 * budget
        assert host.weights + gpu.weights == pytest.approx(model.placement.weight_bytes, rel=0.05)
        assert any(part.detail == "hot neurons" for part in model.placement.parts) == (file.counts is not None)
        assert len(model.generate("Once upon a time", max_new_tokens=16, ignore_eos=True).token_ids) == 16


def test_the_split_gives_the_unsplit_models_result(file):
    model, _ = with_half_a_gpu(file.path, dtype="float32")
    with model, unstall.load(file.path, dtype="float32", device="cpu") as unsplit:
        np.testing.assert_allclose(model.logits(IDS), unsplit.logits(IDS), atol=2e-4)
        ours, theirs = (
            one.generate_batch(["Once upon a time", IDS], max_new_tokens=12, temperature=0.8, seed=1)
            for one in (model, unsplit)
        )
        assert [completion.token_ids for completion in ours] == [completion.token_ids for completion in theirs]


def test_with_every_neuron_predicted_the_sparse_path_matches_the_dense_one(tmp_path):
    file = write_powerinfer(tmp_path, all_active=True, statistics=True, **SIZES)
    with unstall.load(file.dense, activation="relu", dtype="float32", backend="torch", device="cpu") as dense:
        expected = dense.logits(IDS)
    for model in (
        unstall.load(file.path, dtype="float32", device="cpu"),
        with_half_a_gpu(file.path, dtype="float32")[0],
    ):
        with model:
            np.testing.assert_allclose(model.logits(IDS), expected, atol=2e-4)


def test_plan_says_beforehand_that_the_cpu_is_the_bottleneck_and_that_four_bits_help_most(tmp_path):
    laptop = ["--gpu", "RTX 3060 Laptop", "--vram-budget", "5", "-t", "8", "--ram", "32", "--cpu-bandwidth", "40"]
    plan = json.loads(command("plan", write_config(tmp_path, "llama-13b"), *laptop, "--json").stdout)
    assert plan["bottleneck"] == "cpu" and "quantize='int4' would put" in plan["notes"][0]
    host, gpu = plan["devices"]
    assert 4.4 * 2**30 < gpu["bytes"] <= 5 * 2**30 < host["bytes"]
    four_bits = plan["precisions"][2]
    assert four_bits["devices"][1]["weight_bytes"] > four_bits["devices"][0]["weight_bytes"]
    assert four_bits["expected_ms_per_token"][1] < plan["expected_ms_per_token"][0] / 3


def test_a_quantised_files_neurons_are_divided_in_its_own_blocks(tmp_path):
    file = write_powerinfer(tmp_path, kind="Q4_0", all_active=True, statistics=True, **SIZES)
    model, _ = with_half_a_gpu(file.path)
    with model, unstall.load(file.path, dtype="float32", device="cpu") as decoded:
        assert {part.encoding for part in model.placement.parts if part.detail.endswith("neurons")} == {"q4_0"}
        assert np.corrcoef(model.logits(IDS).ravel(), decoded.logits(IDS).ravel())[0, 1] > 0.995
