"""What a back end is given to make its packed weights from, and how it reads them."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix, Weight
from unstall.ir.weights import CodedRows, Source, Weights, read_codes
from unstall.quant.calibration import Importance, Sequences


@frozen
class WeightSupply:
    weights: Weights
    name: str = ""  # of the checkpoint
    identity: str | None = None  # changes whenever the weights do. None: nothing made from them may be cached
    calibration: Sequences = ()  # the text that codes are fitted to. Empty: every column counts alike
    importance: Importance | None = None  # what that text gave, for a part of a split, which cannot run it alone
    borrowed: Mapping[str, Any] = field(default_factory=dict)  # what `PartitionBackend.lend` gave for each such matrix

    @property
    def needs_trial(self) -> bool:
        return bool(self.calibration) and self.importance is None


def read_codes_for(matrix: Matrix, source: Source, start: int, stop: int) -> CodedRows | None:
    """The file's own codes for these rows. None if the matrix is to be made from floats."""
    encoding = matrix.encoding
    if not isinstance(encoding, Blocks):
        return None
    rows = read_codes(source, encoding, start, stop)
    if rows is not None:
        _check_shape(matrix, source, rows.shape, stop - start)
    elif encoding.imported:
        raise UnsupportedError(
            f"{matrix.name} cannot be held in {encoding.name}, as its file has no such codes for it. "
            "Pass quantize='int8' or 'int4', or use a file of another type."
        )
    return rows


def read_floats(weight: Weight, source: Source, start: int, stop: int) -> np.ndarray:
    rows = source.read(start, stop)
    _check_shape(weight, source, rows.shape, stop - start)
    return rows


def _check_shape(weight: Weight, source: Source, found: tuple[int, ...], rows: int) -> None:
    if tuple(found) != (rows, *weight.shape[1:]):
        raise CheckpointError(f"{weight.name} has shape {source.shape}, but the config implies {weight.shape}.")
