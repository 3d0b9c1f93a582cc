"""Checkpoints that a quantiser wrote, against their twins in float32."""

import json
import pickle
import re
import subprocess
import sys
import warnings
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tests.support import prequantised as files
from tests.support.checkpoints import checkpoint_of, edit_json
from tests.support.hub import NAME, serving
from tests.support.matrix import cases
from tests.support.prequantised import FORMATS, LINEAR, compressed, gptq_config, original, save, write, written
from unstall.core.errors import CheckpointError, UnstallError, UnstallWarning, UnsupportedError
from unstall.ir.encodings import FLOAT32, Blocks, Precision
from unstall.passes.lower import lower
from unstall.passes.shard import Shard
from unstall.passes.sources import sources_for
from unstall.quant.supply import read_codes_for

pytestmark = pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")

UP, DOWN = (f"model.layers.1.mlp.{part}_proj" for part in ("up", "down"))


def labels(checkpoint):
    return {name: encoding.label for name, encoding in checkpoint.stored.items()}


def assert_same_weights(made, rank=None, **keywords):
    """Each weight as a back end reads it, in runs of rows that fall inside words and blocks."""
    checkpoint, found = checkpoint_of(made.folder, **keywords), []
    precision = Precision(FLOAT32, FLOAT32, FLOAT32, checkpoint.stored)
    shard = rank is not None and Shard(checkpoint.spec, checkpoint.stored, rank, 2)
    program = shard.program(precision) if shard else lower(checkpoint.spec, precision)
    for weights in (checkpoint.open_weights(), checkpoint_of(made.twin, **keywords).open_weights()):
        found.append(sources_for(program, shard.cut(weights) if shard else weights))
    for weight in program.weights:
        ours, theirs = (sources[weight.name] for sources in found)
        rows, runs = getattr(weight, "expert_rows", weight.shape[0]), []
        for first in range(0, weight.shape[0], rows):
            runs += [(first + start, first + min(start + 77, rows)) for start in range(0, rows, 77)]
        for run in runs:
            np.testing.assert_allclose(ours.read(*run), theirs.read(*run), rtol=1e-6, atol=1e-7, err_msg=weight.name)
            if isinstance(getattr(weight, "encoding", None), Blocks):
                codes = read_codes_for(weight, ours, *run)
                assert codes.encoding == weight.encoding
                np.testing.assert_array_equal(codes.unpack().decode(), ours.read(*run))
    return checkpoint


def expected_before_download(made):
    (made.folder / "model.safetensors").unlink()
    return checkpoint_of(made.folder).stored


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_keeps_its_codes_and_its_config_foretells_them(name, tmp_path):
    made = written(tmp_path, name)
    checkpoint = assert_same_weights(made)
    parts = ("q", "k", "v", "out", "gate", "up", "down")
    expected = {f"layers.{layer}.{part}": FORMATS[name].label for layer in (0, 1) for part in parts}
    if name.startswith("nf4"):  # its blocks run on from one row of 160 into the next
        assert labels(checkpoint) == expected | dict.fromkeys(("layers.0.down", "layers.1.down"), "nf4_g32")
    else:
        assert labels(checkpoint) == expected
        assert expected_before_download(made) == checkpoint.stored


_FAMILIES = [
    ("phi3", "awq"),  # fused qkv, and gate and up
    ("falcon-40b", "gptq-desc-act"),  # rows in another order
    ("gpt2", "gptq"),  # stored the other way round, until it is quantised
    ("qwen3.5", "fp8-blocks"),
    ("qwen3-moe", "gptq-desc-act"),
    ("qwen3-moe", "nvfp4-modelopt"),
    ("deepseek-v3", "fp8-blocks"),
]
_MORE_FAMILIES = [
    *((variant, "w4a16") for variant in ("gemma4", "granite-hybrid", "lfm2", "nemotron-h", "mixtral", "opt")),
    *(("llama-relu", name) for name in ("awq", "nf4", "w8a8", "nvfp4")),
    ("qwen3.5", "gptq-desc-act"),
]


@pytest.mark.parametrize(("variant", "name"), cases(_FAMILIES, _MORE_FAMILIES))
def test_families_that_fuse_cut_and_reorder_modules(variant, name, tmp_path):
    made = written(tmp_path, name, variant)
    stored = assert_same_weights(made).stored
    assert any(name.endswith("down") for name in stored) and any(name.endswith(".q") for name in stored)
    if variant != "deepseek-v3":  # whose narrowest rows are one block
        assert expected_before_download(made) == stored


@pytest.mark.parametrize("name", ["fp8-blocks", "fp8-whole", "w4a16", "nvfp4", "nf4-nested"])
def test_experts_in_one_tensor(name, tmp_path):
    stored = labels(assert_same_weights(written(tmp_path, name, "qwen3-moe", fused=True)))
    assert {stored[f"layers.1.expert_{part}"] for part in ("gate", "up", "down")} == {FORMATS[name].label}


def test_transposed_experts_in_a_multimodal_model_whose_tower_cannot_be_read(tmp_path):
    source = original("qwen3-vl-moe", fused=True)
    floats = files.load_file(source / "model.safetensors")
    save(
        tmp_path / "model.safetensors", {k: v.transpose(0, 2, 1) if ".experts." in k else v for k, v in floats.items()}
    )
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    made = write(tmp_path, tmp_path, FORMATS["fp8-blocks"].config, {LINEAR: files.fp8})
    made.rewrite({"model.visual.merger.linear_fc1.qweight": np.zeros(3, np.int32)})
    assert labels(assert_same_weights(made))["layers.0.expert_down"] == "fp8_g64"


@pytest.mark.parametrize("name", ["awq", "nvfp4", "w8a8"])
def test_a_ranks_shard(name, tmp_path):
    made = written(tmp_path, name)
    for rank in (0, 1):
        assert_same_weights(made, rank)
    again = pickle.loads(pickle.dumps(checkpoint_of(made.folder).reopener()))()
    assert again.stored == checkpoint_of(made.folder).stored


def test_formats_differ_by_module(tmp_path):
    layers = {"model.layers.0.self_attn.q_proj": "FP8", "model.layers.1.mlp": "NVFP4", "lm_head": "FP8"}
    whole, four_bits = FORMATS["fp8-whole"].write, FORMATS["nvfp4-modelopt"].write
    made = write(original("llama"), tmp_path, None, {r".*0.*q_proj|lm_head": whole, r".*1\.mlp.*": four_bits})
    made.rewrite({"model.layers.0.self_attn.k_proj.k_scale": np.ones((), "f4")})
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {k: {"quant_algo": v} for k, v in layers.items()}}
    edit_json(made.folder / "hf_quant_config.json", quantization=settings)
    checkpoint = assert_same_weights(made)
    mlp = {f"layers.1.{part}": "nvfp4" for part in ("gate", "up", "down")}
    assert labels(checkpoint) == {"layers.0.q": "fp8_g128", "head": "fp8_g128", **mlp}
    assert expected_before_download(made) == checkpoint.stored


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("w4a16", compressed(["lm_head", "re:.*self_attn.*", "re:((.*)*)*x", "re:("], group_size=64)),
        ("awq", FORMATS["awq"].config | {"modules_to_not_convert": ["self_attn"]}),
        ("gptq", gptq_config(dynamic={r"-:.*\.self_attn\..*": {}})),
        ("nvfp4-modelopt", {"quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.*.self_attn*"]}),
    ],
)
def test_modules_that_the_quantiser_passed_over(name, config, tmp_path):
    made = written(tmp_path, name, config=config, first={".*self_attn.*": None})
    stored = assert_same_weights(made).stored
    assert {name.rpartition(".")[2] for name in stored} == {"gate", "up", "down"}
    assert expected_before_download(made) == stored


@pytest.mark.parametrize(
    "settings",
    [
        {"fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]},
        {"activation_scheme": "static", "weight_block_size": None, "modules_to_not_convert": None},
    ],
    ids=["deepseek", "minimax", "mistral"],
)
def test_fp8_as_its_publishers_declare_it(settings, tmp_path):
    config = json.loads((original("llama") / "config.json").read_text())
    edit_json(tmp_path / "config.json", **config, quantization_config={"quant_method": "fp8", **settings})
    assert labels(checkpoint_of(tmp_path))["layers.0.gate"] == "fp8_g128"


def test_an_early_gptq_checkpoint(tmp_path):
    """Its settings are in a file of their own, it claims a symmetry that it lacks, and each module has a bias."""
    made = written(tmp_path, "gptq-v2", config={})
    edit_json(made.folder / "quantize_config.json", bits=4, group_size=64, sym=True, checkpoint_format="gptq_v2")
    made.rewrite({f"{UP}.bias": np.zeros(160, np.float16), f"{UP}.g_idx": np.zeros(128, np.int32)})
    before = assert_same_weights(made).identity()
    edit_json(made.folder / "quantize_config.json", checkpoint_format="gptq")
    assert checkpoint_of(made.folder).identity() != before
    made.rewrite({f"{UP}.bias": np.ones(160, np.float16)})
    with pytest.warns(UnstallWarning, match="no use of.*up_proj.bias"):
        checkpoint_of(made.folder).open_weights()


def test_the_name_that_autogptq_gives_its_file(tmp_path):
    made = written(tmp_path, "gptq")
    (made.folder / "model.safetensors").rename(made.folder / "gptq_model-4bit-64g.safetensors")
    assert assert_same_weights(made).is_downloaded


def test_a_symmetric_file_marked_with_the_wrong_version(tmp_path):
    assert_same_weights(written(tmp_path, "gptq", first={LINEAR + "$": partial(files.gptq, less=0)}))


def test_an_expert_that_calibration_never_reached(tmp_path):
    made = written(tmp_path, "gptq-desc-act", "qwen3-moe", first={r".*experts\.1\..*": files.gptq})
    assert assert_same_weights(made).stored["layers.0.expert_up"].permuted


def test_a_float_copy_that_kept_its_quantisers_config(tmp_path):
    assert not assert_same_weights(written(tmp_path, "fp8-blocks", first={".*": None})).stored


@pytest.mark.parametrize("name", ["w4a16", None])
def test_compressed_tensors_first_key(name, tmp_path):
    """A pruned model has it too, and is floats."""
    made = written(tmp_path, "w4a16", config={}, first={} if name else {".*": None})
    settings = FORMATS[name].config if name else {"sparsity_config": {"format": "dense"}}
    edit_json(made.folder / "config.json", compression_config=settings)
    assert len(assert_same_weights(made).stored) == len(expected_before_download(made)) == (14 if name else 0)


def test_shards_that_part_a_module_are_downloaded_only_after_the_plan(tmp_path, monkeypatch):
    made = written(tmp_path, "awq")
    (made.folder / "model.safetensors").unlink()
    index = {key: f"model-{1 + key.endswith('scales')}-of-2.safetensors" for key in made.tensors}
    for shard in set(index.values()):
        save(made.folder / shard, {key: one for key, one in made.tensors.items() if index[key] == shard})
    edit_json(made.folder / "model.safetensors.index.json", weight_map=index)
    with serving(made.folder, tmp_path / "cache", monkeypatch) as hub:
        checkpoint = checkpoint_of(NAME)
        expected = checkpoint.stored
        assert expected and not any(name.endswith(".safetensors") for name in hub.downloads)
        checkpoint.download()
    assert checkpoint.stored == expected == assert_same_weights(made).stored


def test_a_pickle(tmp_path):
    import torch

    made = written(tmp_path, "gptq-desc-act")
    (made.folder / "model.safetensors").unlink()
    torch.save({key: torch.from_numpy(one) for key, one in made.tensors.items()}, made.folder / "pytorch_model.bin")
    assert_same_weights(made)


def test_a_gate_and_an_up_in_two_formats_are_decoded_with_a_warning(tmp_path):
    made = written(tmp_path, "gptq", first={UP: partial(files.gptq, bits=8)})
    with pytest.warns(UnstallWarning, match="2 of the quantised matrices.*different ways.*80.0 KiB"):
        stored = assert_same_weights(made).stored
    assert "layers.1.gate" not in stored and "layers.1.down" in stored


@pytest.mark.parametrize(("key", "power"), [(f"{DOWN}.pre_quant_scale", 1), ("model.layers.1.mlp.act.scales", -1)])
def test_scales_of_the_inputs_are_applied(key, power, tmp_path):
    made, scales = written(tmp_path, "awq"), np.linspace(0.5, 2, 160, dtype=np.float32)
    made.rewrite({key: scales})
    floats = files.load_file(made.twin / "model.safetensors")
    save(made.twin / "model.safetensors", floats | {f"{DOWN}.weight": floats[f"{DOWN}.weight"] * scales**power})
    with pytest.warns(UnstallWarning, match="1 of the quantised matrices.*a scale for each input"):
        assert_same_weights(made)


def test_an_adapter_is_merged_into_the_matrices_that_it_changes(tmp_path):
    made, rng = written(tmp_path, "nf4-nested"), np.random.default_rng(0)
    edit_json(tmp_path / "adapter_config.json", r=2, lora_alpha=4)
    shapes, module = {"A": (2, 128), "B": (64, 2)}, "base_model.model.model.layers.0.self_attn.v_proj"
    parts = {f"{module}.lora_{part}.weight": rng.random(shape, np.float32) for part, shape in shapes.items()}
    save(tmp_path / "adapter_model.safetensors", parts)
    with pytest.warns(UnstallWarning, match="1 of the quantised matrices.*the adapter changes them"):
        stored = assert_same_weights(made, adapter=tmp_path).stored
    assert "layers.0.v" not in stored and "layers.0.k" in stored


def _replaced(values, index, value):
    changed = values.copy()
    changed[index] = value
    return changed


def _state(**changes):
    return lambda text: np.frombuffer(json.dumps(json.loads(text.tobytes()) | changes).encode(), np.uint8)


_STATE = "weight.quant_state.bitsandbytes__nf4"
_DAMAGE = [
    ("gptq", "scales", None, CheckpointError, "has no scales"),
    ("gptq", "qzeros", lambda old: old[:, :15], UnsupportedError, "a width of 3 bits"),
    ("gptq", "qzeros", lambda old: _replaced(old, (1, 0), 0), CheckpointError, "qzeros that differ"),
    ("gptq", "qweight", lambda old: old.astype(np.int16), UnsupportedError, "qweight of type I16"),
    ("gptq", "scales", lambda old: _replaced(old, (0, 0), np.inf), CheckpointError, "scales that is not finite"),
    ("gptq-desc-act", "g_idx", lambda old: _replaced(old, 5, 2), CheckpointError, "index out of range in its g_idx: 2"),
    ("gptq-desc-act", "g_idx", lambda old: _replaced(old, 5, -1), CheckpointError, "index out of range"),
    ("gptq-desc-act", "g_idx", lambda old: _replaced(old, 5, 1 - old[5]), CheckpointError, "each group its 64"),
    ("gptq-desc-act", "g_idx", lambda old: old[1:], CheckpointError, r"g_idx of shape \(127,\)"),
    ("awq", "qzeros", None, CheckpointError, "has no qzeros"),
    ("w4a16", "weight_scale", lambda old: old.repeat(4, 1), UnsupportedError, "group size of 16"),
    ("w4a16", "weight_scale", lambda old: old[:, [0, 1, 1]], CheckpointError, "3 scales for each row of 128"),
    ("w4a16", "weight_shape", lambda old: old * [1, 2], UnsupportedError, "a width of 2 bits"),
    ("w4a16", "weight_shape", lambda old: -old, CheckpointError, "weight_shape"),
    ("w4a16-zeros-actorder", "weight_zero_point", None, CheckpointError, "has no weight_zero_point"),
    ("fp8-blocks", "weight_scale_inv", None, CheckpointError, "has no weight_scale"),
    ("fp8-blocks", "weight_scale_inv", lambda old: old[1:], CheckpointError, "2 rows of weight_scale_inv for its 160"),
    ("fp8-blocks", "weight", lambda old: old.view(ml_dtypes.float8_e5m2), UnsupportedError, "F8_E5M2"),
    ("fp8-blocks", "weight", lambda old: _replaced(old, (3, 3), np.nan), CheckpointError, "not a number"),
    ("nvfp4", "weight_global_scale", None, CheckpointError, "has no weight_global_scale"),
    ("nvfp4", "weight_global_scale", np.zeros_like, CheckpointError, "weight_global_scale that is not finite"),
    ("nvfp4", "weight_scale", lambda old: old[:, ::2], UnsupportedError, "NVFP4 with a group size of 32"),
    ("nvfp4", "weight_scale", np.negative, CheckpointError, "negative"),
    ("nvfp4", "svdquant_lora_a", lambda _: np.ones(2), UnsupportedError, "a tensor named svdquant_lora_a"),
    ("nf4", "weight.absmax", None, CheckpointError, "has no weight.absmax"),
    ("nf4", "weight.quant_map", np.negative, UnsupportedError, "not nf4's"),
    ("nf4", _STATE, lambda old: old[1:], CheckpointError, "not a JSON object"),
    ("nf4", _STATE, _state(shape=[160, 256]), CheckpointError, "does not hold"),
    ("nf4", _STATE, _state(blocksize=0), CheckpointError, "blocksize is 0"),
    ("nf4", _STATE, _state(blocksize=48), UnsupportedError, "group size of 48"),
    ("nf4-nested", "weight.nested_absmax", None, CheckpointError, "has no weight.nested_absmax"),
    ("bitsandbytes-int8", "SCB", None, CheckpointError, "has no SCB"),
    ("bitsandbytes-int8", "weight_format", np.ones_like, UnsupportedError, "one GPU's own order"),
]


@pytest.mark.parametrize(("name", "part", "change", "error", "message"), _DAMAGE, ids=[row[-1] for row in _DAMAGE])
def test_a_bad_tensor_is_refused_by_name(name, part, change, error, message, tmp_path):
    made = written(tmp_path, name)
    made.rewrite({f"{UP}.{part}": change and change(made.tensors.get(f"{UP}.{part}"))})
    with pytest.raises(error, match=f"{UP}.*{message}"):
        checkpoint_of(made.folder).open_weights()["layers.1.up"].read(0, 160)


@pytest.mark.parametrize(
    "name", cases(["gptq-desc-act", "nf4-nested"], sorted(FORMATS.keys() - {"gptq-desc-act", "nf4-nested"}))
)
def test_no_shape_of_a_tensor_gets_past_the_checks(name, tmp_path):
    warnings.filterwarnings("ignore", ".*quantised in different ways")  # some shapes are those of other scales
    made = written(tmp_path, name)
    for key in (key for key in made.tensors if key.startswith(UP)):
        old = made.tensors[key]
        for shape in ((), (0,), (1, 0), (3,), (3, 3), (0, 3, 3), (1, *old.shape), (*old.shape, 2), old.shape[::-1]):
            made.rewrite({key: np.resize(old, shape)})
            try:
                rows = checkpoint_of(made.folder).open_weights()["layers.1.up"].read(3, 160)
            except UnstallError:
                continue
            assert rows.shape == (157, 128), (key, shape)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "aqlm"}, "with aqlm, which unstall cannot read"),
        ({"bits": 4}, "an unnamed method"),
        (gptq_config(bits=3), "bits to 3.*It reads 4 or 8"),
        (gptq_config(group_size=16), "group_size to 16.*multiples of 32"),
        (gptq_config(group_size="many"), "group_size is 'many'"),
        (gptq_config(checkpoint_format="marlin"), "checkpoint_format to 'marlin'"),
        (gptq_config(dynamic={".*mlp.*": {"bits": 2}}), "bits to 2"),
        ({"quant_method": "awq", "version": "gemv"}, "version to 'gemv'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type"),
        ({"quant_method": "auto-round", "spinquant_config": {"online_r1_rotation": True}}, "spinquant_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt to 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type to 'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo to 'W4A8_AWQ'"),
        (compressed(num_bits=6), "num_bits to 6"),
        (compressed(type="float", group_size=64), "group_size to 64"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "rotates"),
        (compressed() | {"ignore": 7}, "ignore is 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_read_is_refused_without_the_weights(config, message, tmp_path):
    edit_json(tmp_path / "config.json", **json.loads((original("llama") / "config.json").read_text()))
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(UnstallError, match=message):
        checkpoint_of(tmp_path)


def test_a_float_checkpoint_does_not_import_the_readers():
    code = f"import sys, unstall; unstall.load({str(original('llama'))!r}, device='cpu'); print(*sys.modules)"
    assert not re.search("prequantised", subprocess.check_output([sys.executable, "-c", code], text=True))
