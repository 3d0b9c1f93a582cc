"""Opens a model on the C++ executor, and runs its steps."""

import struct
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import unstall._native as _native
from unstall.backends.native.draws import Draws
from unstall.backends.native.host import usable_cores
from unstall.backends.native.machine import instruction_set, start_machine
from unstall.backends.native.numa import NodePlan, plan_nodes
from unstall.backends.native.on_demand import OnDemandTable
from unstall.backends.native.packing import saved_bytes
from unstall.backends.native.serialize import OpLabel, SerializedProgram
from unstall.backends.protocol import Finished, Group, Handle
from unstall.backends.taps import run_step
from unstall.core.errors import ArgumentError, UnstallError, UnsupportedError, warn
from unstall.ir.operands import Buffer
from unstall.ir.program import Program, stream_of
from unstall.ir.step import Limits, Pool, Slots, Step
from unstall.ir.weights import Weights
from unstall.placement.report import Placement, parts_for
from unstall.placement.settings import BackendSettings

_NO_SLOTS = Slots(np.empty(0, np.int32), np.empty(0, np.int32))


class ThreadPool(NamedTuple):
    """Running threads and their kernels. They stop when the last back end that has them closes."""

    machine: _native.Machine
    kernels: str
    threads: int
    numa: NodePlan = NodePlan()


class TracedStep(NamedTuple):
    start: float  # by `time.perf_counter`
    stop: float
    tokens: int
    ops: list[tuple[OpLabel, float]]  # each with its seconds, in the order run


class NativeBackend:
    def __init__(
        self,
        pool: ThreadPool,
        program: Program,
        packed: Mapping[str, np.ndarray],
        settings: BackendSettings,
        limits: Limits,
        group: Group | None = None,
        sources: Weights | None = None,
    ) -> None:
        """`sources` has those of the tables that are read on demand."""
        self._tables = {
            matrix.name: OnDemandTable(matrix, (sources or {})[matrix.name], limits.step_tokens)
            for matrix in program.matrices
            if matrix.on_demand
        }
        fetched = {name: table.packed for name, table in self._tables.items()}
        serialized = SerializedProgram(program, {**packed, **fetched}, limits)
        self._program, self._group, self._indices = program, group, serialized.indices
        self._packed = packed
        self._usual, self._places = serialized.usual, serialized.places
        self._last_hidden = serialized.last_hidden, serialized.last_hidden_out
        self._products_for_taps = sum(bool(op.calibrated) for op in serialized.for_taps)
        self._labels = [*serialized.labels, OpLabel("sample", None)]
        self._trace: list[TracedStep] | None = None
        sizes = {
            "vocabulary": program.spec.vocabulary,
            "context": min(settings.context, 2**24),
            "step_tokens": limits.step_tokens,
            "step_draws": limits.step_draws,
            "slots": limits.slots,
            **({"logits": serialized.indices[program.logits]} if program.samples else {}),
        }
        described = (serialized.buffers, serialized.weights, serialized.ops, serialized.pools, serialized.stores)
        self._description: tuple[Any, ...] = (pool.machine, sizes, *described)
        try:
            executor = _native.Executor(*self._description)
        except ValueError as error:
            raise UnsupportedError(f"The CPU kernels cannot run this model: {error}. Check its config.") from None
        self._executor: _native.Executor | None = executor
        self.pool: ThreadPool | None = pool
        self.limits = limits
        self._pools = list(limits.pools)
        sizes_of = {name: values.size for name, values in packed.items()}
        saved = {each.name: size for each in program.matrices if (size := saved_bytes(each, packed[each.name]))}
        parts = parts_for(program, sizes_of, "cpu", pool.kernels, saved)
        self.placement = Placement(
            "native",
            parts,
            limits.pages * limits.page_size,
            executor.cache_bytes(),
            pool.threads,
            _notes(pool),
            numa_nodes=len(pool.numa.threads),
        )

    def submit(self, step: Step) -> Handle:
        start = time.perf_counter()
        handle = run_step(self, self._program, step)
        if self._trace is not None:
            seconds = zip(self._labels, self._open_executor().time_ops(True)[self._usual.start :], strict=True)
            self._trace.append(TracedStep(start, time.perf_counter(), len(step.tokens), list(seconds)))
        return handle

    def holding(self, step: Step) -> AbstractContextManager[None]:
        return nullcontext()

    def begin(self, step: Step) -> None:
        self._step, self._copied = step, False
        self._draws: Draws | None = None
        for table in self._tables.values():
            assert self.pool is not None
            table.fetch(self.pool.machine, step.tokens)

    def advance(self, first: int, stop: int) -> None:
        done = first
        for collective in self._program.collectives:
            if first < collective.after <= stop or first == collective.after == 0:
                assert self._group is not None
                for ops in self._stretches(done, collective.after):
                    self._run(ops)
                done = collective.after
                self._group.collect(collective, self._rows)
        *earlier, last = self._stretches(done, stop) or [range(self._usual.stop, self._usual.stop)]
        for ops in earlier:
            self._run(ops)
        self._run(last, samples=stop == len(self._program.ops))

    def tap(self, rows: np.ndarray, last: bool) -> Callable[[], np.ndarray]:
        ops, buffer = self._last_hidden if last else (range(0), stream_of(self._program.spec))
        if ops:
            self._run(ops)
        copied = self._rows(buffer)[rows]
        return lambda: copied

    def send(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        return partial(self._rows, buffer)

    def receive(self, buffer: Buffer, rows: np.ndarray, add: bool) -> None:
        self._rows(buffer)[:] = self._rows(buffer) + rows if add else rows

    def _rows(self, buffer: Buffer) -> np.ndarray:
        count = len(self._step.tokens if buffer.rows == "tokens" else self._step.draws)
        return self._open_executor().buffer(self._indices[buffer])[:count]

    def finish(self) -> Finished:
        return Finished(self._drawn)

    def lend(self, matrix: str) -> np.ndarray:
        return self._packed[matrix]

    def _stretches(self, first: int, stop: int) -> list[range]:
        """The executor's ops for these of the program."""
        if (first, stop) == (0, len(self._places)) and not self._step.taps:
            return [self._usual]
        stretches: list[range] = []
        for place in self._places[first:stop]:
            follows = stretches and stretches[-1].stop == place.start
            stretches.append(range(stretches.pop().start, place.stop) if follows else place)
        return stretches

    def _run(self, ops: range, samples: bool = False) -> None:
        executor, step = self._open_executor(), self._step
        try:
            if step.page_tables.ndim != 2 or len(step.page_tables) != len(step.starts) - 1:
                raise ValueError("it needs one page table for each sequence")
            draws = self._draws = self._draws or Draws(step.draws, self._program.spec.vocabulary)
            tables, copies = self._paging(step)
            stop = ops.stop + samples  # the executor counts sampling as one more op
            arrays = (*step[:3], tables, copies, *(step.slots or _NO_SLOTS))
            tokens = executor.run(*arrays, draws.records, draws.operands, draws.results, ops.start, stop)
        except (ValueError, TypeError, OverflowError, struct.error) as error:
            raise ArgumentError(f"This step cannot run: {error}.") from None
        if samples:
            self._drawn = draws.drawn(tokens)

    def _paging(self, step: Step) -> tuple[np.ndarray, list[int]]:
        """Every pool's tables, and the copies that the step has yet to make, each as its pool, source and target."""
        due, self._copied = not self._copied, True
        if len(self._pools) == 1 and not step.copies:
            return step.page_tables, []
        pagings = [step.paging(pool) for pool in self._pools]
        copies = [number for pool, paging in enumerate(pagings) for copy in paging.copies for number in (pool, *copy)]
        return np.concatenate([paging.tables for paging in pagings]), copies if due else []

    @contextmanager
    def tracing(self) -> Iterator[list[TracedStep]]:
        """The list gains an entry for each step that runs within the block."""
        executor = self._open_executor()
        executor.time_ops(True)
        self._trace = []
        try:
            yield self._trace
        finally:
            self._trace = None
            executor.time_ops(False)

    @contextmanager
    def recording_inputs(self) -> Iterator[list[np.ndarray]]:
        """Once the block ends, the list has the sum of each input's squares, for each product in the order run."""
        executor = self._open_executor()
        recorded: list[np.ndarray] = []
        executor.record_inputs(True)
        try:
            yield recorded
        finally:
            recorded += map(np.frombuffer, executor.record_inputs(False)[self._products_for_taps :])

    def grow(self, pool: Pool, units: int) -> bool:
        return True  # the system gives each page memory when it is first written

    def shrink(self) -> None:
        """A new executor has touched none of its memory."""
        self._open_executor()
        self._executor = _native.Executor(*self._description)

    def close(self) -> None:
        self._executor = self.pool = None
        self._tables, self._packed, self._description = {}, {}, ()

    def _open_executor(self) -> _native.Executor:
        if self._executor is None:
            raise UnstallError("This model is closed. Load it again.")
        return self._executor


def start_pool(threads: int | None) -> ThreadPool:
    kernels, threads = instruction_set(), threads or usable_cores()
    numa = plan_nodes(threads)
    pool = ThreadPool(start_machine(kernels, threads, numa.seats), kernels, threads, numa)
    for note in _notes(pool):
        warn(note)
    return pool


def _notes(pool: ThreadPool) -> tuple[str, ...]:
    if pool.kernels != "portable":
        return pool.numa.notes
    cure = (
        "Unset UNSTALL_ISA to use the vector ones."
        if len(_native.instruction_sets()) > 1
        else "The vector ones need AVX2, or NEON with the dot product. This processor or this build lacks them."
    )
    return (f"Running on the portable kernels, which are several times slower. {cure}", *pool.numa.notes)
