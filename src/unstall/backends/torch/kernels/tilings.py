"""How each kernel's work is cut up. Fixed rules and no autotuning, which would stall and could not be captured."""

from functools import lru_cache
from math import inf
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from unstall.backends.traits.torch_tensors import LEAST_GROUPED_ROWS, ROTATED_COLUMNS
from unstall.ir.stores import HeadStates


class GpuLimits(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may have


class MatmulTiling(NamedTuple):
    """matmul.py defines slice, split and band."""

    rows: int
    outputs: int
    columns: int
    slices: int
    splits: int
    warps: int
    stages: int
    ahead: int = 0  # bytes of each row of weights to fetch while the kernel before is still running
    bands: int = 1
    registers: int | None = None  # for a thread. Left to choose, ptxas may spill to stay under a rounder count


class AttentionTiling(NamedTuple):
    pairs: int  # of a token and a query head
    keys: int
    splits: int
    least_keys: int  # in a split
    warps: int
    stages: int


class RecurrenceTiling(NamedTuple):
    columns: int  # of a head's matrix
    warps: int


class RouterTiling(NamedTuple):
    experts: int
    warps: int


class _Block(NamedTuple):
    outputs: int
    columns: int
    slices: int
    warps: int
    stages: int
    crowd: float = 0  # the columns are split until each multiprocessor has about this many programs


_NARROW = 8192  # outputs
MOST_ROUTED_SINGLY = 16  # tokens. Each reads the whole router, all but the first from L2
_AHEAD_BYTES = 4 * 2**20

# By the most rows: the blocks for a narrow matrix, a wide one, and a gated pair.
_BlocksByRows = dict[float, tuple[_Block, _Block, _Block]]

# By bits. Timed on an H100.
_BLOCKS: dict[int, _BlocksByRows] = {
    16: {
        1: (_Block(16, 512, 4, 4, 5), _Block(16, 128, 2, 2, 5), _Block(16, 128, 2, 2, 3)),
        4: (_Block(16, 512, 4, 4, 4), _Block(16, 128, 1, 1, 4), _Block(32, 128, 1, 2, 4)),
        16: (_Block(64, 128, 1, 4, 4, 1), _Block(32, 128, 1, 2, 4), _Block(32, 128, 1, 2, 4)),
        64: (_Block(64, 128, 1, 4, 4, 1), _Block(128, 128, 1, 8, 4), _Block(64, 128, 1, 4, 4)),
        128: (_Block(64, 128, 1, 4, 3, 1), _Block(128, 128, 1, 8, 3), _Block(128, 64, 1, 8, 4)),
        inf: (_Block(128, 64, 1, 8, 4), _Block(128, 64, 1, 8, 4), _Block(128, 64, 1, 8, 4)),
    },
    8: {
        1: (_Block(16, 512, 4, 4, 5), _Block(16, 256, 2, 2, 5), _Block(16, 256, 2, 2, 3)),
        4: (_Block(16, 512, 4, 4, 4), _Block(32, 256, 1, 2, 4), _Block(16, 256, 2, 2, 4)),
        16: (_Block(16, 512, 4, 4, 4), _Block(64, 256, 1, 4, 4), _Block(64, 128, 1, 4, 4)),
        64: (_Block(64, 128, 1, 4, 4, 2), _Block(64, 128, 1, 4, 4), _Block(64, 128, 1, 4, 4)),
        128: (_Block(64, 128, 1, 4, 3, 2), _Block(128, 128, 1, 8, 3), _Block(64, 64, 1, 4, 4)),
        inf: (_Block(128, 64, 1, 8, 4), _Block(128, 64, 1, 4, 4), _Block(128, 128, 1, 8, 3)),
    },
    4: {
        1: (_Block(16, 1024, 4, 4, 5), _Block(16, 512, 2, 2, 3), _Block(16, 512, 2, 2, 3)),
        4: (_Block(16, 1024, 4, 4, 4), _Block(32, 512, 4, 4, 4), _Block(16, 512, 2, 2, 4)),
        16: (_Block(64, 256, 1, 4, 4, 2), _Block(64, 256, 1, 4, 4, 3), _Block(64, 256, 1, 4, 4)),
        64: (_Block(64, 128, 1, 4, 4, 2), _Block(128, 128, 1, 8, 4), _Block(64, 128, 1, 4, 4)),
        128: (_Block(64, 128, 1, 4, 3, 2), _Block(128, 128, 1, 8, 3), _Block(64, 128, 1, 4, 3)),
        inf: (_Block(128, 128, 1, 8, 3), _Block(128, 128, 1, 8, 3), _Block(128, 128, 1, 8, 3)),
    },
}


# For planes, by the most rows. Not timed: up to four rows they follow int4, or int8 for 8 bits. With more, each
# warp takes a band of the outputs, so that no weight is unpacked twice.
_BANDED: _BlocksByRows = {
    16: (_Block(64, 256, 1, 4, 4, 2), _Block(64, 256, 1, 4, 4, 3), _Block(64, 128, 1, 4, 4)),
    inf: (_Block(64, 128, 1, 4, 4, 2), _Block(128, 128, 1, 8, 3), _Block(128, 128, 1, 8, 3)),
}


@lru_cache(maxsize=4096)
def tile_matmul(
    gpu: GpuLimits, rows: int, outputs: int, columns: int, bits: int, itemsize: int,
    *, gated: bool, planes: bool, listed: bool,
) -> MatmulTiling:  # fmt: skip
    """`itemsize` is the activations', and `planes` says that the matrix has that layout."""
    block_rows, bands = min(128, next_power_of_2(rows)), 1
    timed = _BLOCKS[bits if bits >= 8 else 4]
    tensor_cores = itemsize == 2 and gpu.capability >= 80  # otherwise Triton uses none
    if planes and rows <= 4 and not tensor_cores:
        block_rows, block = 1, _Block(16, 512, 1, 8 if gated else 4, 2, 4)
    elif not tensor_cores:
        block_rows, block = min(16, block_rows), _Block(32, 128 if bits <= 4 else 64, 1, 4, 2, 4)
    elif listed:  # few outputs are left, so they need the narrow matrices' small blocks
        block = _choose(timed, rows=4, outputs=0, gated=False)
    elif planes and rows > 4:
        block = _choose(_BANDED, rows, outputs, gated)
        block_rows, bands = min(64, block_rows), block.warps
    else:
        block = _choose(timed, rows, outputs, gated)
        if gated and gpu.capability != 90:
            # Only sm_90 is known to multiply from shared memory. Elsewhere two sums of 128 rows, with the operands,
            # overflow the registers. Not timed.
            block_rows = min(64, block_rows)

    matrices = 2 if gated else 1
    bits_with_scales = bits + 1 if planes else max(bits, 5)  # an upper bound
    stage_bytes = block.columns * (2 * block_rows + block.outputs * matrices * bits_with_scales // 8)
    stages = block.stages
    while stages * stage_bytes > gpu.shared_bytes and stages > 2:
        stages -= 1

    programs = cdiv(rows, block_rows) * cdiv(outputs, block.outputs)
    splits = max(1, min(round(block.crowd * gpu.processors / programs), columns // (2 * block.columns)))
    ahead = _AHEAD_BYTES // (outputs * matrices * splits) // 128 * 128 if rows <= block_rows else 0
    registers = None
    if planes:
        registers = 168 if tensor_cores and rows <= 16 else 255
    return MatmulTiling(
        block_rows, block.outputs, block.columns, block.slices, splits, block.warps, stages, ahead, bands, registers
    )


def _choose(by_rows: _BlocksByRows, rows: int, outputs: int, gated: bool) -> _Block:
    narrow, wide, pair = next(blocks for most, blocks in by_rows.items() if rows <= most)
    if gated:
        return pair
    return wide if outputs > _NARROW else narrow


@lru_cache(maxsize=4096)
def tile_down(gpu: GpuLimits, rows: int, neurons: int, columns: int, bits: int, itemsize: int) -> MatmulTiling:
    """`outputs` counts rows of the matrix, as for the other matmuls, though here they are the inputs. Not timed."""
    if itemsize == 4 or gpu.capability < 80:
        block_rows, block = min(8, next_power_of_2(rows)), _Block(16, 128, 1, 4, 2, 4)
    elif rows <= 16:
        block_rows, block = next_power_of_2(rows), _Block(32, 128 if bits == 16 else 256, 1, 4, 4, 4)
    else:
        block_rows, block = min(128, next_power_of_2(rows)), _Block(64, 128, 1, 8, 3, 1)
    programs = cdiv(rows, block_rows) * cdiv(columns, block.columns)
    splits = max(1, min(16, round(block.crowd * gpu.processors / programs), neurons // (2 * block.outputs)))
    return MatmulTiling(
        block_rows, block.outputs, block.columns, block.slices, splits, block.warps, block.stages, registers=255
    )


def tile_router(experts: int, width: int) -> RouterTiling:
    """Whole rows, with 32 values for each thread. Not timed."""
    columns = next_power_of_2(width)
    return RouterTiling(min(next_power_of_2(experts), max(1, 4096 // columns)), min(16, max(4, columns // 1024)))


def tile_logits(gpu: GpuLimits, tokens: int, experts: int, width: int) -> MatmulTiling:
    """For a router's float32 matmul, which has no tensor cores. Not timed."""
    outputs = min(64, max(16, next_power_of_2(experts)))
    splits = max(1, min(2 * gpu.processors // (cdiv(tokens, 32) * cdiv(experts, outputs)), width // 64))
    return MatmulTiling(32, outputs, 32, slices=1, splits=splits, warps=4, stages=2, registers=255)


def expert_tile_rows(gpu: GpuLimits, tokens: int, chosen: int, total: int, itemsize: int, quantized: bool) -> int:
    """The most choices in a tile. With 1 they need no sorting, but an expert is read once for each. Not timed."""
    if tokens == 1 or (tokens <= 4 and 4 * tokens * chosen <= total):
        return 1
    if itemsize == 4 or gpu.capability < 80 or tokens * chosen <= 12 * total:
        return LEAST_GROUPED_ROWS
    # Except on sm_90, a gated pair's sums of 64 rows leave too few registers to unpack in.
    return 32 if quantized and gpu.capability != 90 else 64


@lru_cache(maxsize=4096)
def tile_experts(
    gpu: GpuLimits, rows: int, outputs: int, bits: int, itemsize: int, *, gated: bool, planes: bool
) -> MatmulTiling:
    """The matmul's blocks, without splits, for as many `outputs` as all of a token's experts have. Not timed."""
    narrow = rows == 1 and 2 * outputs <= _NARROW
    outputs = _NARROW if narrow else 2 * _NARROW
    tiling = tile_matmul(gpu, rows, outputs, 0, bits, itemsize, gated=gated, planes=planes, listed=False)
    if rows > 1 and bits < 16 and gpu.capability < 80:
        # Without tensor cores a thread holds whole rows of both operands, so it has room for only one sum.
        tiling = tiling._replace(outputs=16, warps=8)
    return tiling._replace(registers=tiling.registers or 255)


def tile_rounding(columns: int) -> MatmulTiling:
    """Of weights, to int8. A program takes several runs, to repay loading the rotation. Not timed."""
    return MatmulTiling(1, 64, ROTATED_COLUMNS, 1, cdiv(columns, 8 * ROTATED_COLUMNS), 4, 2, registers=255)


def tile_int8(gpu: GpuLimits, gated: bool) -> MatmulTiling:
    """Each thread has 64 sums. Not timed."""
    stages = 4 if gpu.shared_bytes > 2**17 else 3
    return MatmulTiling(128, 64 if gated else 128, ROTATED_COLUMNS, 1, 1, 8, stages, registers=255)


def prefers_cublas(gpu: GpuLimits, rows: int, quantized: bool, planes: bool) -> bool:
    """Codes must first be written out as floats, which only a long step pays back."""
    if gpu.capability < 80:
        return rows > 8 or not quantized
    if planes:
        return rows > 256
    return rows > (768 if quantized else 64)


@lru_cache(maxsize=4096)
def tile_attention(
    gpu: GpuLimits, tiles: int, pairs: int, kv_heads: int, head_size: int, itemsize: int, *, coded: bool
) -> AttentionTiling:
    wide = next_power_of_2(head_size) * itemsize > 256
    keys, warps = 32 if wide else 64, 4
    if head_size > 256:  # more queries' sums would not fit in the registers, nor float32's in shared memory
        block, keys, stages, warps = 32 // itemsize, 16, 1, 8
    elif gpu.capability < 80 or itemsize == 4:
        block, keys, stages = 16, keys // 2, 1
    elif pairs >= 64 and tiles * cdiv(pairs, 64) * kv_heads >= gpu.processors:
        if coded and head_size > 64 and gpu.capability != 90:  # the others decode and multiply in registers
            keys = 32
        return AttentionTiling(64, keys, 1, keys, 4, 5 if gpu.shared_bytes > 2**17 else 3)
    else:
        # Many small programs hide the memory's latency better than a pipeline in each.
        block, stages = min(16, next_power_of_2(pairs)), 1
    programs = tiles * cdiv(pairs, block) * kv_heads
    return AttentionTiling(block, keys, max(1, min(32, 4 * gpu.processors // programs)), keys, warps, stages)


@lru_cache(maxsize=4096)
def tile_by_head(gpu: GpuLimits, rows: int, itemsize: int) -> MatmulTiling:
    """The heads make enough programs that no columns need be split. Not timed."""
    if itemsize == 4 or gpu.capability < 80:
        return MatmulTiling(min(16, next_power_of_2(rows)), 32, 128, 1, 1, 4, 2, registers=255)
    return MatmulTiling(min(64, next_power_of_2(rows)), 64, 128, 1, 1, 4, 3, registers=255)


@lru_cache(maxsize=4096)
def tile_latents(gpu: GpuLimits, tiles: int, pairs: int, itemsize: int) -> AttentionTiling:
    """A pair's sums are 512 floats, so the registers hold few pairs, and shared memory few keys. Not timed."""
    if itemsize == 4 or gpu.capability < 80:
        block, keys, stages = 16 // itemsize, 16, 1
    else:
        block, keys, stages = 32 if tiles * cdiv(pairs, 32) >= gpu.processors else 16, 32, 2
    splits = max(1, min(32, 2 * gpu.processors // (tiles * cdiv(pairs, block))))
    return AttentionTiling(block, keys, splits, 2 * keys, 8, stages)


@lru_cache(maxsize=4096)
def tile_recurrence(gpu: GpuLimits, sequences: int, store: HeadStates, single: bool) -> RecurrenceTiling:
    """The widest tile that leaves enough programs. Not timed.

    A decode only streams the states, so it takes whole cache lines if it can. A prompt waits for each token's sums, so
    its tiles stay in one warp, and there should be a warp for each of a multiprocessor's four schedulers.
    """
    widths, crowd = ((32, 16), 2) if single else ((16,), 4)
    heads, keys = sequences * store.heads, next_power_of_2(store.key_size)
    columns = next((width for width in widths if heads * cdiv(store.value_size, width) >= crowd * gpu.processors), 8)
    values_in_a_warp = 1024 if single else 2048
    return RecurrenceTiling(columns, min(16, max(1, keys * columns // values_in_a_warp)))
