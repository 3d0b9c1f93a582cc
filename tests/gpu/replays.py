"""Generating through replayed graphs, a step ahead of the host, as the engine does on a GPU."""

import numpy as np

from tests.gpu.harness import assert_close, one_layer, open_tiny
from tests.support.reference import ReferenceBackend
from tests.support.specs import SPECS, make_step, random_weights, with_slots
from unstall.ir.sampling import Sampling
from unstall.ir.step import NO_SLOT

SPEC = one_layer(SPECS["grouped-rotary"])
SAMPLING = Sampling(0.9, min_p=0.01, repetition_penalty=1.3)


def steps(prompts, batches, sampling=SAMPLING):
    """After the prompts, step i extends the first `batches[i]` sequences by tokens that only the device knows yet."""
    rng = np.random.default_rng(0)
    pages = rng.permutation(30).reshape(len(prompts), -1)
    step = make_step(*((rng.integers(0, 203, n), 0, pages[i]) for i, n in enumerate(prompts)), last_only=True)
    yield with_slots(step, *((NO_SLOT, 2 * i) for i in range(len(prompts))))
    for turn, batch in enumerate(batches):
        step = make_step(*(([~i], prompts[i] + turn, pages[i]) for i in range(batch)), sampling=sampling, key=turn)
        yield with_slots(step, *((2 * i + turn % 2, 2 * i + 1 - turn % 2) for i in range(batch)))


def compare_replays(device, capture, work, dtype="float32", spec=SPEC):
    """Returns how many steps ran their Python."""
    backend, executed = open_tiny(spec, dtype, device=device, capture=capture, slots=64), []
    execute = backend.execute
    backend.execute = lambda inputs, *ops: (executed.append(inputs.shape), execute(inputs, *ops))
    reference = ReferenceBackend(spec, random_weights(spec), backend.limits)
    handles = [(backend.submit(step), reference.submit(step)) for step in work]
    for index, (ours, theirs) in enumerate(handles):
        for drawn, expected in zip(ours.result(), theirs.result(), strict=True):
            assert_close(drawn.logits, expected.logits, 1e-4, f"step {index}")
            assert drawn.token == expected.token
    for store, expected in reference.states.items():  # both start as NaN, so a stray write shows too
        assert_close(backend.state.slots[store][:-1], expected, 1e-4, store)
    return len(executed)
