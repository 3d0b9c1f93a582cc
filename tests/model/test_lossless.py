"""quantize="lossless" on whole models. The kernels' own tests are in tests/native."""

import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import unstall
import unstall._native as _native
from tests.files.test_lora import adapted
from tests.gpu.test_ranks import SHARDABLE, Threads
from tests.gpu.test_split import CPU, GPU, steps
from tests.support.checkpoints import checkpoint_of, edit_json, random_model, some_ids
from tests.support.opening import open_whole, whole_partition
from tests.support.real_configs import write_config
from tests.support.specs import HYBRID_SPECS, MIXTURE_SPECS, PREDICTED_SPECS, SHARING_SPEC, SPECS, random_weights
from unstall.backends import lossless, native
from unstall.backends.devices import native_cpu
from unstall.backends.native import preparing
from unstall.backends.opening import backend_settings
from unstall.backends.partitions import open_partition, open_split
from unstall.backends.traits import stand_in
from unstall.backends.traits.native import NativeTraits
from unstall.cli import app
from unstall.core.errors import CapacityError
from unstall.ir.weights import ArraySource
from unstall.load_options import LoadOptions
from unstall.placement.layout import Layout
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import with_caches
from unstall.placement.splitting import Assignment, split
from unstall.quant.supply import WeightSupply

ALL_SPECS = SPECS | HYBRID_SPECS | MIXTURE_SPECS | PREDICTED_SPECS | {"shared-keys": SHARING_SPEC}
PLAIN = BackendSettings("bfloat16", 128, threads=2, cache_tokens=256)
LOSSLESS = replace(PLAIN, quantize="lossless")


def bits(backend):
    drawn = [one for step in steps(backend.limits.page_size) for one in backend.submit(step).result()]
    backend.close()
    return [np.array(one.logits.tolist()).tobytes() for one in drawn]


def saved(placement):
    return sum(part.saved_bytes for part in placement.parts)


def load(folder, **keywords):
    return unstall.load(folder, device="cpu", threads=1, **keywords)


def logits(folder, **keywords):
    with load(folder, **keywords) as model:
        return model.logits(some_ids()).tobytes()


@pytest.fixture(scope="module")
def bfloat16(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("bfloat16"), dirs_exist_ok=True)
    edit_json(copy / "config.json", dtype="bfloat16", torch_dtype=...)
    return copy


@pytest.fixture
def by_default(monkeypatch):
    monkeypatch.setattr(lossless, "_LEAST_SIZE", 0)
    monkeypatch.setattr(lossless, "_faster_here", lambda: True)


@pytest.mark.parametrize("name", ALL_SPECS)
def test_every_feature_has_the_same_bits_and_its_planned_bytes(name):
    spec = ALL_SPECS[name]
    partitions = [whole_partition("native", spec, settings) for settings in (LOSSLESS, PLAIN)]
    ours, plain = (open_partition(partition, WeightSupply(random_weights(spec))) for partition in partitions)
    assert ours.placement.weight_bytes == pytest.approx(partitions[0].footprint.weights, rel=0.002)
    assert plain.placement.weight_bytes - ours.placement.weight_bytes == saved(ours.placement) > 0
    assert bits(ours) == bits(plain)


def test_pruned_weights_stay_and_say_so():
    spec = SPECS["grouped-rotary"]
    weights = random_weights(spec)
    up = weights["layers.1.up"].read(0, 160)
    weights["layers.1.up"] = ArraySource(np.where(np.abs(up) < 0.05, 0, up))
    with pytest.warns(unstall.UnstallWarning, match=r"40\.0 KiB of the weights stay in 16 bits"):
        ours = open_whole("native", spec, weights, LOSSLESS)
    encodings = {part.name: part.encoding for part in ours.placement.parts}
    assert (encodings["layers.0"], encodings["layers.1"]) == ("lossless", "bfloat16+lossless")
    assert bits(ours) == bits(open_whole("native", spec, weights, PLAIN))


@pytest.mark.parametrize("cached", [False, True])
def test_pruned_weights_never_outgrow_the_memory(cached, bfloat16, by_default, tmp_path, monkeypatch):
    pruned = shutil.copytree(bfloat16, tmp_path / "pruned")
    tensors = load_file(pruned / "model.safetensors")
    for values in tensors.values():
        values[..., ::2] *= values.ndim == 1
    save_file(tensors, pruned / "model.safetensors", {"format": "pt"})
    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preparing, "_LEAST_FLOAT_BYTES", 0 if cached else 2**40)

    def planned(**keywords):
        with load(pruned, **keywords) as model:
            return model.placement.devices[0]

    narrow, wide = planned(cache_tokens=256), planned(cache_tokens=256, dtype="bfloat16")
    assert narrow.weights < wide.weights
    monkeypatch.setattr(native, "available_memory", lambda: wide.total)
    monkeypatch.setattr(NativeTraits, "cache_share", 1.0)  # as a long context nearly does
    with pytest.warns(unstall.UnstallWarning, match="planned again in 16"):
        assert planned().weights == wide.weights
    monkeypatch.setattr(native, "available_memory", lambda: narrow.total)
    with pytest.raises(CapacityError), pytest.warns(unstall.UnstallWarning, match="planned again"):
        planned(cache_tokens=256)


def test_only_a_lack_of_memory_is_tried_again_in_16_bits(bfloat16, by_default, monkeypatch):
    def refuse(threads):
        raise CapacityError("no threads")

    monkeypatch.setattr(preparing, "start_pool", refuse)
    with warnings.catch_warnings(), pytest.raises(CapacityError, match="no threads"):
        warnings.simplefilter("error")
        load(bfloat16)


def test_splits_and_ranks():
    spec, cpu = SHARDABLE["latent"], native_cpu(1)

    def divided(settings):
        partitions, route, _ = split(
            spec, settings, (cpu, stand_in(cpu, 2**32)), Assignment(CPU, (CPU, GPU), GPU), None
        )
        return open_split(Layout("split", with_caches(partitions, 256), route), WeightSupply(random_weights(spec)))

    ours = divided(LOSSLESS)
    assert {part.encoding for part in ours.placement.parts} == {"lossless", "bfloat16"}
    assert bits(ours) == bits(divided(PLAIN))
    assert bits(Threads(spec, "native", 2, LOSSLESS)) == bits(Threads(spec, "native", 2, PLAIN))


def test_the_default_still_reports_bfloat16_and_dtype_keeps_16_bits(bfloat16, by_default):
    for keywords, encoding, compressed in [
        ({}, "bfloat16", True),
        ({"quantize": "Lossless"}, "lossless", True),
        ({"quantize": "lossless", "dtype": "bfloat16"}, "lossless", True),
        ({"dtype": "bfloat16"}, "bfloat16", False),
    ]:
        with load(bfloat16, **keywords) as model:
            placement = model.placement
        assert {part.encoding for part in placement.parts} == {encoding}
        assert bool(saved(placement)) == ("lossless, from" in str(placement)) == compressed


def test_the_default_leaves_other_types_alone(folder, by_default):
    with load(folder) as model:
        assert not saved(model.placement)


@pytest.mark.parametrize(("named", "expected"), [("", True), ("AVX-512", True), ("avx2", False), ("sse", False)])
def test_choosing_the_default_does_not_disturb_a_load_on_a_gpu(named, expected, bfloat16, monkeypatch):
    monkeypatch.setattr(lossless, "_LEAST_SIZE", 0)
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["amx", "avx512", "avx2"])
    monkeypatch.delattr(_native, "request_amx")
    monkeypatch.setenv("UNSTALL_ISA", named)
    assert backend_settings(checkpoint_of(bfloat16), LoadOptions(), "cuda:0").lossless_by_default == expected


def test_the_weight_cache_and_an_adapter(bfloat16, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_LEAST_FLOAT_BYTES", 0)
    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path / "cache"))
    adapted(random_model("llama"), tmp_path / "adapter")
    plain = logits(bfloat16, dtype="bfloat16", adapter=tmp_path / "adapter")
    (wide,) = (tmp_path / "cache").iterdir()
    assert logits(bfloat16, quantize="lossless", adapter=tmp_path / "adapter") == plain
    (narrow,) = set((tmp_path / "cache").iterdir()) - {wide}
    assert narrow.stat().st_size < 0.85 * wide.stat().st_size

    narrow.chmod(0o600)
    narrow.write_bytes(narrow.read_bytes()[64:])
    with pytest.warns(unstall.UnstallWarning, match="packed again"):
        assert logits(bfloat16, quantize="lossless", adapter=tmp_path / "adapter") == plain
    monkeypatch.delattr(preparing, "pack_weights")
    assert logits(bfloat16, quantize="lossless", adapter=tmp_path / "adapter") == plain


def test_refusals_name_the_alternative(folder, bfloat16, tmp_path):
    with pytest.raises(unstall.UnstallError, match=r"is in float32.*quantize='int8'"):
        load(folder, quantize="lossless")
    with pytest.raises(unstall.UnstallError, match="cannot go with dtype='float16'"):
        load(bfloat16, quantize="lossless", dtype="float16")
    awq = write_config(tmp_path, "llama-13b", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    result = command("plan", awq, "-q", "lossless", "--cpu-bandwidth", 40)
    assert "already quantised" in f"{result.stderr} {result.exception}"


def test_the_torch_back_end_says_that_it_keeps_16_bits(bfloat16):
    with pytest.warns(unstall.UnstallWarning, match="stay in 16 bits"):
        assert logits(bfloat16, backend="torch", quantize="lossless") == logits(bfloat16, backend="torch")


def test_the_drop_in_is_still_an_unquantised_bfloat16_model(bfloat16, by_default):
    import torch
    import transformers

    from unstall.hf import AutoModelForCausalLM, accelerate

    for keywords in ({}, {"quantize": "lossless"}):
        model = AutoModelForCausalLM.from_pretrained(bfloat16, threads=1, **keywords)
        with model.unstall_model as ours:
            assert saved(ours.placement) and model.dtype == torch.bfloat16 and not model.is_loaded_in_8bit
    theirs = transformers.AutoModelForCausalLM.from_pretrained(bfloat16, dtype=torch.bfloat16)
    with pytest.warns(unstall.UnstallWarning, match="its own copy"), accelerate(theirs).unstall_model as ours:
        assert saved(ours.placement)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_command_line_takes_it(bfloat16):
    result = command("run", bfloat16, "-p", "Hello", "-n", 1, "--device", "cpu", "-q", "lossless")
    assert result.exit_code == 0 and "lossless, from" in result.stderr


def test_plan_counts_it(tmp_path, by_default):
    def plan(*flags):
        folder = write_config(tmp_path, "llama-13b", dtype="bfloat16", torch_dtype="bfloat16")
        return json.loads(
            command("plan", folder, "--cpu-bandwidth", 40, "--gpus", 0, "--ram", 24, "--json", *flags).stdout
        )

    plain, unasked, asked = plan("--dtype", "bfloat16"), plan(), plan("-q", "lossless")
    assert not plain["fits"] and unasked["fits"] and asked["devices"] == unasked["devices"]
    assert asked["floor_ms_per_token"] == pytest.approx(0.75 * plain["floor_ms_per_token"], rel=0.01)
    assert [one["precision"] for one in unasked["precisions"]] == ["bfloat16", "int8", "int4"]
    assert (asked["quantize"], asked["precision"]) == ("lossless", "lossless")
