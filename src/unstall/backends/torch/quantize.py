"""Choosing the codes of `INT8` and `INT4` rows with torch ops, on whichever device holds them."""

from typing import NamedTuple

import torch

GROUP = 32
# The kernels turn a byte into a float by placing it in a mantissa, and bfloat16's has seven bits.
LEVELS = 127
MINIMUM_RATIO = -8  # minimum_factor / factor; a power of two, so that it costs no precision
_ROUNDS = 4


class Int4Rows(NamedTuple):
    """value = factor x (scale x code + MINIMUM_RATIO x minimum). All hold whole numbers but `factors`."""

    codes: torch.Tensor  # (rows, columns)
    scales: torch.Tensor  # (rows, groups)
    minimums: torch.Tensor  # (rows, groups)
    factors: torch.Tensor  # (rows,)


def quantize_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Signed codes, and a factor for each row."""
    factors = rows.abs().amax(1) / 127
    return (rows * _inverse(factors)[:, None]).round_(), factors


def quantize_int4(rows: torch.Tensor, importance: torch.Tensor | None = None) -> Int4Rows:
    """Fit each group by turns of rounding and weighted regression. `importance` weighs each column's squared error."""
    x = rows.unflatten(1, (-1, GROUP))
    weights = torch.ones_like(x[0]) if importance is None else importance.view(-1, GROUP) + 1e-6 * importance.mean()
    weights = weights * _inverse(weights.sum(-1, keepdim=True))

    def mean(values: torch.Tensor) -> torch.Tensor:
        return (values * weights).sum(-1, keepdim=True)

    def round_to(step: torch.Tensor, lowest: torch.Tensor) -> torch.Tensor:
        return (x - lowest).mul_(_inverse(step)).round_().clamp_(0, 15)

    lowest = x.amin(-1, keepdim=True).clamp_(max=0)
    step = (x.amax(-1, keepdim=True) - lowest) / 15
    centre = mean(x)
    for _ in range(_ROUNDS):
        codes = round_to(step, lowest)
        middle = mean(codes)
        codes -= middle
        variance = mean(codes * codes)
        fitted = mean(codes * x) * _inverse(variance)
        usable = (variance > 1e-6) & (fitted > 0) & (centre <= fitted * middle)
        step, lowest = fitted.where(usable, step), (centre - fitted * middle).where(usable, lowest)

    factors = torch.maximum(step, lowest / MINIMUM_RATIO).amax(1, keepdim=True) / LEVELS
    scales = (step * _inverse(factors)).round_().clamp_(1, LEVELS)
    # Rounding the scale tilts the group's grid; tilt it about its middle, not about its end.
    lowest = lowest + 7.5 * (step - scales * factors)
    minimums = (lowest * _inverse(factors) / MINIMUM_RATIO).round_().clamp_(0, LEVELS)
    codes = round_to(scales * factors, minimums * factors * MINIMUM_RATIO)
    return Int4Rows(codes.flatten(1), scales.squeeze(-1), minimums.squeeze(-1), factors.flatten())


def _inverse(values: torch.Tensor) -> torch.Tensor:
    return values.reciprocal().masked_fill_(values < 1e-30, 0)
