"""Finds a source for each weight of a program, which may cut or turn what the checkpoint supplies."""

from unstall.ir.operands import Weight
from unstall.ir.ops import Linear, Op, SparseDown
from unstall.ir.program import Program
from unstall.ir.views import Joined, Transposed
from unstall.ir.weights import Source, Weights


def sources_for(program: Program, weights: Weights) -> Weights:
    borrowed = {matrix.name for matrix in program.matrices if matrix.borrowed}
    loaded = ((op, weight) for op in program.ops for weight in op.weights if weight.name not in borrowed)
    return {weight.name: _source(op, weight, weights) for op, weight in loaded}


def _source(op: Op, weight: Weight, weights: Weights) -> Source:
    if weight.name in weights:
        return weights[weight.name]
    if isinstance(op, SparseDown):
        return Transposed(weights[f"{weight.part}.down"])
    if isinstance(op, Linear) and op.weight.rows < op.out.width:
        # One of the matmuls that fill a buffer between them. The checkpoint has one matrix, named for the buffer.
        whole = f"{weight.part}.{op.out.name}" + (".bias" if weight is op.bias else "")
        return Joined([(weights[whole], range(op.first_column, op.first_column + op.weight.rows))])
    raise KeyError(f"The checkpoint's weight map has no entry for {weight.name}")
