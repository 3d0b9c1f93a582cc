"""The native back end's side of calibration.

The model is packed with every column counting alike, and run whole. That is good enough to measure on, and needs no
more memory than the result, as each matrix is then packed again where it lies.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from unstall.backends.native.backend import NativeBackend, ThreadPool
from unstall.backends.native.packing import pack_matrix
from unstall.backends.protocol import Group
from unstall.core.frozen import frozen
from unstall.core.progress import progress
from unstall.ir.operands import Matrix
from unstall.ir.ops import Experts
from unstall.ir.sampling import Sampling
from unstall.ir.step import NO_SLOT, Draw, Slots, Step
from unstall.ir.stores import KeyValues, Latents, Store
from unstall.ir.weights import Weights
from unstall.passes.pick_early import pick_early
from unstall.placement.layout import Partition
from unstall.quant.calibration import Measurement, Measurements, Sequences


@frozen
class NativeTrial:
    pool: ThreadPool
    partition: Partition
    sources: Weights
    packed: Mapping[str, np.ndarray]
    group: Group | None = None

    def run(self, sequences: Sequences) -> Measurements:
        matmuls = [op for op in pick_early(self.partition.program.ops) if op.calibrated]
        recorded = self._record(sequences)
        sizes = [sum(self.packed[matrix.name].size for matrix in op.matrices) for op in matmuls]
        with progress("Fitting weights", sum(sizes)) as advance:
            for op, squares, size in zip(matmuls, recorded, sizes, strict=True):
                if isinstance(op, Experts):
                    visits, inputs, hidden = np.split(squares.reshape(op.up.count, -1), [1, 1 + op.source.width], 1)
                    yield Measurement(op.calibrated, inputs, visits[:, 0])
                    yield Measurement((op.down,), hidden, visits[:, 0], own_columns=True)
                else:
                    yield Measurement(op.calibrated, op.by_column(squares))
                advance(size)

    def fit(self, matrix: Matrix, importance: np.ndarray) -> None:
        pack_matrix(self.pool.machine, matrix, self.sources[matrix.name], self.packed[matrix.name], importance)

    def _record(self, sequences: Sequences) -> list[np.ndarray]:
        partition, longest = self.partition, max(map(len, sequences))
        pages, rows = -(-longest // partition.limits.page_size), partition.limits.step_draws
        settings = replace(partition.settings, context=longest)
        limits = replace(partition.limits, pages=pages, windows={}, slots=2)
        ops = tuple(op.with_stores(_in_16_bits) for op in partition.program.ops)
        program = replace(partition.program, ops=ops)
        with (
            closing(
                NativeBackend(self.pool, program, self.packed, settings, limits, self.group, self.sources)
            ) as runner,
            runner.recording_inputs() as recorded,
            progress("Calibrating", sum(map(len, sequences))) as advance,
        ):
            for ids in sequences:
                for start in range(0, len(ids), rows):
                    chunk = ids[start : start + rows]
                    runner.submit(_step(chunk, start, pages, slot=start // rows % 2))
                    advance(len(chunk))
        return recorded


def _in_16_bits(store: Store) -> Store:
    """The codes that are chosen must not depend on the type of the KV cache."""
    return replace(store, encoding="operand") if isinstance(store, KeyValues | Latents) else store


def _step(tokens: Sequence[int], start: int, pages: int, slot: int) -> Step:
    """Every row is drawn from, as only those rows reach the last layer's MLP and the head."""
    arrays = (tokens, range(start, start + len(tokens)), (0, len(tokens)), [range(pages)])
    ids, positions, starts, page_tables = (np.array(values, np.int32) for values in arrays)
    draws = tuple(Draw(row, 0, Sampling()) for row in range(len(tokens)))
    reads, writes = [1 - slot if start else NO_SLOT], [NO_SLOT] * (len(tokens) - 1) + [slot]  # two slots take turns
    slots = Slots(np.array(reads, np.int32), np.array(writes, np.int32))
    return Step(ids, positions, starts, page_tables, draws, slots=slots)
