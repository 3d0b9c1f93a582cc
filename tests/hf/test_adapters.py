"""Saved LoRA adapters: the same script must run the same adapter as with PEFT and transformers."""

import peft
import pytest
import torch

from tests.hf.pairs import load
from tests.support.checkpoints import random_model
from unstall import UnstallError, UnstallWarning
from unstall.hf import PeftModel

pytestmark = pytest.mark.filterwarnings("ignore:An adapter is merged", "ignore:::peft")
IDS = torch.tensor([[5, 9, 4, 30]])


def save_lora(folder, seed):
    model = random_model("llama")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return [save_lora(tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


def assert_same_run(script, distinct):
    """`script` yields a model wherever it would call it."""
    runs = []
    for base in (load(), random_model("llama")):
        runs.append([model(input_ids=IDS).logits.detach() for model in script(base)])
    torch.testing.assert_close(*runs, atol=2e-4, rtol=1e-4)
    assert len({round(logits[0, -1, 0].item(), 2) for logits in runs[1]}) == distinct


def test_a_peft_model_keeps_its_active_adapter_until_told(saved):
    def script(base):
        model = PeftModel.from_pretrained(base, saved[0], adapter_name="a", is_trainable=False)
        yield model
        model.load_adapter(model_id=saved[1], adapter_name="b")
        assert (model.active_adapter, model.active_adapters) == ("a", ["a"])
        yield model
        model.set_adapter("b")
        yield model
        with model.disable_adapter():
            with model.disable_adapter():
                yield model
            yield model
        yield model
        model.delete_adapter("b")
        yield model
        yield model.unload()

    assert_same_run(script, distinct=3)


def test_transformers_own_methods_activate_the_latest(saved):
    def script(model):
        model.load_adapter(saved[0])
        yield model
        model.load_adapter(saved[1], adapter_name="b")
        assert model.active_adapters() == ["b"]
        yield model
        model.disable_adapters()
        yield model
        model.enable_adapters()
        yield model
        model.set_adapter(["default"])
        yield model

    assert_same_run(script, distinct=3)


@pytest.mark.parametrize("names", [None, ["b"]])
def test_merging_keeps_the_active_or_the_named_adapter(saved, names):
    def script(base):
        model = PeftModel.from_pretrained(base, saved[0])
        model.load_adapter(saved[1], "b")
        yield model.merge_and_unload(adapter_names=names)

    assert_same_run(script, distinct=1)


def test_an_adapter_given_at_load_can_be_switched_off_with_a_warning(saved):
    model = load(adapter=saved[0])
    torch.testing.assert_close(model(IDS).logits, PeftModel.from_pretrained(load(), saved[0])(IDS).logits)
    with pytest.warns(UnstallWarning, match="each switch loads them again"), model.disable_adapter():
        torch.testing.assert_close(model(IDS).logits, load()(IDS).logits)


def test_a_folder_that_was_saved_again_is_read_again(saved, tmp_path):
    model = load(adapter=save_lora(tmp_path, seed=1))
    model.load_adapter(save_lora(tmp_path, seed=2))
    torch.testing.assert_close(model(IDS).logits, load(adapter=saved[1])(IDS).logits)


def test_a_mistake_is_refused_and_changes_nothing(saved, tmp_path):
    with pytest.raises(ValueError, match="has no adapter"):
        load().disable_adapters()
    model = PeftModel.from_pretrained(load(), saved[0], "a")
    model.load_adapter(saved[1], "b")
    inside = model.unstall_model
    for message, mistake in {
        r"no adapter 'c'.*\['a', 'b'\]": lambda: model.set_adapter("c"),
        "several active adapters": lambda: model.set_adapter(["a", "b"]),
        "not a PEFT adapter": lambda: model.load_adapter(tmp_path, "c"),
        "is_trainable": lambda: PeftModel.from_pretrained(model, saved[1], is_trainable=True),
        r"import PeftModel from unstall\.hf": lambda: peft.PeftModel.from_pretrained(model, saved[1]),
        "on top of one": lambda: PeftModel.from_pretrained(model.merge_and_unload(), saved[1]),
    }.items():
        with pytest.raises(UnstallError, match=message):
            mistake()
    assert model.unstall_model is inside and not hasattr(model, "peft_config")
