"""The KV cache takes memory as it fills, under graphs that stay as they are, and gives it back."""

import os
import signal
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.engine.test_scheduler import drawn, finish
from tests.engine.test_scheduler import start as add
from tests.gpu.harness import one_layer
from tests.gpu.test_split import opened, planned
from tests.support.opening import whole_partition
from tests.support.specs import HYBRID_SPECS, SPECS, make_step, random_weights
from unstall.api.loading import add_draft_model, start
from unstall.backends.devices import native_cpu
from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.config import config_for
from unstall.backends.torch.memory import CacheMemory
from unstall.backends.torch.placing import place_weights
from unstall.backends.traits.torch import stand_in
from unstall.core.errors import CapacityError, ClosedError, UnstallWarning
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.step import Limits
from unstall.load_options import LoadOptions
from unstall.model import runtime_of
from unstall.passes.sources import sources_for
from unstall.placement.settings import BackendSettings
from unstall.placement.splitting import Assignment
from unstall.quant.supply import WeightSupply

pytestmark = pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")

DENSE = one_layer(SPECS["grouped-rotary"])
KINDS = {"dense": DENSE, "windows": SPECS["sandwich-windowed"], "hybrid": next(iter(HYBRID_SPECS.values()))}
OPTIONS = LoadOptions(backend="torch", device="cpu", dtype="float32", cache_tokens=4096, state_slots=48)
PROMPTS = [[first, *range(1, 40)] for first in range(6)]
GREEDY = {"max_new_tokens": 12, "ignore_eos": True}
NOT_READY, NOT_SUPPORTED = 600, 801  # from cuda.h


@pytest.fixture(autouse=True)
def start_smaller(monkeypatch):
    monkeypatch.setattr("unstall.ir.step._FIRST_TOKENS", 64)


def checkpoint(spec=DENSE):
    return MemoryCheckpoint("tiny", spec, "float32", random_weights(spec))


def tokens(model, prompts=PROMPTS):
    return [completion.token_ids for completion in model.generate_batch(prompts, **GREEDY)]


def expected(spec=DENSE, prompts=PROMPTS):
    with start(checkpoint(spec), replace(OPTIONS, backend="native")) as model:
        return tokens(model, prompts)


@pytest.mark.parametrize("kind", KINDS)
def test_it_starts_small_grows_with_the_same_results_and_gives_memory_back(cuda, kind):
    wanted = expected(KINDS[kind])
    with start(checkpoint(KINDS[kind]), OPTIONS) as model:
        first, ceiling = cuda.mapped, model.placement.cache_bytes
        assert model.placement.cache_tokens == 4096 and 0 < first < ceiling / 4
        for _ in range(2):
            assert tokens(model) == wanted
            assert 2 * first < cuda.mapped < ceiling
            assert model.generate(PROMPTS[-1], max_new_tokens=1).timings.cached_tokens >= 32
            model.release_memory()
            assert cuda.mapped == first
    assert (cuda.mapped, cuda.reserved, cuda.unreleased) == (0, 0, 0)


def test_an_int8_caches_scales_grow_with_it(cuda):
    with start(checkpoint(), replace(OPTIONS, kv_cache="int8", prefix_cache=False)) as model:
        first, alone = cuda.mapped, [tokens(model, [prompt])[0] for prompt in PROMPTS[:2]]
        assert tokens(model, PROMPTS + [[20 + at] * 100 for at in range(8)])[:2] == alone
        assert cuda.mapped > 2 * first


def test_a_graph_outlives_growing_and_shrinking(cuda):
    from tests.gpu.tape import capture

    settings = BackendSettings("float32", DENSE.context, None, "float32", "cpu", cache_tokens=4096)
    config, captured = config_for(whole_partition("torch", DENSE, settings)), []
    weights = place_weights(config, WeightSupply(sources_for(config.program, random_weights(DENSE))))

    def capture_without_copying(work):  # the tape would save the whole cache, to undo its writes
        captured.append(None)
        backend.grow(None, 256)
        replay = capture(work)
        backend.shrink()
        return replay

    backend = TorchBackend(config, weights, capture=capture_without_copying)
    logits, sizes = [], []
    for page in (0, 1, 2, 100, 255, None, 3, 200):
        if page is None:
            backend.shrink()
            continue
        logits.append(backend.submit(make_step(([5, 6, 7], 0, [page]))).result()[-1].logits)
        sizes.append(cuda.mapped)
    assert len(captured) == 1 and all(torch.equal(each, logits[0]) for each in logits)
    assert sizes[0] == sizes[2] == sizes[5] < sizes[3] < sizes[6] < sizes[4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_stand_in_faults_on_a_page_with_no_memory(cuda):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    pages = memory.allocate(None, (101, 4096), torch.uint8, rows=1).numpy()
    pages[[3, 100]] = 1
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        pages[4] = 1
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_take_turns_when_the_users_tensors_have_the_memory(cuda, kind):
    wanted = expected(KINDS[kind])
    with start(checkpoint(KINDS[kind]), OPTIONS) as model:
        first = cuda.mapped
        cuda.leave_free(0)
        with pytest.warns(UnstallWarning, match="wait their turn, as the GPU has no memory") as said:
            assert tokens(model) == wanted
        assert len(said) == 1 and cuda.mapped == first


def test_only_a_request_that_cannot_fit_alone_is_refused(cuda):
    long = [list(range(1, 120))]
    with start(checkpoint(), OPTIONS) as model:
        cuda.leave_free(0)
        with pytest.raises(CapacityError, match=r"119 tokens, even alone.*Free some, or shorten"):
            tokens(model, long)
        assert tokens(model, PROMPTS[:1]) == expected(prompts=PROMPTS[:1])
        cuda.leave_free(2**30)
        assert tokens(model, long) == expected(prompts=long)


def test_what_torch_has_cached_is_taken_only_if_that_is_enough(cuda, monkeypatch):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    kept = memory.allocate(None, (101, 4096), torch.uint8, rows=1)
    cuda.leave_free(0)
    before = cuda.capacity
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10 * 4096)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: cuda.leave_free(10 * 4096))
    assert not memory.grow(None, 15) and cuda.capacity == before
    assert memory.grow(None, 14) and kept[13].sum() > 0


def test_memory_that_goes_in_mid_growth_leaves_none_taken(cuda):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    kept = memory.allocate(None, (3, 101, 4096), torch.uint8, rows=3)
    before, cuda.maps_before_failure = cuda.mapped, 2
    assert not memory.grow(None, 50) and cuda.mapped == before
    assert memory.grow(None, 50) and cuda.mapped == 3 * 51 * 4096
    view = kept[2, 49]
    del kept, memory
    assert view.sum() > 0
    del view
    assert (cuda.mapped, cuda.reserved) == (0, 0)


def test_growth_that_is_interrupted_can_be_asked_for_again(cuda, monkeypatch):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    kept, before = memory.allocate(None, (101, 4096), torch.uint8, rows=1), cuda.mapped
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda.library, "cuMemSetAccess", Mock(side_effect=KeyboardInterrupt))
        memory.grow(None, 50)
    assert cuda.mapped == before and memory.grow(None, 50) and kept[49].sum() > 0


def test_a_step_that_runs_out_of_memory_gets_what_the_cache_kept(cuda, monkeypatch):
    with start(checkpoint(), OPTIONS) as model:
        first, backend = cuda.mapped, runtime_of(model).backend
        wanted, sample = tokens(model), backend.ops.sample

        def needing(most):
            def sample_if_there_is_room(inputs):
                if cuda.mapped > most:
                    raise torch.OutOfMemoryError
                sample(inputs)

            monkeypatch.setattr(backend.ops, "sample", sample_if_there_is_room)

        needing(3 * first)
        assert cuda.mapped > 3 * first and tokens(model, PROMPTS[:1]) == wanted[:1]
        needing(0)
        with pytest.raises(CapacityError, match=r"ran out of memory.*Free some memory"):
            tokens(model, PROMPTS[:1])
        needing(2**40)
        assert tokens(model) == wanted


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("can_map", 0, "no virtual memory management"),
        ("most_reserved", 0, "cuMemAddressReserve: out of memory"),
        ("create_status", NOT_SUPPORTED, "cuMemCreate"),
        ("access_status", NOT_SUPPORTED, "cuMemSetAccess"),
    ],
)
def test_a_driver_that_cannot_map_memory_is_named(cuda, variable, value, cause):
    setattr(cuda, variable, value)
    with pytest.warns(UnstallWarning, match=f"{cause}.*full size at once.*cache_tokens"):
        model = start(checkpoint(), OPTIONS)
    with model:
        assert tokens(model) == expected() and (cuda.reserved, cuda.mapped, cuda.unreleased) == (0, 0, 0)
        model.release_memory()


def test_addresses_that_run_out_part_way_leave_the_earlier_tensors_growing(cuda):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    cuda.most_reserved = 101 * 4096
    first, second = (memory.allocate(None, (101, 4096), torch.uint8, rows=1) for _ in range(2))
    assert "cuMemAddressReserve" in memory.refusal and memory.grow(None, 50) and cuda.mapped == 51 * 4096
    first[49] = second[49] = 1


def test_memory_that_wsl_cannot_make_resident_is_refused_like_any_other(cuda):
    memory = CacheMemory(torch.device("cpu"), Limits(16, 100, 1, 1, grows=True), cuda.driver)
    kept, before = memory.allocate(None, (101, 4096), torch.uint8, rows=1), cuda.mapped
    cuda.access_status = NOT_READY
    assert not memory.grow(None, 50) and cuda.mapped == before
    cuda.access_status = 0
    assert memory.grow(None, 50) and kept[49].sum() > 0


def test_a_draft_model_grows_and_gives_back_too(cuda):
    with start(checkpoint(), OPTIONS) as model:
        own = cuda.mapped
        speculation = add_draft_model(model, checkpoint(), OPTIONS)
        runtime_of(model).engine.speculate(speculation)
        first = cuda.mapped
        assert first > own and tokens(model) == expected()
        assert speculation._model._loop.backend.state.memory.units[None] >= 18
        model.release_memory()
        assert cuda.mapped == first


def test_a_splits_gpu_grows_in_the_cpus_larger_pages(cuda):
    spec, cpu = SPECS["grouped-rotary"], native_cpu(1)
    layout, settings = planned(spec, (cpu, stand_in(cpu, 2**32)), Assignment(0, (0, 1), 0))
    loop, wanted = Loop(opened(spec, layout, settings), retain_tokens=0), expected(spec, PROMPTS[:3])
    first = cuda.mapped

    def generated():
        started = [add(loop, Request(prompt, 12)) for prompt in PROMPTS[:3]]
        finish(loop)
        return [drawn(events) for _, events in started]

    assert loop.backend.limits.page_size == 32 and generated() == wanted and cuda.mapped > 2 * first > 0
    loop.release_memory()
    assert cuda.mapped == first
    cuda.leave_free(0)
    with pytest.warns(UnstallWarning, match="wait their turn"):
        assert generated() == wanted
    loop.close()


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_memory_can_be_released_under_calls_in_progress(cuda, backend):
    with start(checkpoint(), replace(OPTIONS, backend=backend)) as model:
        wanted, streamed, results = tokens(model), [], []
        for chunk in model.stream(PROMPTS[0], **GREEDY):
            streamed += chunk.token_ids
            model.release_memory()
        assert streamed == list(wanted[0])
        thread = threading.Thread(target=lambda: results.append(tokens(model)))
        thread.start()
        for _ in range(3):
            model.release_memory()
        thread.join()
        assert results == [wanted]
        model.release_memory()
        assert model.generate(PROMPTS[0], max_new_tokens=1).timings.cached_tokens == 0
    with pytest.raises(ClosedError):
        model.release_memory()


def test_the_plan_counts_what_is_mapped_at_the_start(monkeypatch):
    """At real sizes, and in a GPU's granules."""
    from benchmarks.gpu.models import REAL
    from tests.gpu.hybrids import PUBLISHED
    from unstall.backends.torch.matrices import DeviceWeights
    from unstall.backends.torch.memory import _Region
    from unstall.backends.torch.state import State

    def allocate(self, pool, shape, dtype, rows):
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        region = _Region(Mock(), 2**21, tensor.nbytes, rows, partition.limits.ceilings[pool])
        mapped.extend(2**21 * len(run) for run in region.missing(self.units[pool]))
        return tensor

    monkeypatch.setattr("unstall.ir.step._FIRST_TOKENS", 1024)
    monkeypatch.setattr(CacheMemory, "allocate", allocate)
    for spec in (REAL["Llama-1B"].spec, PUBLISHED["Qwen3.5-0.8B"]):
        partition, mapped = whole_partition("torch", spec, BackendSettings("bfloat16", 4096, device="meta")), []
        state, footprint = State(config_for(partition), DeviceWeights({}, {})), partition.footprint
        at_start = footprint.cache - footprint.growth
        assert state.cache_bytes == footprint.cache > 10 * at_start
        assert at_start / 3 < sum(mapped) + state.history.nbytes <= at_start
