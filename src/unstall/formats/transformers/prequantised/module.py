"""The tensors of one quantised module, with checked access, and the matrix that a reader makes of them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from unstall.core.errors import CheckpointError
from unstall.core.frozen import frozen
from unstall.files.recognise import refuse_quantised
from unstall.files.tensor_file import FLOATS, StoredTensor
from unstall.ir.encodings import INT8_ROWS, SPANS, Blocks, fp8, integers
from unstall.quant.codes import Codes, powers_of_two

EXPONENTS = ("U8", "F8_E8M0")  # scales that are powers of two
SCALES = (*FLOATS, *EXPONENTS)


@frozen
class Module:
    checkpoint: str
    name: str
    tensors: Mapping[str, StoredTensor]  # by what follows `name`

    def tensor(self, part: str, kinds: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Of one of these types and, if any are given, shapes."""
        tensor = self.tensors.get(part)
        if tensor is None:
            self.reject(f"has no {part}")
        if tensor.kind not in kinds:
            self.refuse(f"a {part} of type {tensor.kind:.20}")
        if shapes and tensor.shape not in shapes:
            self.reject(f"has a {part} of shape {tensor.shape}, where its other tensors call for {shapes[0]}")
        return tensor

    def matrix(self, part: str, kinds: Collection[str]) -> StoredTensor:
        tensor = self.tensor(part, kinds)
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            self.reject(f"has a {part} of shape {tensor.shape}, which is no matrix")
        return tensor

    def scalar(self, part: str) -> float:
        return float(self.tensor(part, FLOATS, (), (1,), (1, 1)).whole().item())

    def scales(self, part: str, stored: np.ndarray) -> np.ndarray:
        """Values read from that tensor, as float32."""
        with np.errstate(over="ignore"):
            values = powers_of_two(stored, np) if stored.dtype == np.uint8 else stored.astype(np.float32)
        if not np.isfinite(values).all():
            self.reject(f"has a {part} that is not finite")
        return values

    def group_size(self, columns: int, groups: int, declared: Collection[int]) -> int:
        """Where the last group is short, only the config can say how long the others are."""
        even = [whole_row(columns) if groups == 1 else columns // groups] if columns % groups == 0 else []
        size = next((size for size in (*declared, *even) if math.ceil(columns / size) == groups), None)
        if size is None:
            self.reject(f"has {groups} scales for each row of {columns}, which fits no group size that is declared")
        if size % SPANS[0]:
            self.refuse(f"a group size of {size}, not a multiple of {SPANS[0]}")
        return size

    def member(self, index: int, count: int) -> "Module":
        """One expert's tensors, where each has an axis for the experts or serves them all."""

        def own(part: str, tensor: StoredTensor) -> StoredTensor:
            is_shared = tensor.shape[:1] != (count,) or (part == "weight_shape" and len(tensor.shape) == 1)
            return tensor if is_shared else tensor.member(index)

        return replace(self, tensors={part: own(part, tensor) for part, tensor in self.tensors.items()})

    def reject(self, fault: str) -> NoReturn:
        raise CheckpointError(f"In {self.checkpoint}, {self.name:.200} {fault}. Download it again.")

    def refuse(self, feature: str) -> NoReturn:
        refuse_quantised(f"In {self.checkpoint}, {self.name:.200}", feature)


class QuantisedMatrix:
    """A `Source` and a `CodedSource`. Each format's reader checks the tensors as it is made, and supplies `_codes`."""

    shape: tuple[int, ...]
    encoding: Blocks

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.shape[0])
        if start >= stop:
            return np.empty((0, self.shape[1]), np.float32)
        return np.ascontiguousarray(self._codes(self.encoding, start, stop).decode())

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> Codes | None:
        if common_encoding(self.encoding, encoding) != encoding:
            return None
        return self._codes(encoding, start, min(stop, self.shape[0]))

    def release(self) -> None:
        """Nothing is held between reads."""

    def _codes(self, encoding: Blocks, start: int, stop: int) -> Codes:
        raise NotImplementedError


def common_encoding(one: Blocks, other: Blocks) -> Blocks | None:
    """One that holds both exactly. An expert that calibration never reached is not permuted, as its neighbours are."""
    if replace(one, permuted=False) != replace(other, permuted=False):
        return None
    return one if one.permuted else other


def eight_bits(is_float: bool, group: int | None, has_zeros: bool = False) -> Blocks:
    """`group` is None for a whole row."""
    span = span_for(group or SPANS[-1])
    if is_float:
        return fp8(span)
    return integers(8, span, has_zeros) if group or has_zeros else INT8_ROWS


def span_for(group: int) -> int:
    return math.gcd(group, SPANS[-1])


def whole_row(columns: int) -> int:
    """The group size of a row that has one scale."""
    return columns + -columns % SPANS[-1]


def for_each_span(values: np.ndarray, group: int, encoding: Blocks, columns: int) -> np.ndarray:
    """From a value for each group of each row."""
    return values.take(np.arange(0, columns, encoding.span or columns) // group, axis=1)


def unpack_across(packed: np.ndarray, bits: int) -> np.ndarray:
    """The codes of a row lie side by side in its bytes or words, the first in the lowest bits."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def unpack_down(words: np.ndarray, bits: int, places: tuple[int, ...] | None = None) -> np.ndarray:
    """Each word has a code for each of several rows. `places` says where, if they are not in order."""
    places = places or tuple(range(32 // bits))
    words = np.ascontiguousarray(words).view(np.uint32)
    codes = np.empty((len(words), len(places), words.shape[1]), np.uint8)
    for row, place in enumerate(places):
        codes[:, row] = (words >> place * bits) & (2**bits - 1)
    return codes.reshape(-1, words.shape[1])


def covering(start: int, stop: int, run: int) -> tuple[int, int, slice]:
    """The whole runs that hold these items, and where the items are in them."""
    return start // run, math.ceil(stop / run), slice(start % run, start % run + stop - start)
