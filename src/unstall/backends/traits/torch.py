"""The traits of the PyTorch back end, and the devices that it runs on."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from unstall.backends.traits.torch_matrices import matrix_tensors, staging_bytes
from unstall.backends.traits.torch_tensors import PAGE_SIZE, kernel_tensors, working_tensors
from unstall.core.errors import UnsupportedError
from unstall.core.frozen import frozen
from unstall.core.sizes import round_up
from unstall.ir.encodings import INT4, INT8, Encoding, FloatName, Floats, Precision
from unstall.ir.operands import Vector, Weight
from unstall.ir.ops import Experts, Linear, Op
from unstall.ir.program import Program
from unstall.ir.step import Limits
from unstall.ir.stores import History, KeyValues, Latents, SlotStore, Store, head_bytes
from unstall.placement.hardware import Costs, Device
from unstall.placement.settings import BackendSettings

_MIB = 2**20
GPU_RESERVE = 384 * _MIB  # graphs, the kernels' code, cuBLAS's workspace, and temporaries while loading
_HISTORY_BYTES = 4 * PAGE_SIZE  # of a page: its tokens' ids
_LARGEST_PAGE = 32  # of any back end. `cache_tokens` is rounded up to the largest that a split uses

_QUANTISED: dict[str | None, tuple[Encoding, Encoding]] = {"int8": (INT8, INT8), "int4": (INT4, INT8)}  # layers, head

# Fitted to five models at three precisions on an H100, against its published bandwidth. Steps run ahead of the host.
_GPU_COSTS = Costs(wide_share=0.92, narrow_share=0.74, op_seconds=4.2e-6, step_seconds=0.0, spread=(0.92, 1.35))
_PRODUCTS_A_BYTE = 30  # in the time that it takes to read one. An H100 reached 72, and small GPUs have fewer cores


@frozen
class TorchTraits:
    name = "torch"
    is_host = False
    cache_share = 0.4
    spare_pages = 1  # the rows that pad a step to its bucket are stored there
    spare_slots = 1  # the plain ops write there what no slot is to receive

    def limits(self, device: Device, long_steps: bool = False) -> Limits:
        tokens, draws = (2048, 256) if long_steps else (512, 64)
        return Limits(PAGE_SIZE, 0, tokens, draws, runs_ahead=device.is_gpu, grows=True)

    def most_contexts(self, limits: Limits) -> int:
        return limits.step_draws

    def precision(self, device: Device, settings: BackendSettings) -> Precision:
        """Floats take the type of the arithmetic, as both operands of a matmul must have one type."""
        floats = Floats(arithmetic(settings, device))
        layers, head = _QUANTISED.get(settings.quantize, (floats, floats))
        return Precision(
            layers,
            head,
            floats,
            settings.stored,
            keeps_blocks=settings.dtype != "float32",
            cache=settings.cache_encoding,
        )

    def check(self, program: Program) -> None:
        """The plain ops take any size. Only two ops gather their inputs."""
        for op in program.ops:
            permuted = [matrix.name for matrix in op.matrices if matrix.permuted]
            if permuted and not isinstance(op, Linear | Experts):
                raise UnsupportedError(
                    f"The torch back end cannot run {permuted[0]} with its columns reordered (desc_act). "
                    "Use a file that was quantised without that."
                )

    def weight_bytes(self, weight: Weight) -> int:
        if isinstance(weight, Vector):
            return weight.nbytes
        if weight.streamed or weight.borrowed:
            return 0
        return sum(tensor.nbytes for tensor in matrix_tensors(weight).values())

    def staging_bytes(self, ops: Sequence[Op]) -> int:
        return staging_bytes(ops)

    def rounding_bytes(self, ops: Sequence[Op], device: Device) -> int:
        """torch gives a GPU's large tensors a multiple of 2 MiB."""
        held = {matrix.name for op in ops for matrix in op.matrices if not matrix.streamed}
        return _MIB * len(held) if device.is_gpu else 0

    def mapping_bytes(self, stores: Sequence[Store], device: Device) -> int:
        """A GPU maps 2 MiB at a time, so a store's keys, values and scales may each waste that at both ends."""
        parts = sum(2 if isinstance(store, KeyValues) else 1 for store in stores)
        parts += sum(isinstance(store, KeyValues | Latents) and store.encoding == "int8" for store in stores)
        return 4 * _MIB * parts if device.is_gpu else 0

    def token_bytes(self, store: Store) -> int:
        match store:
            case History():
                return 4
            case KeyValues():
                return store.kv_heads * head_bytes(2 * store.head_size, store.encoding)
            case Latents():
                return head_bytes(store.size, store.encoding)
        raise UnsupportedError(f"The torch back end has no store {type(store).__name__}.")

    def slot_bytes(self, store: SlotStore) -> int:
        return 4 * prod(store.shape)

    def page_bytes(self, stores: Sequence[Store]) -> int:
        return PAGE_SIZE * sum(map(self.token_bytes, stores))

    def most_page_overhead(self) -> int:
        return _HISTORY_BYTES

    def working_bytes(self, program: Program, device: Device, settings: BackendSettings, limits: Limits) -> int:
        operands = arithmetic(settings, device)
        total = sum(t.nbytes for t in working_tensors(program, limits, operands, longest_sequence(settings)).values())
        if not device.is_gpu:
            return total
        total += sum(tensor.nbytes for tensor in kernel_tensors(program, limits, operands).values())
        if program.collectives:
            total += 4 * limits.step_draws * program.spec.vocabulary  # while every rank's logits are gathered
        return total + GPU_RESERVE + device.context_bytes

    def costs(self, device: Device) -> Costs:
        if device.is_gpu:
            return _GPU_COSTS._replace(spread=(0.92, 2.5)) if device.best_effort else _GPU_COSTS
        # A stand-in for a GPU is given no overheads, so that even a toy model is divided as a real one would be.
        return _GPU_COSTS._replace(op_seconds=0.0 if device.stands_in else 6e-5, spread=(1.0, 4.0))

    def products(self, device: Device, encoding: Encoding) -> float:
        return _PRODUCTS_A_BYTE * device.bandwidth


TORCH = TorchTraits()


def arithmetic(settings: BackendSettings, device: Device) -> FloatName:
    """The type of a matmul's operands."""
    name = settings.dtype or settings.stored_dtype
    if not device.is_gpu or settings.dtype == "float32":
        return name
    if device.best_effort:
        return "float16"
    return "bfloat16" if name == "float32" else name


def longest_sequence(settings: BackendSettings) -> int:
    """Which the RoPE tables and the page tables are made for."""
    return min(settings.context, round_up(settings.cache_tokens or settings.context, _LARGEST_PAGE))


def gpu(index: int, label: str, total: int, bandwidth: float, capability: tuple[int, int]) -> Device:
    """An idle GPU. The driver's own share is an estimate: it grows with the number of multiprocessors."""
    return Device(f"cuda:{index}", TORCH, total, bandwidth, label, capability, 256 * _MIB + total // 256)


def stand_in(cpu: Device, memory: int) -> Device:
    """With this any machine can run a split. It is taken to be faster than the CPU, so that it is filled."""
    faster = replace(cpu, backend=TORCH, memory=memory, bandwidth=10 * cpu.bandwidth, measured=False)
    return replace(faster, label="the torch back end", stands_in=True)
