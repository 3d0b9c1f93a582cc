"""A draft head runs on the device that has its model's head, as a small program with a KV cache of as many pages."""

from dataclasses import replace
from functools import lru_cache

from unstall.ir.encodings import Precision
from unstall.ir.operands import Matrix
from unstall.ir.ops import Embed, Linear
from unstall.ir.program import Program
from unstall.ir.spec import ModelSpec
from unstall.ir.step import Limits
from unstall.passes.lower import lower

_SPARE_PAGES = 64  # for guesses that build on guesses: two for each sequence that makes any


def head_limits(model: Limits) -> Limits:
    return replace(model, pages=model.pages + _SPARE_PAGES, runs_ahead=False, windows={}, slots=0, snapshots=0)


def head_program(spec: ModelSpec, precision: Precision, model: Program) -> Program:
    """It borrows the embedding and the head from `model`, the program beside it, if that has them."""
    return _borrowing(spec, precision, tuple(matrix for matrix in model.matrices if matrix.layer is None))


@lru_cache(maxsize=8)  # the planner asks many times
def _borrowing(spec: ModelSpec, precision: Precision, there: tuple[Matrix, ...]) -> Program:
    lent = {matrix.name: replace(matrix, borrowed=True) for matrix in there}

    def settled(matrix: Matrix) -> Matrix:
        return lent.get(matrix.name) or replace(matrix, borrowed=False)

    program = lower(spec, precision)
    first, *others, last = program.ops
    assert isinstance(first, Embed) and isinstance(last, Linear)
    ops = (replace(first, table=settled(first.table)), *others, replace(last, weight=settled(last.weight)))
    return replace(program, ops=ops)
