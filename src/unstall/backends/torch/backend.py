"""Running steps: stage the inputs, run the ops and the sampler (as one graph on a card), and queue the results."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from unstall.backends.torch import toolchain
from unstall.backends.torch.budget import PAGE_SIZE, Budget
from unstall.backends.torch.faults import has_fallback, is_out_of_memory
from unstall.backends.torch.graphs import CAPTURING, Capture, CudaCapture, Graphs
from unstall.backends.torch.inputs import MOST_GRAPHED_TOKENS, Inputs, Stager
from unstall.backends.torch.outputs import Pending
from unstall.backends.torch.placing import Sequences, place_weights
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.state import State
from unstall.core.backend import Limits
from unstall.core.errors import CapacityError, warn
from unstall.core.placement import Part, Placement, part_of
from unstall.core.program import Matrix
from unstall.core.sampling import Sampling
from unstall.core.sizes import format_bytes
from unstall.core.step import Draw, Step
from unstall.core.weights import Weights


class TorchBackend:
    def __init__(
        self, budget: Budget, weights: Weights, calibration: Sequences = (), capture: Capture | None = None
    ) -> None:
        self._budget = budget
        self._notes: list[str] = []
        on_card = budget.device.type == "cuda"
        with self._on_device("loading the model", "Free some memory, or set quantize or a smaller cache_tokens."):
            self.state = State(budget, place_weights(budget, weights, calibration))
            self._stager = Stager(self.state)
            self.ops = PlainOps(self.state)
            capture = capture or (CudaCapture(budget.device) if on_card else None)
            self._graphs = capture and Graphs(capture, self._capture_failed)
            if toolchain.wants_kernels(budget.device):
                try:
                    self.ops = toolchain.open_kernels(self.state)
                except Exception as error:
                    if not has_fallback(error):
                        raise
                    self._kernels_failed(error)
        if on_card:
            self._warm_up()
        if on_card and budget.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self._note(
                "This program lets PyTorch round float32 products to TF32, so dtype='float32' is less exact than it "
                "could be. For parity, call torch.set_float32_matmul_precision('highest') before loading."
            )

    @property
    def limits(self) -> Limits:
        return self._budget.limits

    @property
    def placement(self) -> Placement:
        sizes: dict[str, int] = defaultdict(int)
        encodings = {"head": self._budget.program.ops[-1].weight.encoding.name}  # type: ignore[union-attr]
        for weight in self._budget.program.weights:
            stored = self.state.matrices if isinstance(weight, Matrix) else self.state.vectors
            sizes[part_of(weight.name)] += stored[weight.name].nbytes
            if isinstance(weight, Matrix):
                encodings.setdefault(part_of(weight.name), weight.encoding.name)
        device = str(self._budget.device)
        parts = tuple(Part(name, device, size, encodings[name], self.ops.name) for name, size in sizes.items())
        threads = (self._budget.threads or torch.get_num_threads()) if device == "cpu" else None
        tokens = self.limits.pages * PAGE_SIZE
        return Placement("torch", parts, tokens, self.state.cache_bytes, threads, tuple(self._notes))

    def submit(self, step: Step) -> Pending:
        doing = f"running a step of {len(step.tokens):,} tokens"
        with self._on_device(doing, "Send fewer prompts at once, keep fewer scores, or set a smaller cache_tokens."):
            for source, target in step.copies:
                self.state.copy_page(source, target)
            inputs = self._stager.stage(step, self.ops.static_lengths)
            try:
                self._launch(inputs)
            except BaseException as error:
                if type(self.ops) is PlainOps or not has_fallback(error):
                    self.ops.recover()
                    raise
                # Kernels are built when first launched. The draws are written last, so the step can start again.
                self._kernels_failed(error)
                self._launch(self._stager.stage(step, self.ops.static_lengths))
            return Pending(self.state, step.draws)

    def close(self) -> None:
        if not hasattr(self, "state"):
            return
        on_card = self._budget.device.type == "cuda"
        with CAPTURING:  # freeing would spoil another model's capture
            if on_card:
                torch.cuda.default_stream(self._budget.device).synchronize()
            del self._graphs, self.ops, self._stager, self.state
            if on_card:
                torch.cuda.empty_cache()

    def execute(self, inputs: Inputs) -> None:
        """All of a step that runs on the device. It neither reads a value on the host nor depends on one."""
        self.ops.begin(inputs)
        for op in self._budget.program.ops:
            if inputs.shape.draws or op.out.rows == "tokens":
                self.ops.run(op, inputs)
        if inputs.shape.draws:
            self.ops.sample(inputs)

    def _launch(self, inputs: Inputs) -> None:
        if self._graphs is None or inputs.shape.tokens > MOST_GRAPHED_TOKENS:
            self.execute(inputs)
        else:
            self._graphs.run(inputs.shape, lambda: self.execute(inputs))

    def _warm_up(self) -> None:
        """Build and capture the one-token step now, so that a broken toolchain is reported by `load`."""
        zero, spare_page = np.zeros(1, np.int32), np.full((1, 1), self.limits.pages, np.int32)
        step = Step(zero, zero, np.arange(2, dtype=np.int32), spare_page, (Draw(0, 0, Sampling()),))
        for _ in range(2):
            self.submit(step).result()

    @contextmanager
    def _on_device(self, doing: str, cure: str) -> Iterator[None]:
        """Shields the work from the calling thread's own torch settings."""
        device = self._budget.device
        card = _default_stream(device) if device.type == "cuda" else nullcontext()
        exact = torch.autocast(device.type, enabled=False) if device.type != "meta" else nullcontext()
        try:
            with card, _thread_count(self._budget.threads), exact, torch.inference_mode(False), torch.no_grad():
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            sizes = ""
            if device.type == "cuda":
                with CAPTURING:
                    torch.cuda.empty_cache()
                free, total = torch.cuda.mem_get_info(device)
                sizes = f" ({format_bytes(free)} of {format_bytes(total)} is free)"
            raise CapacityError(f"{device} ran out of memory while {doing}{sizes}. {cure}") from error

    def _kernels_failed(self, error: BaseException) -> None:
        self.ops = PlainOps(self.state)
        if self._graphs is not None:
            self._graphs.clear()
        self._note(toolchain.explain(error, quantized=any(matrix.bits for matrix in self.state.matrices.values())))

    def _capture_failed(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        self._note(
            f"A step could not be captured in a CUDA graph ({cause}), so steps are launched op by op, which is slower. "
            "Load the model again, and keep other threads from synchronising the card during its first calls."
        )

    def _note(self, message: str) -> None:
        self._notes.append(message)
        warn(message)


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds the tensors."""
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield


@contextmanager
def _thread_count(threads: int | None) -> Iterator[None]:
    """The count belongs to the user's program, so it is only borrowed."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
