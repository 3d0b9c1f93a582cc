"""The kernels' step as a graph: a real one on a GPU, and a tape in the interpreter."""

import pytest

from tests.gpu.harness import DEVICE, INTERPRETED, NEEDS_KERNELS, compare_ops, conversation, one_layer, open_tiny
from tests.gpu.replays import SPEC, compare_replays, steps
from tests.support.reference import ReferenceBackend
from tests.support.specs import PREDICTED_SPECS, make_step, random_weights
from unstall.api.loading import start
from unstall.formats.memory import MemoryCheckpoint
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


def test_the_public_model_generates_the_same_through_the_kernels():
    checkpoint = MemoryCheckpoint("tiny", SPEC, "float32", random_weights(SPEC))
    with start(checkpoint, LoadOptions(backend="torch", device=DEVICE, dtype="float32")) as model:
        assert {part.kernels for part in model.placement.parts} == {"Triton"}
        tokens = model.generate([5, 6, 7], max_new_tokens=2).token_ids
    expected = ReferenceBackend(SPEC, random_weights(SPEC)).submit(make_step(([5, 6, 7, tokens[0]], 0, [0]))).result()
    assert list(tokens) == [drawn.token for drawn in expected[2:]]


def test_a_host_value_in_a_launch_is_caught(capture, monkeypatch):
    from unstall.backends.torch.kernels import TritonOps

    calls = []

    def begin(self, inputs, begin=TritonOps.begin):
        calls.append(None)
        if inputs.shape.tokens == 1:
            inputs.tiles[:, 3].fill_(3 + len(calls))  # the position, right until it is replayed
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
