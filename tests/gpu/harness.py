"""Running the kernels beside the plain ops, on a GPU or, with TRITON_INTERPRET=1, on the CPU."""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.opening import whole_partition
from tests.support.specs import make_step, random_weights, with_slots
from unstall.backends.torch.backend import TorchBackend
from unstall.backends.torch.config import config_for
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.placing import place_weights
from unstall.backends.torch.plain import PlainOps
from unstall.ir.ops import Attend, AttendLatent, Convolve, Recur
from unstall.ir.step import NO_SLOT
from unstall.passes.sources import sources_for
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda:0"
# Triton reads the variable as it is imported, so test_without_gpu.py runs these modules in a process of their own.
NEEDS_KERNELS = [pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]
NEEDS_KERNELS += [pytest.mark.filterwarnings("ignore::RuntimeWarning")] if INTERPRETED else [pytest.mark.gpu]
# Of the largest value in a result.
TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def open_tiny(
    spec, dtype="float32", quantize=None, device=DEVICE, capture=None, weights=None, cache_tokens=512, stored=None,
    slots=None, kv_cache="auto",
):  # fmt: skip
    settings = BackendSettings("float32", spec.context, quantize, dtype, device, cache_tokens=cache_tokens)
    config = config_for(whole_partition("torch", spec, replace(settings, stored=stored or {}, kv_cache=kv_cache)))
    config = replace(config, limits=replace(config.limits, slots=slots or config.limits.slots))
    supply = WeightSupply(sources_for(config.program, weights or random_weights(spec)))
    backend = TorchBackend(config, place_weights(config, supply), capture=capture)
    assert all(backend.grow(pool, units) for pool, units in backend.limits.ceilings.items())
    for layer in (*backend.state.cache.values(), *backend.state.scales.values(), *backend.state.slots.values()):
        # A slot that is read before it is written spoils the result.
        layer.fill_(torch.nan if layer.is_floating_point() else -128)
    return backend


def one_layer(spec):
    return replace(spec, layers=spec.layers[:1])


def conversation(spec, *turns, seed=0, **wanted):
    """Steps in which each sequence adds the given number of tokens. Their pages are interleaved and out of order."""
    rng, count = np.random.default_rng(seed), len(turns[0])
    lengths = np.sum(turns, 0)
    pages = np.split(rng.permutation((-(-lengths // 16)).sum()), np.cumsum(-(-lengths // 16))[:-1])
    done = np.zeros(count, int)
    for turn in turns:
        parts = [(rng.integers(0, spec.vocabulary, new), done[i], pages[i]) for i, new in enumerate(turn) if new]
        yield make_step(*parts, last_only=max(turn) > 8, **wanted)
        done += turn


def carried(spec, *turns, kept=(), **wanted):
    """A conversation that carries states from step to step, each in a new slot.

    The state after a sequence's new token at an index in `kept` gets a slot too, as a snapshot or a draft does.
    """
    latest, unused = [NO_SLOT] * len(turns[0]), itertools.count()
    for turn, step in zip(turns, conversation(spec, *turns, **wanted), strict=True):
        slots = []
        for sequence, new in enumerate(turn):
            if new:
                writes = {index: next(unused) for index in range(new) if index in kept or index == new - 1}
                slots.append((latest[sequence], writes))
                latest[sequence] = writes[new - 1]
        yield with_slots(step, *slots)


def assert_close(actual, expected, tolerance, label=""):
    actual, expected = (torch.as_tensor(x).cpu().float() for x in (actual, expected))
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def compare_ops(backend, steps, only=object, skip=0):
    """Give each op's kernel and its plain definition the same inputs. Rows past the step's must stay as they were.

    Ops of other types than `only`, and the first `skip` steps, only run plainly, which saves the interpreter's time.
    """
    state, kernels, plain = backend.state, backend.ops, PlainOps(backend.state)
    assert kernels.name == "Triton"
    tolerance, stager = TOLERANCE[str(state.config.dtype).removeprefix("torch.")], Stager(state)
    for index, step in enumerate(steps):
        inputs = stager.stage(step, static_lengths=True)
        kernels.begin(inputs)
        for op in state.config.program.ops:
            if index < skip or not isinstance(op, only):
                plain.run(op, inputs)
                continue
            out = state.buffers[op.out]
            real = len(step.tokens) if op.out.rows == "tokens" else len(step.draws)
            padded = len(plain.rows(op.out, inputs))
            written = [out, *_stored(state, op)]
            if not op.accumulate and op.out != getattr(op, "source", None):
                out[:, getattr(op, "first_column", 0) :].fill_(torch.nan)
            before = [tensor.clone() for tensor in written]
            plain.run(op, inputs)
            expected = [tensor.clone() for tensor in written]
            for tensor, old in zip(written, before, strict=True):
                tensor.copy_(old)
            kernels.run(op, inputs)
            label = f"{type(op).__name__} into {op.out.name} at {inputs.shape}"
            assert plain.target(op, inputs)[:real].isfinite().all(), label
            assert_close(out[:real], expected[0][:real], tolerance, label)
            torch.testing.assert_close(out[padded:], before[0][padded:], rtol=0, atol=0, equal_nan=True, msg=label)
            for stored, wanted in zip(written[1:], expected[1:], strict=True):
                near = {torch.int8: 1 / 127, torch.float16: 2e-3} if op.store in state.scales else {}  # at a tie
                assert_close(stored, wanted, near.get(stored.dtype, tolerance), f"the store after {label}")


def _stored(state, op):
    """Without the spare page or slot."""
    if isinstance(op, Attend | AttendLatent):
        return [tensors[op.store][:, :-16] for tensors in (state.cache, state.scales) if op.store in tensors]
    return [state.slots[op.store][:-1]] if isinstance(op, Convolve | Recur) else []
