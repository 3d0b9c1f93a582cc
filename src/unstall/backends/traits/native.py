"""The traits of the C++ back end."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import unstall._native as _native
from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.core.sizes import divide_up, round_up
from unstall.ir import encodings
from unstall.ir.encodings import E4M3, INT4, INT6, INT8, ROTATED8, Blocks, Encoding, Floats, Precision
from unstall.ir.operands import Buffer, Matrix, Vector, Weight
from unstall.ir.ops import Attend, Experts, Linear, Op
from unstall.ir.program import Program
from unstall.ir.spec import MAX_HEAD_SIZE
from unstall.ir.step import Limits
from unstall.ir.stores import HeadStates, History, KeyValues, Latents, RecentInputs, SlotStore, Store, head_bytes
from unstall.placement.hardware import Costs, Device
from unstall.placement.settings import BackendSettings

LIMITS = Limits(
    page_size=32,  # kPageSize in csrc/kernels.h
    pages=0,
    step_tokens=256,  # enough to hide the reading of the weights; more would only delay Ctrl-C and other sequences
    step_draws=128,
)
MAX_SIZE = 2**22  # of any dimension

_LANES, _BLOCK = 16, 32  # kLanes and kBlock in csrc/kernels.h
_MEMORY_PAGE = 4096
_HISTORY_BYTES = 4 * LIMITS.page_size  # of a page: its tokens' ids

# The layers' and the head's. The head's error counts most, and a prompt runs it only once, so it is not rotated.
_QUANTISED: dict[str | None, tuple[Encoding, Encoding]] = {"int8": (ROTATED8, INT8), "int4": (INT4, INT6)}


@frozen
class NativeTraits:
    name = "native"
    is_host = True
    cache_share = 0.5
    spare_pages = 0
    spare_slots = 0

    def limits(self, device: Device, long_steps: bool = False) -> Limits:
        return LIMITS

    def most_contexts(self, limits: Limits) -> int:
        return 64

    def precision(self, device: Device | None, settings: BackendSettings) -> Precision:
        floats = Floats(settings.dtype or settings.stored_dtype)
        layers, head = _QUANTISED.get(settings.quantize, (floats, floats))
        return Precision(
            layers,
            head,
            floats,
            settings.stored,
            keeps_floats=settings.dtype is None and settings.quantize not in _QUANTISED,
            keeps_blocks=settings.dtype != "float32",
            cache=settings.cache_encoding,
            skips_zeros=True,
            rows_on_demand=True,
            bfloat16=_bfloat16(settings),
        )

    def check(self, program: Program) -> None:
        head_size = max((op.attention.head_size for op in program.ops if isinstance(op, Attend)), default=0)
        if head_size > MAX_HEAD_SIZE:
            raise UnsupportedError(
                f"This model's head size is {head_size}. The CPU kernels take up to {MAX_HEAD_SIZE}."
            )
        for weight in program.weights:
            _check_size(max(weight.shape))
        for op in program.ops:
            permuted = [matrix.name for matrix in op.matrices if matrix.permuted]
            if permuted and not isinstance(op, Linear | Experts):
                raise UnsupportedError(
                    f"{permuted[0]} has its columns in another order (desc_act), which the CPU kernels take only in "
                    "plain projections and experts. Pass dtype='float32', or use a file made without desc_act."
                )

    def weight_bytes(self, weight: Weight) -> int:
        """A matrix that may compress is taken to, with no exceptions. Trained weights have next to none."""
        if isinstance(weight, Vector):
            return weight.nbytes
        encoding = weight.encoding
        if isinstance(encoding, Blocks) and weight.columns % encoding.column_multiple:
            raise CheckpointError(
                f"{weight.name} has {weight.columns} columns, which are not whole {encoding.name.upper()} blocks of "
                f"{encoding.span}. Use a file of another type."
            )
        if weight.on_demand or weight.borrowed:
            return 0
        name = "lossless" if weight.may_compress else encoding.name
        return _matrix_bytes(name, packed_rows(weight), weight.columns, weight.by_neuron) + order_bytes(weight)

    def staging_bytes(self, ops: Sequence[Op]) -> int:
        return 0

    def rounding_bytes(self, ops: Sequence[Op], device: Device) -> int:
        return 0

    def mapping_bytes(self, stores: Sequence[Store], device: Device) -> int:
        return 0

    def token_bytes(self, store: Store) -> int:
        match store:
            case History():
                return 4
            case KeyValues():
                padded = round_up(store.head_size, _LANES)
                key = padded if store.encoding == "int8" else store.head_size
                return store.kv_heads * head_bytes(key + padded, store.encoding)
            case Latents():
                return head_bytes(round_up(store.size, _LANES), store.encoding)
        raise UnsupportedError(f"The native back end has no store {type(store).__name__}.")

    def slot_bytes(self, store: SlotStore) -> int:
        match store:
            case RecentInputs() | HeadStates():
                return 4 * math.prod(store.shape[:-1]) * round_up(store.shape[-1], _LANES)
        raise UnsupportedError(f"The native back end has no store {type(store).__name__}.")

    def page_bytes(self, stores: Sequence[Store]) -> int:
        token_bytes = sum(self.token_bytes(store) for store in stores if store != History())
        memory_pages = divide_up(LIMITS.page_size * token_bytes, _MEMORY_PAGE)
        if memory_pages:
            memory_pages |= 1  # or a head's keys in all pages would compete for the same few sets of the cache
        return memory_pages * _MEMORY_PAGE + (_HISTORY_BYTES if History() in stores else 0)

    def most_page_overhead(self) -> int:
        return 2 * _MEMORY_PAGE + _HISTORY_BYTES

    def working_bytes(self, program: Program, device: Device, settings: BackendSettings, limits: Limits) -> int:
        """The buffers. Each thread's own scratch, some hundreds of KiB, is not counted."""
        buffers = sum(4 * limits.rows(buffer) * row_stride(buffer) for buffer in program.widest_buffers)
        tables = (step_rows(matrix, limits.step_tokens) for matrix in program.matrices if matrix.on_demand)
        return buffers + _visit_bytes(program.ops, limits) + sum(map(self.weight_bytes, tables))

    def costs(self, device: Device) -> Costs:
        # Fitted to two sizes of SmolLM2 at three precisions on two cores, against the measured bandwidth.
        return Costs(wide_share=0.88, narrow_share=0.84, op_seconds=1.5e-6, step_seconds=1e-4, spread=(0.85, 1.34))

    def products(self, device: Device, encoding: Encoding) -> float:
        # SmolLM2's prefill gives 3e10 to 1.2e11 a thread in floats, and 6e10 to 2e11 in codes, from AVX2 to AVX-512.
        in_floats = isinstance(encoding, Floats) or encoding.table == E4M3
        return (device.threads or 1) * (5e10 if in_floats else 1e11)


NATIVE = NativeTraits()


def _bfloat16(settings: BackendSettings) -> Floats:
    if settings.quantize == "lossless":
        return encodings.LOSSLESS
    return encodings.LOSSLESS_UNASKED if settings.lossless_by_default and not settings.quantize else encodings.BFLOAT16


def row_stride(buffer: Buffer) -> int:
    """In floats: room to read a block from any column, in an odd number of cache lines so that rows spread out."""
    return round_up(buffer.width, _BLOCK) + _BLOCK + _LANES


def packed_rows(matrix: Matrix) -> int:
    """Each expert of a stack starts a panel."""
    return matrix.rows if matrix.count == 1 else matrix.count * round_up(matrix.expert_rows, _LANES)


def order_bytes(matrix: Matrix) -> int:
    """Each expert of a permuted matrix has an int32 for each column."""
    return 4 * matrix.count * matrix.columns if matrix.permuted else 0


def _visit_bytes(ops: Sequence[Op], limits: Limits) -> int:
    """Experts keep the hidden row and the result of each of a token's choices."""
    experts = [op for op in ops if isinstance(op, Experts)]
    hidden = max((op.chosen * op.up.expert_rows for op in experts), default=0)
    results = max((op.chosen * op.out.width for op in experts), default=0)
    return 4 * limits.step_tokens * (hidden + results)


def step_rows(table: Matrix, tokens: int) -> Matrix:
    """What a step has of a table that is read on demand: a row for each of its tokens."""
    return replace(table, rows=tokens, on_demand=False)


@lru_cache(maxsize=4096)  # the planner asks many times
def _matrix_bytes(encoding: str, rows: int, columns: int, by_neuron: bool) -> int:
    _check_size(max(rows, columns))
    try:
        return (_native.neuron_bytes if by_neuron else _native.packed_bytes)(encoding, rows, columns)
    except ValueError as error:
        raise UnsupportedError(f"The native back end cannot hold a matrix as {encoding}: {error}.") from None


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise UnsupportedError(f"A weight has {size:,} rows or columns. The CPU kernels take up to {MAX_SIZE:,}.")
