"""Replit's code model, sampled with caching switched off, and then with its Triton attention switched on.

What a broken Triton toolchain costs on a GPU is tested in tests/gpu/test_toolchain.py.
"""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import unstall
from tests.cli.test_plan import plan
from tests.doctor.cases import ONE_CORE, faults, finding
from tests.hf.pairs import assert_same_output, record_steps
from tests.support.old_checkpoints import write_replit
from tests.support.real_configs import write_config
from unstall.cli import app
from unstall.doctor.machine import with_gpus
from unstall.hf import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PROMPT = "def f():\n    return"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", params=["early", "current"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replit-code")
    return folder, write_replit(folder, early=request.param == "early")


def test_the_script_samples_and_no_token_is_computed_twice(checkpoint, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint[0], trust_remote_code=True)
    config = AutoConfig.from_pretrained(checkpoint[0], trust_remote_code=True)
    config.attn_config["attn_impl"] = "triton"
    model = AutoModelForCausalLM.from_pretrained(checkpoint[0], config=config, trust_remote_code=True, draft=None)
    model.to(device=DEVICE, dtype=torch.bfloat16)
    steps = record_steps(model, monkeypatch)

    torch.manual_seed(0)
    x = tokenizer.encode(PROMPT, return_tensors="pt").to(device=DEVICE)
    y = model.generate(
        x,
        max_length=256,
        do_sample=True,
        top_p=0.95,
        top_k=4,
        temperature=0.2,
        use_cache=False,
        num_return_sequences=1,
        eos_token_id=tokenizer.eos_token_id,
    )
    code = tokenizer.decode(y[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    assert code.startswith(PROMPT) and model.dtype == torch.bfloat16
    assert y.shape[1] == 256 or y[0, -1] == tokenizer.eos_token_id
    assert sum(len(step.tokens) for step in steps) <= y.shape[1]


def test_the_attention_setting_changes_nothing(checkpoint):
    folder, original = checkpoint
    model = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, init_device="meta", attn_impl="triton", dtype=torch.float32, device_map="cpu"
    )
    x = AutoTokenizer.from_pretrained(folder).encode(PROMPT, return_tensors="pt")
    call = {"max_length": 48, "use_cache": False, "return_dict_in_generate": True, "output_scores": True}
    assert_same_output(model.generate(x, **call), original.generate(x, **call))


@pytest.mark.usefixtures("machine")
def test_the_doctor_says_why_the_script_was_slow_in_transformers(checkpoint):
    call = {"do_sample": True, "top_p": 0.95, "top_k": 4, "temperature": 0.2, "use_cache": False, "max_new_tokens": 6}
    report = unstall.diagnose(checkpoint[1], **call)
    assert {"cache-unused", "wide-weights"} <= faults(report)
    assert "17, 18 tokens where 1 would do" in finding(report, "cache-unused").evidence


def test_the_doctor_names_the_cause_of_the_import_error_and_its_cure(tmp_path, monkeypatch):
    """The doctor's child process imports this in place of Triton. Its interpreter stands in for a GPU."""
    (tmp_path / "triton.py").write_text("raise ImportError('launcher.so: undefined symbol: cuLaunchKernel')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("unstall.doctor.machine.examine_machine", lambda: with_gpus(ONE_CORE))
    (found,) = json.loads(CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False).stdout)["findings"]
    assert found["id"] == "toolchain-broken"
    assert "cuLaunchKernel" in found["evidence"] and "TRITON_LIBCUDA_PATH" in found["fix"]


def test_the_milliseconds_question_is_answered_with_no_weights_no_gpu_and_no_torch(tmp_path):
    folder = write_config(tmp_path, "replit-3b")
    script = "import sys; sys.modules['torch'] = None; from unstall.cli import main; main()"
    line = [sys.executable, "-c", script, "plan", folder, "--gpu", "A100-80G", "--json"]
    a100, v100 = json.loads(subprocess.check_output(line)), plan(folder, "--gpu", "v100 32gb", "--json")
    assert a100["floor_ms_per_token"] == pytest.approx(1000 * 2 * 2.6e9 / 2039e9, rel=0.01)
    assert a100["floor_ms_per_token"] < a100["expected_ms_per_token"][0] < a100["expected_ms_per_token"][1] < 7
    assert (a100["bottleneck"], a100["precision"], a100["estimate"]) == ("cuda:0", "bfloat16", True)
    assert v100["floor_ms_per_token"] == pytest.approx(a100["floor_ms_per_token"] * 2039 / 900)
    assert v100["devices"][0]["best_effort"] and "best-effort" in " ".join(v100["basis"])
    floors = [precision["floor_ms_per_token"] for precision in a100["precisions"]]
    assert floors == sorted(floors, reverse=True) and len(set(floors)) == 3
