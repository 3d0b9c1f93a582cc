"""Folders and repositories that bring their own adapter, against what transformers loads from them with PEFT."""

import shutil

import peft
import pytest
import torch
import transformers

import unstall
import unstall.hf
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    edit_json,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.gguf_files import gguf_model, write_gguf
from tests.support.hub import NAME, serving
from tests.support.tokenizers import write_byte_level, write_llama_pieces
from unstall.core.errors import CheckpointError, UnstallWarning, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning", "ignore:::peft")
IDS = some_ids(8)


@pytest.fixture
def base(tmp_path):
    return write_byte_level(copy_of("llama", tmp_path / "base"))


@pytest.fixture
def adapter(base, tmp_path):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(random_model("llama"), config).save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(base))
    return tmp_path / "adapter"


@pytest.fixture
def hub(adapter, tmp_path, monkeypatch):
    with serving(adapter, tmp_path / "cache", monkeypatch) as served:
        yield served


def ours(source, **keywords):
    return reference_logits(checkpoint_of(source, **keywords), IDS)


def theirs(folder):
    logits = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), IDS)
    assert abs(logits - oracle_logits(tiny("llama").model, IDS)).max() > 0.1  # it is not the base model
    return logits


def add_whole_model(folder):
    """With other weights than the base's, to tell which were used. Returns its logits."""
    model = random_model("llama", seed=5)
    model.save_pretrained(folder)
    return oracle_logits(model, IDS)


def test_a_whole_model_with_an_adapter_gives_the_fine_tune(adapter):
    alone = add_whole_model(adapter)
    with unstall.load(adapter, dtype="float32", device="cpu", threads=1) as model:
        assert_same_logits(model.logits(IDS), theirs(adapter))
        assert abs(model.logits(IDS) - alone).max() > 0.1
    assert_same_logits(ours(adapter, adapter=adapter), theirs(adapter))  # and is not merged twice
    for none in (False, "none"):
        assert_same_logits(ours(adapter, adapter=none), alone)
    assert checkpoint_of(adapter).identity() != checkpoint_of(adapter, adapter=False).identity()


def test_an_adapters_folder_loads_its_base(adapter, base):
    assert_same_logits(ours(adapter), theirs(adapter))
    assert_same_logits(ours(adapter, adapter=False), ours(base))
    assert checkpoint_of(adapter).tokenizer.size == checkpoint_of(base).tokenizer.size
    write_llama_pieces(adapter)
    assert checkpoint_of(adapter).tokenizer.size == 318 != checkpoint_of(base).tokenizer.size


def test_an_adapters_hub_name_loads_its_base_and_then_needs_no_request(hub, adapter):
    assert_same_logits(ours(NAME), theirs(adapter))
    hub.requests.clear()
    assert_same_logits(ours(NAME), theirs(adapter))
    assert hub.requests == []
    assert_same_logits(ours(NAME, hub={"local_files_only": True}), theirs(adapter))


def test_a_base_on_the_hub(adapter, base, tmp_path, monkeypatch):
    expected = theirs(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME)
    with serving(base, tmp_path / "cache", monkeypatch):
        assert_same_logits(ours(adapter), expected)


def test_a_repository_with_both_takes_the_base_as_its_own_weights_may_be_merged(hub, adapter):
    expected = theirs(adapter)
    add_whole_model(adapter)
    assert_same_logits(ours(NAME), expected)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("trouble", ["missing", "quantised"])
def test_a_repository_whose_base_cannot_run_gives_its_own_weights_with_a_warning(trouble, hub, adapter, base):
    alone = add_whole_model(adapter)
    if trouble == "missing":
        shutil.rmtree(base)
    else:
        edit_json(base / "config.json", quantization_config={"load_in_4bit": True})
    with pytest.warns(UnstallWarning, match="own weights are used.*adapter=False"):
        assert_same_logits(ours(NAME), alone)
    assert_same_logits(ours(NAME, adapter=False), alone)


def test_a_model_whose_adapter_cannot_be_merged(adapter):
    alone = add_whole_model(adapter)
    edit_json(adapter / "adapter_config.json", peft_type="IA3")
    with pytest.raises(UnsupportedError, match=r"IA3.*adapter=False"):
        checkpoint_of(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.warns(UnstallWarning, match="not the adapter's weights"):
        assert_same_logits(ours(adapter), alone)


def test_an_adapter_with_no_usable_base(adapter):
    for named, cause in ((None, "does not name its base"), (str(adapter), "is an adapter too")):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
        with pytest.raises(CheckpointError, match=f"{cause}.*with adapter="):
            checkpoint_of(adapter)


def test_a_gguf_file_beside_an_adapter_is_still_the_model(adapter):
    path = write_gguf(adapter / "merged.gguf", gguf_model("llama", seed=5))
    assert_same_logits(ours(adapter), ours(path))


def test_the_drop_in_loads_an_adapters_folder(adapter, base):
    model = unstall.hf.AutoModelForCausalLM.from_pretrained(adapter, dtype="float32", threads=1, use_cache=True)
    assert_same_logits(model(torch.tensor([IDS])).logits[0].numpy(), theirs(adapter))
    with pytest.warns(UnstallWarning, match="loads them again"):
        model.disable_adapters()
    assert_same_logits(model(torch.tensor([IDS])).logits[0].numpy(), ours(base))


def test_a_pipeline_takes_the_tokenizer_of_an_adapters_base(adapter):
    keywords = {"max_new_tokens": 4, "do_sample": False, "return_tensors": True}
    results = [
        library.pipeline("text-generation", model=str(adapter), dtype="float32")("Hello", **keywords)
        for library in (unstall.hf, transformers)
    ]
    assert results[0] == results[1]
