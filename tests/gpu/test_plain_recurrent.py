"""Convolutions and recurrences as plain ops, against the NumPy reference."""

import pytest

from tests.gpu.harness import assert_close, carried, open_tiny
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, random_weights


def compare_with_reference(spec, work, **settings):
    """Slots start as NaN on both sides, so one that is written in error shows too."""
    backend = open_tiny(spec, device="cpu", slots=64, **settings)
    reference = ReferenceBackend(spec, random_weights(spec), backend.limits)
    for step in work:
        for drawn, expected in zip(backend.submit(step).result(), reference.submit(step).result(), strict=True):
            assert_close(drawn.logits, expected.logits, 1e-4)
    for store, expected in reference.states.items():
        assert_close(backend.state.slots[store][:-1], expected, 1e-4, store)


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_prompts_decodes_and_drafts(name):
    spec = HYBRID_SPECS[name]
    turns = (140, 3, 0), (1, 1, 20), (1, 1, 1), (4, 0, 2), (0, 1, 0)
    compare_with_reference(spec, carried(spec, *turns, kept=(0, 1, 2, 70)))
