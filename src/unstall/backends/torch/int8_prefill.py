"""Long steps on the tensor cores' 8-bit instructions: when they are used, and what they compute, in plain PyTorch.

Those instructions want one scale for a whole row, of the inputs and of the weights, which one large value would spoil.
So both first have each run of `ROTATED_COLUMNS` multiplied by the same Hadamard matrix. That spreads an outlier over
its run, and leaves their product as it was. The weights are rounded anew in each step, and stay stored as they are.
"""

import torch

from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.layouts.base import padded
from unstall.backends.traits.torch_tensors import ROTATED_COLUMNS
from unstall.core.sizes import round_up
from unstall.ir.encodings import Blocks
from unstall.ir.ops import Linear, Op

# Rounding the weights costs about as much as multiplying them by this many rows. No batch of decodes has more.
MOST_UNROUNDED_ROWS = 256


def rounds_to_int8(config: TorchConfig, op: Op, rows: int) -> bool:
    """Never a matrix of floats, nor the head, nor the small matrices whose errors compound."""
    if not (config.int8_prefill and rows > MOST_UNROUNDED_ROWS and isinstance(op, Linear)):
        return False
    return isinstance(op.weight.encoding, Blocks) and op.weight.role in ("mixer", "mlp")


def rotation(device: torch.device) -> torch.Tensor:
    """Of ones and minus ones. Some rows change sign, or a constant run, as after ReLU, would gather in one column."""
    index = torch.arange(ROTATED_COLUMNS, device=device)[:, None]
    shared = (index & index.T) ^ (index & index >> 3 & 7)
    parity = torch.stack([shared >> bit for bit in range(ROTATED_COLUMNS.bit_length())]).sum(0) & 1
    return 1.0 - 2 * parity


def int8_product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (x, x_scales), (weights, weight_scales) = _rounded(x), _rounded(weights)
    return x @ weights.T * x_scales * (weight_scales.T / ROTATED_COLUMNS)


def _rounded(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    runs = padded(rows.float(), round_up(rows.shape[1], ROTATED_COLUMNS)).unflatten(1, (-1, ROTATED_COLUMNS))
    rotated = (runs @ rotation(rows.device)).flatten(1)
    scales = rotated.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return rotated.div_(scales).round_(), scales
