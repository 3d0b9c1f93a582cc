"""The planner, on hardware that is only described."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.gpu.models import REAL, falcon, llama
from unstall.backends.traits import NATIVE, gpu
from unstall.backends.traits.torch import arithmetic
from unstall.core.errors import CapacityError, UnsupportedError
from unstall.ir.spec import Attention, GatedMlp, Predictor
from unstall.placement.advice import plan_model
from unstall.placement.hardware import Device, Hardware
from unstall.placement.layout import Send
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings

GIB = 2**30
LLAMA = REAL["Llama-7B"].spec
SIXTEEN_BITS = BackendSettings("float16", 4096)


def cpu(gibibytes=64):
    return Device("cpu", NATIVE, int(gibibytes * GIB), 40e9, threads=8)


def gpus(*gibibytes, bandwidth=900e9, capability=(8, 6)):
    idle = [gpu(index, "a GPU", 24 * GIB, bandwidth, capability) for index in range(len(gibibytes))]
    return tuple(replace(one, memory=int(size * GIB)) for one, size in zip(idle, gibibytes, strict=True))


def predicted(spec, rank=512):
    layer = replace(spec.layers[0], mlp=GatedMlp(spec.layers[0].mlp.width, "relu", predictor=Predictor(rank)))
    return replace(spec, layers=(layer,) * len(spec.layers))


def skewed_counts(spec, seed=0):
    rng = np.random.default_rng(seed)
    return [(1000 * rng.pareto(1 + rng.random(), layer.mlp.width)).astype(int) for layer in spec.layers]


@st.composite
def situations(draw):
    width = draw(st.sampled_from([2048, 4096, 5120]))
    sizes = (
        draw(st.sampled_from([32000, 151936])),
        width,
        draw(st.integers(2, 9)),
        32,
        draw(st.sampled_from([1, 8, 32])),
    )
    spec = llama(*sizes, draw(st.sampled_from([5632, 11008, 13824])), tied=draw(st.booleans())).spec
    sparsity = draw(st.sampled_from(["dense", "predicted", "ranked"]))
    spec = spec if sparsity == "dense" else predicted(spec)
    how = replace(
        SIXTEEN_BITS,
        quantize=draw(st.sampled_from([None, "int8", "int4"])),
        cache_tokens=draw(st.sampled_from([None, None, 300, 9000])),
        context_asked=draw(st.booleans()),
    )
    speeds = draw(st.lists(st.sampled_from([300e9, 900e9]), min_size=1, max_size=3))
    idle = tuple(
        gpu(index, "a GPU", draw(st.sampled_from([2, 6, 24])) * GIB, speed, (8, 6))
        for index, speed in enumerate(speeds)
    )
    counts = skewed_counts(spec, draw(st.integers(0, 9))) if sparsity == "ranked" else None
    return spec, how, Hardware(cpu(draw(st.sampled_from([1, 3, 64]))), idle), counts


@settings(max_examples=40, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(situations(), st.lists(st.integers(400, 5000), min_size=4, max_size=4, unique=True))
def test_no_plan_exceeds_its_budget_and_a_larger_budget_is_never_slower(situation, mebibytes):
    spec, how, hardware, counts = situation
    seconds = []
    for budget in sorted(size * 2**20 for size in mebibytes):
        within = replace(hardware, gpus=tuple(one.within(budget) for one in hardware.gpus))
        layout = find_layout(spec, how, within, counts=counts)
        seconds.append(layout.seconds if layout else np.inf)
        for partition in layout.partitions if layout else ():
            assert partition.footprint.total <= (
                min(budget, partition.device.memory) if partition.device.is_gpu else hardware.cpu.memory
            )
            assert partition.cache_tokens >= (how.cache_tokens or 256)
        if layout:
            assert layout.floor_seconds <= layout.expected_seconds[0] < layout.expected_seconds[1]
    assert all(later <= earlier * (1 + 1e-9) for earlier, later in pairwise(seconds)), seconds


def test_a_split_fills_its_budget_and_names_the_cure():
    layout = plan_model(LLAMA, SIXTEEN_BITS, Hardware(cpu(), gpus(6)))
    host, on_gpu = layout.partitions
    layer = 2 * 4096 * (4 * 4096 + 3 * 11008)
    assert 6 * GIB - layer < on_gpu.footprint.total <= 6 * GIB
    assert host.footprint.weights + on_gpu.footprint.weights == pytest.approx(2 * 6.74e9, rel=0.01)
    assert layout.bottleneck is host and sum(isinstance(leg, Send) for leg in layout.route) <= 2
    (note,) = layout.notes
    assert "The CPU will be the bottleneck" in note and "quantize='int4' would put 100% on the GPU" in note
    enough = float(note.rpartition("vram_budget=")[2].rstrip("."))
    same_cache = replace(SIXTEEN_BITS, cache_tokens=host.cache_tokens)
    assert find_layout(LLAMA, same_cache, Hardware(cpu(), gpus(enough))).kind == "whole"
    assert find_layout(LLAMA, same_cache, Hardware(cpu(), gpus(enough - 0.2))).kind == "split"


def test_a_split_leaves_room_for_a_context_that_was_asked_for():
    hardware = Hardware(cpu(), gpus(6))
    assert find_layout(LLAMA, replace(SIXTEEN_BITS, context_asked=True), hardware).partitions[1].cache_tokens >= 4096


def test_a_budget_too_small_for_one_layer_says_so():
    layout = plan_model(LLAMA, SIXTEEN_BITS, Hardware(cpu(), gpus(0.8)))
    assert [partition.device.name for partition in layout.partitions] == ["cpu"]
    assert "one layer needs 1." in layout.notes[0] and "vram_budget" in layout.notes[0]


def test_more_gpus_are_used_only_when_one_is_too_small_and_the_fastest_is_filled_first():
    assert len(find_layout(LLAMA, SIXTEEN_BITS, Hardware(cpu(), gpus(24, 24))).partitions) == 1
    slow, fast = gpus(10, 10)
    layout = plan_model(LLAMA, SIXTEEN_BITS, Hardware(cpu(), (replace(slow, bandwidth=300e9), fast)))
    held = {partition.device.name: partition.read_bytes for partition in layout.partitions}
    assert held["cuda:1"] > held["cuda:0"] > held.get("cpu", 0) == 0 and not layout.notes


def test_gpus_of_one_speed_share_the_layers_so_that_the_cache_has_room():
    layout = plan_model(LLAMA, SIXTEEN_BITS, Hardware(cpu(), gpus(13, 13, 13)))
    first, second = (partition.footprint for partition in layout.partitions)
    assert first.weights == pytest.approx(second.weights, rel=0.1) and layout.partitions[0].cache_tokens > 8000


def test_attention_goes_to_the_gpu_before_neurons_and_hot_ones_before_cold():
    spec = predicted(LLAMA, 1024)
    hardware = Hardware(cpu(), gpus(9))
    plain, ranked = (find_layout(spec, SIXTEEN_BITS, hardware, counts=counts) for counts in (None, skewed_counts(spec)))
    for layout in (plain, ranked):
        host, gpu = layout.partitions
        assert host.footprint.cache == 4 * host.cache_tokens  # the ids of the tokens, and no keys or values
        assert gpu.footprint.total > 8.6 * GIB
    assert set(plain.partitions[1].details.values()) == {"all but the neurons"}
    assert set(ranked.partitions[1].details.values()) == {"hot neurons"}
    assert ranked.partitions[0].read_bytes < 0.5 * plain.partitions[0].read_bytes


def test_ranks_share_the_weights_and_replicate_scarce_kv_heads():
    spec = REAL["StarCoder-15B"].spec
    layout = plan_model(spec, BackendSettings("float16", 8192), Hardware(cpu(), gpus(24, 24, 24, 24)), ranks=4)
    assert layout.kind == "ranks" and {
        partition.program.spec.layers[0].mixer.kv_heads for partition in layout.partitions
    } == {1}
    whole = find_layout(spec, BackendSettings("float16", 8192), Hardware(cpu(), gpus(80)))
    assert layout.partitions[1].footprint.weights == pytest.approx(whole.partitions[0].footprint.weights / 4, rel=0.02)
    assert layout.seconds < whole.seconds / 2.5


@pytest.mark.parametrize(
    ("spec", "second", "why"),
    [
        (falcon(65024, 4544, 32, 71).spec, "a GPU", "71 attention heads do not divide among 2"),
        (LLAMA, "another", r"the GPUs differ (a GPU, another)"),
    ],
)
def test_layers_are_split_where_ranks_cannot_be_used(spec, second, why):
    first, other = gpus(24, 24)
    layout = plan_model(
        spec, replace(SIXTEEN_BITS, context=2048), Hardware(cpu(), (first, replace(other, label=second))), 2
    )
    assert layout.kind == "split" and why in layout.notes[0]
    reading = [partition.read_bytes for partition in layout.partitions if partition.device.is_gpu]
    assert len(reading) == 2 and min(reading) > 0.8 * max(reading)


@pytest.mark.parametrize(
    ("gibibytes", "cache_tokens", "cure"),
    [
        (8, None, "With quantize='int8' it would fit"),
        (5, None, "With quantize='int4' it would fit"),
        (2, None, "Even with quantize='int4'"),
        (16, 10**6, "Lower cache_tokens to"),
    ],
)
def test_a_model_that_fits_nowhere_is_refused_with_the_cure(gibibytes, cache_tokens, cure):
    with pytest.raises(CapacityError, match=rf"needs 12\.\d+ GiB as float16.*only {gibibytes}\.00 GiB.*{cure}"):
        plan_model(LLAMA, replace(SIXTEEN_BITS, cache_tokens=cache_tokens), Hardware(cpu(gibibytes)))


def test_a_cache_too_large_is_told_a_size_that_fits():
    hardware = Hardware(cpu(1), gpus(24))
    with pytest.raises(CapacityError, match="Lower cache_tokens to") as refusal:
        plan_model(LLAMA, replace(SIXTEEN_BITS, cache_tokens=10**6), hardware)
    tokens = int(str(refusal.value).partition("cache_tokens to ")[2].split()[0].replace(",", ""))
    assert (
        plan_model(LLAMA, replace(SIXTEEN_BITS, cache_tokens=tokens), hardware).partitions[0].cache_tokens
        == tokens
        > 15000
    )


@pytest.mark.parametrize(
    ("hardware", "low", "high"),
    [
        (Hardware(cpu(13)), 256, 1024),
        (Hardware(cpu(15)), 4096, 4096),
        (Hardware(cpu(32)), 18000, 20000),
        (Hardware(cpu(), gpus(16)), 4096, 4096),
        (Hardware(cpu(), gpus(80)), 40000, 56000),
    ],
)
def test_the_cache_takes_a_bounded_share_but_holds_a_whole_context(hardware, low, high):
    (partition,) = plan_model(LLAMA, SIXTEEN_BITS, hardware).partitions
    assert low <= partition.cache_tokens <= high


def test_the_float_type_suits_the_gpu():
    modern, old = gpus(80)[0], gpus(16, capability=(7, 5))[0]
    assert arithmetic(BackendSettings("float32", 8), modern) == "bfloat16"
    assert arithmetic(BackendSettings("float32", 8, dtype="float32"), modern) == "float32"
    assert arithmetic(BackendSettings("bfloat16", 8), old) == "float16"


def test_too_large_a_head_is_refused():
    layer = replace(LLAMA.layers[0], mixer=Attention(1, 1, 514, 1.0))
    with pytest.raises(UnsupportedError, match="head size is 514"):
        plan_model(replace(LLAMA, layers=(layer,)), SIXTEEN_BITS, Hardware(cpu()))


@pytest.mark.parametrize(
    ("name", "measured"),
    [("Llama-7B", (4.94, 2.88, 2.20)), ("Falcon-7B", (5.37, 3.00, 2.34)), ("Llama-1B", (1.06, 0.71, 0.62))],
)
def test_the_range_holds_what_an_h100_measured(name, measured):
    """The milliseconds of the kernels at commit ee3a892, which the cost model was fitted to."""
    hardware = Hardware(cpu(), gpus(80, bandwidth=3350e9, capability=(9, 0)))
    for quantize, milliseconds in zip((None, "int8", "int4"), measured, strict=True):
        low, high = find_layout(REAL[name].spec, BackendSettings("bfloat16", 2048, quantize), hardware).expected_seconds
        assert low <= milliseconds / 1000 <= high
