"""Turns a checkpoint's weights into the bytes that the kernels read.

Packed bytes are plain arrays with no pointers in them, and have the same layout on every instruction set.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np

import unstall._native as _native
from unstall.backends.native.host import reserve
from unstall.backends.traits import NATIVE
from unstall.backends.traits.native import order_bytes, packed_rows
from unstall.core.errors import OverPlanError
from unstall.core.progress import progress
from unstall.core.sizes import divide_up, round_up
from unstall.ir.encodings import BFLOAT16, Blocks
from unstall.ir.operands import Matrix, Vector, Weight
from unstall.ir.ops import Experts, Linear
from unstall.ir.program import Program
from unstall.ir.weights import Source, Weights
from unstall.quant.codes import Codes
from unstall.quant.gguf_blocks import GgufBlocks
from unstall.quant.mxfp4 import Mxfp4Pairs
from unstall.quant.supply import read_codes_for, read_floats

LAYOUT = "panels-2"  # a new name is due whenever the packed bytes change their meaning
_PANEL_ROWS, _BLOCK_COLUMNS = 16, 32
_ALIGNMENT = 64
_CHUNK_VALUES = 2**23  # read at a time; also how long Ctrl-C may have to wait
_MOST_LOSSLESS_COLUMNS = 2**20  # as in csrc/lossless_panels.h
_WEIGHTS_PER_EXCEPTION = 128  # at least. With more exceptions, of four bytes each, a matrix stays in 16 bits
_UNIFORM = np.empty(0, np.float32)
# `CodeBlock`, of csrc/kernels.h.
_CODE_BLOCK = np.dtype(
    [
        ("codes", "V32"),
        ("factor", "f4"),
        ("minimum_factor", "f4"),
        ("scales", "u2"),
        ("minimums", "u2"),
        ("zero", "u1"),
    ],
    align=True,
)


def _code_digest() -> int:
    """Of the code that decides the packed bytes, so that no release or local build reads what another has packed."""
    package, parts = (
        Path(__file__).parents[2],
        ("ir", "files", "families", "formats", "passes", "quant", "placement", "backends/native"),
    )
    paths = [Path(_native.__file__), *(path for part in parts for path in sorted((package / part).rglob("*.py")))]
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


CODE = _code_digest()  # now, as an upgrade may change the files under a running process


def total_size(program: Program) -> int:
    """At most. Matrices that compress leave the end of it untouched."""
    return starts_of([_room_for(weight) for weight in program.weights])[-1]


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Of weights that lie one after another, and then their end."""
    return [0, *accumulate(round_up(size, _ALIGNMENT) for size in sizes)]


def divide(program: Program, memory: np.ndarray, sizes: Sequence[int] | None = None) -> dict[str, np.ndarray]:
    """Each weight's bytes, in the order in which a step reads them. `sizes` are needed if any matrix compressed."""
    sizes = sizes or [_room_for(weight) for weight in program.weights]
    places = zip(program.weights, starts_of(sizes), sizes, strict=False)
    return {weight.name: memory[start : start + size] for weight, start, size in places}


def saved_bytes(matrix: Matrix, packed: np.ndarray) -> int:
    """Not 0 if it is in the kernels' `lossless` encoding."""
    return _room_for(replace(matrix, borrowed=False)) - packed.size if matrix.may_compress else 0


def bytes_of_panels(matrix: Matrix, packed: np.ndarray) -> int:
    """Without the exceptions or the orders that follow them."""
    if saved_bytes(matrix, packed):
        return _native.packed_bytes("lossless", packed_rows(matrix), matrix.columns)
    return packed.size - order_bytes(matrix)


def check_spare(uncompressed: Iterable[Weight], spare: float) -> None:
    """A plan counts 12 bits for these, and leaves `spare` bytes."""
    if sum(_room_for(weight) - NATIVE.weight_bytes(weight) for weight in uncompressed) > spare:
        raise OverPlanError(
            "Too many of the weights are zero or far from the rest to fit in the 12 bits that were planned. "
            "Pass dtype='bfloat16', or quantize='int8'."
        )


def pack_weights(
    machine: _native.Machine,
    program: Program,
    weights: Weights,
    importance: Mapping[str, np.ndarray] | None = None,
    memory: np.ndarray | None = None,
    spare: float = math.inf,
) -> dict[str, np.ndarray]:
    """Each weight's bytes, written into `memory` or into new memory.

    `importance` gives, for any matrix, the mean square of each of its inputs. Codes are chosen to suit it.
    Matrices that do not compress may take `spare` bytes more than was planned.
    """
    memory = reserve(total_size(program)) if memory is None else memory
    places = {weight.name: place for place, weight in enumerate(program.weights)}
    partners, plain = _partners(program), set[str]()
    sizes: list[int] = []
    start = 0
    with progress("Loading weights", total_size(program)) as advance:
        while len(sizes) < len(places):
            weight = program.weights[len(sizes)]
            if isinstance(weight, Matrix) and weight.borrowed:
                sizes.append(0)
                continue
            source, out = weights[weight.name], memory[start : start + _room_for(weight)]
            size = out.size
            if isinstance(weight, Vector):
                out.view(np.float32)[:] = read_floats(weight, source, 0, weight.size)
                source.release()
            elif weight.may_compress and weight.name not in plain:
                size = _compress(machine, weight, source, out, advance)
                if not size:  # go back, and pack it and its partner in 16 bits
                    both = (weight.name, partners.get(weight.name, weight.name))
                    plain.update(both)
                    check_spare((program.weights[places[name]] for name in plain), spare)
                    del sizes[min(places[name] for name in both) :]
                    start = starts_of(sizes)[-1]
                    continue
            elif not weight.on_demand:
                pack_matrix(machine, weight, source, out, (importance or {}).get(weight.name, _UNIFORM), advance)
            sizes.append(size)
            start += round_up(size, _ALIGNMENT)
    return divide(program, memory, sizes)


def _partners(program: Program) -> dict[str, str]:
    """A gate and the matrix that it gates are read by one kernel, so both compress or neither does."""
    partners: dict[str, str] = {}
    for op in program.ops:
        if isinstance(op, Linear | Experts) and op.gate:
            gated = op.weight if isinstance(op, Linear) else op.up
            partners |= {op.gate.name: gated.name, gated.name: op.gate.name}
    return partners


def _compress(
    machine: _native.Machine, matrix: Matrix, source: Source, out: np.ndarray, advance: Callable[[float], None]
) -> int:
    """Packs it as `lossless`, and returns how much of `out` that takes. 0 if it does not compress."""
    if matrix.columns > _MOST_LOSSLESS_COLUMNS:
        return 0
    panel_bytes = _native.packed_bytes("lossless", 1, matrix.columns)
    end = divide_up(packed_rows(matrix), _PANEL_ROWS) * panel_bytes
    room = out[: end + 4 * (matrix.rows * matrix.columns // _WEIGHTS_PER_EXCEPTION)]
    at = 0
    for start, stop, plain in _chunks(matrix, out):
        rows = read_floats(matrix, source, start, stop)
        end = at + machine.pack_lossless(rows.view(np.uint8), rows.dtype.name, matrix.columns, room[at:], end - at)
        at += divide_up(stop - start, _PANEL_ROWS) * panel_bytes
        del rows
        source.release()
        if end > room.size:
            return 0
        advance(plain.size)
    return end


def pack_matrix(
    machine: _native.Machine,
    matrix: Matrix,
    source: Source,
    out: np.ndarray,
    importance: np.ndarray = _UNIFORM,
    advance: Callable[[float], None] = lambda amount: None,
) -> None:
    name, columns = matrix.encoding.name, matrix.columns
    panels, orders = panels_and_orders(matrix, out)
    for start, stop, block in _chunks(matrix, panels):
        rows, kind, order = _read_rows(source, matrix, start, stop)
        if order is not None:
            orders.view(np.int32).reshape(matrix.count, columns)[start // matrix.expert_rows] = order
        costs = importance[start // matrix.expert_rows] if importance.ndim == 2 else importance
        if not matrix.by_neuron:
            machine.pack(rows.view(np.uint8), kind, columns, costs, name, block)
        elif isinstance(matrix.encoding, Blocks):
            staged = np.empty(_native.packed_bytes(name, len(rows), columns), np.uint8)
            machine.pack(rows.view(np.uint8), kind, columns, costs, name, staged)
            machine.split_panels(staged, name, len(rows), columns, block)
        else:
            with np.errstate(over="ignore", invalid="ignore"):  # the damage shows in the logits, as in a panel
                block.view(ml_dtypes.bfloat16 if name == "bfloat16" else name).reshape(rows.shape)[:] = rows
        del rows
        source.release()
        advance(block.size)


def panels_and_orders(matrix: Matrix, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A permuted matrix's bytes end with the order of each expert's columns."""
    end = packed.size - order_bytes(matrix)
    return packed[:end], packed[end:]


def _chunks(matrix: Matrix, out: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of rows, each within one expert, and the bytes that they are packed into."""
    panel = replace(matrix, rows=_PANEL_ROWS, count=1)
    panel_bytes = _room_for(panel) - order_bytes(panel)
    panels = max(1, _CHUNK_VALUES // (_PANEL_ROWS * matrix.columns))
    for expert, packed in enumerate(np.split(out, matrix.count)):
        first = expert * matrix.expert_rows
        for start in range(0, matrix.expert_rows, panels * _PANEL_ROWS):
            stop = min(matrix.expert_rows, start + panels * _PANEL_ROWS)
            yield first + start, first + stop, packed[start // _PANEL_ROWS * panel_bytes :][: panels * panel_bytes]


def _room_for(weight: Weight) -> int:
    """Its size if it does not compress."""
    if isinstance(weight, Matrix) and weight.may_compress:
        weight = replace(weight, encoding=BFLOAT16)
    return NATIVE.weight_bytes(weight)


def _read_rows(source: Source, matrix: Matrix, start: int, stop: int) -> tuple[np.ndarray, str, np.ndarray | None]:
    """The rows that the matrix is packed from, the kernels' name for what they consist of, and their columns' order."""
    coded = read_codes_for(matrix, source, start, stop)
    if coded is None:
        floats = read_floats(matrix, source, start, stop)
        return floats, floats.dtype.name, None
    if isinstance(coded, GgufBlocks):
        return coded.data, "gguf_blocks", None
    if isinstance(coded, Mxfp4Pairs):
        return np.hstack([coded.pairs, coded.exponents]), "mxfp4_pairs", None
    codes = coded.unpack()
    return _code_blocks(codes), "code_blocks", codes.order


def _code_blocks(rows: Codes) -> np.ndarray:
    count, columns = rows.shape
    blocks = np.zeros((count, divide_up(columns, _BLOCK_COLUMNS)), _CODE_BLOCK)

    def by_block(values: np.ndarray, each: int, field: str) -> np.ndarray:
        """A block's bytes as one item, which NumPy copies many times faster."""
        missing = -values.shape[1] % each
        whole = np.pad(values, ((0, 0), (0, missing))) if missing else values
        return np.ascontiguousarray(whole).view(_CODE_BLOCK[field])

    blocks["codes"] = by_block(rows.codes, _BLOCK_COLUMNS, "codes")
    blocks["factor"] = rows.spread("factors", _BLOCK_COLUMNS)
    blocks["zero"] = 2 ** (rows.encoding.bits - 1) if rows.zeros is None else rows.spread("zeros", _BLOCK_COLUMNS)
    if rows.minimum_factors is not None:
        blocks["minimum_factor"] = rows.spread("minimum_factors", _BLOCK_COLUMNS)
    for name in ("scales", "minimums"):
        if getattr(rows, name) is not None:
            blocks[name] = by_block(rows.spread(name, _BLOCK_COLUMNS // 2), 2, name)
    return blocks
