"""Experts in RAM beside a GPU, streamed or not, and over ranks, give the unsplit model's results."""

from dataclasses import replace

import pytest

from tests.gpu.tape import capture
from tests.gpu.test_ranks import Threads, with_four_heads
from tests.gpu.test_split import CPU, GPU, OTHER, assert_matches_unsplit, devices, opened, planned, pytestmark
from tests.placement.test_footprint import tensor_bytes
from tests.support.quantised import relative_error
from tests.support.specs import MIXTURE_SPECS, make_step, random_weights
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.backends.torch.graphs import Graphs
from unstall.backends.torch.streaming import Streamed
from unstall.backends.traits import stand_in
from unstall.passes.part_experts import mixture_layers
from unstall.passes.shard import obstacle
from unstall.placement.layout import Layout, Receive, Run
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import with_caches
from unstall.placement.splitting import Assignment, split
from unstall.placement.streaming import STEP_TOKENS
from unstall.quant.supply import WeightSupply

__all__ = ["devices", "pytestmark"]


def with_experts_in_ram(spec, devices, streams_from=None, layers=(GPU, GPU), ends=GPU, **settings):
    parted = mixture_layers(spec)
    assignment = Assignment(ends, layers, ends, parted=parted, streamed=parted if streams_from else ())
    layout, settings = planned(spec, devices, assignment, **settings)
    if streams_from:
        layout = replace(layout, streaming=layout.streaming._replace(least_tokens=streams_from))
    return layout, settings


def standing_in():
    return native_cpu(1), stand_in(native_cpu(1), 2**32)


@pytest.mark.parametrize("name", MIXTURE_SPECS)
@pytest.mark.parametrize("streams_from", [None, 5])
def test_experts_in_ram(devices, name, streams_from, monkeypatch):
    spec, fetched, fetch = MIXTURE_SPECS[name], [], Streamed.fetch
    monkeypatch.setattr(Streamed, "fetch", lambda matrix: fetched.append(fetch(matrix)))
    layout, settings = with_experts_in_ram(spec, devices, streams_from)
    assert {matrix.role for matrix in layout.partitions[CPU].program.matrices} == {"expert"}
    assert_matches_unsplit(spec, opened(spec, layout, settings))
    # The prompt's two chunks stream every matrix, and the decode steps none.
    assert len(fetched) == (2 * len(layout.partitions[CPU].program.matrices) if streams_from else 0)


def test_two_gpus_stream_their_own_layers_experts_while_the_cpu_has_the_ends(devices):
    spec = MIXTURE_SPECS["grouped-ungated-experts"]
    assert_matches_unsplit(spec, opened(spec, *with_experts_in_ram(spec, devices, 5, (OTHER, GPU), CPU)))


def test_the_cpu_takes_as_long_a_step_as_the_gpu_streams_for():
    spec, tokens = MIXTURE_SPECS["softmax-experts"], STEP_TOKENS
    settings = BackendSettings("float32", tokens, dtype="float32", cache_tokens=tokens)

    def backend(assignment):
        partitions, route, streaming = split(spec, settings, standing_in(), assignment, None)
        return opened(spec, Layout("split", with_caches(partitions, tokens), route, streaming=streaming), settings)

    mixed, streamed = (
        backend(Assignment(CPU, (first, GPU), CPU, parted=parted, streamed=parted))
        for first, parted in ((CPU, (1,)), (GPU, (0, 1)))
    )
    step = make_step(([at % 100 for at in range(tokens)], 0, range(mixed.limits.pages)), last_only=True)
    assert relative_error(mixed, streamed, step) < 1e-4


def test_the_gpu_starts_on_the_shared_expert_before_the_cpu_is_waited_for():
    layout, _ = with_experts_in_ram(MIXTURE_SPECS["gated-shared-expert"], standing_in())
    run = layout.route[next(at for at, leg in enumerate(layout.route) if isinstance(leg, Receive)) - 1]
    assert layout.partitions[GPU].program.ops[run.stop - 1].down.name == "layers.0.down"


def test_both_routes_replay_from_graphs_even_where_their_steps_have_one_shape():
    spec, captured = MIXTURE_SPECS["softmax-experts"], []
    layout, settings = with_experts_in_ram(spec, standing_in(), streams_from=7)
    backend, plain = opened(spec, layout, settings), opened(spec, *with_experts_in_ram(spec, standing_in()))
    backend._backends[GPU]._graphs = Graphs(lambda work: captured.append(work) or capture(work), pytest.fail)
    for turn, length in enumerate([6, 7] * 3):
        assert relative_error(backend, plain, make_step((list(range(turn, turn + length)), 0, [0]))) < 1e-4
    runs = {leg for leg in layout.route + layout.streaming.route if isinstance(leg, Run) and leg.partition == GPU}
    assert len(captured) == len(runs)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_streamed_codes_give_what_resident_ones_do_in_the_planned_memory(quantize):
    spec, how = MIXTURE_SPECS["clamped-biased-experts"], {"dtype": None, "quantize": quantize}
    layout, settings = with_experts_in_ram(spec, standing_in(), 5, **how)
    (host, gpu), weights, before = layout.partitions, random_weights(spec), tensor_bytes()
    backend = open_partition(gpu, WeightSupply(weights))
    inputs = sum(tensor.nbytes for tensor in backend._stager._hosts)
    assert tensor_bytes() - before - inputs == gpu.footprint.total + host.footprint.streaming
    assert backend.placement.weight_bytes == gpu.footprint.weights
    resident = opened(spec, *planned(spec, standing_in(), Assignment(GPU, (GPU, GPU), GPU), **how))
    assert relative_error(opened(spec, layout, settings), resident, make_step((list(range(20)), 0, [0, 1]))) < 1e-5


@pytest.mark.parametrize("name", MIXTURE_SPECS)
@pytest.mark.parametrize(("kernels", "count"), [("torch", 2), ("native", 4)])
def test_ranks_add_their_experts_up_in_one_all_reduce(name, kernels, count):
    spec = with_four_heads(MIXTURE_SPECS[name])
    backend = Threads(spec, kernels, count)
    assert [each.kind for each in backend.layout.partitions[0].program.collectives].count("sum") == 2 * 2
    assert_matches_unsplit(spec, backend)


def test_more_ranks_than_experts_are_refused():
    spec = with_four_heads(MIXTURE_SPECS["clamped-biased-experts"])
    few = replace(spec, layers=(replace(spec.layers[0], mlp=replace(spec.layers[0].mlp, count=3)),))
    assert obstacle(few, {}, 4) == "its 3 experts are too few for 4 ranks"
