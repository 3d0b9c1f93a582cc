"""Convolutions and recurrences as plain ops, against the NumPy reference."""

import numpy as np
import pytest

from tests.gpu.harness import carried
from tests.gpu.hybrids import layer_of
from tests.gpu.replays import compare_replays, steps
from tests.support.opening import open_whole
from tests.support.quantised import relative_error, with_large_inputs
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, make_step, random_weights
from unstall.ir.spec import DeltaNet
from unstall.placement.settings import BackendSettings


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_prompts_decodes_and_drafts(name, monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.plain_recurrent._STATE_VALUES", 4096)
    spec = HYBRID_SPECS[name]
    turns = (140, 3, 0), (1, 1, 20), (1, 1, 1), (4, 0, 2), (0, 1, 0)
    compare_replays("cpu", None, carried(spec, *turns, kept=(0, 1, 2, 70)), spec=spec)


def test_replays_follow_each_steps_own_sequences_and_slots():
    capture = pytest.importorskip("tests.gpu.tape").capture
    spec = layer_of(DeltaNet(1, 2, 16, 8, 4, 1e-6))
    assert compare_replays("cpu", capture, carried(spec, (5, 2, 0), (0, 3, 4), (2, 0, 6), kept=(0,)), spec=spec) == 2
    assert compare_replays("cpu", capture, steps((1, 1, 1, 2, 1), (4, 4, 3, 3)), spec=spec) == 3


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_int4_is_fitted_to_the_calibration(name):
    spec, step = HYBRID_SPECS[name], make_step((np.arange(20), 0, range(5)))
    weights, settings = (
        with_large_inputs(random_weights(spec)),
        BackendSettings("float32", 128, "int4", cache_tokens=128),
    )

    def error(calibration):
        backend = open_whole("torch", spec, weights, settings, calibration=calibration)
        return relative_error(backend, ReferenceBackend(spec, weights), step)

    assert error((tuple(range(40, 120)), (5, 6, 7))) < 0.85 * error(())
