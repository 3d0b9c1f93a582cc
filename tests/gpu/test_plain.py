"""The plain ops against the NumPy reference, and all of the back end that does not depend on kernels."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests.gpu import draws
from tests.gpu.blocks import MIXED, MIXED_SPECS, block_weights
from tests.gpu.harness import assert_close, conversation, one_layer, open_tiny
from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.opening import open_whole
from tests.support.reference import ReferenceBackend
from tests.support.specs import MIXTURE_SPECS, PREDICTED_SPECS, SPECS, make_step, random_weights
from unstall.backends.torch import toolchain
from unstall.backends.torch.plain import PlainOps
from unstall.core.errors import CapacityError, UnstallWarning
from unstall.ir.ops import Experts
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias
from unstall.placement.settings import BackendSettings


@pytest.fixture
def capture():
    pytest.importorskip("triton")
    from tests.gpu.tape import capture

    return capture


def compare_with_reference(spec, work, dtype="float32", tolerance=2e-5, weights=None, **settings):
    backend = open_tiny(spec, dtype, device="cpu", weights=weights, **settings)
    reference = ReferenceBackend(spec, weights or random_weights(spec), backend.limits)
    for step in work:
        for drawn, expected in zip(backend.submit(step).result(), reference.submit(step).result(), strict=True):
            assert_close(drawn.logits, expected.logits, tolerance)
            assert dtype != "float32" or drawn.token == expected.token


@pytest.mark.parametrize("name", SPECS)
def test_every_feature(name):
    compare_with_reference(SPECS[name], conversation(SPECS[name], (140, 3, 0), (1, 1, 20), (1, 1, 1), (4, 0, 2)))


@pytest.mark.parametrize("name", PREDICTED_SPECS)
def test_sparse_ops(name):
    compare_with_reference(PREDICTED_SPECS[name], conversation(PREDICTED_SPECS[name], (20, 3), (1, 1)))


@pytest.mark.parametrize("name", MIXTURE_SPECS)
@pytest.mark.parametrize("graphed", [False, True])
def test_mixtures(name, graphed, request, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.plain_experts._TEMPORARY_VALUES", 6500)  # a few experts at a time
    spec, capture = MIXTURE_SPECS[name], request.getfixturevalue("capture") if graphed else None
    compare_with_reference(spec, conversation(spec, *[(7, 2)] * 3, *[(1, 0)] * 3, (1, 1)), capture=capture)


def test_outside_a_graph_only_the_chosen_experts_are_read_and_each_once(monkeypatch):
    spec, read = one_layer(MIXTURE_SPECS["grouped-ungated-experts"]), []
    backend = open_tiny(spec, quantize="int4", device="cpu")
    (op,) = (op for op in backend.state.config.program.ops if isinstance(op, Experts))
    down = backend.state.matrices[op.down.name]
    decode = type(down).decode

    def noting(self, rows, dtype):
        read.extend([rows] if self is down else [])
        return decode(self, rows, dtype)

    monkeypatch.setattr(type(down), "decode", noting)
    backend.submit(next(conversation(spec, (3,)))).result()  # with a row of padding
    chosen = backend.state.buffers[op.routes][:3, : op.chosen].long().unique().tolist()
    assert read == [slice(spec.width * expert, spec.width * (expert + 1)) for expert in chosen]


@pytest.mark.parametrize("name", MIXED_SPECS)
def test_gguf_encodings_mixed_in_one_model(name, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.plain._TEMPORARY_VALUES", 100 * 256)
    spec = MIXED_SPECS[name]
    # With a `quantize` that is no narrower, the encodings stay although the arithmetic is float32.
    work, weights = conversation(spec, (9, 3), (1, 1)), block_weights(spec, MIXED)
    compare_with_reference(spec, work, weights=weights, stored=MIXED, quantize="int8")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.06)])
def test_sixteen_bits(dtype, tolerance):
    compare_with_reference(SPEC, conversation(SPEC, (20,), (1,)), dtype, tolerance)


def test_copied_pages_carry_their_keys_and_their_history():
    how = Sampling(repetition_penalty=50.0)
    first = make_step((np.arange(20), 0, [3, 1]))._replace(draws=())
    forked = make_step(([7], 20, [3, 1]), ([9], 20, [3, 6]), copies=[(1, 5), (5, 6)], sampling=how)
    compare_with_reference(SPECS["sandwich-windowed"], [first, forked])


def test_a_bias_lasts_only_as_long_as_it_is_given():
    def favouring(token):
        return make_step(([1], 0, [0]), bias=Bias(np.int32([token]), np.float32([99])))

    masked = make_step(([1], 0, [0]), mask=np.uint32([4] + [0] * 6))
    compare_with_reference(
        SPEC, [favouring(5), favouring(5), masked, favouring(5), favouring(6), make_step(([1], 0, [0]))]
    )


@pytest.mark.parametrize("name", draws.BATCHES)
def test_sampler(name):
    backend = open_tiny(draws.SPEC, device="cpu")
    for seed in range(3):
        draws.compare_draws(backend, draws.BATCHES[name], seed)


def test_plain_steps_replay_as_graphs(capture):
    every_stage = Sampling(0.9, 50, 0.95, 0.001, 0.98, 1.3, 0.1, 0.1)
    # The longest sequence outgrows the first bucket of lengths, 64, in its fifth step.
    assert compare_replays("cpu", capture, steps((60, 2, 3), (3,) * 7 + (1,) * 4, every_stage)) == 1 + 2 + 2 + 2


def test_plain_sparse_steps_replay_as_graphs(capture):
    assert compare_replays("cpu", capture, steps((5,), (1,) * 4), spec=PREDICTED_SPECS["predicted-gated"]) == 3


@pytest.mark.parametrize("read", [lambda x: x[0].item(), lambda x: x.tolist(), lambda x: x[x > 0]])
def test_a_failed_capture_costs_one_warning(capture, monkeypatch, read):
    begin = PlainOps.begin
    monkeypatch.setattr(PlainOps, "begin", lambda self, inputs: (read(inputs.tokens), begin(self, inputs)))
    with pytest.warns(UnstallWarning, match="could not be captured") as said:
        compare_replays("cpu", capture, steps((5,), (1,) * 4))
    assert len(said) == 1


def test_running_out_of_memory_leaves_the_model_usable(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    backend, step = open_tiny(SPEC, device="cpu"), make_step(([1, 2], 0, [0]))
    before = backend.submit(step).result()
    with monkeypatch.context() as patch, pytest.raises(CapacityError, match=r"2 tokens.*cache_tokens"):
        patch.setattr(PlainOps, "sample", exhausted)
        backend.submit(step)
    assert torch.equal(backend.submit(step).result()[1].logits, before[1].logits)


def test_the_callers_torch_modes_do_not_reach_the_step():
    with torch.inference_mode():
        backend = open_tiny(SPEC, device="cpu")
    step = make_step(([1, 2], 0, [0]))
    expected = backend.submit(step).result()[1].logits
    with torch.autocast("cpu"):
        assert torch.equal(backend.submit(step).result()[1].logits, expected)


def test_the_thread_count_holds_during_a_step_only(monkeypatch):
    seen = []
    monkeypatch.setattr(PlainOps, "sample", lambda *_: seen.append(torch.get_num_threads()))
    backend = open_whole(
        "torch", SPEC, random_weights(SPEC), BackendSettings("float32", 64, threads=3, cache_tokens=64)
    )
    backend.submit(make_step(([1], 0, [0])))
    assert (seen, backend.placement.threads, torch.get_num_threads()) == ([3], 3, 1)


def test_close_frees_the_weights_without_the_collector():
    backend = open_tiny(SPEC, device="cpu")
    weight = weakref.ref(backend.state.matrices["head"].values)
    backend.submit(make_step(([1], 0, [0]))).result()
    gc.disable()
    try:
        backend.close()
        assert weight() is None
    finally:
        gc.enable()
    backend.close()


def test_tf32_is_noticed():
    assert not toolchain.rounds_to_tf32()
    torch.set_float32_matmul_precision("high")
    try:
        assert toolchain.rounds_to_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")
