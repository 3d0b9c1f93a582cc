"""Launching `Convolve` and `Recur`."""

from itertools import accumulate

import torch
from triton import cdiv, next_power_of_2

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels import recurrent, tilings
from unstall.backends.torch.kernels.matmul_ops import MatmulOps
from unstall.backends.torch.plain_recurrent import convolved_parts
from unstall.backends.torch.state import State
from unstall.ir.ops import Convolve, Recur
from unstall.ir.spec import DeltaNet, Mamba2


class RecurrentOps(MatmulOps):
    """The part of `TritonOps` that keeps state in slots."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._recurred = self._scratch("recurred")

    def _launch_convolve(self, op: Convolve, out: torch.Tensor, inputs: Inputs) -> None:
        state, slots, (rows, channels) = self.state, inputs.recurrent, out.shape
        self._launch(
            recurrent.convolve, (rows, cdiv(channels, 256)),
            out, state.buffers[op.source], state.slots[op.store], state.vector(op.taps), state.vector(op.bias),
            slots.reads, slots.writes, slots.earlier,
            PITCH=op.source.width, FIRST=op.source_column, CHANNELS=channels, TAPS=op.store.count + 1, GATED=op.gated,
            SILU=op.activation == "silu", BLOCK=256, num_warps=2,
        )  # fmt: skip

    def _launch_recur(self, op: Recur, out: torch.Tensor, inputs: Inputs) -> None:
        state, rule, shape, slots = self.state, op.rule, inputs.shape, inputs.recurrent
        projection, single = state.buffers[op.projection], shape.tile_tokens == 1
        first = _first_columns(rule.parts) | _first_columns(convolved_parts(op))
        tiling = tilings.tile_recurrence(self.gpu, shape.sequences if single else 1, op.store, single)
        self._launch(
            recurrent.recur, (cdiv(rule.value_size, tiling.columns), rule.value_heads, shape.sequences),
            self._recurred, state.buffers[op.source], projection, state.slots[op.store],
            *map(state.vector, (op.decay_rates, op.step_bias, op.skip)), slots.sequences, slots.reads, slots.writes,
            Q=first["q"], K=first["k"], V=first["v"], A=first["a"], B=first.get("b"), PITCH=op.projection.width,
            KEY_HEADS=rule.key_heads, HEADS=rule.value_heads, KEY_SIZE=rule.key_size, VALUE_SIZE=rule.value_size,
            TILED=isinstance(rule, DeltaNet) and rule.tiled, SINGLE=single,
            BLOCK_K=next_power_of_2(rule.key_size), BLOCK_V=tiling.columns, num_warps=tiling.warps, maxnreg=255,
        )  # fmt: skip
        groups = rule.norm_groups if isinstance(rule, Mamba2) else rule.value_heads
        size = rule.value_width // groups
        block = next_power_of_2(size)
        self._launch(
            recurrent.normalize_gated, (len(out), groups),
            out, self._recurred, projection, state.vector(op.norm.weight), float(op.norm.norm.epsilon),
            Z=first["z"], PITCH=op.projection.width, SIZE=size, GATE_FIRST=isinstance(rule, Mamba2), BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )  # fmt: skip


def _first_columns(widths: dict[str, int]) -> dict[str, int]:
    return dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
