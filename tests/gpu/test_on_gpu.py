"""What only a GPU can show: real graphs, races, memory and streams."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import models
from tests.gpu.blocks import EVERY_ENCODING, block_weights, predicted
from tests.gpu.harness import NEEDS_KERNELS, assert_close, carried, compare_ops, conversation, one_layer, open_tiny
from tests.gpu.hybrids import PUBLISHED
from tests.gpu.mixtures import MIXTURES
from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.specs import HYBRID_SPECS, make_step, random_weights
from unstall.api.loading import start
from unstall.backends.torch import free_bytes, toolchain
from unstall.core.errors import CapacityError, UnstallWarning
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.ops import Attend, Convolve, Experts, Linear, Recur, SparseDown, SparseUp
from unstall.ir.sampling import Sampling
from unstall.load_options import LoadOptions

pytestmark = [*NEEDS_KERNELS, pytest.mark.gpu]
GPU = "cuda:0"
KINDS = ["gguf", "sparse", "sparse-gguf", "sparse-int8", "sparse-int4"]


def open_real(name, quantize, layers=1, **settings):
    spec = models.REAL[name].spec
    spec = replace(spec, layers=spec.layers[:layers], vocabulary=8000)
    weights = models.random_weights(spec, GPU)
    return spec, open_tiny(spec, "bfloat16", quantize, weights=weights, cache_tokens=2048, **settings)


def open_kind(kind):
    """A layer of Llama-7B: in GGUF's encodings, or sparse with as many neurons as might be hot."""
    spec = replace(one_layer(models.REAL["Llama-7B"].spec), vocabulary=8000)
    spec = predicted(spec, 3001 if "int" in kind else None) if "sparse" in kind else spec
    weights, stored = models.random_weights(spec, GPU), EVERY_ENCODING if "gguf" in kind else None
    weights = block_weights(spec, stored, dict(weights)) if stored else weights
    quantize = kind[-4:] if "int" in kind else None
    return spec, open_tiny(spec, "bfloat16", quantize, weights=weights, cache_tokens=2048, stored=stored)


def tiny_model(**keywords):
    return start(
        MemoryCheckpoint("tiny", SPEC, "float32", random_weights(SPEC)),
        LoadOptions.checked(dtype="float32", **keywords),
    )


@pytest.mark.parametrize("name", models.REAL)
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_kernels_at_real_shapes(name, quantize):
    spec, backend = open_real(name, quantize)
    compare_ops(backend, conversation(spec, (900, 40, 9, 1), (1, 1, 1, 1), (1, 0, 0, 0)))


@pytest.mark.parametrize("name", ["Llama-8B", "Falcon-7B"])
def test_the_int8_cache_at_real_shapes(name):
    spec, backend = open_real(name, None, kv_cache="int8")
    compare_ops(backend, conversation(spec, (900, 40, 9, 1), (1, 1, 1, 1), (1, 0, 0, 0)), only=Attend)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "gpt-oss-20b", "Nemotron-3-Nano"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts_at_real_shapes(name, quantize):
    spec = MIXTURES[name]
    backend = open_tiny(spec, "bfloat16", quantize, weights=models.random_weights(spec, GPU), cache_tokens=2048)
    compare_ops(backend, conversation(spec, (500, 12), (8, 8), (1, 1), (1, 0)), only=Experts)


def test_hidden_states_match_the_cpus():
    texts = [[1, 2, 3], [*range(1, 100)], [7]]
    with tiny_model(device="cpu", backend="torch") as cpu, tiny_model() as gpu:
        for _ in range(3):  # eagerly, then captured, then replayed
            assert_close(gpu.embed(texts, "mean"), cpu.embed(texts, "mean"), 1e-4)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_kernels_at_every_row_count(quantize):
    spec, backend = open_real("Llama-7B", quantize)
    compare_ops(backend, conversation(spec, (300, 20), (100, 20), (30, 20), (16, 8), (8, 5), (4, 3)))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_overlapped_kernels_give_the_same_bits_every_time(quantize, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("only sm_90 and later can overlap launches")

    def results(overlap):
        # Set before opening, which captures the first graph.
        monkeypatch.setattr("unstall.backends.torch.kernels.matmul_ops._OVERLAP", overlap)
        spec, backend = open_real("Llama-7B", quantize, layers=3)
        how = Sampling(0.8, 50, 0.9, repetition_penalty=1.2)
        work = [
            *conversation(spec, (600,), *[(1,)] * 100),
            *conversation(spec, (20,) * 16, *[(1,) * 16] * 50, sampling=how),
        ]
        drawn = [one for handle in list(map(backend.submit, work)) for one in handle.result()]
        return torch.stack([one.logits for one in drawn]), [one.token for one in drawn]

    (logits, tokens), (plain_logits, plain_tokens) = results(True), results(False)
    assert torch.equal(logits, plain_logits) and tokens == plain_tokens


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("rows", [16, 64, 128, 512])
def test_unpacking_never_races_with_the_tensor_cores(quantize, rows):
    spec, backend = open_real("Llama-7B", quantize)
    compare_ops(backend, [*conversation(spec, (rows,))] * 10, only=Linear)


@pytest.mark.parametrize("kind", KINDS)
def test_gguf_and_sparse_layers_at_real_shapes(kind):
    spec, backend = open_kind(kind)
    compare_ops(backend, conversation(spec, (880, 20), (100, 20), (8, 5), (4, 3), (2, 2), (1, 0)))
    # Again and again, as a race between unpacking and the tensor cores shows only now and then.
    compare_ops(backend, [*conversation(spec, (128,))] * 10, only=Linear | SparseUp | SparseDown)


@pytest.mark.parametrize("kind", ["gguf", "sparse-gguf"])
def test_gguf_and_sparse_graphs_give_the_same_bits_every_time(kind, monkeypatch):
    def logits(overlap):
        monkeypatch.setattr("unstall.backends.torch.kernels.matmul_ops._OVERLAP", overlap)
        spec, backend = open_kind(kind)
        work = conversation(spec, (100, 20), *[(1, 0)] * 100, *[(2, 2)] * 30)
        return torch.stack([one.logits for handle in list(map(backend.submit, work)) for one in handle.result()])

    assert torch.equal(logits(True), logits(False))


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recurrent_layers_at_real_shapes(name, dtype):
    spec = PUBLISHED[name]
    work = carried(spec, (300, 40, *[2] * 13), (1,) * 15, (4, 3, *[0] * 13), (1, *[0] * 14), kept=(2, 100))
    compare_ops(open_tiny(spec, dtype, cache_tokens=2048, slots=64), work, only=Convolve | Recur)


@pytest.mark.parametrize("name", PUBLISHED)
def test_recurrent_graphs_give_the_same_bits_every_time(name, monkeypatch):
    def logits(overlap):
        monkeypatch.setattr("unstall.backends.torch.kernels.matmul_ops._OVERLAP", overlap)
        backend = open_tiny(PUBLISHED[name], "bfloat16")
        work = steps((50, 20, 3), (3,) * 50 + (1,) * 50)
        return torch.stack([one.logits for handle in list(map(backend.submit, work)) for one in handle.result()])

    assert torch.equal(logits(True), logits(False))


@pytest.mark.parametrize("name", HYBRID_SPECS)
@pytest.mark.parametrize("kernels", [True, False])
def test_a_hybrids_prompts_and_decodes_replay(name, kernels, monkeypatch):
    monkeypatch.setattr(toolchain, "wants_kernels", lambda device: kernels)
    spec = HYBRID_SPECS[name]
    work = carried(spec, (5, 2, 0), (0, 3, 4), (2, 0, 6), (1, 1, 1), (1, 1, 1), (1, 1, 1), kept=(0,))
    assert compare_replays(GPU, None, work, spec=spec) == 4


def test_graphs_outlive_the_workspaces_that_torch_clears():
    spec, backend = open_real("Llama-7B", None)
    (step,) = conversation(spec, (128,))
    expected = [backend.submit(step).result()[0].logits for _ in range(2)][-1]
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.equal(backend.submit(step).result()[0].logits, expected)


@pytest.mark.whole_gpu
def test_the_steady_state_neither_allocates_nor_waits():
    backend = open_tiny(SPEC)
    step = make_step(([1], 0, [0]), sampling=Sampling(1.0, top_p=0.9, repetition_penalty=1.1), keep_logits=False)
    for _ in range(3):
        backend.submit(step).result()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(10**9)
    handles = [backend.submit(step) for _ in range(2)]
    assert not torch.cuda.current_stream().query()
    assert handles[0].result() == handles[1].result()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_broken_toolchain_still_runs_in_a_graph(monkeypatch):
    def broken(state):
        raise ImportError("undefined symbol: cuLaunchKernel")

    monkeypatch.setattr(toolchain, "open_kernels", broken)
    with pytest.warns(UnstallWarning, match="libcuda") as said:
        assert compare_replays(GPU, None, steps((5,), (1,) * 6, Sampling(0.9, 50, 0.9, 0.001, 0.98, 1.3))) == 3
    assert len(said) == 1


def test_a_failed_capture_falls_back_to_eager_steps(monkeypatch):
    from unstall.backends.torch.kernels import TritonOps

    begin = TritonOps.begin
    monkeypatch.setattr(TritonOps, "begin", lambda self, inputs: (begin(self, inputs), inputs.tokens.tolist()))
    with pytest.warns(UnstallWarning, match="could not be captured"):
        assert compare_replays(GPU, None, steps((5,), (1,) * 5)) == 6 + 3  # each step, and three captures
    assert torch.rand(2, device=GPU).isfinite().all()  # the user's own work is unharmed


def test_a_graph_of_the_users_own_does_not_stop_ours():
    with torch.inference_mode(), torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
        noise = torch.rand(2, device=GPU)
    assert compare_replays(GPU, None, steps((5,), (1,) * 4)) == 3
    with torch.inference_mode():
        theirs.replay()
    assert noise.isfinite().all()


def test_two_models_on_many_threads_match_the_cpu():
    prompts, options = [[i + 1] * (3 + 7 * i) for i in range(6)], {"max_new_tokens": 24, "ignore_eos": True}
    with tiny_model(device="cpu", backend="torch") as model:
        expected = [model.generate(prompt, **options).token_ids for prompt in prompts]
    results = {}
    with tiny_model() as first, tiny_model(draft="lookup") as second:
        assert {part.device for part in first.placement.parts} == {GPU}

        def generate(index):
            results[index] = (first, second)[index % 2].generate(prompts[index], **options).token_ids

        threads = [threading.Thread(target=generate, args=(index,)) for index in range(len(prompts))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [results[index] for index in range(len(prompts))] == expected


def test_close_gives_the_memory_back():
    open_real("Llama-7B", None)[1].close()
    before = torch.cuda.memory_reserved()
    _, backend = open_real("Llama-7B", None)
    assert torch.cuda.memory_reserved() > before + 2**28
    backend.close()
    assert torch.cuda.memory_reserved() <= before + 2**26


@pytest.mark.whole_gpu
def test_the_cache_grows_under_its_graphs_and_gives_memory_back():
    spec = replace(one_layer(models.REAL["Llama-7B"].spec), vocabulary=8000)
    checkpoint = MemoryCheckpoint("layer", spec, "bfloat16", models.random_weights(spec, GPU))
    prompts, options = [[i, *range(1000)] for i in range(32)], {"max_new_tokens": 8, "ignore_eos": True}
    with start(checkpoint, LoadOptions.checked(device=GPU, cache_tokens=2**17)) as model:
        alone, first = model.generate(prompts[0], **options).token_ids, free_bytes(GPU)
        model.generate_batch(prompts, **options)
        assert first - free_bytes(GPU) > 32_000 * 2**14 - 2**26
        model.release_memory()
        assert first - free_bytes(GPU) < 2**27
        theirs = torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device=GPU)
        with pytest.warns(UnstallWarning, match="wait their turn"):
            assert len(model.generate_batch(prompts, **options)) == len(prompts)
        del theirs
        model.release_memory()
        assert model.generate(prompts[0], **options).token_ids == alone


def test_a_thread_that_trains_sees_no_error_while_we_load_capture_and_generate():
    stop = threading.Event()

    def train():
        layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1)).to(GPU)
        optimizer, streams = torch.optim.Adam(layers.parameters()), [torch.cuda.Stream() for _ in range(40)]
        torch.cuda.current_stream().synchronize()
        for turn, stream in enumerate(itertools.cycle([torch.cuda.default_stream(), *streams])):
            with torch.cuda.stream(stream):
                optimizer.zero_grad()
                loss = layers(torch.randn(1 + turn % 500, 256, device=GPU)).square().mean()
                loss.backward()
                optimizer.step()
                assert loss.isfinite().item()
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            with tiny_model() as model:
                for batch in range(1, 40):
                    model.generate_batch([[1 + i] * batch for i in range(batch)], max_new_tokens=6, temperature=1.0)
        finally:
            stop.set()
        training.result()


@pytest.mark.whole_gpu
def test_a_cache_too_large_for_the_gpu_is_refused():
    pytest.importorskip("unstall._native", reason="the planner asks the compiled core whether the CPU could help")
    with pytest.raises(CapacityError, match="Lower cache_tokens to"):
        tiny_model(cache_tokens=2**31 - 1)
