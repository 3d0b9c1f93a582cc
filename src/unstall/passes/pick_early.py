"""Runs what follows the last write to a store only on the rows that need logits, which in a prompt is hardly any.

That is the end of the last layer, and the whole of any layers that only read an earlier one's keys and values.
"""

from collections.abc import Sequence
from dataclasses import replace

from unstall.ir.operands import Buffer
from unstall.ir.ops import Op, Pick


def pick_early(ops: Sequence[Op]) -> list[Op]:
    picks = [(index, op) for index, op in enumerate(ops) if isinstance(op, Pick)]
    if not picks:
        return list(ops)
    stop, pick = picks[0]
    writers = [index for index, op in enumerate(ops[:stop]) if op.writes_stores]
    tail = ops[writers[-1] + 1 : stop] if writers else ()
    if not tail or any(op.kind == "lookup" for op in tail):
        return list(ops)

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
    return [*ops[: stop - len(tail)], *moved, *ops[stop + 1 :]]
