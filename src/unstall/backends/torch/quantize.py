"""Choosing the codes of `INT8` and `INT4` rows with torch ops, on whichever device holds them.

`int4` follows `pack_with_minimum` in csrc/kernels/pack.h step for step, and a test holds the two together. Only the
last rounding differs, as a GPU's kernels take scales and minimums of seven bits.
"""

from typing import NamedTuple

import torch

from unstall.backends.torch.layouts.base import padded
from unstall.backends.torch.layouts.words import LEVELS, MINIMUM_RATIO
from unstall.backends.traits.torch_matrices import GROUP
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import INT4, INT8, Blocks
from unstall.quant.codes import Codes

_TOP_CODE, _MIDDLE = 15, 8
# The steps by which the grid stops short of a group's least value and of its greatest.
_STARTS = ((0, 0), (0.45, 0.45), (0.6, -0.2), (-0.2, 0.6), (-0.3, -0.3))
_TURNS = 3


def quantize(rows: torch.Tensor, encoding: Blocks, importance: torch.Tensor | None = None) -> Codes:
    """`importance` weighs each column's squared error, in all rows or in each."""
    if encoding == INT8:
        return _quantize_int8(rows.float())
    if encoding == INT4:
        return _quantize_int4(rows.float(), importance)
    raise UnsupportedError(f"The torch back end cannot quantise to {encoding.name}. Use 'int8' or 'int4'.")


def _quantize_int8(rows: torch.Tensor) -> Codes:
    factors = rows.abs().amax(1, keepdim=True) / 127
    return Codes(INT8, (rows * _inverse(factors)).round_().add_(128).to(torch.uint8), factors)


def _quantize_int4(rows: torch.Tensor, importance: torch.Tensor | None) -> Codes:
    groups = _Groups(rows, importance)
    ideal = _fit_lines(groups)
    factors = torch.maximum(ideal.step, ideal.lowest() / MINIMUM_RATIO).amax(1, keepdim=True) / LEVELS
    # Codes cannot hold a NaN or an infinity, so a row that has one gets NaN for its factor, and the damage shows.
    factors = factors.where(rows.isfinite().all(1, keepdim=True), torch.nan)
    minimum_factors = MINIMUM_RATIO * factors

    # The minimum is the coarser of the two, so it is rounded first and the scale is fitted to what it leaves.
    minimums = (ideal.lowest() / MINIMUM_RATIO * _inverse(factors)).round_().clamp_(0, LEVELS)
    lowest = minimums * minimum_factors
    codes = groups.codes_on(ideal).add_(_MIDDLE)
    weighted = codes * groups.weights
    step = (weighted * (groups.values - lowest)).sum(0) * _inverse((weighted * codes).sum(0))
    scales = (step * _inverse(factors)).round_().clamp_(0, LEVELS)

    step = scales * factors
    codes = groups.codes_on(_Line(step, lowest + _MIDDLE * step)).add_(_MIDDLE).to(torch.uint8)
    codes = codes.permute(1, 2, 0).flatten(1)[:, : rows.shape[1]]
    scales, minimums = scales.nan_to_num_().to(torch.uint8), minimums.nan_to_num_().to(torch.int8)
    return Codes(INT4, codes, factors, scales, minimum_factors, minimums)


class _Line(NamedTuple):
    """value = step x code + middle, for each group. Codes count from their middle, which keeps the sums small."""

    step: torch.Tensor
    middle: torch.Tensor

    def lowest(self) -> torch.Tensor:
        return self.middle - _MIDDLE * self.step


class _Groups:
    """Values of shape (GROUP, rows, groups), so that a sum over each group adds whole planes."""

    def __init__(self, rows: torch.Tensor, importance: torch.Tensor | None) -> None:
        width = rows.shape[1] + -rows.shape[1] % GROUP

        def grouped(values: torch.Tensor) -> torch.Tensor:
            return padded(values, width).unflatten(1, (-1, GROUP)).permute(2, 0, 1).contiguous()

        self.values = grouped(rows)
        weights = grouped(torch.ones_like(rows[:1]) if importance is None else torch.atleast_2d(importance))
        # The floor keeps the regression well conditioned in float32 beside a column of huge activations.
        weights = weights * _inverse(weights.amax(0)) + 1e-4
        self.weights = weights / weights.sum(0)

    def codes_on(self, line: _Line) -> torch.Tensor:
        inverse = _inverse(line.step)
        return torch.addcmul(-line.middle * inverse, self.values, inverse).clamp_(-_MIDDLE, _MIDDLE - 1).round_()


def _fit_lines(groups: _Groups) -> _Line:
    """Weighted least squares: rounding and regression take turns, from a few starts, and the best end wins."""
    mean = (groups.values * groups.weights).sum(0)
    deviations = (groups.values - mean).mul_(groups.weights)
    low, high = groups.values.amin(0).clamp_(max=0), groups.values.amax(0)  # no minimum is above zero
    best, best_gain = _Line(torch.zeros_like(mean), mean), torch.full_like(mean, -torch.inf)
    for below, above in _STARTS:
        step = (high - low) / (_TOP_CODE + below + above)
        line = _Line(step, low + (below + _MIDDLE) * step)
        for _ in range(_TURNS):
            line, gain = _regress(groups, line, mean, deviations)
        wins = gain > best_gain
        best = _Line(line.step.where(wins, best.step), line.middle.where(wins, best.middle))
        best_gain = gain.where(wins, best_gain)
    return best


def _regress(groups: _Groups, line: _Line, mean: torch.Tensor, deviations: torch.Tensor) -> tuple[_Line, torch.Tensor]:
    """The best line for the codes that `line` gives, and the variance that it explains."""
    codes = groups.codes_on(line)
    weighted = codes * groups.weights
    mean_code = weighted.sum(0)
    variance = weighted.mul_(codes).sum(0) - mean_code * mean_code
    covariance = codes.mul_(deviations).sum(0)
    step = line.step.where(variance < 1e-4, (covariance / variance).clamp_(min=0))
    middle = mean - step * mean_code
    allowed = torch.minimum(middle, _MIDDLE * step)
    return _Line(step, allowed), step * (2 * covariance - step * variance) - (middle - allowed).square_()


def _inverse(values: torch.Tensor) -> torch.Tensor:
    return values.reciprocal().masked_fill_(values < 1e-30, 0)
