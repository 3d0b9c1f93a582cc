"""Faults planted in real models that transformers runs."""

import copy
import os
import timeit
from functools import partial

import pytest
import torch
import transformers

import unstall
from tests.doctor.cases import A100, DecodedEachTime, faults, finding
from tests.support.checkpoints import random_model, tiny
from unstall.doctor import with_torch
from unstall.doctor.records import HOST
from unstall.doctor.runs import Timing

pytestmark = [pytest.mark.usefixtures("machine"), pytest.mark.filterwarnings("ignore::unstall.UnstallWarning")]
SHORT = {"max_new_tokens": 6}


def paste(report, name, model):
    scope = {"model": model, "torch": torch, "unstall": unstall}
    exec(finding(report, name).fix, scope)
    return scope["model"]


def test_a_small_model_is_host_bound_and_wide_and_the_fixes_cure_it():
    model = random_model("llama")
    report = unstall.diagnose(model, **SHORT)
    assert faults(report) == {"host-bound", "wide-weights"}
    assert report.findings[0].id == "host-bound"
    assert report.to_dict()["model"]["step_tokens"] == [1, 1]
    model = paste(report, "host-bound", paste(report, "wide-weights", model))
    report = unstall.diagnose(model, **SHORT)
    assert (report.to_dict()["model"]["interface"], faults(report)) == ("accelerated", set())


def test_a_model_that_spends_its_time_in_arithmetic_has_no_fault():
    model = random_model("llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=1).bfloat16()
    ids = torch.full((4, 1), 5)
    with torch.no_grad():  # bfloat16 is far faster on some processors, so the batch is sized to this one
        while min(timeit.repeat(partial(model, ids), number=1, repeat=3)) < 0.04:
            ids = ids.repeat(2, 1)
    assert faults(unstall.diagnose(model, ids, **SHORT)) == set()


def test_a_cache_that_is_switched_on_and_never_used_is_found():
    model = random_model("falcon-40b")
    model.prepare_inputs_for_generation = lambda input_ids, **kwargs: {"input_ids": input_ids, "use_cache": False}
    assert model.generation_config.use_cache
    found = finding(unstall.diagnose(model, [[5] * 9] * 2, **SHORT), "cache-unused")
    assert "20, 22 tokens where 2 would do" in found.evidence and "accelerate" in found.fix


@pytest.mark.parametrize(
    ("keywords", "recomputes"), [({"use_cache": False}, True), ({"num_beams": 8}, False), ({"do_sample": True}, False)]
)
def test_the_callers_keywords_are_measured(keywords, recomputes):
    report = unstall.diagnose(tiny("gpt2").model, [5, 6], **SHORT, **keywords)
    fixes = [found.fix for found in report.findings if found.id == "cache-unused"]
    assert fixes == ["model.generate(input_ids, use_cache=True)"] * recomputes


def test_slow_quantised_layers_are_found_inside_pefts_wrapper():
    peft = pytest.importorskip("peft")
    model = random_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    for name, linear in list(mlp.named_children())[:3]:
        setattr(mlp, name, DecodedEachTime(linear))
    report = unstall.diagnose(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), **SHORT)
    assert "slow-quantization" in faults(report)
    assert report.to_dict()["model"]["quantization"]["share"] == 1


def test_layers_on_disk_are_found(tmp_path):
    pytest.importorskip("accelerate")
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), "cpu")
    folder = tiny("llama").folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    report = unstall.diagnose(model, **SHORT)
    assert {part["name"]: part["device"] for part in report.to_dict()["model"]["weights"]} == {
        "embedding": "cpu",
        "layers.0": "cpu",
        "layers.1": "disk",
        "head": "cpu",
    }
    assert "on disk" in finding(report, "layers-on-cpu").evidence
    assert paste(report, "layers-on-cpu", model).is_loaded_in_4bit


def test_an_idle_gpu_and_too_many_threads_are_found(machine):
    machine(cards=(A100,))
    torch.set_num_threads(2)
    try:
        report = unstall.diagnose(random_model("llama", num_hidden_layers=1), **SHORT)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert finding(report, "thread-mismatch").fix == "torch.set_num_threads(1)"
    assert finding(report, "gpu-unused").fix == 'model = model.to("cuda")'


def test_a_family_that_unstall_lacks_is_measured_and_not_sent_to_unstall():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.PhimoeConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=8, **sizes)
    report = unstall.diagnose(transformers.PhimoeForCausalLM(config).eval(), [[5, 6], [7, 8]], **SHORT)
    assert "unstall" not in finding(report, "host-bound").fix
    layer = report.to_dict()["model"]["weights"][1]
    assert layer["bytes"] - layer["read_bytes"] == 8 * (6 / 8) ** 2 * 3 * 32 * 64 * 4  # experts that neither token uses


@pytest.mark.parametrize("fails_at", [None, 12])
def test_the_model_is_left_as_it_was(machine, fails_at):
    machine(cores=2, cpus=2)
    model, calls = random_model("gpt2").train(), []

    def processor(ids, scores):
        calls.append(None)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return scores

    def state():
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training, set(vars(m))) for m in model.modules()]
        configs = (model.config.to_dict(), model.generation_config.to_dict())
        process = (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.autograd._profiler_enabled())
        return copy.deepcopy((hooks, configs, process, dict(os.environ)))

    before = state()
    keywords = {"do_sample": True, "cache_implementation": "static", "logits_processor": [processor], **SHORT}
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            unstall.diagnose(model, **keywords)
    else:
        assert "thread-mismatch" in faults(unstall.diagnose(model, **keywords))
    assert state() == before


def test_what_would_end_a_text_early_is_left_out():
    inputs = transformers.BatchEncoding({"input_ids": [[0, 5], [6, 7]], "attention_mask": [[0, 1], [1, 1]]})
    endings = {"eos_token_id": list(range(320)), "max_length": 3, "stopping_criteria": [lambda *_: True]}
    measured = unstall.diagnose(tiny("llama").model, inputs, **endings, max_new_tokens=7).to_dict()["model"]
    assert (measured["sequences"], len(measured["step_seconds"])) == (2, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": "Hello"}, "token ids, as in tokenizer"),
        ({"input_ids": [[1, 2], [3]]}, "token ids"),
        ({"input_ids": [999]}, "token id 999"),
        ({"input_ids": [5] * 254}, "room for 2 tokens"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "attention_mask"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"model": "gpt2"}, "a loaded model"),
        ({"model": torch.nn.Linear(1, 1)}, "a loaded model"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(unstall.UnstallError, match=message) as refusal:
        unstall.diagnose(**{"model": tiny("llama").model, **arguments})
    assert isinstance(refusal.value, ValueError)


def test_a_running_profiler_is_not_disturbed():
    with torch.profiler.profile():
        with pytest.raises(unstall.UnstallError, match="already running"):
            unstall.diagnose(tiny("llama").model, **SHORT)
        assert torch.autograd._profiler_enabled()


def test_where_the_profiler_sees_no_kernels_a_gpus_busy_time_is_nvmls():
    def run(steps):
        for _ in range(steps):
            torch.ones(1)
            with_torch.mark_step()

    timing = Timing((0.02,) * 5, busy_cores=1)
    profile, notes = with_torch.profile(run, timing, on_gpu=True, offloaded=False, utilization=0.25)
    assert (profile.seconds[HOST], profile.calls, notes) == (pytest.approx(0.015), 1, (with_torch.NO_KERNELS,))
    with pytest.raises(unstall.UnstallError, match="nvidia-ml-py"):
        with_torch.profile(run, timing, on_gpu=True, offloaded=False, utilization=None)


def test_a_prompt_near_the_end_of_mpts_context_is_measured_in_the_room_that_is_left():
    model = tiny("mpt").model
    report = unstall.diagnose(model, [5] * (model.config.max_seq_len - 8))
    assert len(report.to_dict()["model"]["step_seconds"]) == 7


@pytest.mark.filterwarnings("ignore")  # torch means to drop this quantiser
def test_weights_that_torch_has_packed_are_seen():
    model = torch.ao.quantization.quantize_dynamic(random_model("llama"), {torch.nn.Linear}, torch.qint8)
    report = unstall.diagnose(model, **SHORT)
    assert "wide-weights" not in faults(report) and not any("accelerate" in found.fix for found in report.findings)


def test_a_generation_config_is_followed_and_left_alone_and_a_slip_is_named():
    config = transformers.GenerationConfig(use_cache=False, max_new_tokens=99)
    assert "cache-unused" in faults(unstall.diagnose(tiny("gpt2").model, generation_config=config, **SHORT))
    assert config.max_new_tokens == 99
    with pytest.raises(unstall.UnstallError, match="temprature"):
        unstall.diagnose(tiny("gpt2").model, temprature=1)
