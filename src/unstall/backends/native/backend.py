"""Opens a model on the C++ executor, and runs its steps."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

import unstall._native as _native
from unstall.backends.native.draws import Draws
from unstall.backends.native.fit import PAGE_SIZE, STEP_DRAWS, STEP_TOKENS, cache_pages
from unstall.backends.native.host import usable_cores
from unstall.backends.native.machine import instruction_set, start_machine
from unstall.backends.native.plan import Plan
from unstall.backends.native.preparing import prepare_weights
from unstall.core.backend import Backend, BackendSettings, Limits
from unstall.core.errors import ArgumentError, CapacityError, UnstallError, UnsupportedError, warn
from unstall.core.placement import Part, Placement, part_of
from unstall.core.program import Matrix, Program
from unstall.core.spec import ModelSpec
from unstall.core.step import Drawn, Step
from unstall.core.weights import Weights
from unstall.lowering import lower
from unstall.lowering.sources import sources_for
from unstall.placement.precision import native_precision


class Crew(NamedTuple):
    """Running threads and their kernels. They stop when the last back end that has them closes."""

    machine: _native.Machine
    kernels: str
    threads: int


class Finished(NamedTuple):
    drawn: list[Drawn]

    def result(self) -> list[Drawn]:
        return self.drawn


class NativeBackend:
    def __init__(
        self, crew: Crew, program: Program, packed: Mapping[str, np.ndarray], settings: BackendSettings, pages: int
    ) -> None:
        plan = Plan(program.ops, packed)
        self._vocabulary, self._labels = program.spec.vocabulary, [*plan.labels, "sample"]
        sizes = {
            "vocabulary": self._vocabulary,
            "context": min(settings.context, 2**24),
            "pages": pages,
            "step_tokens": STEP_TOKENS,
            "step_draws": STEP_DRAWS,
            "wide_cache": float(settings.dtype == "float32"),
        }
        try:
            executor = _native.Executor(crew.machine, sizes, plan.buffers, plan.weights, plan.ops)
        except ValueError as error:
            raise UnsupportedError(f"The CPU kernels cannot run this model: {error}. Check its config.") from None
        self._executor: _native.Executor | None = executor
        self.crew: Crew | None = crew
        self.limits = Limits(PAGE_SIZE, pages, STEP_TOKENS, STEP_DRAWS)
        parts = _parts(program, packed, crew.kernels)
        self.placement = Placement(
            "native", parts, pages * PAGE_SIZE, executor.cache_bytes(), crew.threads, _notes(crew)
        )

    def submit(self, step: Step) -> Finished:
        executor = self._open_executor()
        try:
            if step.page_tables.ndim != 2 or len(step.page_tables) != len(step.starts) - 1:
                raise ValueError("it needs one page table for each sequence")
            draws = Draws(step.draws, self._vocabulary)
            copies = [page for source, target in step.copies for page in (source, target)]
            tokens = executor.run(
                *step[:4], copies, draws.records, draws.operands, draws.results, 0, len(self._labels) - 1
            )
        except (ValueError, TypeError, OverflowError, struct.error) as error:
            raise ArgumentError(f"This step cannot run: {error}.") from None
        return Finished(draws.drawn(tokens))

    @contextmanager
    def timing_ops(self) -> Iterator[dict[str, float]]:
        """Once the block ends, the dict has the seconds that its steps spent in each kind of op, over all layers."""
        executor, seconds = self._open_executor(), dict.fromkeys(self._labels, 0.0)
        executor.time_ops(True)
        try:
            yield seconds
        finally:
            for label, spent in zip(self._labels, executor.time_ops(False), strict=True):
                seconds[label] += spent

    @contextmanager
    def recording_inputs(self) -> Iterator[list[list[float]]]:
        """Once the block ends, the list has the sum of each input's squares, for each product in the order run."""
        executor = self._open_executor()
        recorded = executor.record_inputs(True)
        try:
            yield recorded
        finally:
            recorded[:] = executor.record_inputs(False)

    def close(self) -> None:
        self._executor = self.crew = None

    def _open_executor(self) -> _native.Executor:
        if self._executor is None:
            raise UnstallError("This model is closed. Load it again.")
        return self._executor


def open_backend(
    spec: ModelSpec, weights: Weights, settings: BackendSettings, beside: Backend | None = None
) -> NativeBackend:
    """A back end that is opened `beside` another takes turns on that one's threads."""
    pages = cache_pages(spec, settings)
    crew = beside.crew if isinstance(beside, NativeBackend) else None
    if crew is None:
        kernels, threads = instruction_set(), settings.threads or usable_cores()
        crew = Crew(start_machine(kernels, threads), kernels, threads)
        for note in _notes(crew):
            warn(note)
    program = lower(spec, native_precision(settings))
    weights = sources_for(program, weights)
    try:
        open_with = partial(NativeBackend, crew, program)
        return open_with(prepare_weights(crew, program, weights, settings, open_with), settings, pages)
    except MemoryError:
        raise CapacityError(
            "The system would not reserve memory for this model and its KV cache. "
            "Pass a smaller cache_tokens, or quantize='int4'."
        ) from None


def _notes(crew: Crew) -> tuple[str, ...]:
    if crew.kernels != "portable":
        return ()
    cure = (
        "Unset UNSTALL_ISA to use the vector ones."
        if len(_native.instruction_sets()) > 1
        else "The vector ones need AVX2, or NEON with the dot product. This processor or this build lacks them."
    )
    return (f"Running on the portable kernels, which are several times slower. {cure}",)


def _parts(program: Program, packed: Mapping[str, np.ndarray], kernels: str) -> tuple[Part, ...]:
    sizes: dict[str, int] = {}
    encodings: dict[str, str] = {}
    for weight in program.weights:
        part = part_of(weight.name)
        sizes[part] = sizes.get(part, 0) + packed[weight.name].size
        if isinstance(weight, Matrix):
            encodings.setdefault(part, weight.encoding.name)
    tied = encodings["embedding"]
    return tuple(Part(part, "cpu", size, encodings.get(part, tied), kernels) for part, size in sizes.items())
