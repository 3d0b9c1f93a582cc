"""`accelerate`, on the models of transformers and PEFT."""

import peft
import pytest
import torch
import transformers

from tests.hf.pairs import assert_same_output, padded, record_steps
from tests.support.checkpoints import random_model
from unstall import UnstallError, UnstallWarning
from unstall.hf import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:accelerate keeps", "ignore:::peft")
CALL = {**padded([[5, 9, 4, 30], [8]], 0), "max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}


def with_lora(variant, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(random_model(variant), config).eval()
    for name, weight in model.named_parameters():
        if "magnitude" in name:
            weight.data *= 1.5
    return model


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gpt-neox", "falcon-40b", "mpt", "opt-350m", "gemma3-multimodal"])
def test_generate_runs_on_unstall_with_the_same_result(variant, monkeypatch):
    model = random_model(variant)
    expected = model.generate(**CALL)
    with pytest.warns(UnstallWarning, match=r"own copy of the weights, [\d.]+ [KM]iB on cpu") as caught:
        assert accelerate(model, threads=1) is model
    assert len(caught) == 1
    steps = record_steps(model, monkeypatch)
    assert_same_output(model.generate(**CALL), expected)
    assert steps and isinstance(model, transformers.PreTrainedModel)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
        ("opt", {"target_modules": ["v_proj", "fc1"], "lora_bias": True}),
    ],
)
def test_a_peft_model_is_merged_and_followed(variant, settings):
    model = with_lora(variant, **settings)
    adapted = model.generate(**CALL)
    with model.disable_adapter():
        plain = model.generate(**CALL)
    assert not adapted.scores[0].allclose(plain.scores[0], atol=1e-2)
    assert_same_output(accelerate(model).generate(**CALL), adapted)
    with model.disable_adapter(), pytest.warns(UnstallWarning, match="changed since accelerate"):
        assert_same_output(model.generate(**CALL), plain)


def test_later_changes_to_the_weights_are_noticed():
    model = accelerate(random_model("llama"))
    model.lm_head.weight.neg_()
    with pytest.warns(UnstallWarning, match="changed since accelerate"):
        ours = model.generate(**CALL)
    del model.generate, model.unstall_model
    assert_same_output(ours, model.generate(**CALL))


def test_a_copy_that_fails_is_made_again_later():
    model = with_lora("llama", use_dora=True)
    expected = model.generate(**CALL)
    model.add_adapter("other", peft.LoraConfig())
    accelerate(model)
    model.base_model.set_adapter(["default", "other"])
    with pytest.warns(UnstallWarning, match="changed since"), pytest.raises(UnstallError, match="DoRA together"):
        model.generate(**CALL)
    model.set_adapter("default")
    with pytest.warns(UnstallWarning, match="changed since"):
        assert_same_output(model.generate(**CALL), expected)


def test_it_quantises_and_reads_half_precision():
    model = accelerate(random_model("llama").bfloat16(), quantize="int8")
    assert {part.encoding for part in model.unstall_model.placement.parts} == {"int8"}
    expected = random_model("llama").bfloat16().float().generate(**CALL).scores[0]
    error = model.generate(**CALL).scores[0] - expected
    # The logits' deviation is 1. Rounding to int8 leaves an error of 0.02, and of 0.08 at most.
    assert error.square().mean().sqrt() < 0.03 and error.abs().max() < 0.11


def test_what_it_cannot_copy_is_refused_and_left_alone():
    ia3 = peft.get_peft_model(random_model("llama"), peft.IA3Config())
    for model in (ia3, with_lora("llama", lora_bias=True), random_model("llama").to("meta"), torch.nn.Linear(1, 1)):
        with pytest.raises(UnstallError):
            accelerate(model)
        assert "generate" not in vars(model)
