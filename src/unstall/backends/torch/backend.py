"""Running steps: stage the inputs, run the ops and the sampler (as one graph on a GPU), and queue the results."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch

from unstall.backends.protocol import Finished, Group, Handle, StartAgain
from unstall.backends.taps import run_step
from unstall.backends.torch import driver, toolchain
from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.device import LOADING_CURE, on_device
from unstall.backends.torch.drawn_rows import first_for_draws, narrow_to_draws
from unstall.backends.torch.faults import has_fallback
from unstall.backends.torch.graphs import Capture, CudaGraph, Graphs, empty_torchs_cache
from unstall.backends.torch.inputs import Inputs, Stager
from unstall.backends.torch.layouts import DeviceMatrix
from unstall.backends.torch.matrices import DeviceWeights
from unstall.backends.torch.outputs import Pending, mark, to_host
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.shapes import MOST_GRAPHED_TOKENS
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.core.errors import CapacityError, warn
from unstall.ir.operands import Buffer
from unstall.ir.program import stream_of
from unstall.ir.step import Limits, Pool, Step, first_step
from unstall.passes.last_hidden import last_hidden_op
from unstall.placement.report import Placement, parts_for


class TorchBackend:
    def __init__(
        self,
        config: TorchConfig,
        weights: DeviceWeights,
        capture: Capture | None = None,
        group: Group | None = None,
        compiles_ahead: bool = False,
    ) -> None:
        """Without `compiles_ahead`, each kernel is compiled at its first launch."""
        self._config, self._samples = config, config.program.samples
        self._group: Group | None = None
        self._collectives = defaultdict(list)
        for collective in config.program.collectives:
            self._collectives[collective.after].append(collective)
        self._first_for_draws = first_for_draws(config.program)
        self._last_hidden = last_hidden_op(config.program)
        self._notes: list[str] = []
        self._held = False
        on_gpu, gpu = config.device.type == "cuda", driver.driver_of(config.device)
        with on_device(config, "loading the model", LOADING_CURE):
            if on_gpu:
                empty_torchs_cache()  # what quantising needed would otherwise count against the budget
            self.state = State(config, weights)
            self._stager = Stager(self.state)
            self.ops = PlainOps(self.state)
            capture = capture or (partial(CudaGraph, gpu) if gpu and on_gpu else None)
            self._graphs = Graphs(capture, self._capture_failed) if capture and config.graphs else None
            if toolchain.wants_kernels(config.device):
                try:
                    self.ops = toolchain.open_kernels(self.state)
                    if compiles_ahead:
                        toolchain.compile_kernels(self.ops, self._stager)
                except Exception as error:
                    if not has_fallback(error):
                        raise
                    self._kernels_failed(error)
        if on_gpu and group is not None:  # alone at first, while it can still change to the plain ops
            self.submit(first_step(self.limits)).result()
            if self._graphs is not None:
                self._graphs.clear()
        self._group = group
        if on_gpu and (config.program.whole or group is not None):
            self._warm_up()
        if refusal := self.state.memory.refusal:
            self._note(
                f"The driver of {config.device} cannot map memory on demand ({refusal}), so the KV cache takes its "
                "full size at once. To take less, set cache_tokens."
            )
        if on_gpu and config.dtype == torch.float32 and toolchain.rounds_to_tf32():
            self._note(
                "This program lets PyTorch round float32 products to TF32, so dtype='float32' is less exact than it "
                "could be. For parity, call torch.set_float32_matmul_precision('highest') before loading."
            )

    @property
    def limits(self) -> Limits:
        return self._config.limits

    @property
    def placement(self) -> Placement:
        sizes = {name: stored.nbytes for name, stored in (self.state.matrices | self.state.vectors).items()}
        sizes |= dict.fromkeys(self.state.streamed, 0)
        device = str(self._config.device)
        parts = parts_for(self._config.program, sizes, device, self.ops.name)
        threads = (self._config.threads or torch.get_num_threads()) if device == "cpu" else None
        tokens = self.limits.pages * PAGE_SIZE
        return Placement("torch", parts, tokens, self.state.cache_bytes, threads, tuple(self._notes))

    def submit(self, step: Step) -> Handle:
        with self.holding(step):
            try:
                return run_step(self, self._config.program, step)
            except StartAgain:
                return run_step(self, self._config.program, step.without_copies())

    @contextmanager
    def holding(self, step: Step) -> Iterator[None]:
        self._held = False
        with self._stepping(step):
            self._held = True
            try:
                yield
            finally:
                self._held = False

    def begin(self, step: Step) -> None:
        with self._stepping(step):
            self._begin(step)

    def advance(self, first: int, stop: int) -> None:
        # Without draws a stretch of the head alone has nothing to run, and its graph would be empty.
        if first == 0 or self._step.draws or self._config.program.ops[first].out.rows == "tokens":
            with self._stepping(self._step):
                for matrix in self._config.program.ops[first].matrices if self.state.streamed else ():
                    if matrix.streamed:
                        self.state.streamed[matrix.name].fetch()
                self._advance(first, stop)

    def send(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        with self._stepping(self._step):
            return self._on_its_way(self.state.buffers[buffer][: len(self._step.tokens)])

    def receive(self, buffer: Buffer, rows: np.ndarray, add: bool) -> None:
        with self._stepping(self._step):
            padded = self.ops.rows(buffer, self._inputs)
            # From ordinary memory, the driver has taken its copy by the time that this returns.
            arrived = torch.from_numpy(rows).to(self._config.device, non_blocking=True)
            if add:
                padded[: len(rows)] += arrived
                return
            padded[: len(rows)] = arrived
            if len(padded) > len(rows):
                padded[len(rows) :] = 0  # nothing else would reset them, and they would grow from step to step

    def tap(self, rows: np.ndarray, last: bool) -> Callable[[], np.ndarray]:
        program = self._config.program
        with self._stepping(self._step):
            index = torch.from_numpy(rows).to(self._config.device, non_blocking=True)
            states = self.state.buffers[stream_of(program.spec)][index]
            if last and self._last_hidden:
                states = self.ops.last_hidden(self._last_hidden, states)
            return self._on_its_way(states)

    def finish(self) -> Handle:
        with self._stepping(self._step):
            return self._finish()

    def lend(self, matrix: str) -> DeviceMatrix:
        return self.state.matrices[matrix]

    def grow(self, pool: Pool, units: int) -> bool:
        with driver.beside_captures(self._config.device):
            return self.state.memory.grow(pool, units)

    def shrink(self) -> None:
        with driver.beside_captures(self._config.device):
            self.state.memory.shrink()

    def close(self) -> None:
        if not hasattr(self, "state"):
            return
        with driver.beside_captures(self._config.device):
            if gpu := driver.driver_of(self._config.device):
                gpu.wait()
            del self._graphs, self.ops, self._stager, self.state
            vars(self).pop("_inputs", None)
            if gpu:
                empty_torchs_cache()

    def execute(self, inputs: Inputs, first: int = 0, stop: int | None = None, every_row: bool = False) -> None:
        """All of a step that runs on the device. In a graph it neither reads nor depends on a host value."""
        program = self._config.program
        stop = len(program.ops) if stop is None else stop
        if first == 0:
            self.ops.begin(inputs)
            self._collect(0, inputs)
        running = inputs
        for done, op in enumerate(program.ops[first:stop], first + 1):
            if done - 1 == self._first_for_draws and inputs.shape.draws < inputs.shape.tokens and not every_row:
                if not inputs.shape.draws:
                    break
                running = narrow_to_draws(self.state, program.ops[done - 1 :], inputs)
            if inputs.shape.draws or op.out.rows == "tokens":
                self.ops.run(op, running)
                self._collect(done, inputs)
        if inputs.shape.draws and stop == len(program.ops) and self._samples:
            self.ops.sample(inputs)

    def _collect(self, done: int, inputs: Inputs) -> None:
        if self._group is not None:
            for collective in self._collectives.get(done, ()):
                self._group.collect(collective, partial(self.ops.rows, inputs=inputs))

    def _begin(self, step: Step) -> None:
        for pool in self.state.memory.units:  # the engine has asked already, but a page with no memory is fatal
            if not self.state.memory.grow(pool, step.units_used(pool)):
                raise CapacityError(f"{self._config.device} has no memory free for the KV cache. Free some.")
        for pool in self.limits.pools:
            for source, target in step.paging(pool).copies:
                self.state.copy_page(pool, source, target)
        self._step, self._inputs = step, self._stager.stage(step, self.ops.static_lengths)

    def _advance(self, first: int, stop: int) -> None:
        inputs = self._inputs
        graphs = self._graphs if inputs.shape.tokens <= MOST_GRAPHED_TOKENS else None
        self.ops.in_graph = graphs is not None
        stretch = first, stop, bool(self._step.taps) and self._first_for_draws is not None
        try:
            if graphs is None:
                self.execute(inputs, *stretch)
            else:
                graphs.run(inputs.shape, partial(self.execute, inputs, *stretch), stretch)
        except BaseException as error:
            # A rank cannot start again by itself, as the others are waiting further on.
            if type(self.ops) is PlainOps or not has_fallback(error) or self._group is not None:
                self.ops.recover()
                raise
            # A kernel can fail at its first launch. The draws are written last, so the step can start again.
            self._kernels_failed(error)
            raise StartAgain from None

    def _on_its_way(self, rows: torch.Tensor) -> Callable[[], np.ndarray]:
        copied, wait = to_host(rows.float()), mark(self._config.device)

        def arrived() -> np.ndarray:
            wait()
            return copied.numpy()

        return arrived

    def _finish(self) -> Handle:
        return Pending(self.state, self._step.draws) if self._samples else Finished([])

    def _warm_up(self) -> None:
        """Run and capture the one-token step now, so that any trouble is reported by `load`."""
        for _ in range(2):
            self.submit(first_step(self.limits)).result()

    def _stepping(self, step: Step) -> AbstractContextManager[None]:
        if self._held:
            return nullcontext()
        doing = f"running a step of {len(step.tokens):,} tokens"
        cure = "Free some memory, send fewer prompts at once, keep fewer scores, or set a smaller cache_tokens."
        return on_device(self._config, doing, cure)

    def _kernels_failed(self, error: BaseException) -> None:
        self.ops = PlainOps(self.state)
        if self._graphs is not None:
            self._graphs.clear()
        self._note(toolchain.explain(error, quantized=any(matrix.bits for matrix in self.state.matrices.values())))

    def _capture_failed(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        self._note(
            f"A step could not be captured in a CUDA graph ({cause}), so steps are launched op by op, which is slower. "
            "Load the model again, and have other threads synchronise their own stream and not the whole GPU. "
            "UNSTALL_CUDA_GRAPHS=0 stops the attempts."
        )

    def _note(self, message: str) -> None:
        self._notes.append(message)
        warn(message)
