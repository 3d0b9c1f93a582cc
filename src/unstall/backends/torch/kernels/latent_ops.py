"""Launching `LinearByHead` and `AttendLatent`."""

import torch
from triton import cdiv, next_power_of_2

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels import latent, tilings
from unstall.backends.torch.kernels.matmul_ops import MatmulOps
from unstall.ir.ops import AttendLatent, LinearByHead


class LatentOps(MatmulOps):
    """The part of `TritonOps` for latent attention."""

    def _multiply_by_head(self, op: LinearByHead, out: torch.Tensor, inputs: Inputs) -> None:
        x, stored = self.rows(op.source, inputs), self.state.matrices[op.weight.name]
        outputs, tiling = op.weight.rows // op.heads, tilings.tile_by_head(self.gpu, len(x), x.itemsize)
        self._launch(
            latent.matmul_by_head, (cdiv(len(x), tiling.rows), cdiv(outputs, tiling.outputs), op.heads),
            out, x, len(x), stored.parts, stored.values.shape[1],
            OUTPUTS=outputs, COLUMNS=op.weight.columns, HEAD_WIDTH=op.source.width // op.heads, HEADS=op.heads,
            LAYOUT=stored.layout, BITS=stored.bits or 16, PACKED=self._packs(stored),
            BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip

    def _attend_latents(self, op: AttendLatent, out: torch.Tensor, inputs: Inputs) -> None:
        spec, shape, buffers = op.attention, inputs.shape, self.state.buffers
        cache, rope_table = self.state.cache[op.store], self.state.position_tables[spec.position]
        (slots, tiles), scales = inputs.places(op.store), self.state.scales.get(op.store)
        block = max(16, next_power_of_2(spec.rank))
        sizes = {
            "RANK": spec.rank, "PAIRS": spec.rotated_size // 2, "NEIGHBOURS": spec.neighbours,
            "BLOCK_D": block, "BLOCK_R": max(16, next_power_of_2(spec.rotated_size)),
        }  # fmt: skip
        self._launch(
            latent.store_latents, (shape.tokens,),
            buffers[op.latents], cache, scales, slots, inputs.positions, rope_table, self.state.vector(op.norm.weight),
            EPSILON=op.norm.norm.epsilon, **sizes,
        )  # fmt: skip
        pairs, growth = min(shape.tile_tokens, shape.tokens) * spec.heads, spec.query_growth
        tiling = tilings.tile_latents(self.gpu, shape.tiles, pairs, (cache if scales is None else out).itemsize)
        row_blocks = cdiv(pairs, tiling.pairs)
        room = len(self._partials) // (shape.tiles * row_blocks * tiling.pairs * (block + 16))
        splits = max(1, min(tiling.splits, room))
        self._launch(
            latent.attend_latents, (shape.tiles * row_blocks, splits),
            out, buffers[op.source], buffers[op.queries], cache, scales, tiles, inputs.tables, rope_table,
            self._partials if splits > 1 else None, self._counters, row_blocks, tiling.least_keys,
            HEADS=spec.heads, QUERY_SIZE=spec.query_size, SCALE=spec.scale,
            GROWTH=growth and growth.rate, PERIOD=growth and growth.period,
            BLOCK_M=tiling.pairs, BLOCK_N=tiling.keys, **sizes,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=255,
        )  # fmt: skip
