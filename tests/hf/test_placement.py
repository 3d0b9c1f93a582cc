"""The drop-in on a model that is split or sharded. The torch back end stands in for a GPU."""

import copy

import pytest
import torch

from tests.hf.pairs import assert_same_output, load, padded
from tests.support.checkpoints import tiny
from unstall import UnstallWarning
from unstall.hf.keywords import take_running

INPUTS = padded([[5, 9, 4, 30], [7, 8]], pad=0)
CALL = {"max_new_tokens": 6, "num_beams": 2, "pad_token_id": 0, "return_dict_in_generate": True, "output_scores": True}


def test_a_split_model_gives_transformers_result():
    keywords = {"backend": "torch", "cache_tokens": 256}
    (whole,) = load(**keywords).unstall_model.placement.devices
    with pytest.warns(UnstallWarning, match="so the CPU holds"):
        model = load(vram_budget=f"{whole.total * 5 // 12}B", **keywords)
    assert_same_output(model.generate(**INPUTS, **CALL), tiny("llama").model.generate(**INPUTS, **CALL))


def test_ranks_merge_an_adapter_into_their_own_shards(tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(tiny("llama").model), config).eval()
    tuned.save_pretrained(tmp_path)
    model = load(tensor_parallel=2, adapter=tmp_path, cache_tokens=256)
    with model.unstall_model:
        assert model.unstall_model.placement.backend == "ranks"
        assert_same_output(model.generate(**INPUTS, **CALL), tuned.generate(**INPUTS, **CALL))


def test_a_map_over_several_devices_allows_each_within_its_max_memory():
    keywords = {"device_map": {"model.layers.0": 1, "model.layers.1": 2, "lm_head": "cpu"}, "max_memory": {2: "5GiB"}}
    with pytest.warns(UnstallWarning, match="chooses which layers"):
        running, _ = take_running(keywords)
    assert running["device"] == "cuda:1" and list(running["allowances"]) == ["cuda:1", "cuda:2", "cpu"]
    assert running["allowances"]["cuda:2"] == 5 * 2**30
