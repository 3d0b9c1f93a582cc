"""Layers that only read another's keys and values need to run only for a step's draws, as in passes/pick_early.py.

Here the draws' rows are moved to the top of their buffers, and the same ops go on as if in a step of those tokens.
"""

from collections.abc import Sequence

import torch

from unstall.backends.torch.inputs import Inputs, Setting
from unstall.backends.torch.state import State
from unstall.ir.operands import Buffer
from unstall.ir.ops import Op
from unstall.ir.program import Program


def first_for_draws(program: Program) -> int | None:
    """The index of the op after the last that writes a store, if any mixer comes later."""
    writers = [index for index, op in enumerate(program.ops) if op.writes_stores]
    if not program.whole or not writers or not any(op.stores for op in program.ops[writers[-1] + 1 :]):
        return None
    return writers[-1] + 1


def narrow_to_draws(state: State, ops: Sequence[Op], inputs: Inputs) -> Inputs:
    """Move the rows that these ops will read, and give the inputs to run them with."""
    draws = inputs.shape.draws
    written: set[Buffer] = set()
    for op in ops:
        for buffer in (*op.inputs, op.out) if op.accumulate else op.inputs:
            if buffer not in written:
                state.buffers[buffer][:draws] = state.buffers[buffer][inputs.rows]
                written.add(buffer)
        written.add(op.out)
    rows, positions = torch.arange(draws, dtype=torch.int32, device=state.device), inputs.positions[inputs.rows]
    pools = {}
    for pool, places in inputs.pools.items():
        tables = places.tiles[0, 2] + inputs.settings[:, Setting.TABLE]  # the first tile's table is the pool's first
        pools[pool] = places._replace(tiles=torch.stack([rows, torch.ones_like(rows), tables, positions], 1))
    shape = inputs.shape._replace(tokens=draws, tiles=draws, tile_tokens=1)
    return inputs._replace(shape=shape, positions=positions, pools=pools, rows=rows)
