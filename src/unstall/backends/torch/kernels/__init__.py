"""The ops as Triton kernels: five to seven launches for a pre-norm layer of a decode step."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from triton import cdiv, next_power_of_2

from unstall.backends.torch import plain_sampler
from unstall.backends.torch.config import COMPILE_OPTIONS
from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels import attention, rows, sampler, tilings
from unstall.backends.torch.kernels.expert_ops import ExpertOps
from unstall.backends.torch.kernels.int8_ops import Int8Ops
from unstall.backends.torch.kernels.latent_ops import LatentOps
from unstall.backends.torch.kernels.matmul_ops import MatmulOps
from unstall.backends.torch.kernels.recurrent_ops import RecurrentOps
from unstall.backends.torch.shapes import Stage
from unstall.backends.torch.state import State
from unstall.ir.ops import (
    Attend,
    AttendLatent,
    Convolve,
    Embed,
    Experts,
    Linear,
    LinearByHead,
    Modulate,
    Normalize,
    Op,
    Pick,
    Recur,
    Route,
    SparseDown,
    SparseUp,
)
from unstall.ir.spec import Alibi, Rotary


class TritonOps(ExpertOps, Int8Ops, LatentOps, RecurrentOps):
    name = "Triton"
    static_lengths = False

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._counts, self._peaks, self._bests = map(self._scratch, ("counts", "peaks", "bests"))
        self._candidates, self._sums, self._bounds = map(self._scratch, ("candidates", "sums", "bounds"))
        self._chunks = self._peaks.shape[1]

    def begin(self, inputs: Inputs) -> None:
        # Never overlapped, so no kernel of this step can start before the last step has ended.
        count = inputs.shape.tokens
        self.launcher(
            rows.resolve_tokens, (cdiv(count, 128),),
            inputs.tokens, inputs.slots, self.state.drawn, self.state.history, count, BLOCK=128, **COMPILE_OPTIONS,
        )  # fmt: skip

    def run(self, op: Op, inputs: Inputs) -> None:
        self.RUNNERS[type(op)](self, op, self.target(op, inputs), inputs)

    def sample(self, inputs: Inputs) -> None:
        state, stages, draws = self.state, inputs.shape.stages, inputs.shape.draws
        grid, common = (draws, self._chunks), (inputs.settings, state.scores.shape[1])
        chunks = next_power_of_2(self._chunks)
        counts = self._counts if Stage.PENALTIES in stages else None
        if counts is not None:
            history = (counts, inputs.settings, inputs.tables, state.history, state.scores.shape[1])
            self._launch(sampler.count_history, (draws, 8), *history, BLOCK=256)
        offsets = state.offsets if Stage.OFFSETS in stages else None
        self._launch(sampler.score, grid, state.scores, self._peaks, state.logits, offsets, counts, *common)
        for stage in (Stage.TOP_K, Stage.TOP_P):
            for level in range(sampler.LEVELS.value + 1 if stage in stages else 0):
                search = (state.scores, self._peaks, self._sums, self._bounds, *common, level)
                self._launch(sampler.narrow, grid, *search, BY_MASS=stage is Stage.TOP_P, CHUNKS=chunks)
        noise, typical = Stage.NOISE in stages, Stage.TYPICAL in stages
        if typical:  # seldom used, so it keeps the plain ops' sort
            state.scores[:draws] = plain_sampler.keep_likely(state.scores[:draws], inputs)
        arguments = (state.drawn, state.scores, self._peaks, self._bests, self._candidates, self._counters, *common)
        self._launch(sampler.choose, grid, *arguments, NOISE=noise, MIN_P_LEFT=noise and not typical, CHUNKS=chunks)

    def recover(self) -> None:
        self._counts.zero_()

    def _launch_normalize(self, op: Normalize, out: torch.Tensor, inputs: Inputs) -> None:
        source = self.state.buffers[op.source][:, op.columns]
        self._copy_rows(out, source, op.norm, accumulate=op.accumulate, scalar=op.scalar)

    def _launch_modulate(self, op: Modulate, out: torch.Tensor, inputs: Inputs) -> None:
        gain, bias, epsilon, centre = self._norm_arguments(op.norm)
        self._launch(
            rows.modulate, (len(out),), out, *(self.state.buffers[each] for each in op.inputs), gain, bias,
            op.column, op.out.width, op.projected.width, epsilon, op.scale,
            CENTRE=centre, BLOCK=next_power_of_2(op.out.width),
        )  # fmt: skip

    def _launch_pick(self, op: Pick, out: torch.Tensor, inputs: Inputs) -> None:
        self._copy_rows(out, self.state.buffers[op.source], None, index=inputs.rows)

    def _launch_embed(self, op: Embed, out: torch.Tensor, inputs: Inputs) -> None:
        index = inputs.tokens if op.index == "token" else inputs.positions
        table = self.state.matrices[op.table.name]
        self._launch(
            rows.embed, (len(out), cdiv(table.columns, 1024)),
            out, index, table.parts, table.columns, table.values.shape[1], float(op.scale),
            LAYOUT=table.layout, BITS=table.bits, ACCUMULATE=op.accumulate, BLOCK=1024,
        )  # fmt: skip

    def _flash_attend(self, op: Attend, out: torch.Tensor, inputs: Inputs) -> None:
        spec, shape, qkv = op.attention, inputs.shape, self.state.buffers[op.source]
        (keys, values), scales = self.state.cache[op.store], self.state.scales.get(op.store)
        slots, tiles = inputs.places(op.store)
        table = self.state.position_tables[spec.position] if spec.position else None
        rope_table = table if isinstance(spec.position, Rotary) else None
        query_gain, query_bias, epsilon, centre = self._norm_arguments(op.query_norm)
        key_norm = self._norm_arguments(op.key_norm)[:2]
        block = max(16, next_power_of_2(spec.head_size))
        heads = {
            "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.head_size, "BLOCK_D": block,
            "PAIRS": 0 if rope_table is None else rope_table.shape[1] // 2,
            "CLIP": spec.clip, "EPSILON": epsilon, "CENTRE": centre, "PITCH": op.source.width,
            "KV_PARTS": spec.kv_parts, "VALUE_EPSILON": spec.value_epsilon,
        }  # fmt: skip
        if op.writes_stores and shape.tile_tokens > 1:
            at_once = min(8, next_power_of_2(spec.kv_heads))
            self._launch(
                attention.store_keys, (shape.tokens, cdiv(spec.kv_heads, at_once)),
                qkv, keys, values, scales, slots, inputs.positions, rope_table, *key_norm, BLOCK_H=at_once, **heads,
            )  # fmt: skip
        pairs = min(shape.tile_tokens, shape.tokens) * (spec.heads // spec.kv_heads)
        itemsize = (keys if scales is None else out).itemsize  # of what is multiplied
        tiling = tilings.tile_attention(
            self.gpu, shape.tiles, pairs, spec.kv_heads, spec.head_size, itemsize, coded=scales is not None
        )
        row_blocks, growth = cdiv(pairs, tiling.pairs), spec.query_growth
        self._launch(
            attention.attend, (shape.tiles * row_blocks, spec.kv_heads, tiling.splits),
            out, qkv, keys, values, scales, tiles, inputs.tables, slots, rope_table,
            table if isinstance(spec.position, Alibi) else None, query_gain, query_bias, *key_norm,
            op.sinks and self.state.vectors[op.sinks.name],
            self._partials if tiling.splits > 1 else None, self._counters, row_blocks, tiling.least_keys,
            SCALE=spec.scale, CAP=spec.soft_cap, WINDOW=spec.window, SINGLE=op.writes_stores and shape.tile_tokens == 1,
            GROWTH=growth and growth.rate, PERIOD=growth and growth.period, GATE=spec.gate,
            BLOCK_M=tiling.pairs, BLOCK_N=tiling.keys, **heads,
            num_warps=tiling.warps, num_stages=tiling.stages,
            maxnreg=255,  # left to choose, ptxas spills a few values to stay under a rounder count
        )  # fmt: skip

    # Each writes its op's result to the rows that it is given.
    RUNNERS: ClassVar[dict[type[Op], Callable[..., Any]]] = {
        Embed: _launch_embed,
        Normalize: _launch_normalize,
        Modulate: _launch_modulate,
        Linear: Int8Ops._launch_linear,
        LinearByHead: LatentOps._multiply_by_head,
        SparseUp: MatmulOps._multiply,
        SparseDown: MatmulOps._multiply_down,
        Route: ExpertOps._launch_route,
        Experts: ExpertOps._launch_experts,
        Attend: _flash_attend,
        AttendLatent: LatentOps._attend_latents,
        Convolve: RecurrentOps._launch_convolve,
        Recur: RecurrentOps._launch_recur,
        Pick: _launch_pick,
    }
