"""The torch back end's side of calibration.

The text runs through each op as soon as its weights have arrived. So a matrix's inputs are known before its codes are
chosen, and no weight is read twice or held in a wider form.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from unstall.backends.protocol import Group
from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.matrices import DeviceWeights, upload_matrix, upload_vector
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.plain_experts import hidden_of, tokens_by_expert
from unstall.backends.torch.shapes import MOST_GRAPHED_TOKENS
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.core.frozen import frozen
from unstall.ir.operands import Matrix, Vector
from unstall.ir.ops import Experts, Op, stores_of
from unstall.ir.step import NO_SLOT, Limits, Slots, Step
from unstall.ir.stores import KeyValues, Latents, Store
from unstall.ir.weights import Weights
from unstall.quant.calibration import Measurement, Measurements, Sequences


@frozen
class TorchTrial:
    config: TorchConfig
    sources: Weights
    placed: DeviceWeights  # filled as the trial runs
    advance: Callable[[float], None]  # told of each run of values that arrives
    group: Group | None = None
    keeps_matrices: bool = True  # if not, only one op's are on the device at a time

    def run(self, sequences: Sequences) -> Measurements:
        step = _TextStep(self.config, self.placed, sequences, self.group)
        for op in self.config.program.ops:
            for vector in op.weights:  # first, as the input is measured after its norm
                if isinstance(vector, Vector):
                    stored = upload_vector(vector, self.sources[vector.name], self.config.device)
                    self.placed.vectors[vector.name] = stored
            runs = op.out.rows == "tokens"  # the head does not, as its eight bits need no fitting
            if isinstance(op, Experts):
                yield Measurement(op.calibrated, *step.expert_squares(op, hidden=False))
                self._place(op.calibrated)
                yield Measurement((op.down,), *step.expert_squares(op, hidden=True), own_columns=True)
            elif runs and op.calibrated:
                yield Measurement(op.calibrated, op.by_column(step.input_squares(op)))
            self._place(op.matrices)
            if runs:
                step.run(op)
            if not self.keeps_matrices:
                self.placed.matrices.clear()

    def fit(self, matrix: Matrix, importance: np.ndarray | None) -> None:
        source, device = self.sources[matrix.name], self.config.device
        self.placed.matrices[matrix.name] = upload_matrix(matrix, source, device, self.advance, importance)

    def _place(self, matrices: tuple[Matrix, ...]) -> None:
        for matrix in matrices:
            if matrix.name not in self.placed.matrices:
                self.fit(matrix, None)


class _TextStep:
    """One step that holds all of the text, with buffers and a cache of its own."""

    def __init__(self, config: TorchConfig, placed: DeviceWeights, sequences: Sequences, group: Group | None) -> None:
        lengths = [len(ids) for ids in sequences]
        self._tokens, each = sum(lengths), -(-max(lengths) // PAGE_SIZE)
        limits = Limits(PAGE_SIZE, each * len(lengths), max(self._tokens, MOST_GRAPHED_TOKENS), len(lengths))
        # There is no second step, so layers of one kind can use the same KV cache, unless a later one reads it.
        self._read_later = set(stores_of(op for op in config.program.ops if not op.writes_stores))
        program = replace(config.program, ops=tuple(map(self._sharing_cache, config.program.ops)))
        config = replace(config, program=program, context=max(lengths), limits=limits, int8_prefill=False)
        self._ops = PlainOps(State(config, placed))
        step = Step(
            np.concatenate(sequences).astype(np.int32),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            np.cumsum([0, *lengths], dtype=np.int32),
            np.arange(limits.pages, dtype=np.int32).reshape(-1, each),
            slots=Slots(np.full(len(lengths), NO_SLOT, np.int32), np.full(self._tokens, NO_SLOT, np.int32)),
        )
        self._inputs = Stager(self._ops.state).stage(step, static_lengths=True)
        self._group, self._done = group, 0
        self._collect()

    def input_squares(self, op: Op) -> np.ndarray:
        x = self._ops.normalize(self._ops.rows(op.inputs[0], self._inputs)[: self._tokens], op.arguments().get("norm"))
        return x.float().square().sum(0).cpu().numpy()

    def expert_squares(self, op: Experts, hidden: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each expert's sums, over its inputs or over the hidden rows that it makes of them, and its visits."""
        state = self._ops.state
        x, routes = (self._ops.rows(buffer, self._inputs)[: self._tokens] for buffer in (op.source, op.routes))
        squares, visits = state.zeros(op.up.count, (op.down if hidden else op.up).columns), np.zeros(op.up.count)
        for expert, tokens, _ in tokens_by_expert(op, routes):
            rows = hidden_of(state, op, x[tokens].to(state.config.dtype), expert) if hidden else x[tokens]
            squares[expert], visits[expert] = rows.square().sum(0), len(tokens)
        return squares.cpu().numpy(), visits

    def run(self, op: Op) -> None:
        self._ops.run(self._sharing_cache(op), self._inputs)
        self._done += 1
        self._collect()

    def _collect(self) -> None:
        for collective in self._ops.state.config.program.collectives:
            if self._group is not None and collective.after == self._done:
                self._group.collect(collective, partial(self._ops.rows, inputs=self._inputs))

    def _sharing_cache(self, op: Op) -> Op:
        op = op.with_stores(lambda store: store if store in self._read_later else replace(store, layer=-1))
        return op.with_stores(_in_floats)


def _in_floats(store: Store) -> Store:
    """The codes that are chosen must not depend on the type of the KV cache."""
    if isinstance(store, KeyValues | Latents) and store.encoding == "int8":
        return replace(store, encoding="operand")
    return store
