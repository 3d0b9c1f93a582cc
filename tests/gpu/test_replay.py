"""The kernels' step as a graph: a real one on a GPU, and a tape in the interpreter."""

import numpy as np
import pytest

from tests.gpu.harness import (
    DEVICE,
    INTERPRETED,
    NEEDS_KERNELS,
    assert_close,
    compare_ops,
    conversation,
    one_layer,
    open_tiny,
)
from tests.gpu.hybrids import layer_of
from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.reference import ReferenceBackend
from tests.support.specs import PREDICTED_SPECS, SPECS, WINDOW, make_step, random_weights
from unstall.api.loading import start
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.spec import DeltaNet
from unstall.ir.step import NO_PAGE, Limits, Paging
from unstall.load_options import LoadOptions

pytestmark = NEEDS_KERNELS


@pytest.fixture
def capture():
    return pytest.importorskip("tests.gpu.tape").capture if INTERPRETED else None


def test_replays_cross_page_and_bucket_boundaries(capture):
    # The first sequence enters a new page in a replay, and the batch shrinks from one bucket to the next.
    executed = compare_replays(DEVICE, capture, steps((14, 2, 3), (3, 3, 3, 1, 1, 1)))
    assert executed == 1 + 2 + 2  # the prompts; then for each bucket, one eager step and the capture


def test_replays_follow_each_tokens_own_neurons(capture):
    spec = one_layer(PREDICTED_SPECS["predicted-twice-rectified"])
    assert compare_replays(DEVICE, capture, steps((2,), (1, 1, 1)), spec=spec) == 3


def test_replays_follow_each_steps_own_slots(capture):
    spec = layer_of(DeltaNet(1, 1, 16, 8, 4, 1e-6))
    # A replay has a row of padding where the capture had a sequence.
    assert compare_replays(DEVICE, capture, steps((1, 1, 1, 2, 1), (4, 4, 3)), spec=spec) == 3


def test_the_public_model_generates_the_same_through_the_kernels():
    checkpoint = MemoryCheckpoint("tiny", SPEC, "float32", random_weights(SPEC))
    with start(checkpoint, LoadOptions(backend="torch", device=DEVICE, dtype="float32")) as model:
        assert {part.kernels for part in model.placement.parts} == {"Triton"}
        tokens = model.generate([5, 6, 7], max_new_tokens=2).token_ids
    expected = ReferenceBackend(SPEC, random_weights(SPEC)).submit(make_step(([5, 6, 7, tokens[0]], 0, [0]))).result()
    assert list(tokens) == [drawn.token for drawn in expected[2:]]


def test_a_window_has_its_own_pages_and_lacks_those_behind_it(capture):
    spec = SPECS["sandwich-windowed"]
    backend = open_tiny(spec, cache_tokens=2048, capture=capture)
    reference = ReferenceBackend(spec, random_weights(spec), Limits(16, 128, 64, 64))
    assert backend.ops.name == "Triton" and backend.limits.windows[WINDOW] < 100
    turns = [(0, 29), (29, 2), (31, 1), (32, 1), (33, 1), (34, 1)]
    for first, count in turns:
        step = make_step((range(first, first + count), first, [100, 101, 102]), last_only=True)
        tables = np.array([[NO_PAGE if first else 2, 0, 2 if first else NO_PAGE]], np.int32)  # a page is used again
        (ours,) = backend.submit(step._replace(windows={WINDOW: Paging(tables)})).result()
        assert_close(ours.logits, reference.submit(step).result()[0].logits, 1e-4)


def test_a_host_value_in_a_launch_is_caught(capture, monkeypatch):
    from unstall.backends.torch.kernels import TritonOps

    calls = []

    def begin(self, inputs, begin=TritonOps.begin):
        calls.append(None)
        if inputs.shape.tokens == 1:
            inputs.pools[None].tiles[:, 3].fill_(3 + len(calls))  # the position, right until it is replayed
        begin(self, inputs)

    monkeypatch.setattr(TritonOps, "begin", begin)
    monkeypatch.setattr("unstall.backends.torch.backend.TorchBackend._warm_up", lambda self: None)
    with pytest.raises(AssertionError, match="step 3"):
        compare_replays(DEVICE, capture, steps((5,), (1, 1, 1)))


def test_a_wrong_kernel_is_caught(monkeypatch):
    from unstall.backends.torch.kernels import TritonOps

    def launch(self, kernel, grid, *arguments, launch=TritonOps._launch, **constants):
        launch(self, kernel, grid, *arguments, **constants | ({"WINDOW": 4} if "WINDOW" in constants else {}))

    monkeypatch.setattr(TritonOps, "_launch", launch)
    with pytest.raises(AssertionError, match="Attend"):
        compare_ops(open_tiny(SPEC), conversation(SPEC, (5,)))
