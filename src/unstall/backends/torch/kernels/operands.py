"""Which matmuls need no launch to make their operand, as a neighbour has made it.

A folded norm has no kernel of its own. The matmul that adds to the stream also writes the stream times the norm's
gains as the operand, and its sums of squares. The next matmuls divide their results by the root of their mean. So
neither has more to do in its loop.
"""

from collections.abc import Iterator
from itertools import pairwise

from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.drawn_rows import first_for_draws
from unstall.backends.traits.torch_tensors import SQUARES_RUN
from unstall.ir.operands import WeightedNorm
from unstall.ir.ops import Experts, Linear, Matmul, Op, Route, SparseUp


def norm_of(op: Matmul | Route | Experts) -> WeightedNorm | None:
    return op.norm if isinstance(op, Linear | SparseUp) else None


def with_operand_ready(ops: tuple[Op, ...]) -> Iterator[str]:
    """The first matrix of each op whose operand the op before has made: in QKV, sparse MLPs and mixtures."""
    first: Matmul | Route | Experts
    second: Matmul | Experts
    for pair in pairwise(ops):
        match pair:
            case (Linear() as first, Linear() as second) if second.first_column and second.out == first.out:
                pass
            case (Linear() as first, Linear() as second) if second.norm:
                pass
            case (SparseUp() as first, SparseUp() as second) if second.selector == first.out:
                pass
            case (Route() | Experts() as first, Linear() | Experts() as second):
                pass
            case (Linear() as first, Experts() as second):
                pass
            case _:
                continue
        if (first.source, norm_of(first)) == (second.source, norm_of(second)):
            yield second.matrices[0].name


class FoldedNorms:
    """Each op goes by the name of its matrix."""

    def __init__(self, config: TorchConfig, ready: set[str]) -> None:
        self.begun: dict[str, WeightedNorm] = {}  # by the op that adds to the stream
        self.finished: set[str] = set()  # the ops that read it
        program = config.program
        # A stream that is not yet normalised can overflow float16. Other devices write it between a partition's ops.
        if not (config.fold_norms and config.arithmetic == "bfloat16" and program.whole and not program.collectives):
            return
        moved = first_for_draws(program)  # the stream's rows change places before this op
        for index, (first, second) in enumerate(pairwise(program.ops), 1):
            if isinstance(first, Linear) and isinstance(second, Linear) and index != moved and _folds(first, second):
                assert second.norm is not None
                self.begun[first.weight.name] = second.norm
                self.finished |= {second.weight.name, *_sharing_operand(program.ops[index + 1 :], ready)}


def _folds(first: Linear, second: Linear) -> bool:
    if second.norm is None or second.norm.norm.kind != "rms" or second.norm.bias is not None:
        return False
    stream = second.source
    writes_all = first.out == stream and first.weight.rows == stream.width and stream.width % SQUARES_RUN == 0
    # One that read the operand could not write it too.
    return writes_all and first.accumulate and first.norm is None and first.source.dtype == "operand"


def _sharing_operand(later: tuple[Op, ...], ready: set[str]) -> Iterator[str]:
    for op in later:
        if not isinstance(op, Linear) or op.weight.name not in ready:
            return
        yield op.weight.name
