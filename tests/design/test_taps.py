"""Hidden states out of a step, on a back end that has the whole model. Splits and ranks are in tests/gpu."""

import numpy as np
import pytest

from tests.support.opening import open_whole
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, MIXTURE_SPECS, SHARING_SPEC, SPECS, make_step, random_weights
from unstall.ir.step import Limits, Tap
from unstall.placement.settings import BackendSettings

SETTINGS = BackendSettings("float32", 128, dtype="float32", threads=1, cache_tokens=256)
CASES = {**SPECS, **HYBRID_SPECS, **MIXTURE_SPECS, "shared-keys": SHARING_SPEC}
STEP = make_step((range(3, 12), 0, [1]), (range(40, 45), 0, [0]), last_only=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_taps_give_every_depth_with_draws_or_without_and_change_no_logit(name, kernels):
    spec, weights = CASES[name], random_weights(CASES[name])
    backend = open_whole(kernels, spec, weights, SETTINGS)
    reference = ReferenceBackend(spec, weights, Limits(backend.limits.page_size, 2, 64, 64, slots=2))
    last = len(spec.layers)
    tapped = STEP._replace(taps=(Tap(range(2, 9), tuple(range(last + 1))), Tap(range(13, 14), (last,))))
    expected = reference.submit(tapped).result()[2:]
    with_draws, without = (backend.submit(step).result() for step in (tapped, tapped._replace(draws=())))
    for results in (with_draws[2:], without):
        for ours, theirs in zip(results, expected, strict=True):
            for actual, wanted in zip(ours.hidden, theirs.hidden, strict=True):
                assert actual.dtype == np.float32
                np.testing.assert_allclose(actual, wanted, atol=2e-4)
    for ours, plain in zip(with_draws[:2], backend.submit(STEP).result(), strict=True):
        np.testing.assert_allclose(ours.logits, plain.logits, rtol=0, atol=0 if kernels == "native" else 1e-4)


def test_a_graph_of_a_step_without_taps_is_not_replayed_for_one_with_them():
    from tests.gpu.harness import open_tiny
    from tests.gpu.tape import capture

    backend, weights = open_tiny(SHARING_SPEC, device="cpu", capture=capture), random_weights(SHARING_SPEC)
    reference = ReferenceBackend(SHARING_SPEC, weights, backend.limits)
    for turn, depths in enumerate([(), (4,), (1, 4)] * 3):
        step = make_step((range(turn, turn + 8), 0, [0]), last_only=True)
        step = step._replace(taps=(Tap(range(8), depths),) if depths else ())
        ours, theirs = (each.submit(step).result()[-1] for each in (backend, reference))
        np.testing.assert_allclose(ours.hidden or ours.logits, theirs.hidden or theirs.logits, atol=2e-4)
