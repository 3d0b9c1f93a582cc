"""The layouts that experts are stored in, and what is refused. `test_parity.py` has each family's logits."""

import json
import re
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import unstall
from tests.support.checkpoints import (
    MIXTURES,
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.matrix import cases
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.hf import AutoModelForCausalLM, accelerate

pytestmark = pytest.mark.filterwarnings("error:.*no use of", "ignore:accelerate keeps", "ignore:::peft")

IDS = some_ids(8)
USUAL = ["granite-moe", "glm4-moe", "lfm2-moe"]
SOME = cases(USUAL, [variant for variant in MIXTURES if variant not in USUAL])
EXPERTS = "model.layers.1.mlp.experts"


def fused(variant):
    return {name: tensor.numpy() for name, tensor in tiny(variant).model.state_dict().items()}


def saved(variant):
    return load_file(tiny(variant).folder / "model.safetensors")


def transposed(tensors):
    return {name: values.swapaxes(1, 2) if ".experts." in name else values for name, values in tensors.items()}


def write(variant, tensors, folder, **changes):
    copy_of(variant, folder, **changes)
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_gives_logits_of(model, folder, **keywords):
    assert_same_logits(reference_logits(checkpoint_of(folder, **keywords), IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize("variant", MIXTURES)
def test_fused_experts_give_the_same(variant, tmp_path):
    assert_gives_logits_of(tiny(variant).model, write(variant, fused(variant), tmp_path))


@pytest.mark.parametrize("neurons", [24, 48, 40], ids=["square gate_up", "square down", "neither"])
def test_qwen3_vls_experts_may_be_transposed_even_where_one_tensor_is_square(neurons, tmp_path):
    text = MIXTURES["qwen3-vl-moe"][1]["text_config"] | {"moe_intermediate_size": neurons}
    model = random_model("qwen3-vl-moe", text_config=text)
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for layout in (tensors, transposed(tensors)):
        assert_gives_logits_of(model, write("qwen3-vl-moe", layout, tmp_path, text_config=text))


def test_a_pickle_may_hold_its_experts_as_views(tmp_path):
    (folder := copy_of("qwen3-moe", tmp_path)).joinpath("model.safetensors").unlink()
    tensors = tiny("qwen3-moe").model.state_dict()
    views = {
        name: tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        for name, tensor in tensors.items()
        if tensor.ndim == 3
    }
    torch.save({**tensors, **views}, folder / "pytorch_model.bin")
    assert_gives_logits_of(tiny("qwen3-moe").model, folder)


@pytest.mark.parametrize("part", ["up", "down"])
def test_a_few_rows_of_a_fused_tensor_cost_only_themselves(part, tmp_path):
    model = random_model("qwen3-moe", num_hidden_layers=1, hidden_size=256, moe_intermediate_size=256)
    model.save_pretrained(tmp_path, save_original_format=False)
    source = checkpoint_of(tmp_path).open_weights()[f"layers.0.expert_{part}"]
    experts = model.model.layers[0].mlp.experts
    expected = (experts.gate_up_proj[:, 256:] if part == "up" else experts.down_proj).reshape(-1, 256)
    tracemalloc.start()
    rows = source.read(250, 260)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(rows, expected[250:260]) and peak < 4 * rows.nbytes


def without(tensors, pattern):
    return {name: values for name, values in tensors.items() if not re.search(pattern, name)}


@pytest.mark.parametrize(
    ("variant", "damage", "message"),
    [
        ("qwen3-moe", lambda: without(saved("qwen3-moe"), r"1\.mlp\.experts\.5\."), r"layers\.1\.mlp\.experts\.5\."),
        ("mixtral", lambda: without(saved("mixtral"), r"experts\.0\.w2"), r"block_sparse_moe\.experts\.0\.w2\.weight"),
        ("glm4-moe", lambda: without(saved("glm4-moe"), "correction"), "no tensor .*e_score_correction_bias"),
        ("olmoe", lambda: transposed(fused("olmoe")), r"experts\.\w+_proj\.weight has shape"),
        (
            "qwen3-moe",
            lambda: fused("qwen3-moe") | {f"{EXPERTS}.down_proj": fused("qwen3-moe")[f"{EXPERTS}.down_proj"][1:]},
            r"layers\.1\.mlp\.experts\.down_proj\.weight has shape \(7, 48, 24\)",
        ),
        (
            "qwen3-moe",
            lambda: {name.replace("experts", "switch_mlp"): values for name, values in fused("qwen3-moe").items()},
            r"layers\.0\.mlp has no experts in a layout that unstall recognises.*experts\.gate_up_proj",
        ),
    ],
)
def test_a_missing_expert_or_an_unknown_layout_is_named(variant, damage, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(write(variant, damage(), tmp_path)).open_weights()


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7.*from 1 to 6"),
        ("mixtral", {"num_experts": 7}, "num_experts is 7.*the same as num_local_experts"),
        ("mixtral", {"num_local_experts": 10**6}, "num_local_experts"),
        ("glm4-moe", {"n_group": 5}, "n_group is 5"),
        ("glm4-moe", {"n_group": 6, "topk_group": 1}, "topk_group is 1"),
    ],
)
def test_a_router_that_cannot_choose_is_named(variant, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        checkpoint_of(copy_of(variant, tmp_path, **changes))


@pytest.mark.parametrize(
    ("variant", "published"),
    [
        ("qwen3-moe", {"num_local_experts": ..., "num_experts": 8, "max_window_layers": 1, "sliding_window": None}),
        ("qwen2-moe", {"layer_types": ...}),
        ("glm4-moe", {"rope_parameters": ..., "rope_theta": 1e4, "partial_rotary_factor": 0.5}),
        ("minimax-m2", {"rope_parameters": ..., "rope_theta": 5e6, "rotary_dim": 8, "shared_intermediate_size": 0}),
    ],
)
def test_the_published_keys_give_the_same_spec(variant, published, tmp_path):
    assert checkpoint_of(copy_of(variant, tmp_path, **published)).spec == checkpoint_of(tiny(variant).folder).spec


def test_glms_drafting_layer_need_not_be_downloaded(tmp_path):
    folder = copy_of("glm4-moe", tmp_path, num_nextn_predict_layers=1)
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    shards = dict.fromkeys(saved("glm4-moe"), "own.safetensors") | {"model.layers.2.eh_proj.weight": "mtp.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_gives_logits_of(tiny("glm4-moe").model, folder)


def write_lora(folder, updates, **settings):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2, **settings}))
    parts = {
        f"base_model.model.{module}.lora_{name}.weight": values
        for module, pair in updates.items()
        for name, values in zip("BA", pair, strict=True)
    }
    save_file(parts, folder / "adapter_model.safetensors")
    return folder


def test_a_lora_on_separate_experts_and_the_router_is_merged(tmp_path):
    model, random = random_model("qwen3-moe"), np.random.default_rng(0)
    block = model.model.layers[1].mlp
    targets = {f"{EXPERTS}.{index}.up_proj": block.experts.gate_up_proj[index, 24:] for index in range(8)}
    targets["model.layers.1.mlp.gate"], updates = block.gate.weight, {}
    for module, weight in targets.items():
        left, right = (0.3 * random.standard_normal(shape, np.float32) for shape in ((len(weight), 2), (2, 48)))
        weight += torch.from_numpy(left @ right)
        updates[module] = left, right
    assert_gives_logits_of(model, tiny("qwen3-moe").folder, adapter=write_lora(tmp_path / "lora", updates))


def test_a_lora_on_fused_experts_is_refused_by_name(tmp_path):
    base, pair = write("qwen3-moe", fused("qwen3-moe"), tmp_path), (np.ones((24, 2)), np.ones((2, 48)))
    with pytest.raises(UnsupportedError, match=r"target_parameters.*merge_and_unload"):
        checkpoint_of(base, adapter=write_lora(tmp_path / "a", {EXPERTS: pair}, target_parameters=["down_proj"]))
    for index, module in enumerate((f"{EXPERTS}.0.up_proj", f"{EXPERTS}.gate_up_proj")):
        with pytest.raises(CheckpointError, match=re.escape(module.removeprefix("model."))):
            checkpoint_of(base, adapter=write_lora(tmp_path / str(index), {module: pair})).open_weights()


@pytest.mark.parametrize("variant", SOME)
def test_the_drop_in_and_accelerate_generate_transformers_tokens(variant):
    folder, theirs = tiny(variant)
    ids, how = torch.tensor([IDS]), {"max_new_tokens": 4, "do_sample": False}
    expected = theirs.generate(ids, **how, use_cache=False)  # its cache fails if the first layer has no mixer
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder, threads=1).generate(ids, **how), expected)
    assert torch.equal(accelerate(random_model(variant), threads=1).generate(ids, **how), expected)


@pytest.mark.parametrize("variant", SOME)
def test_quantised_weights_stay_near(variant):
    """A token whose choice of experts tips over moves far, so the median token is judged."""
    folder, model = tiny(variant)
    expected = oracle_logits(model, some_ids())
    # The tiny DeltaNet models are touchy: rounding only their weights, in transformers, already moves them by 0.08.
    for quantize, tolerance in (("int8", 0.15 if variant == "qwen3-next" else 0.1), ("int4", 0.6)):
        with unstall.load(folder, quantize=quantize, device="cpu", threads=1) as loaded:
            errors = np.linalg.norm(loaded.logits(some_ids()) - expected, axis=1)
        assert np.median(errors / np.linalg.norm(expected, axis=1)) < tolerance


def test_accelerate_follows_a_change_to_the_routers_bias():
    model, ids = accelerate(random_model("glm4-moe"), threads=1), torch.tensor([IDS])
    model.model.layers[1].mlp.gate.e_score_correction_bias.mul_(-9)
    with pytest.warns(unstall.UnstallWarning, match="changed since accelerate"):
        model.generate(ids, max_new_tokens=1)
    assert_same_logits(model.unstall_model.logits(IDS), oracle_logits(model, IDS))


def test_router_logits_are_refused_or_warned_of():
    model, ids = AutoModelForCausalLM.from_pretrained(tiny("mixtral").folder, threads=1), torch.tensor([IDS])
    for call in (model, model.generate):
        with pytest.raises(UnsupportedError, match="output_router_logits"):
            call(ids, output_router_logits=True)
    assert model.generate(ids, max_new_tokens=1, output_router_logits=False).shape == (1, 9)
    model.config.output_router_logits = True
    with pytest.warns(unstall.UnstallWarning, match="output_router_logits"):
        model(ids)
