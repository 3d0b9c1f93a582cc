"""Launching `Route` and `Experts`. Every grid depends only on the step's shape, so a graph can hold them."""

from typing import Any

import torch
from triton import cdiv, next_power_of_2

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels import experts, routing, tilings
from unstall.backends.torch.kernels.matmul_ops import PLAIN_EPILOGUE, MatmulOps
from unstall.backends.torch.layouts import PlaneMatrix
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import LEAST_GROUPED_ROWS, most_tiles, needs_operand
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix, Vector
from unstall.ir.ops import Experts, Linear, Route


class ExpertOps(MatmulOps):
    """The part of `TritonOps` that runs mixtures of experts."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._router_logits, self._hidden = map(self._scratch, ("router_logits", "hidden"))
        self._order, self._tiles, self._runs = map(self._scratch, ("order", "tiles", "runs"))

    def _launch_route(self, op: Route, out: torch.Tensor, inputs: Inputs) -> None:
        """It also leaves its source in the operand, for the experts."""
        state, router, x = self.state, op.router, self.rows(op.source, inputs)
        (tokens, width), total = x.shape, op.weight.rows
        logits, tiling = self._router_logits[: tokens * total].view(tokens, total), tilings.tile_router(total, width)
        weight: torch.Tensor | None = state.matrices[op.weight.name].values
        programs = cdiv(total, tiling.experts)
        operand = self._operand if needs_operand(op, state.config.arithmetic) else None
        if tokens > tilings.MOST_ROUTED_SINGLY:
            # Not cuBLAS, which the user's program may have told to round float32.
            product = Linear(op.out, op.source, op.weight)
            self._launch_matmul(product, logits, x, tilings.tile_logits(self.gpu, tokens, total, width), PLAIN_EPILOGUE)
            self._operand_of(op, inputs)
            weight, operand, programs = None, None, 1
        group_size = total // router.groups
        self._launch(
            routing.route, (tokens, programs), out, logits, x, operand, weight, width, self._counters,
            *map(state.vector, (op.bias, op.choice_bias, op.expert_scales)), router.epsilon, float(router.scale),
            inputs.slots, state.padding_slot,
            EXPERTS=total, CHOSEN=router.chosen, SOFTMAX=router.scores == "softmax",
            GROUPS=router.groups, CHOSEN_GROUPS=router.chosen_groups, GROUP_BEST=min(router.group_best, group_size),
            BLOCK_G=next_power_of_2(router.groups), BLOCK_E=next_power_of_2(group_size),
            BLOCK_N=tiling.experts, BLOCK_K=next_power_of_2(width), num_warps=1 if weight is None else tiling.warps,
        )  # fmt: skip

    def _launch_experts(self, op: Experts, out: torch.Tensor, inputs: Inputs) -> None:
        x, routes = self._operand_of(op, inputs), self.rows(op.routes, inputs)
        (tokens, width), choices = out.shape, len(out) * op.chosen
        quantized = any(isinstance(matrix.encoding, Blocks) for matrix in op.matrices)
        rows = tilings.expert_tile_rows(self.gpu, tokens, op.chosen, op.total, x.itemsize, quantized)
        if choices * width > len(self._partials) or tokens * cdiv(width, 16) > len(self._counters):
            rows = max(rows, LEAST_GROUPED_ROWS)  # unsorted choices need those for their sum
        shared: dict[str, Any] = {
            "routes": routes, "first_expert": op.first_expert, "count": op.up.count, "CHOSEN": op.chosen,
        }  # fmt: skip
        summing = {"total": out, "scale": float(op.scale), "ACCUMULATE": op.accumulate}
        if rows > 1:
            self._launch(
                routing.group_choices, (op.up.count,),
                self._order, self._tiles, self._runs, routes, choices, op.first_expert, rows, self._counters,
                CHOSEN=op.chosen, BLOCK=1024, BLOCK_E=next_power_of_2(op.up.count),
            )  # fmt: skip
        hidden = self._hidden[: choices * op.up.expert_rows].view(choices, -1)
        gate = None if op.gate is None else self.state.matrices[op.gate.name].parts
        gating = {"gate": gate, "gate_bias": self.state.vector(op.gate_bias), "ACTIVATION": op.activation}
        x, gate_x = self._in_order(x, op.up, op.gate, choices, shared)
        self._multiply_experts(hidden, x, op.up, op.up_bias, rows, shared | gating | {"gate_x": gate_x})
        hidden, _ = self._in_order(hidden, op.down, None, choices, shared)
        results = (self._partials if rows == 1 else self._results)[: choices * width].view(choices, width)
        self._multiply_experts(results, hidden, op.down, op.down_bias, rows, shared | summing if rows == 1 else shared)
        if rows > 1:
            grid = (tokens, cdiv(width, 1024))
            self._launch(experts.sum_choices, grid, results=results, width=width, **shared, **summing, BLOCK=1024)

    def _multiply_experts(
        self, out: torch.Tensor, x: torch.Tensor, matrix: Matrix, bias: Vector | None, rows: int, given: dict[str, Any]
    ) -> None:
        """`rows` is the most choices in a tile, and `given` holds more of the kernel's arguments."""
        stored, (choices, outputs) = self.state.matrices[matrix.name], out.shape
        arguments, bits = _BARE_PRODUCT | given, stored.bits or 16
        tiling = tilings.tile_experts(
            self.gpu, rows, given["CHOSEN"] * outputs, bits, x.itemsize,
            gated=arguments["gate"] is not None, planes=isinstance(stored, PlaneMatrix),
        )  # fmt: skip
        self._launch(
            experts.multiply_experts, (most_tiles(choices, matrix.count, rows) * cdiv(outputs, tiling.outputs),),
            out, x, outputs=outputs, columns=matrix.columns, weight=stored.parts, bias=self.state.vector(bias),
            stride=stored.values.shape[1],
            order=self._order if rows > 1 else None, tiles=self._tiles if rows > 1 else None, counters=self._counters,
            GATED=arguments["gate"] is not None,
            **arguments, SHARE=choices // len(x), LAYOUT=stored.layout, BITS=bits, PACKED=self._packs(stored),
            BLOCK_M=rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns, SLICES=tiling.slices, BANDS=tiling.bands,
            num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip


_BARE_PRODUCT = dict.fromkeys(("gate", "gate_x", "gate_bias", "ACTIVATION", "total", "scale")) | {"ACCUMULATE": False}
