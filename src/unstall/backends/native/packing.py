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
from unstall.core.progress import progress
from unstall.ir.encodings import MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Blocks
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
    [("codes", "u1", 32), ("factor", "f4"), ("minimum_factor", "f4"), ("scales", "u1", 2), ("minimum", "i1")],
    align=True,
)
_REPACKED = (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4)  # the kernels take their bytes as they are, which is quicker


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
    for start, stop, block in _chunks(matrix, out):
        rows, kind = _read_rows(source, matrix, start, stop)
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


def _chunks(matrix: Matrix, out: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of rows, each within one expert, and the bytes that they are packed into."""
    panel_bytes = NATIVE.weight_bytes(replace(matrix, rows=_PANEL_ROWS, count=1))
    panels = max(1, _CHUNK_VALUES // (_PANEL_ROWS * matrix.columns))
    for expert, packed in enumerate(np.split(out, matrix.count)):
        first = expert * matrix.expert_rows
        for start in range(0, matrix.expert_rows, panels * _PANEL_ROWS):
            stop = min(matrix.expert_rows, start + panels * _PANEL_ROWS)
            yield first + start, first + stop, packed[start // _PANEL_ROWS * panel_bytes :][: panels * panel_bytes]


def _starts(program: Program) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in map(NATIVE.weight_bytes, program.weights))]


def _read_rows(source: Source, matrix: Matrix, start: int, stop: int) -> tuple[np.ndarray, str]:
    """The rows that the matrix is packed from, and the kernels' name for what they consist of."""
    coded = read_codes_for(matrix, source, start, stop)
    if coded is None:
        floats = read_floats(matrix, source, start, stop)
        return floats, floats.dtype.name
    if isinstance(coded, GgufBlocks) and coded.encoding in _REPACKED:
        return coded.data, "gguf_blocks"
    if isinstance(coded, Mxfp4Pairs):
        return np.hstack([coded.pairs, coded.exponents]), "mxfp4_pairs"
    return _code_blocks(coded.unpack()), "code_blocks"


def _code_blocks(rows: Codes) -> np.ndarray:
    count, columns = rows.shape
    codes = np.pad(rows.codes, ((0, 0), (0, -columns % _BLOCK_COLUMNS))).reshape(count, -1, _BLOCK_COLUMNS)
    blocks = np.zeros(codes.shape[:2], _CODE_BLOCK)
    blocks["codes"] = codes
    blocks["factor"] = rows.spread("factors", _BLOCK_COLUMNS)
    if rows.scales is not None:
        halves = rows.spread("scales", _BLOCK_COLUMNS // 2).view(np.uint8)
        blocks["scales"] = np.pad(halves, ((0, 0), (0, halves.shape[1] % 2))).reshape(count, -1, 2)
    if rows.minimums is not None:
        blocks["minimum_factor"] = rows.spread("minimum_factors", _BLOCK_COLUMNS)
        blocks["minimum"] = rows.spread("minimums", _BLOCK_COLUMNS)
    return blocks
