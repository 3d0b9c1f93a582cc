"""Launching a long step's `Linear` in int8. `int8_prefill.py` says when, and what it computes."""

from dataclasses import replace
from typing import Any

import torch
from triton import cdiv

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.int8_prefill import can_round, rotated, rotation, rounds_to_int8, scales_for
from unstall.backends.torch.kernels import int8, tilings
from unstall.backends.torch.kernels.matmul_ops import MatmulOps
from unstall.backends.torch.layouts import DeviceMatrix
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import ROTATED_COLUMNS
from unstall.core.sizes import round_up
from unstall.ir.operands import Matrix, Vector
from unstall.ir.ops import Linear

_MEASURED_VALUES = 2**22  # of a matrix at a time, at load


class Int8Ops(MatmulOps):
    """The part of `TritonOps` for 8-bit prefill. Its bytes lie in the scratch memory of the paths that it replaces."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        if state.config.int8_prefill:  # these take a float for each row of weights, out of the plan's reserve
            self._rotation = rotation(state.device).to(state.config.dtype)
            rounded = [matrix.name for op in state.config.program.ops if can_round(op) for matrix in op.matrices]
            self._weight_scales = {name: _measure(state.matrices[name]) for name in rounded}

    def _launch_linear(self, op: Linear, out: torch.Tensor, inputs: Inputs) -> None:
        if not rounds_to_int8(self.state.config, op, len(out)):
            self._multiply(op, out, inputs)
            return
        x, gate_x = self._in_order(self._operand_of(op, inputs), op.weight, op.gate)
        count, outputs, width = len(x), op.weight.rows, round_up(op.weight.columns, ROTATED_COLUMNS)
        rounded_inputs = (*self._round_inputs(x, 0, width), *self._round_inputs(gate_x, 1, width))
        codes = self._decoded.view(torch.int8).view(len(op.matrices), -1)
        tiling, room = tilings.tile_int8(self.gpu, op.gate is not None), codes.shape[1] // width
        most = outputs if outputs <= room else room // tiling.outputs * tiling.outputs
        for start in range(0, outputs, most):
            part = slice(start, min(start + most, outputs))
            weight = self._round_weights(codes[0], op.weight, op.bias, part)
            gate = self._round_weights(codes[1], op.gate, op.gate_bias, part) if op.gate else (None,) * 3
            self._launch(
                int8.matmul_int8, (cdiv(count, tiling.rows) * cdiv(part.stop - start, tiling.outputs),),
                out[:, part], count, part.stop - start, width, op.out.width, *rounded_inputs, *weight, *gate,
                ACTIVATION=op.activation, SCALE=op.scale, CAP=op.soft_cap, ACCUMULATE=op.accumulate,
                BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns,
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
            )  # fmt: skip

    def _round_inputs(self, x: torch.Tensor | None, place: int, width: int) -> tuple[Any, ...]:
        """Their bytes and scales."""
        if x is None:
            return None, None
        codes, scales = self._results.view(torch.int8)[place * len(x) * width :], self._partials.view(2, -1)[place]
        self._launch(int8.round_inputs, (len(x),), codes, scales, x, self._rotation, x.shape[1], RUNS=32, num_stages=2)
        return codes, scales

    def _round_weights(self, codes: torch.Tensor, matrix: Matrix, bias: Vector | None, part: slice) -> tuple[Any, ...]:
        """Some rows' bytes, scales and biases."""
        stored, scales = self.state.matrices[matrix.name], self._weight_scales[matrix.name][part]
        tiling = tilings.tile_rounding(matrix.columns)
        self._launch(
            int8.round_weights, (cdiv(len(scales), tiling.outputs), tiling.splits),
            codes, scales, stored.parts_of(part), self._rotation, len(scales), matrix.columns, stored.values.shape[1],
            LAYOUT=stored.layout, BITS=stored.bits, PACKED=self._packs(stored),
            RAGGED=matrix.columns % ROTATED_COLUMNS > 0, BLOCK_N=tiling.outputs,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip
        return codes, scales, bias and self.state.vectors[bias.name][part]


def _measure(stored: DeviceMatrix) -> torch.Tensor:
    """Each row's scale, so that a step need read the weights only once."""
    as_it_lies, step = replace(stored, order=None), max(1, _MEASURED_VALUES // stored.columns)
    parts = (slice(start, start + step) for start in range(0, len(stored.values), step))
    return torch.cat([scales_for(rotated(as_it_lies.decode(part, torch.float32)))[:, 0] for part in parts])
