"""kv_cache="int8" on whole models. The kernels' own tests are in tests/native and tests/gpu."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import unstall
from tests.engine.test_scheduler import EagerSpeculation
from tests.gpu.test_ranks import SHARDABLE, Threads
from tests.gpu.test_split import CPU, GPU, opened, planned, steps
from tests.support.checkpoints import some_ids
from tests.support.opening import open_whole, whole_partition
from tests.support.real_configs import write_config
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, SHARING_SPEC, SPECS, random_weights
from unstall.api import loading
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.backends.traits import NATIVE, TORCH, stand_in
from unstall.cli import app
from unstall.ir.step import Limits
from unstall.ir.stores import KeyValues, Latents
from unstall.placement.settings import BackendSettings
from unstall.placement.splitting import Assignment
from unstall.quant.calibration import calibrate
from unstall.quant.supply import WeightSupply

ALL_SPECS = SPECS | {"shared-keys": SHARING_SPEC, "hybrid": HYBRID_SPECS["delta-net"]}
SETTINGS = BackendSettings("float32", 128, dtype="float32", threads=2, cache_tokens=256, kv_cache="int8")
INT8 = {"device": "cpu", "threads": 1, "kv_cache": "int8"}


def assert_rounds_as_the_reference(spec, backend):
    """Through chunks, a copied page and decoding. A code near a tie may differ, so the means are compared."""
    limits = Limits(backend.limits.page_size, 8, 64, 64, slots=6)
    references = [ReferenceBackend(spec, random_weights(spec), limits, cache) for cache in ("int8", "float32")]
    ours, rounded, exact = (
        np.array([drawn.logits.tolist() for step in steps(limits.page_size) for drawn in one.submit(step).result()])
        for one in (backend, *references)
    )
    backend.close()
    assert np.abs(ours - rounded).mean() < 0.3 * np.abs(rounded - exact).mean() < 0.01 * exact.std()


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", ALL_SPECS)
def test_every_feature_and_its_planned_bytes(name, backend):
    partition = whole_partition(backend, ALL_SPECS[name], SETTINGS)
    ours = open_partition(partition, WeightSupply(random_weights(ALL_SPECS[name])))
    assert ours.placement.cache_bytes == partition.footprint.cache
    assert_rounds_as_the_reference(ALL_SPECS[name], ours)


@pytest.mark.parametrize("name", ["sandwich-windowed", "latent"])
def test_splits_and_ranks(name):
    spec, cpu = SHARDABLE[name], native_cpu(1)
    layout, settings = planned(spec, (cpu, stand_in(cpu, 2**32)), Assignment(CPU, (CPU, GPU), GPU), kv_cache="int8")
    assert_rounds_as_the_reference(spec, opened(spec, layout, settings))
    assert_rounds_as_the_reference(spec, Threads(spec, "native", 2, SETTINGS))


@pytest.mark.parametrize("traits", [NATIVE, TORCH], ids=["native", "torch"])
def test_it_takes_at_most_55_percent_of_the_bytes(traits):
    def share(kind, *sizes):
        return traits.token_bytes(kind(0, *sizes, "int8")) / traits.token_bytes(kind(0, *sizes, "operand"))

    assert max(share(Latents, 576), *(share(KeyValues, 2, size) for size in (32, 64, 72, 80, 96, 128, 512))) <= 0.55


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_calibration_does_not_depend_on_it(backend, monkeypatch):
    spec, found = SPECS["grouped-rotary"], []
    module = "native.preparing" if backend == "native" else "torch.placing"
    monkeypatch.setattr(f"unstall.backends.{module}.calibrate", lambda *given: found.append(calibrate(*given)))
    for cache in ("auto", "int8"):
        settings = BackendSettings("float32", 128, "int4", threads=1, cache_tokens=256, kv_cache=cache)
        open_whole(backend, spec, random_weights(spec), settings, calibration=(tuple(range(20)),))
    np.testing.assert_equal(*found)


def test_drafts_and_the_prefix_cache_change_no_bit(folder, monkeypatch):
    monkeypatch.setattr(loading, "Speculation", EagerSpeculation)

    def turns(**keywords):
        ids = some_ids(40) * 2
        with unstall.load(folder, **INT8, **keywords) as model:
            for seed in range(3):
                reply = model.generate(ids, max_new_tokens=13, ignore_eos=True, logprobs=2, temperature=0.3, seed=seed)
                yield reply
                ids = [*ids, *reply.token_ids, 7, 8]

    plain = list(turns(prefix_cache=False, draft=None))
    for draft in ("lookup", folder):
        quick = list(turns(draft=draft))
        assert [reply.logprobs for reply in quick] == [reply.logprobs for reply in plain]
        assert quick[-1].timings.cached_tokens > 64 and any(reply.timings.drafted_tokens for reply in quick)


@pytest.mark.parametrize(("given", "meant"), [(" INT8", "int8"), ("q8_0", "int8"), ("f16", "auto"), (None, "auto")])
def test_its_spellings(folder, given, meant):
    with unstall.load(folder, **INT8 | {"kv_cache": given}) as model:
        assert model.placement.kv_cache == meant and ("int8 KV cache" in str(model.placement)) == (meant == "int8")


@pytest.mark.parametrize("given", ["fp8", "q4_0", True, 8])
def test_other_types_are_refused(given):
    with pytest.raises(unstall.UnstallError, match="kv_cache must be one of 'auto', 'int8'"):
        unstall.load("no such folder", kv_cache=given)


def test_the_drop_in_takes_it(folder):
    from unstall.hf import AutoModelForCausalLM

    with AutoModelForCausalLM.from_pretrained(folder, kv_cache="int8", threads=1).unstall_model as model:
        assert model.placement.kv_cache == "int8"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("flags", ["--kv-cache int8", "--kv-cache-dtype int8", "-ctk q8_0 -ctv q8_0 -c 64"])
def test_the_command_line_takes_it(folder, flags):
    result = command("run", folder, "-p", "Hello", "-n", 1, "--device", "cpu", *flags.split())
    assert result.exit_code == 0 and "int8 KV cache" in result.stderr


def test_keys_and_values_cannot_differ(folder):
    result = command("run", folder, "-p", "Hello", "--cache-type-k", "q8_0", "--cache-type-v", "f16")
    assert "Keys and values have one type" in f"{result.stderr} {result.exception}"


def test_plan_counts_it_and_suggests_it(tmp_path):
    def plan(flags):
        folder = write_config(tmp_path, "llama-13b", max_position_embeddings=4096)
        return json.loads(command("plan", folder, "--cpu-bandwidth", 40, "--json", *flags.split()).stdout)

    short, whole = (plan(f"--gpus 0 --ram 26.5 --kv-cache {cache}") for cache in ("auto", "int8"))
    assert short["cache_tokens"] < 4096 and "With kv_cache='int8', all of it would fit." in short["notes"][0]
    assert whole["cache_tokens"] >= 4096 and (whole["kv_cache"], whole["notes"]) == ("int8", [])
    shorter, longer = (plan(f"--gpus 0 --ram 25.3 --kv-cache {cache}") for cache in ("auto", "int8"))
    assert f"{longer['cache_tokens']:,} would fit" in shorter["notes"][0] and "kv_cache" not in longer["notes"][0]
    assert "With kv_cache='int8' it would fit" in plan("--gpus 0 --ram 26.5 --cache-tokens 4096")["notes"][0]
    both = "With quantize='int4' and kv_cache='int8' it would fit"
    assert both in plan("--gpus 0 --ram 9.2 --cache-tokens 4096")["notes"][0]
    assert "kv_cache='int8' would put 100%" in plan("--vram 10 --bandwidth 900 --cache-tokens 4096 -q int4")["notes"][0]


def test_loading_suggests_it_when_the_context_does_not_fit(folder):
    for cache, ending in {"auto": "With kv_cache='int8'", "int8": r"limit\.$"}.items():
        model = unstall.load(folder, **INT8 | {"kv_cache": cache}, cache_tokens=64)
        with model, pytest.raises(unstall.UnstallError, match=ending):
            model.generate([5] * 70)
