"""The planner's mixtures of experts, on hardware that is only described."""

from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.gpu.models import llama
from tests.placement.test_planner import GIB, cpu, gpus
from unstall.core.errors import CapacityError
from unstall.ir.spec import GatedMlp, Mixture, Router
from unstall.placement.advice import plan_model
from unstall.placement.hardware import Hardware
from unstall.placement.layout import Receive
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings

FOUR_BITS = BackendSettings("bfloat16", 8192, "int4")
EXPERT = 3 * 2048 * 768  # weights


def mixture(layers, dense=0, shared=None):
    """Its layers are about Qwen3-30B-A3B's."""
    spec = llama(32000, 2048, layers, 16, 4, 6144, tied=False).spec
    sparse = replace(spec.layers[0], mlp=Mixture(128, GatedMlp(768, "silu"), Router("softmax", 8, 0.0), shared))
    return replace(spec, layers=spec.layers[:dense] + (sparse,) * (layers - dense))


SPEC = mixture(16)


def test_a_token_reads_only_the_experts_that_it_chooses():
    settings = replace(FOUR_BITS, quantize=None)
    (whole,) = find_layout(SPEC, settings, Hardware(cpu())).partitions
    embedding, vectors = 2 * 32000 * 2048, 4 * 2048 * 33
    assert whole.read_bytes == pytest.approx(whole.footprint.weights - embedding - vectors - 16 * 120 * 2 * EXPERT)


def test_attention_goes_to_the_gpu_first_and_a_decode_crosses_twice_for_each_layer_left_behind():
    layout = find_layout(SPEC, FOUR_BITS, Hardware(cpu(), gpus(3)))
    host, gpu = layout.partitions
    count = len(layout.experts_in_ram)
    assert 0 < count < 16 and layout.experts_in_ram == tuple(range(count))
    assert {matrix.role for matrix in host.program.matrices} <= {"embedding", "expert"}
    assert host.footprint.cache == 4 * host.cache_tokens  # the ids of the tokens, and no keys or values
    assert gpu.footprint.total > 3 * GIB - host.footprint.weights / count  # one more layer's would not fit
    arrivals = [leg.partition for leg in layout.route if isinstance(leg, Receive) and leg.buffer.name != "routes"]
    assert arrivals[-2 * count :] == [0, 1] * count and len(arrivals) <= 2 * count + 1
    assert layout.floor_seconds == sum(one.read_bytes / one.device.bandwidth for one in layout.partitions)


@pytest.mark.parametrize(("ram", "count", "n_cpu_moe"), [(64, 1, 0), (6, 1, 5), (64, 2, 0)])
def test_no_plan_exceeds_its_budget_and_a_larger_budget_is_never_slower(ram, count, n_cpu_moe):
    spec, settings = mixture(12, dense=1, shared=GatedMlp(1024, "silu")), replace(FOUR_BITS, n_cpu_moe=n_cpu_moe)
    budgets = [0.7, 0.85, 0.9, 1.0, 1.2, 1.5, 1.7, 2.1, 2.8, 3.5, 4.1, 4.5, 4.8, 6]
    layouts = [find_layout(spec, settings, Hardware(cpu(ram), gpus(*[size] * count))) for size in budgets]
    assert all(one.footprint.total <= one.device.memory for layout in layouts for one in layout.partitions)
    assert all(later.seconds <= earlier.seconds * (1 + 1e-9) for earlier, later in pairwise(layouts))
    assert {bool(layout.streaming) for layout in layouts} == {False, True}


@pytest.mark.parametrize(("asked", "budget", "in_ram"), [(5, 24, 4), (16, 24, 15), (2, 2, None)])
def test_n_cpu_moe_counts_from_the_first_layer_and_gives_way_to_the_budget(asked, budget, in_ram):
    layout = plan_model(mixture(16, dense=1), replace(FOUR_BITS, n_cpu_moe=asked), Hardware(cpu(), gpus(budget)))
    assert layout.experts_in_ram[0] == 1 and not layout.layers_on_cpu
    assert len(layout.experts_in_ram) == in_ram if in_ram else len(layout.experts_in_ram) > asked
    assert ("as asked" in layout.notes[0]) == bool(in_ram)


def test_experts_are_streamed_only_where_that_is_quicker_and_ram_has_room():
    def planned(ram=64, threads=8):
        return find_layout(SPEC, FOUR_BITS, Hardware(replace(cpu(ram), threads=threads), gpus(3)))

    roomy, tight = planned(), planned(ram=8)
    host, gpu = roomy.partitions
    assert roomy.streaming.layers == roomy.experts_in_ram
    assert host.footprint.streaming == len(roomy.experts_in_ram) * gpu.footprint.streaming > 0
    assert 32 < planned(threads=2).streaming.least_tokens < roomy.streaming.least_tokens < gpu.limits.step_tokens
    assert 0 < len(tight.streaming.layers) < len(tight.experts_in_ram)
    assert tight.partitions[0].footprint.total <= 6 * GIB
    for layout in (planned(ram=4), planned(threads=64)):
        assert layout.streaming is None and len(layout.experts_in_ram) < len(roomy.experts_in_ram)


def test_a_mixture_that_cannot_fit_says_what_it_needs():
    with pytest.raises(
        CapacityError, match=r"needs \d.\d+ GiB as int4.*only 2.00 GiB on cuda:0 and 1.00 GiB on cpu"
    ) as no:
        plan_model(SPEC, FOUR_BITS, Hardware(cpu(1), gpus(2)))
    assert str(no.value).endswith("is available. Free some memory, or choose a smaller model.")
    with pytest.raises(CapacityError, match="Lower n_cpu_moe"):
        plan_model(SPEC, replace(FOUR_BITS, n_cpu_moe=16), Hardware(cpu(1), gpus(24)))


def test_ranks_divide_the_experts_and_wait_for_the_busiest():
    whole, ranks = (find_layout(SPEC, FOUR_BITS, Hardware(cpu(), gpus(24, 24)), count) for count in (1, 2))
    assert [[(op.first_expert, op.up.count) for op in one.experts] for one in ranks.partitions] == [
        [(0, 64)] * 16,
        [(64, 64)] * 16,
    ]
    assert ranks.partitions[1].read_bytes == pytest.approx(whole.partitions[0].read_bytes / 2, rel=0.05)
    assert ranks.added_seconds > len(ranks.partitions[0].program.collectives) * 2.5e-5


def test_a_second_token_costs_most_where_the_experts_take_most_of_the_time():
    on_gpu, split = (find_layout(SPEC, FOUR_BITS, Hardware(cpu(), gpus(size))).growth() for size in (24, 2))
    assert on_gpu(1) == split(1) == 1 and 1.2 < on_gpu(2) < split(2) < 2
    assert split(16) - split(15) < (split(2) - 1) / 2
    assert find_layout(mixture(2, dense=2), FOUR_BITS, Hardware(cpu())).growth()(16) == 1
