"""No step asks for a kernel outside the set that is compiled at load.

Triton's own rules decide here what is a new kernel. Only the compiler is left out, except in the slow tests.
"""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.models import REAL, random_weights
from tests.gpu.blocks import EVERY_ENCODING, predicted
from tests.gpu.hybrids import PUBLISHED
from tests.gpu.mixtures import MIXTURES
from tests.gpu.no_gpu import pretend
from tests.support import specs
from tests.support.matrix import FULL_MATRIX, cases
from tests.support.opening import whole_partition
from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.config import COMPILE_OPTIONS, config_for
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.kernels import TritonOps, rehearsal, rows
from unstall.backends.torch.kernels.launching import Launcher
from unstall.backends.torch.placing import place_weights
from unstall.backends.torch.shapes import Stage, every_shape, shape_of
from unstall.backends.torch.trial_kernel import add_one
from unstall.core.errors import UnstallWarning
from unstall.ir.encodings import Q4_K, integers
from unstall.ir.sampling import Sampling
from unstall.ir.spec import LatentAttention
from unstall.ir.step import NO_SLOT, Bias, Draw, Limits, Paging, Slots, Step
from unstall.passes.sources import sources_for
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

pytestmark = pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")

LLAMA = replace(REAL["Llama-7B"].spec, layers=REAL["Llama-7B"].spec.layers[:3])
TINY = {name: spec for group, held in vars(specs).items() if group.endswith("SPECS") for name, spec in held.items()}
LATENT = LatentAttention(20, 512, 192, 256, 0.06, specs.rotary(64), specs.RMS, 768)
PERMUTED = integers(4, 128, zero_point=True, permuted=True)
# A spec, and settings.
MODELS = {
    "floats": (LLAMA, {}),
    "int8": (LLAMA, {"quantize": "int8"}),
    "int4": (LLAMA, {"quantize": "int4"}),
    "gguf": (LLAMA, {"stored": EVERY_ENCODING | {"layers.1.down": Q4_K}}),  # no two layers are alike
    "permuted": (LLAMA, {"stored": dict.fromkeys(set(EVERY_ENCODING) - {"embedding", "head"}, PERMUTED)}),
    "int8 prefill and cache": (LLAMA, {"quantize": "int4", "kv_cache": "int8"}),
    "sparse": (predicted(LLAMA), {}),
    "latent": (replace(LLAMA, layers=(replace(LLAMA.layers[0], mixer=LATENT),)), {}),
    "sharing": (specs.SHARING_SPEC, {}),
    **{name: (spec, {}) for name, spec in (PUBLISHED | MIXTURES | TINY).items()},
}
_devices = itertools.count(1000)


@contextmanager
def without_compiler(capability, monkeypatch):
    """Yields the kernels that Triton has been asked to compile, each with its thread."""
    asked = []

    class Kernel(SimpleNamespace):
        def __getitem__(self, grid):
            self.loaded = True

    def compile_(source, **options):
        def run(*arguments):
            kernel.launches += 1

        name, thread = source.name, threading.current_thread().name
        kernel = Kernel(name=name, hash=object(), thread=thread, loaded=False, launches=0, run=run)
        vars(kernel).update(function=None, packed_metadata=None, launch_metadata=lambda *arguments: None)
        asked.append(kernel)
        return kernel

    monkeypatch.setattr("triton.compiler.compile", compile_)
    with pretend(capability) as driver:
        device, properties = next(_devices), driver.get_device_properties(capability)
        driver.get_current_device, driver.get_device_properties = lambda: device, lambda device: properties
        yield asked


def load(name, dtype="bfloat16"):
    spec, settings = MODELS[name]
    spec = replace(spec, context=max(spec.context, 2048))
    settings = replace(BackendSettings(dtype, spec.context, None, dtype, "meta", cache_tokens=2**15), **settings)
    config = replace(config_for(whole_partition("torch", spec, settings)), int8_prefill="prefill" in name)
    weights = place_weights(config, WeightSupply(sources_for(config.program, random_weights(spec, "meta"))))
    return TorchBackend(config, weights, compiles_ahead=True)


def batches(limits):
    """Each sequence's new tokens: every prompt length, every batch size with and without drafts, and mixes."""
    tokens, sequences, rng = limits.step_tokens, limits.step_draws, np.random.default_rng(0)
    yield from ([length] for length in range(1, tokens + 1))
    for size in range(2, sequences + 1):
        yield from ([each] * size for each in (1, 2, 5, 9, 16, 17, 129) if each * size <= tokens)
        yield from ([1] * (size - 1) + [last] for last in (2, 16, 17, 200, tokens - size + 1))
    for _ in range(500):
        counts = rng.integers(1, rng.choice([3, 17, 40, 300]), rng.integers(1, sequences))
        yield counts[counts.cumsum() <= tokens].tolist()


def samplings():
    bias = Bias(np.zeros(1, np.int32), np.ones(1, np.float32))
    for warm, top_k, top_p, typical, penalty, offsets in itertools.product(*[(False, True)] * 6):
        how = Sampling(float(warm), 5 * top_k, 1 - top_p / 2, 0.0, 1 - typical / 2, 1 + penalty / 2)
        yield {"sampling": how, "bias": bias if offsets else None}


def step_of(counts, limits, draws, **wanted):
    starts, wanted = np.cumsum([0, *counts], dtype=np.int32), {"sampling": Sampling()} | wanted
    tables, total = np.zeros((len(counts), 128), np.int32), starts[-1]
    positions = (np.arange(total) - np.repeat(starts[:-1], counts)).astype(np.int32)
    slots = Slots(np.full(len(counts), NO_SLOT, np.int32), np.full(total, NO_SLOT, np.int32))
    windows, drawn = dict.fromkeys(limits.windows, Paging(tables)), (Draw(0, 0, **wanted),) * draws
    return Step(np.zeros(total, np.int32), positions, starts, tables, drawn, (), windows, slots)


def run_every_step(backend):
    """One for each shape that they are padded to, with each number of draws in turn."""
    limits, stager = backend.limits, Stager(backend.state)
    by_shape = {shape_of(np.array(counts), 0, limits, True): counts for counts in batches(limits)}
    draws = itertools.cycle([0, 1, 2, 3, 5, 9, 17, 25, 33, 49, 65, 97, 129, 193, 256])
    steps = [step_of(counts, limits, min(next(draws), sum(counts), limits.step_draws)) for counts in by_shape.values()]
    steps += [step_of([1] * (1 + at % 9), limits, 1 + at % 9, **how) for at, how in enumerate(samplings())]
    for step in steps:
        backend.execute(stager.stage(step, static_lengths=False))


@pytest.mark.parametrize("limits", [Limits(16, 0, 512, 64), Limits(16, 0, 2048, 256)], ids=["short", "long"])
def test_every_step_has_one_of_a_few_shapes(limits):
    known = {shape._replace(draws=0) for shape in every_shape(limits, True)}
    assert {shape_of(np.array(counts), 0, limits, True) for counts in batches(limits)} <= known
    assert len(known) < 250


@pytest.mark.parametrize(
    ("capability", "name"),
    cases(
        [(90, "int8 prefill and cache"), (86, "gguf"), (90, "Qwen3-30B-A3B"), (86, "Qwen3.5-0.8B")],
        [*itertools.product([90], MODELS), *itertools.product([75, 86], ["floats", "int4", "gguf", "sparse"])],
    ),
)
def test_no_prompt_length_or_batch_size_asks_for_another_kernel(capability, name, monkeypatch):
    with without_compiler(capability, monkeypatch) as kernels:
        backend = load(name, "bfloat16" if capability >= 80 else "float16")
        at_load = len(kernels)
        assert all(each.loaded and not each.launches and "unstall-compile" in each.thread for each in kernels)
        run_every_step(backend)
    print(at_load, Counter(kernel.name for kernel in kernels))
    assert [kernel.name for kernel in kernels[at_load:]] == []
    assert at_load <= 200
    assert sum(not kernel.launches for kernel in kernels) <= at_load // 10, "many are compiled for nothing"


def test_a_kernel_that_the_rehearsal_misses_is_reported(monkeypatch):
    monkeypatch.setattr(rehearsal, "every_stages", lambda: [Stage.NONE])
    with without_compiler(90, monkeypatch):
        backend = load("floats")
        step = step_of([1], backend.limits, 1, sampling=Sampling(1.0))
        with pytest.warns(UnstallWarning, match="choose was not foreseen") as said:
            for _ in range(2):
                backend.execute(Stager(backend.state).stage(step, static_lengths=False))
    assert len(said) == 1


def test_a_new_launch_is_found_by_itself_and_counts_in_the_progress_bar(monkeypatch):
    totals, done = [], []

    def progress(label, total):
        totals.append(total)
        return nullcontext(done.append)

    def run(self, op, inputs, run=TritonOps.run):
        if inputs.shape.tokens == 640:
            self.launcher(add_one, (1,), self.state.scores, COUNT=16)
        run(self, op, inputs)

    monkeypatch.setattr(TritonOps, "run", run)
    monkeypatch.setattr("unstall.backends.torch.kernels.launching.progress", progress)
    with without_compiler(90, monkeypatch) as kernels:
        load("floats")
    assert [kernel.name for kernel in kernels].count("add_one") == 1
    assert totals == [sum(done)] == [len(kernels)]


def test_a_kernel_that_does_not_compile_is_reported_at_load(monkeypatch):
    with without_compiler(90, monkeypatch):
        monkeypatch.setattr("triton.compiler.compile", lambda *source, **options: open("/", "w"))  # noqa: SIM115
        with pytest.warns(UnstallWarning, match="plain PyTorch ops are used.*TRITON_CACHE_DIR"):
            assert load("floats").ops.name == "plain PyTorch"


@pytest.mark.slow
def test_kernels_compile_side_by_side_and_then_come_from_the_cache(tmp_path, monkeypatch):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    values, both, hits = torch.zeros(64, dtype=torch.int32, device="meta"), threading.Barrier(2, timeout=60), []

    def listener(cache_hit, **details):
        hits.append(cache_hit)
        both.wait()

    def work():
        for block in (16, 32):
            launcher(rows.resolve_tokens, (1,), *[values] * 4, 3, BLOCK=block, **COMPILE_OPTIONS)

    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    with pretend(80) as driver:
        for _ in range(2):
            rows.resolve_tokens.device_caches.clear()  # as in a new process
            launcher = Launcher()
            launcher.compile(launcher.noting(work), 2, nullcontext)
            work()
    assert hits == [False, False, True, True] and len(driver.launches) == 4


if FULL_MATRIX:

    @pytest.mark.slow
    @pytest.mark.timeout(3600)
    @pytest.mark.parametrize(("capability", "name"), [(90, "floats"), (86, "gguf")])
    def test_the_whole_set_compiles_and_fits(capability, name):
        with pretend(capability):
            run_every_step(load(name))
