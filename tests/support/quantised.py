"""For tests of how far quantised models stray."""

import numpy as np


def with_large_inputs(weights):
    """Random weights in which, as in a trained model, a few inputs of each layer dwarf the rest."""
    for name, source in weights.items():
        if name.endswith("_norm") and name != "final_norm":
            source.array[:] = np.where(np.arange(source.shape[0]) % 16 == 3, 4, 0.2)
    return weights


def relative_error(backend, reference, step):
    """The length of the difference between two back ends' logits, over the length of the reference's."""
    ours, theirs = (
        np.array([drawn.logits.tolist() for drawn in each.submit(step).result()]) for each in (backend, reference)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def divergence(reference, other):
    """KL(reference || other) in nats, as a mean over rows of logits."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (reference, other))
    return (np.exp(p) * (p - q)).sum(1).mean()
