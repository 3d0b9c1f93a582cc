"""Turns a checkpoint's weights into the bytes that the kernels read.

Packed bytes are plain arrays with no pointers in them, and have the same layout on every instruction set.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np

import unstall._native as _native
from unstall.backends.native.host import reserve
from unstall.backends.traits import NATIVE
from unstall.backends.traits.native import order_bytes
from unstall.core.progress import progress
from unstall.core.sizes import divide_up
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix, Vector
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
    return _starts(program)[-1]


def divide(program: Program, memory: np.ndarray) -> dict[str, np.ndarray]:
    """Each weight's share of `total_size` bytes, in the order in which a step reads them."""
    places = zip(program.weights, _starts(program), strict=False)
    return {weight.name: memory[start : start + NATIVE.weight_bytes(weight)] for weight, start in places}


def pack_weights(
    machine: _native.Machine,
    program: Program,
    weights: Weights,
    importance: Mapping[str, np.ndarray] | None = None,
    memory: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each weight's bytes, written into `memory` or into new memory.

    `importance` gives, for any matrix, the mean square of each of its inputs. Codes are chosen to suit it.
    """
    packed = divide(program, reserve(total_size(program)) if memory is None else memory)
    with progress("Loading weights", sum(out.size for out in packed.values())) as advance:
        for weight in program.weights:
            source, out = weights[weight.name], packed[weight.name]
            if isinstance(weight, Vector):
                out.view(np.float32)[:] = read_floats(weight, source, 0, weight.size)
                source.release()
            elif not weight.on_demand:
                pack_matrix(machine, weight, source, out, (importance or {}).get(weight.name, _UNIFORM), advance)
    return packed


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
    panel_bytes = NATIVE.weight_bytes(panel) - order_bytes(panel)
    panels = max(1, _CHUNK_VALUES // (_PANEL_ROWS * matrix.columns))
    for expert, packed in enumerate(np.split(out, matrix.count)):
        first = expert * matrix.expert_rows
        for start in range(0, matrix.expert_rows, panels * _PANEL_ROWS):
            stop = min(matrix.expert_rows, start + panels * _PANEL_ROWS)
            yield first + start, first + stop, packed[start // _PANEL_ROWS * panel_bytes :][: panels * panel_bytes]


def _starts(program: Program) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in map(NATIVE.weight_bytes, program.weights))]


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
