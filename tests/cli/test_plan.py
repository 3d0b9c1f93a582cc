"""`unstall plan`, on folders that hold a config and nothing else."""

import json

import pytest
from typer.testing import CliRunner

import unstall
from tests.support.real_configs import write_config
from unstall.cli import app
from unstall.placement.catalogue import GPUS, find_gpu


def plan(folder, *flags):
    result = CliRunner().invoke(app, ["plan", str(folder), "--cpu-bandwidth", "40", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


def test_more_gpus_make_falcon_faster(tmp_path):
    folder = write_config(tmp_path, "falcon-40b")
    two, eight = (plan(folder, "--gpu", "a100-80g", "--gpus", count, "--json") for count in "28")
    assert [device["name"] for device in two["devices"]] == ["cuda:0", "cuda:1"]
    assert eight["expected_ms_per_token"][1] < two["expected_ms_per_token"][0] / 1.5
    in_turns = plan(folder, "--gpu", "a100-40g", "--gpus", "4", "--tensor-parallel", "1", "--json")
    assert in_turns["layout"] == "split" and in_turns["floor_ms_per_token"] > 1.9 * two["floor_ms_per_token"]


def test_a_small_model_starts_small_on_a_large_gpu(tmp_path):
    smollm2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    smollm2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192}
    config = {"model_type": "llama", "tie_word_embeddings": True, "torch_dtype": "bfloat16", **smollm2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (gpu,) = plan(tmp_path, "--gpu", "h100", "--json")["devices"]
    assert gpu["bytes_at_start"] < 2 * 2**30 and gpu["bytes"] > 30 * 2**30
    assert f"starts with {gpu['bytes_at_start'] / 2**30:.2f} GiB" in " ".join(plan(tmp_path, "--gpu", "h100").split())


def test_a_model_that_fits_nowhere_is_an_answer(tmp_path):
    flags = (write_config(tmp_path, "llama-70b") / "config.json", "--gpu", "t4", "--ram", "32GB")
    answer, text = plan(*flags, "--json"), plan(*flags)
    assert [precision["fits"] for precision in answer["precisions"]] == [False, False, True]
    assert text.startswith("It does not fit.") and "With quantize='int4' it would fit" in " ".join(text.split())
    assert max(map(len, text.splitlines())) <= 80


def test_shards_that_do_not_fit_leave_the_split_that_loading_would_make(tmp_path):
    answer = plan(write_config(tmp_path, "falcon-40b"), "--gpu", "4090", "--gpus", "2", "--ram", "512", "--json")
    assert answer["fits"] and answer["layout"] == "split" and "shards do not fit" in answer["notes"][0]
    assert answer["precisions"][2]["layout"] == "ranks"


def test_ranks_that_would_be_slower_are_not_recommended(tmp_path):
    small = write_config(tmp_path, "replit-3b", d_model=1024)
    assert (
        "faster without --tensor-parallel"
        in plan(small, "--gpu", "h100", "--tensor-parallel", "2", "--json")["notes"][0]
    )


def test_any_gpu_can_be_described_by_its_figures(tmp_path):
    folder = write_config(tmp_path, "falcon-7b")
    known = plan(folder, "--gpu", "3090", "--json")
    for figures in (("24", "936"), ("24 GiB", "936GB/s"), ("24576mib", "0.936 TB/s")):
        described = plan(folder, "--vram", figures[0], "--bandwidth", figures[1], "--json")
        assert described["expected_ms_per_token"] == pytest.approx(known["expected_ms_per_token"])
    assert "71 attention heads" in plan(folder, "--gpu", "t4", "--gpus", "2", "--json")["notes"][0]


def test_this_machines_plan_is_what_loading_does(folder):
    answer = plan(folder, "--device", "cpu", "--cache-tokens", "128", "--json")
    with unstall.load(folder, device="cpu", cache_tokens=128) as model:
        assert [device["bytes"] for device in answer["devices"]] == [one.total for one in model.placement.devices]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "a1000"], "nearest are A100-40G.*--vram and --bandwidth"),
        (["--gpu", "a100-32g"], "nearest are A100-40G"),
        (["--vram", "24"], "both --vram and --bandwidth"),
        (["--vram", "24000", "--bandwidth", "900"], "counts GiB.*Add a unit"),
        (["--vram", "24", "--bandwidth", "0"], "--bandwidth must be GB/s"),
        (["--vram", "0", "--bandwidth", "900"], "more than 0"),
        (["--device", "gpu"], "--device must be"),
        (["--draft", "gpt2"], "no draft"),
        (["--gpu", "t4", "--gpus", "1", "--tensor-parallel", "2"], "needs that many GPUs"),
    ],
)
def test_a_mistake_names_its_cure(tmp_path, flags, message):
    with pytest.raises(unstall.UnstallError, match=message):
        plan(write_config(tmp_path, "falcon-7b"), *flags)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((gpu.name.lower(), gpu.name) for gpu in GPUS),
        ("a100 80gb", "A100-80G"),
        ("A10080G", "A100-80G"),
        ("a100", "A100-40G"),
        ("A100-80", "A100-80G"),
        ("v100 32", "V100-32G"),
        ("NVIDIA A100-SXM4-80GB", "A100-80G"),
        ("NVIDIA A100-PCIE-40GB", "A100-40G"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h200 141gb", "H200"),
        ("Tesla V100-SXM2-32GB", "V100-32G"),
        ("NVIDIA GeForce RTX 3060 Laptop GPU", "RTX 3060 Laptop"),
        ("rtx3060-desktop", "RTX 3060"),
        ("RTX_4090", "RTX 4090"),
        ("4060ti", "RTX 4060 Ti 16G"),
    ],
)
def test_names_match_in_any_case_and_spacing(typed, name):
    assert find_gpu(typed).name == name


AS_NVIDIA_SMI_WRITES = {
    "T4": ["Tesla T4"],
    "V100-16G": ["Tesla V100-SXM2-16GB", "Tesla V100-PCIE-16GB", "Tesla V100-FHHL-16GB"],
    "V100-32G": ["Tesla V100-SXM3-32GB", "Tesla V100-PCIE-32GB", "Tesla V100-DGXS-32GB"],
    "A100-40G": ["NVIDIA A100-SXM4-40GB", "A100-PCIE-40GB"],
    "A100-80G": ["NVIDIA A100-SXM4-80GB", "A100-SXM-80GB"],
    "A100-80G PCIe": ["NVIDIA A100 80GB PCIe"],
    "H100": ["NVIDIA H100 80GB HBM3"],
    "H200": ["NVIDIA H200", "NVIDIA H200 NVL"],
    "RTX 3060 Laptop": ["NVIDIA GeForce RTX 3060 Laptop GPU"],
    "RTX 4060 Laptop": ["NVIDIA GeForce RTX 4060 Laptop GPU"],
    "RTX 4060 Ti 16G": ["NVIDIA GeForce RTX 4060 Ti"],
    "RTX A6000": ["NVIDIA RTX A6000"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation", "NVIDIA RTX 6000 Ada Gene..."],
}


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_every_gpu_is_found_as_nvidia_smi_writes_it(gpu):
    brand = "NVIDIA GeForce" if gpu.name.startswith("RTX") else "NVIDIA"
    for name in AS_NVIDIA_SMI_WRITES.get(gpu.name, [f"{brand} {gpu.name}"]):
        assert find_gpu(name) == gpu
        assert find_gpu(f"GPU 0: {name} (UUID: GPU-5c89852c-d268-c3f3-1b07-005d5ae1dc3f)\r\n") == gpu


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NVIDIA GeForce RTX 3060 ...", "cut short"),
        ("NVIDIA A100-SXM...", "cut short"),
        ("Quadro RTX 6000", "no GPU called"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "no GPU called"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "no GPU called"),
    ],
)
def test_a_gpu_is_never_taken_for_another(name, message):
    with pytest.raises(unstall.UnstallError, match=message):
        find_gpu(name)
