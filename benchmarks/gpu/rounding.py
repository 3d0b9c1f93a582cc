"""Rounds floats to any encoding that files bring, plainly, so that none needs its own quantiser's package."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from unstall.ir import encodings
from unstall.ir.encodings import E4M3, Blocks
from unstall.quant.codes import Codes

_ALL = [*(value for value in vars(encodings).values() if isinstance(value, Blocks)), *encodings.FLOAT_SCALED]
IMPORTED = {encoding.name: encoding for encoding in _ALL if encoding.imported}
IMPORTED["desc_act"] = encodings.integers(4, 128, zero_point=True, permuted=True)
_LARGEST_E4M3 = 448


class CodedMatrix:
    """A source whose rows repeat those of the codes, if it has more."""

    def __init__(self, codes: Codes, rows: int) -> None:
        self._codes, self.shape = codes, (rows, codes.shape[1])

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> Codes | None:
        return self._rows(start, stop) if encoding == self._codes.encoding else None

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._rows(start, stop).decode()

    def release(self) -> None:
        """The codes are all that it has."""

    def _rows(self, start: int, stop: int) -> Codes:
        return self._codes.pick(np.arange(start, stop) % self._codes.shape[0])


def rounded(values: np.ndarray, encoding: Blocks) -> Codes:
    columns, top = values.shape[1], 2**encoding.bits - 1
    order = np.random.default_rng(0).permutation(columns).astype(np.int32) if encoding.permuted else None
    values = values if order is None else values[:, order]
    starts = np.arange(0, columns, encoding.group or encoding.span or columns)
    low, high = np.minimum.reduceat(values, starts, 1).clip(max=0), np.maximum.reduceat(values, starts, 1).clip(min=0)
    if encoding.minimum or encoding.zero_point:
        steps = (high - low) / top
    else:
        largest = min(max(encoding.table), _LARGEST_E4M3) if encoding.table else top // 2
        steps = np.maximum(high, -low) / largest
    factors, scales = _in_two_levels(steps, encoding)
    codes = Codes(encoding, np.zeros(values.shape, np.uint8), factors, scales, order=order)
    if encoding.minimum:
        factors, scales = _in_two_levels(-low, encoding)
        lowest = (-factors, None) if scales is None else (factors, -scales.astype(np.int8))
        codes = replace(codes, minimum_factors=lowest[0], minimums=lowest[1])
    elif encoding.zero_point:
        codes = replace(codes, zeros=np.rint(-low / factors).clip(0, top).astype(np.uint8))
    return replace(codes, codes=_nearest(values, codes))


def _in_two_levels(steps: np.ndarray, encoding: Blocks) -> tuple[np.ndarray, np.ndarray | None]:
    """Factors, and the groups' scales if the encoding has them."""
    steps = steps.clip(min=1e-5)  # so that no float16 factor is zero
    dtype = np.float16 if encoding.span and not encoding.float32_factors else np.float32
    if encoding.powers_of_two:
        return np.exp2(np.ceil(np.log2(steps))), None
    if not encoding.group:
        return steps.astype(dtype), None
    most = _LARGEST_E4M3 if encoding.e4m3_scales else 15 if encoding.bits == 2 else 31
    each = encoding.span // encoding.group if encoding.span else steps.shape[1]
    factors = (steps.reshape(len(steps), -1, each).max(2) / most).astype(dtype)
    scales = (steps / factors.repeat(each, 1)).clip(1, most)
    if encoding.e4m3_scales:
        return factors, scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return factors, np.ceil(scales).astype(np.uint8 if encoding.minimum else np.int8)


def _nearest(values: np.ndarray, zeroed: Codes) -> np.ndarray:
    """`zeroed` has the scales, and codes of zero."""
    encoding, step = zeroed.encoding, zeroed.spread("factors").astype(np.float32)
    if zeroed.scales is not None:
        scales = zeroed.spread("scales")
        step *= np.array(E4M3, np.float32)[scales] if encoding.e4m3_scales else scales
    if encoding.table:
        table = np.array(encoding.table, np.float32)
        ascending = np.argsort(table).astype(np.uint8)
        return ascending[np.searchsorted((table[ascending][1:] + table[ascending][:-1]) / 2, values / step)]
    lowest = replace(zeroed, order=None).decode()
    return np.rint((values - lowest) / step).clip(0, 2**encoding.bits - 1).astype(np.uint8)
