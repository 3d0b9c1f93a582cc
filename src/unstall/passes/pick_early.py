"""Runs what follows the last write to a store only on the rows that need logits, which in a prompt is hardly any.

That is the end of the last layer, and the whole of any layers that only read an earlier one's keys and values.
"""

from collections.abc import Sequence
from dataclasses import replace

from unstall.ir.operands import Buffer
from unstall.ir.ops import Op, Pick


def narrowed_ops(ops: Sequence[Op]) -> range:
    """The indices of those that `pick_early` replaces. The last is the `Pick`."""
    picks = [index for index, op in enumerate(ops) if isinstance(op, Pick)]
    if not picks:
        return range(0)
    writers = [index for index, op in enumerate(ops[: picks[0]]) if op.writes_stores]
    tail = ops[writers[-1] + 1 : picks[0]] if writers else ()
    if not tail or any(op.kind == "lookup" for op in tail):
        return range(0)
    return range(writers[-1] + 1, picks[0] + 1)


def pick_early(ops: Sequence[Op]) -> list[Op]:
    if not (replaced := narrowed_ops(ops)):
        return list(ops)
    *tail, pick = ops[replaced.start : replaced.stop]
    assert isinstance(pick, Pick)

    def narrowed(buffer: Buffer) -> Buffer:
        return pick.out if buffer == pick.source else replace(buffer, rows="outputs")

    moved: list[Op] = []
    filled: set[Buffer] = set()
    for op in tail:
        for buffer in (*op.inputs, op.out) if op.accumulate else op.inputs:
            if buffer not in filled:
                moved.append(Pick(narrowed(buffer), buffer))
                filled.add(buffer)
        moved.append(op.with_buffers(narrowed))
        filled.add(op.out)
    return [*ops[: replaced.start], *moved, *ops[replaced.stop :]]
