"""Launching the matmuls: `Linear`, `SparseUp` and `SparseDown`, with the norm that comes before them."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton import cdiv, next_power_of_2

from unstall.backends.torch.config import COMPILE_OPTIONS
from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels import interpreter, matmul, rows, sparse, tilings
from unstall.backends.torch.kernels.launching import Launcher
from unstall.backends.torch.kernels.operands import FoldedNorms, norm_of, with_operand_ready
from unstall.backends.torch.layouts import DeviceMatrix, FloatMatrix, PlaneMatrix
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import (
    FOLDED_ROWS,
    LISTED_ROWS,
    SQUARES_RUN,
    kernel_tensors,
    needs_operand,
)
from unstall.ir.operands import Matrix, Vector, WeightedNorm
from unstall.ir.ops import Experts, Linear, Matmul, Route, SparseDown, SparseUp

_OVERLAP = True  # tests turn it off, to show that it changes no bit

PLAIN_EPILOGUE: dict[str, Any] = {"pitch": None, "selector": None, "THRESHOLD": None, "SCALE": 1.0}
_UNROUTED: dict[str, Any] = {"routes": None, "first_expert": 0, "count": 1, "CHOSEN": 1}


class MatmulOps(PlainOps):
    """The part of `TritonOps` that multiplies."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.launcher = Launcher()
        self._compiled = not triton.knobs.runtime.interpret
        if not self._compiled:
            interpreter.repair()
        self.gpu = _current_gpu() if self._compiled else tilings.GpuLimits(80, 4, 2**17)
        self.overlap = _OVERLAP and self.gpu.capability >= 90
        config = state.config
        self._packed = self._compiled and config.dtype.itemsize == 2
        self._operand_ready = set(with_operand_ready(config.program.ops))
        self._folded = FoldedNorms(config, self._operand_ready)
        self._planned = kernel_tensors(config.program, config.limits, config.arithmetic)
        self._partials, self._counters = map(self._scratch, ("partials", "counters"))
        self._operand, self._results, self._decoded = map(self._scratch, ("operand", "results", "decoded"))
        self._listed, self._gathered = map(self._scratch, ("listed", "gathered"))
        self._squares, self._permuted = map(self._scratch, ("squares", "permuted"))

    def _scratch(self, name: str) -> torch.Tensor:
        return self.state.allocate(self._planned[name])

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        overlap = self.overlap
        self.launcher(kernel, grid, *arguments, **constants, OVERLAP=overlap, launch_pdl=overlap, **COMPILE_OPTIONS)

    def _copy_rows(
        self,
        out: torch.Tensor,
        source: torch.Tensor,
        weighted: WeightedNorm | None,
        index: torch.Tensor | None = None,
        accumulate: bool = False,
        scalar: Vector | None = None,
    ) -> None:
        gain, bias, epsilon, centre = self._norm_arguments(weighted)
        block = next_power_of_2(out.shape[1])
        self._launch(
            rows.normalize, (len(out),),
            out, source, index, gain, bias, self.state.vector(scalar), out.shape[1], source.stride(0), epsilon,
            CENTRE=centre, ACCUMULATE=accumulate, BLOCK=block, num_warps=min(16, max(1, block // 512)),
        )  # fmt: skip

    def _norm_arguments(self, weighted: WeightedNorm | None) -> tuple[Any, Any, float, bool]:
        if weighted is None:
            return None, None, 0.0, False
        gain, bias = self.state.vector(weighted.weight), self.state.vector(weighted.bias)
        return gain, bias, float(weighted.norm.epsilon), weighted.norm.kind == "layer"

    def _operand_of(self, op: Matmul | Route | Experts, inputs: Inputs) -> torch.Tensor:
        source = self.rows(op.source, inputs)
        if not needs_operand(op, self.state.config.arithmetic):
            return source
        x = self._operand[: source.numel()].view(source.shape)
        name = op.matrices[0].name
        if name not in self._operand_ready and not (name in self._folded.finished and len(x) <= FOLDED_ROWS):
            self._copy_rows(x, source, norm_of(op))
        return x

    def _in_order(
        self,
        x: torch.Tensor,
        matrix: Matrix,
        gate: Matrix | None,
        choices: int = 0,
        routing: dict[str, Any] = _UNROUTED,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The inputs as a matrix's columns lie, and as its gate's do if those have an order of their own.

        For permuted experts, they have a row for each of the `choices`.
        """
        order, (count, width) = self.state.matrices[matrix.name].order, (choices or len(x), x.shape[1])
        if order is None:
            return x, None
        out, gate_out, gate_order = self._permuted[: count * width].view(count, width), None, None
        if gate is not None:
            gate_out = self._permuted[len(self._permuted) // 2 :][: count * width].view(count, width)
            gate_order = self.state.matrices[gate.name].order
        self._launch(
            rows.permute_inputs, (count, cdiv(width, 512)), out, gate_out, x, order, gate_order, width, **routing,
            SHARE=count // len(x), BLOCK=512,
        )  # fmt: skip
        return out, gate_out

    def _multiply(self, op: Linear | SparseUp, out: torch.Tensor, inputs: Inputs) -> None:
        x, stored = self._operand_of(op, inputs), self.state.matrices[op.weight.name]
        (count, columns), outputs = x.shape, op.weight.rows
        epilogue = PLAIN_EPILOGUE | {"pitch": None if outputs == op.out.width else op.out.width}
        listed = None
        if isinstance(op, Linear):
            epilogue["SCALE"] = op.scale
        else:
            selector = self.rows(op.selector, inputs)
            epilogue |= {"selector": selector, "THRESHOLD": op.threshold}
            if count <= LISTED_ROWS:
                listed = self._list_neurons(selector, op.threshold, zeroed=out)
            op = Linear(op.out, op.source, op.weight, op.bias, activation="relu" if op.relu else None)
        x, gate_x = self._in_order(x, op.weight, op.gate)
        # cuBLAS would round the logits to 16 bits, and the kernel that finishes its sums has no soft cap.
        suits_cublas = listed is None and op.out.rows == "tokens" and op.soft_cap is None
        if suits_cublas and self._prefers_cublas(count, stored):
            self._multiply_with_cublas(op, out, x, gate_x, epilogue)
            return
        tiling = tilings.tile_matmul(
            self.gpu, count, outputs, columns, stored.bits or 16, x.itemsize,
            gated=op.gate is not None, planes=isinstance(stored, PlaneMatrix), listed=listed is not None,
        )  # fmt: skip
        self._launch_matmul(op, out, x, tiling, epilogue, listed, gate_x)

    def _launch_matmul(
        self, op: Linear, out: torch.Tensor, x: torch.Tensor, tiling: tilings.MatmulTiling, epilogue: dict[str, Any],
        listed: torch.Tensor | None = None, gate_x: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        (count, columns), outputs, stored = x.shape, op.weight.rows, self.state.matrices[op.weight.name]
        bits, stride = stored.bits or 16, stored.values.shape[1]
        gate = None if op.gate is None else self.state.matrices[op.gate.name].parts
        programs = cdiv(count, tiling.rows) * cdiv(outputs, tiling.outputs)
        blocks = cdiv(columns, tiling.columns)
        # The splits that the scratch memory has room for. Each leaves two sums for an output, if there is a gate.
        room = len(self._partials) // (2 * count * outputs) if programs <= len(self._counters) else 1
        blocks_each = cdiv(blocks, max(1, min(tiling.splits, room, matmul.MOST_SPLITS.value)))
        splits = cdiv(blocks, blocks_each)
        self._launch(
            matmul.matmul, (programs, splits), out, x, gate_x, count, outputs, columns,
            stored.parts, self.state.vector(op.bias), gate, self.state.vector(op.gate_bias), stride,
            blocks_each, tiling.ahead if stride % 8 == 0 else 0,
            self._partials if splits > 1 else None, self._counters, listed=listed, **epilogue,
            **self._folding(op, count), GATED=gate is not None,
            LAYOUT=stored.layout, BITS=bits, ACTIVATION=op.activation, CAP=op.soft_cap, ACCUMULATE=op.accumulate,
            BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns,
            SLICES=tiling.slices, BANDS=tiling.bands,
            PACKED=self._packs(stored), num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip

    def _folding(self, op: Linear, count: int) -> dict[str, Any]:
        """The arguments with which `matmul` does its part of a folded norm."""
        arguments: dict[str, Any] = dict.fromkeys(("next_x", "next_gain", "squares", "EPSILON")) | {"BLOCK_S": 0}
        if count > FOLDED_ROWS:
            return arguments
        if norm := self._folded.begun.get(op.weight.name):
            arguments |= {
                "next_x": self._operand,
                "next_gain": self.state.vector(norm.weight),
                "squares": self._squares,
            }
        elif op.norm and op.weight.name in self._folded.finished:
            runs = next_power_of_2(op.weight.columns // SQUARES_RUN)
            arguments |= {"squares": self._squares, "EPSILON": float(op.norm.norm.epsilon), "BLOCK_S": runs}
        return arguments

    def _multiply_down(self, op: SparseDown, out: torch.Tensor, inputs: Inputs) -> None:
        x, stored = self._operand_of(op, inputs), self.state.matrices[op.weight.name]
        count, neurons = x.shape
        columns, listed = op.out.width, None
        if count <= LISTED_ROWS:
            listed, x = self._list_neurons(x, None, gathered=self._gathered), self._gathered
        elif self._prefers_cublas(count, stored):
            y = self._results[: out.numel()].view(out.shape)
            for index, (part, floats) in enumerate(self._as_floats(stored)):
                torch.mm(x[:, part], floats, out=y)
                self._finish(out, y, None, None if index else op.bias, None, None, op.accumulate or index > 0)
            return
        tiling = tilings.tile_down(self.gpu, count, neurons, columns, stored.bits or 16, x.itemsize)
        programs = cdiv(count, tiling.rows) * cdiv(columns, tiling.columns)
        room = len(self._partials) // (count * columns) if programs <= len(self._counters) else 1
        splits = max(1, min(tiling.splits, room))
        self._launch(
            sparse.matmul_down, (programs, splits), out, x, count, neurons, columns, x.shape[1], listed,
            stored.parts, self.state.vector(op.bias), stored.values.shape[1],
            self._partials if splits > 1 else None, self._counters,
            LAYOUT=stored.layout, BITS=stored.bits or 16, ACCUMULATE=op.accumulate,
            BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.columns,
            PACKED=self._packs(stored), num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        )  # fmt: skip

    def _list_neurons(
        self,
        selector: torch.Tensor,
        threshold: float | None,
        zeroed: torch.Tensor | None = None,
        gathered: torch.Tensor | None = None,
    ) -> torch.Tensor:
        self._launch(
            sparse.list_neurons, (1,), self._listed, selector, zeroed, gathered, selector.shape[1],
            self._gathered.shape[1], ROWS=len(selector), THRESHOLD=threshold, BLOCK=4096, num_warps=16,
        )  # fmt: skip
        return self._listed

    def _prefers_cublas(self, count: int, stored: DeviceMatrix) -> bool:
        return tilings.prefers_cublas(self.gpu, count, stored.bits > 0, isinstance(stored, PlaneMatrix))

    def _packs(self, stored: DeviceMatrix) -> bool:
        """Older GPUs cannot round two floats into one register, which planes need."""
        return self._packed and (self.gpu.capability >= 80 or not isinstance(stored, PlaneMatrix))

    def _multiply_with_cublas(
        self, op: Linear, out: torch.Tensor, x: torch.Tensor, gate_x: torch.Tensor | None, epilogue: dict[str, Any]
    ) -> None:
        def bare(x: torch.Tensor, matrix: Matrix, target: torch.Tensor) -> torch.Tensor:
            for part, floats in self._as_floats(self.state.matrices[matrix.name]):
                torch.mm(x, floats.T, out=target.view(out.shape)[:, part])
            return target

        fused = op.bias or op.activation or op.gate or op.accumulate or epilogue["selector"] is not None
        if not fused and op.scale == 1 and out.dtype == x.dtype:
            bare(x, op.weight, out)
            return
        size = out.numel()
        y = bare(x, op.weight, self._results[:size])
        g = bare(x if gate_x is None else gate_x, op.gate, self._results[size : 2 * size]) if op.gate else None
        self._finish(out, y, g, op.bias, op.gate_bias, op.activation, op.accumulate, epilogue)

    def _finish(
        self, out: torch.Tensor, y: torch.Tensor, g: torch.Tensor | None, bias: Vector | None, gate_bias: Vector | None,
        activation: str | None, accumulate: bool, epilogue: dict[str, Any] = PLAIN_EPILOGUE,
    ) -> None:  # fmt: skip
        self._launch(
            matmul.finish_matmul, (len(out), cdiv(out.shape[1], 1024)),
            out, y, g, self.state.vector(bias), self.state.vector(gate_bias), out.shape[1], **epilogue,
            ACTIVATION=activation, ACCUMULATE=accumulate, BLOCK=1024,
        )  # fmt: skip

    def _as_floats(self, stored: DeviceMatrix) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of a matrix's rows. Each overwrites the last."""
        if isinstance(stored, FloatMatrix):
            yield slice(None), stored.values
            return
        (outputs, stride), columns = stored.values.shape, stored.columns
        most = outputs if outputs * columns <= len(self._decoded) else len(self._decoded) // columns // 64 * 64
        for start in range(0, outputs, most):
            part = slice(start, min(start + most, outputs))
            floats = self._decoded[: (part.stop - start) * columns].view(-1, columns)
            self._launch(
                matmul.decode_rows, (cdiv(columns, 512), cdiv(len(floats), 16)), floats, stored.parts_of(part),
                len(floats), columns, stride,
                LAYOUT=stored.layout, BITS=stored.bits, BLOCK_N=16, BLOCK_K=512, PACKED=self._packs(stored),
            )  # fmt: skip
            yield part, floats


def _current_gpu() -> tilings.GpuLimits:
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return tilings.GpuLimits(
        driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"]
    )
