"""Tables that stay in the checkpoint. Before a step, its tokens' rows are read and packed as a small table."""

import numpy as np

import unstall._native as _native
from unstall.backends.native.packing import pack_matrix
from unstall.backends.traits.native import NATIVE, step_rows
from unstall.ir.operands import Matrix
from unstall.ir.views import Joined
from unstall.ir.weights import Source


class OnDemandTable:
    def __init__(self, table: Matrix, source: Source, step_tokens: int) -> None:
        self._table, self._source, self._step_tokens = table, source, step_tokens
        self.packed = np.zeros(NATIVE.weight_bytes(step_rows(table, step_tokens)), np.uint8)

    def fetch(self, machine: _native.Machine, tokens: np.ndarray) -> None:
        if not 0 < len(tokens) <= self._step_tokens or tokens.min() < 0 or tokens.max() >= self._table.rows:
            return  # the executor refuses such a step, and says why
        rows = step_rows(self._table, len(tokens))
        source = Joined([(self._source, range(token, token + 1)) for token in tokens.tolist()])
        pack_matrix(machine, rows, source, self.packed[: NATIVE.weight_bytes(rows)])
