"""The ops as Triton kernels: seven launches for a pre-norm layer of a decode step."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton import cdiv, next_power_of_2

from unstall.backends.torch import plain_sampler
from unstall.backends.torch.inputs import Inputs, Stage
from unstall.backends.torch.kernels import attention, interpreter, product, rows, sampler, tilings
from unstall.backends.torch.matrices import DeviceMatrix
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.core.program import Attend, Embed, Linear, Matrix, Normalize, Op, Pick, Vector, WeightedNorm
from unstall.core.spec import Alibi, Rotary

_PARTIAL_VALUES = 2**23  # what the programs of one launch may leave for each other
_COUNTERS = 2**14
_OVERLAP = True  # tests turn it off, to show that it changes no bit
_DECODED_VALUES = 2**25


class TritonOps(PlainOps):
    name = "Triton"
    static_lengths = False

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._compiled = not triton.knobs.runtime.interpret
        if not self._compiled:
            interpreter.repair()
        self.card = _current_card() if self._compiled else tilings.Card(80, 4, 2**17)
        self.overlap = _OVERLAP and self.card.capability >= 90
        budget = state.budget
        linears = [op for op in budget.program.ops if isinstance(op, Linear)]
        tokens, draws = budget.limits.step_tokens, budget.limits.step_draws
        widest = max(op.source.width for op in linears if self._needs_operand(op))
        self._operand = state.empty(max(tokens, draws) * widest, dtype=budget.dtype)
        in_layers = [op for op in linears if op.out.rows == "tokens"]
        self._bare = state.empty(
            tokens * max(op.out.width * (2 if op.gate else 1) for op in in_layers), dtype=budget.dtype
        )
        coded = [op.out.width * op.source.width for op in in_layers if state.matrices[op.weight.name].bits]
        self._decoded = state.empty(min(_DECODED_VALUES, max(coded, default=0)), dtype=budget.dtype)
        self._packed = self._compiled and budget.dtype.itemsize == 2
        self._partials = state.empty(_PARTIAL_VALUES)
        self._counters = state.zeros(_COUNTERS, dtype=torch.int32)

        self._chunks = cdiv(state.scores.shape[1], sampler.CHUNK.value)
        self._counts = state.zeros(*state.scores.shape, dtype=torch.int32)
        self._peaks, self._bests = state.empty(draws, self._chunks), state.empty(draws, self._chunks)
        self._candidates = state.empty(draws, self._chunks, dtype=torch.int32)
        self._sums = state.empty(draws, sampler.LEVELS.value, self._chunks, sampler.WAYS.value)
        self._bounds = state.empty(draws, sampler.LEVELS.value + 1, dtype=torch.int32)

    def begin(self, inputs: Inputs) -> None:
        # Never overlapped, so no kernel of this step can start before the last step has ended.
        count = inputs.shape.tokens
        rows.resolve_tokens[(cdiv(count, 128),)](
            inputs.tokens, inputs.slots, self.state.drawn, self.state.history, count, BLOCK=128
        )

    def run(self, op: Op, inputs: Inputs) -> None:
        out = self.rows(op.out, inputs)
        match op:
            case Embed():
                self._embed(op, out, inputs.tokens if op.index == "token" else inputs.positions)
            case Normalize():
                self._copy_rows(out, self.state.buffers[op.source], op.norm, accumulate=op.accumulate)
            case Pick():
                self._copy_rows(out, self.state.buffers[op.source], None, index=inputs.rows)
            case Linear():
                self._multiply(op, out, inputs)
            case Attend():
                self._flash_attend(op, out, inputs)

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

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, OVERLAP=self.overlap, launch_pdl=self.overlap)

    def _embed(self, op: Embed, out: torch.Tensor, index: torch.Tensor) -> None:
        table = self.state.matrices[op.table.name]
        self._launch(
            rows.embed, (len(out), cdiv(table.columns, 1024)),
            out, index, table.values, table.factors, table.columns, table.values.shape[1], float(op.scale),
            ACCUMULATE=op.accumulate, BLOCK=1024,
        )  # fmt: skip

    def _copy_rows(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        weighted: WeightedNorm | None,
        index: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        gain, bias, epsilon, centre = self._norm_arguments(weighted)
        block = next_power_of_2(out.shape[1])
        self._launch(
            rows.normalize, (len(out),), out, source, index, gain, bias, out.shape[1], epsilon,
            CENTRE=centre, ACCUMULATE=accumulate, BLOCK=block, num_warps=min(16, max(1, block // 512)),
        )  # fmt: skip

    def _norm_arguments(self, weighted: WeightedNorm | None) -> tuple[Any, Any, float, bool]:
        if weighted is None:
            return None, None, 0.0, False
        gain, bias = self.state.vector(weighted.weight), self.state.vector(weighted.bias)
        return gain, bias, float(weighted.norm.epsilon), weighted.norm.kind == "layer"

    def _needs_operand(self, op: Linear) -> bool:
        return op.norm is not None or self.state.buffers[op.source].dtype == torch.float32

    def _multiply(self, op: Linear, out: torch.Tensor, inputs: Inputs) -> None:
        x = self.rows(op.source, inputs)
        if op.norm is not None or x.dtype != self._operand.dtype:
            source, x = x, self._operand[: x.numel()].view(x.shape)
            self._copy_rows(x, source, op.norm)
        (count, columns), outputs = x.shape, op.out.width
        stored = self.state.matrices[op.weight.name]
        # Never for the logits, which cuBLAS would round to 16 bits.
        if op.out.rows == "tokens" and tilings.prefers_cublas(self.card, count, stored.bits > 0):
            self._multiply_with_cublas(op, out, x)
            return
        bits, stride = stored.bits or 16, stored.values.shape[1]
        tiling = tilings.tile_product(self.card, count, outputs, columns, bits, op.gate is not None, x.itemsize)
        programs, blocks = cdiv(count, tiling.rows) * cdiv(outputs, tiling.outputs), cdiv(columns, tiling.columns)
        room = _PARTIAL_VALUES // (2 * count * outputs) if programs <= _COUNTERS else 1
        turns = cdiv(blocks, max(1, min(tiling.splits, room, product.MOST_SPLITS.value)))
        splits = cdiv(blocks, turns)
        self._launch(
            product.product, (programs, splits), out, x, count, outputs, columns,
            *self._matrix_arguments(op.weight, op.bias), *self._matrix_arguments(op.gate, op.gate_bias),
            stride, turns, tiling.ahead if stride % 8 == 0 else 0,
            self._partials if splits > 1 else None, self._counters,
            BITS=bits, ACTIVATION=op.activation, CAP=op.soft_cap, ACCUMULATE=op.accumulate,
            BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns, SLICES=tiling.slices,
            PACKED=self._packed, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip

    def _matrix_arguments(self, matrix: Matrix | None, bias: Vector | None) -> tuple[torch.Tensor | None, ...]:
        if matrix is None:
            return (None,) * 4
        stored = self.state.matrices[matrix.name]
        return stored.values, stored.factors, stored.scales, self.state.vector(bias)

    def _multiply_with_cublas(self, op: Linear, out: torch.Tensor, x: torch.Tensor) -> None:
        def bare(matrix: Matrix, target: torch.Tensor) -> torch.Tensor:
            for part, floats in self._as_floats(self.state.matrices[matrix.name]):
                torch.mm(x, floats.T, out=target.view(out.shape)[:, part])
            return target

        if not (op.bias or op.activation or op.gate or op.accumulate) and out.dtype == x.dtype:
            bare(op.weight, out)
            return
        size = out.numel()
        y, g = bare(op.weight, self._bare[:size]), op.gate and bare(op.gate, self._bare[size : 2 * size])
        self._launch(
            product.finish_product, (len(out), cdiv(op.out.width, 1024)),
            out, y, g, self.state.vector(op.bias), self.state.vector(op.gate_bias), op.out.width,
            ACTIVATION=op.activation, ACCUMULATE=op.accumulate, BLOCK=1024,
        )  # fmt: skip

    def _as_floats(self, stored: DeviceMatrix) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of a matrix's rows. Each overwrites the last."""
        if stored.factors is None:
            yield slice(None), stored.values
            return
        (outputs, stride), columns = stored.values.shape, stored.columns
        most = outputs if outputs * columns <= len(self._decoded) else len(self._decoded) // columns // 64 * 64
        for start in range(0, outputs, most):
            part = slice(start, min(start + most, outputs))
            floats = self._decoded[: (part.stop - start) * columns].view(-1, columns)
            scales = None if stored.scales is None else stored.scales[part]
            self._launch(
                product.decode_rows, (cdiv(columns, 512), cdiv(len(floats), 16)),
                floats, stored.values[part], stored.factors[part], scales,
                len(floats), columns, stride, BITS=stored.bits, BLOCK_N=16, BLOCK_K=512, PACKED=self._packed,
            )  # fmt: skip
            yield part, floats

    def _flash_attend(self, op: Attend, out: torch.Tensor, inputs: Inputs) -> None:
        spec, shape, qkv = op.attention, inputs.shape, self.state.buffers[op.source]
        keys, values = self.state.cache[op.layer]
        table = self.state.position_tables.get(op.layer)
        turns = table if isinstance(spec.position, Rotary) else None
        query_gain, query_bias, epsilon, centre = self._norm_arguments(op.query_norm)
        key_norm = self._norm_arguments(op.key_norm)[:2]
        block = max(16, next_power_of_2(spec.head_size))
        heads = {
            "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.head_size, "BLOCK_D": block,
            "PAIRS": 0 if turns is None else turns.shape[1] // 2,
            "CLIP": spec.clip, "EPSILON": epsilon, "CENTRE": centre,
        }  # fmt: skip
        if shape.tile_tokens > 1:
            at_once = min(8, next_power_of_2(spec.kv_heads))
            self._launch(
                attention.store_keys, (shape.tokens, cdiv(spec.kv_heads, at_once)),
                qkv, keys, values, inputs.slots, inputs.positions, turns, *key_norm, BLOCK_H=at_once, **heads,
            )  # fmt: skip
        pairs = min(shape.tile_tokens, shape.tokens) * (spec.heads // spec.kv_heads)
        tiling = tilings.tile_attention(self.card, shape.tiles, pairs, spec.kv_heads, spec.head_size, keys.itemsize)
        row_blocks = cdiv(pairs, tiling.pairs)
        self._launch(
            attention.attend, (shape.tiles * row_blocks, spec.kv_heads, tiling.splits),
            out, qkv, keys, values, inputs.tiles, inputs.tables, inputs.slots, turns,
            table if isinstance(spec.position, Alibi) else None, query_gain, query_bias, *key_norm,
            self._partials if tiling.splits > 1 else None, self._counters, row_blocks, tiling.least_keys,
            SCALE=spec.scale, CAP=spec.soft_cap, WINDOW=spec.window, SINGLE=shape.tile_tokens == 1,
            BLOCK_M=tiling.pairs, BLOCK_N=tiling.keys, **heads,
            num_warps=tiling.warps, num_stages=tiling.stages,
            maxnreg=255,  # left to choose, ptxas spills a few values to stay under a rounder count
        )  # fmt: skip


def _current_card() -> tilings.Card:
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return tilings.Card(
        driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"]
    )
