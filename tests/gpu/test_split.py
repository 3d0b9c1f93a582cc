"""A model split between a GPU and the CPU gives the unsplit model's results. Without a GPU, torch stands in."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support.quantised import relative_error, with_large_inputs
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, PREDICTED_SPECS, SPECS, make_step, random_weights, with_slots
from unstall.backends.devices import live_gpu, native_cpu
from unstall.backends.partitions import open_split
from unstall.backends.traits import stand_in
from unstall.ir.operands import Matrix
from unstall.ir.sampling import Sampling
from unstall.ir.spec import Predictor
from unstall.ir.step import NO_SLOT, Limits, Tap
from unstall.placement.layout import Layout, Run, Send
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import with_caches
from unstall.placement.splitting import Assignment, split
from unstall.quant.supply import WeightSupply

pytestmark = pytest.mark.skipif(find_spec("unstall._native") is None, reason="a split needs the compiled core")
ALL_SPECS = SPECS | PREDICTED_SPECS
CPU, GPU, OTHER = 0, 1, 2


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    cpu = native_cpu(1)
    gpu = live_gpu("cuda:0") if request.param == "gpu" else stand_in(cpu, 2**32)
    return cpu, gpu, gpu


def planned(spec, devices, assignment, counts=None, **settings):
    settings = BackendSettings("float32", 128, **{"dtype": "float32", "cache_tokens": 256, **settings})
    partitions, route, streaming = split(spec, settings, devices, assignment, counts)
    return Layout("split", with_caches(partitions, 256), route, streaming=streaming), settings


def opened(spec, layout, settings):
    return open_split(layout, WeightSupply(random_weights(spec)))


def counts_for(spec):
    return [np.random.default_rng(index).integers(0, 1000, layer.mlp.width) for index, layer in enumerate(spec.layers)]


def steps(page_size):
    """A prompt in two chunks, a fork that copies a page, and decode steps that a GPU would replay from a graph."""
    ids, first, second = list(range(3, 60)), [4, 1, 6, 0], [4, 5, 2, 3]
    shared = 40 // page_size
    second[:shared] = first[:shared]
    yield with_slots(make_step((ids[:35], 0, first)), (NO_SLOT, 0))._replace(draws=())
    yield with_slots(make_step((ids[35:40], 35, first)), (0, 1))
    fork = make_step(([7], 40, first), ([9], 40, second), copies=[(first[shared], second[shared])])
    yield with_slots(fork, (1, 2), (1, 4))
    penalised = Sampling(temperature=0.8, top_k=20, repetition_penalty=1.3)
    for position in range(41, 45):
        step = make_step(([position], position, first), ([2], position, second), sampling=penalised, key=position)
        yield with_slots(step, (3 - position % 2, 2 + position % 2), (5 - position % 2, 4 + position % 2))


def assert_matches_unsplit(spec, backend):
    page_size = backend.limits.page_size
    reference = ReferenceBackend(spec, random_weights(spec), Limits(page_size, 8, 64, 64, slots=6))
    depths = tuple(range(len(spec.layers) + 1))
    taps = {0: (Tap(range(20, 35), depths[-1:]),), 2: (Tap(range(1), depths[1:]), Tap(range(1, 2), depths))}
    for index, step in enumerate(steps(page_size)):
        step = step._replace(taps=taps.get(index, ()))
        ours, theirs = backend.submit(step).result(), reference.submit(step).result()
        assert [drawn.token for drawn in ours] == [drawn.token for drawn in theirs]
        for one, other in zip(ours, theirs, strict=True):
            for actual, expected in zip(one.hidden or [one.logits], other.hidden or [other.logits], strict=True):
                np.testing.assert_allclose(actual.tolist(), expected, atol=2e-4)
    backend.close()


@pytest.mark.parametrize("name", ALL_SPECS)
@pytest.mark.parametrize(
    "assignment",
    [
        Assignment(CPU, (CPU, GPU), CPU),
        Assignment(GPU, (CPU, GPU), GPU),
        Assignment(GPU, (OTHER, GPU), GPU),
    ],
    ids=["ends on the CPU", "ends on the GPU", "two GPUs"],
)
def test_whole_layers(devices, name, assignment):
    spec = ALL_SPECS[name]
    layout, settings = planned(spec, devices, assignment)
    senders = [leg.partition for leg in layout.route if isinstance(leg, Send)]
    assert sorted(senders) == [0, 1]  # one hand-over each way
    assert_matches_unsplit(spec, opened(spec, layout, settings))


def test_an_untied_head_on_the_gpu_needs_only_the_token_back(devices):
    spec = SPECS["grouped-rotary"]
    layout, settings = planned(spec, devices, Assignment(CPU, (CPU, GPU), GPU))
    assert [type(leg).__name__ for leg in layout.route] == ["Run", "Send", "Receive", "Run"]
    backend = opened(spec, layout, settings)
    on_torch = {part.name: part.kernels in ("Triton", "plain PyTorch") for part in backend.placement.parts}
    assert on_torch == {"embedding": False, "layers.0": False, "layers.1": True, "head": True}
    assert_matches_unsplit(spec, backend)


@pytest.mark.parametrize("name", PREDICTED_SPECS)
@pytest.mark.parametrize("hot", [{0: 16, 1: 53}, {0: 0, 1: 0}, {1: 32}], ids=str)
def test_hot_and_cold_neurons(devices, name, hot):
    spec = PREDICTED_SPECS[name]
    layout, settings = planned(spec, devices, Assignment(GPU, (GPU, GPU), GPU, hot), counts_for(spec))
    assert_matches_unsplit(spec, opened(spec, layout, settings))


def test_the_gpu_gets_the_hottest_neurons_and_starts_on_them_before_the_cpu_is_waited_for(devices):
    spec = PREDICTED_SPECS["predicted-gated"]
    counts, weights = counts_for(spec), random_weights(spec)
    layout, _ = planned(spec, devices, Assignment(GPU, (GPU, GPU), GPU, {1: 48}), counts)
    cpu, gpu = layout.partitions
    hottest = np.sort(np.argsort(-counts[1], kind="stable")[:48])
    np.testing.assert_array_equal(gpu.cut(weights)["layers.1.up"].read(0, 48), weights["layers.1.up"].array[hottest])
    rows = {
        at: {w.name: w.rows for w in partition.program.weights if isinstance(w, Matrix)}
        for at, partition in enumerate(layout.partitions)
    }
    assert rows[CPU] == dict.fromkeys(["layers.1.gate", "layers.1.up", "layers.1.down_t"], 200 - 48)
    legs = [(type(leg).__name__, leg.partition) for leg in layout.route]
    hot_run = layout.route[legs.index(("Receive", CPU)) - 1]
    assert isinstance(hot_run, Run) and gpu.program.ops[hot_run.stop - 1].weight.name == "layers.1.down_t"
    assert cpu.footprint.cache == 4 * cpu.cache_tokens  # the ids of the tokens, and no keys or values


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_each_device_carries_its_own_layers_states(devices, name):
    spec = HYBRID_SPECS[name]
    assert_matches_unsplit(spec, opened(spec, *planned(spec, devices, Assignment(GPU, (CPU, CPU, GPU), GPU))))


def quantised_split_error(devices, quantize, calibration=()):
    spec = PREDICTED_SPECS["predicted-gated"]
    # Every neuron is active, as rounding would tip a random predictor's scores over the threshold.
    layer = replace(spec.layers[0], mlp=replace(spec.layers[0].mlp, predictor=Predictor(32, -1000)))
    spec = replace(spec, layers=(layer, layer))
    weights = with_large_inputs(random_weights(spec))
    assignment = Assignment(GPU, (CPU, GPU), GPU, {1: 64})
    layout, _ = planned(spec, devices, assignment, counts_for(spec), dtype=None, quantize=quantize)
    backend = open_split(layout, WeightSupply(weights, calibration=calibration))
    assert {part.encoding for part in backend.placement.parts if part.name.startswith("layers")} == {quantize}
    step = make_step((list(range(20)), 0, [0]))
    return relative_error(backend, ReferenceBackend(spec, weights, Limits(32, 8, 64, 64)), step)


def test_an_int8_split_stays_near_the_floats(devices):
    assert quantised_split_error(devices, "int8") < 0.04


def test_a_split_fits_int4_to_the_calibration(devices):
    calibrated = quantised_split_error(devices, "int4", calibration=(tuple(range(40, 120)), (5, 6, 7)))
    assert calibrated < 0.24
    assert calibrated < 0.85 * quantised_split_error(devices, "int4")


def test_each_stretch_of_a_split_step_replays_from_a_graph():
    from tests.gpu.tape import capture
    from unstall.backends.torch.graphs import Graphs

    spec, cpu, captured = PREDICTED_SPECS["predicted-gated"], native_cpu(1), []
    assignment = Assignment(GPU, (GPU, GPU), GPU, {0: 16, 1: 32})
    layout, settings = planned(spec, (cpu, stand_in(cpu, 2**32)), assignment, counts_for(spec))
    backend = opened(spec, layout, settings)
    backend._backends[GPU]._graphs = Graphs(lambda work: captured.append(work) or capture(work), pytest.fail)
    assert_matches_unsplit(spec, backend)
    assert len(captured) == sum(isinstance(leg, Run) and leg.partition == GPU for leg in layout.route) == 5


def test_kernels_that_fail_in_mid_step_give_way_to_the_plain_ops():
    from unstall import UnstallWarning
    from unstall.backends.torch.plain import PlainOps

    class Broken(PlainOps):
        def sample(self, inputs):
            raise ImportError("undefined symbol: cuLaunchKernel")

    spec, cpu = SPECS["grouped-rotary"], native_cpu(1)
    layout, settings = planned(spec, (cpu, stand_in(cpu, 2**32)), Assignment(GPU, (CPU, GPU), GPU))
    backend = opened(spec, layout, settings)
    backend._backends[GPU].ops = Broken(backend._backends[GPU].state)
    with pytest.warns(UnstallWarning, match="libcuda"):
        assert_matches_unsplit(spec, backend)
