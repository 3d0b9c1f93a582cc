"""Runs ops on the executor, between an embedding that supplies their input and logits that show their output."""

from dataclasses import replace

import numpy as np

from tests.support.opening import open_whole, whole_partition
from tests.support.specs import SPECS, make_step
from unstall.backends import native
from unstall.backends.native.backend import NativeBackend, ThreadPool
from unstall.backends.native.machine import start_machine
from unstall.backends.native.packing import pack_weights
from unstall.backends.traits.native import LIMITS
from unstall.ir.encodings import FLOAT32
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.ops import Embed, Pick
from unstall.ir.program import Program, logits_of
from unstall.ir.weights import ArraySource
from unstall.passes.sources import sources_for
from unstall.placement.settings import BackendSettings

PAGES, SLOTS = 24, 12


def open_ops(ops, values, importance=None, threads=2):
    last = ops[-1].out
    spec = replace(SPECS["grouped-rotary"], vocabulary=last.width)
    program = Program(spec, (*ops, Pick(logits_of(spec), last)))
    pool = ThreadPool(start_machine(native.instruction_set(), threads), native.instruction_set(), threads)
    sources = {name: ArraySource(v) if isinstance(v, np.ndarray) else v for name, v in values.items()}
    packed = pack_weights(pool.machine, program, sources, importance)
    settings = BackendSettings("float32", values["embedding"].shape[0])
    return NativeBackend(pool, program, packed, settings, replace(LIMITS, pages=PAGES, slots=SLOTS))


def feed(out, rows, encoding=FLOAT32):
    """The op that gives position p row p of the weight "embedding"."""
    return Embed(out, Matrix("embedding", len(rows), out.width, encoding), "position")


def outputs(backend, chunks):
    """The rows for positions from 0 on, run in steps of the given lengths."""
    starts = np.cumsum([0, *chunks])
    steps = [make_step(([0] * n, start, range(PAGES)[::-1])) for n, start in zip(chunks, starts, strict=False)]
    return np.array([drawn.logits for step in steps for drawn in backend.submit(step).result()])


def stored(matrix, encoding, importance=None):
    """The values that a matrix has once it is packed."""
    op = feed(Buffer("rows", matrix.shape[1]), matrix, encoding)
    backend = open_ops(
        [op], {"embedding": matrix}, importance=None if importance is None else {"embedding": importance}
    )
    return outputs(backend, [min(128, len(matrix) - start) for start in range(0, len(matrix), 128)])


def as_packed(spec, weights, quantize):
    """A model's weights, with each matrix as the values that it has once packed with no calibration."""
    program = whole_partition("native", spec, BackendSettings("float32", 512, quantize, cache_tokens=512)).program
    sources, decoded = sources_for(program, weights), dict(weights)
    for matrix in (weight for weight in program.weights if isinstance(weight, Matrix)):
        values = stored(sources[matrix.name].read(0, matrix.rows), matrix.encoding)
        if matrix.name.endswith(".down_t"):
            decoded[matrix.name.removesuffix("_t")] = ArraySource(values.T)
        else:
            decoded[matrix.name] = ArraySource(values)
    return decoded


def open_model(spec, weights, precision="float32", threads=2, beside=None, cache_tokens=2048, context=512):
    quantize, dtype = (precision, None) if precision.startswith("int") else (None, precision)
    settings = BackendSettings("float32", context, quantize, dtype, threads=threads, cache_tokens=cache_tokens)
    return open_whole("native", spec, weights, settings, beside)


def logits(backend, *sequences, **keywords):
    return np.array([drawn.logits for drawn in backend.submit(make_step(*sequences, **keywords)).result()])


def error(got, wanted):
    """The largest, as a share of the range."""
    assert got.shape == wanted.shape
    return np.abs(got - wanted).max() / max(np.ptp(wanted), np.abs(wanted).max())
