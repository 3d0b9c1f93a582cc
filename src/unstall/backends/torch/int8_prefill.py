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
LARGEST_CODE = 126  # one to spare, as the kernels see weights after another rounding than that which set their scales


def rounds_to_int8(config: TorchConfig, op: Op, rows: int) -> bool:
    return config.int8_prefill and rows > MOST_UNROUNDED_ROWS and can_round(op)


def can_round(op: Op) -> bool:
    """Not floats, the head, the small matrices whose errors compound, or those whose time goes on being streamed."""
    if not isinstance(op, Linear) or op.weight.streamed:
        return False
    return isinstance(op.weight.encoding, Blocks) and op.weight.role in ("mixer", "mlp")


def rotation(device: torch.device) -> torch.Tensor:
    """Of ones and minus ones. Some rows change sign, or a constant run, as after ReLU, would gather in one column."""
    index = torch.arange(ROTATED_COLUMNS, device=device)[:, None]
    shared = (index & index.T) ^ (index & index >> 3 & 7)
    parity = torch.stack([shared >> bit for bit in range(ROTATED_COLUMNS.bit_length())]).sum(0) & 1
    return 1.0 - 2 * parity


def rotated(rows: torch.Tensor) -> torch.Tensor:
    runs = padded(rows.float(), round_up(rows.shape[1], ROTATED_COLUMNS)).unflatten(1, (-1, ROTATED_COLUMNS))
    return (runs @ rotation(rows.device)).flatten(1)


def scales_for(rows: torch.Tensor) -> torch.Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=2.0**-100) / LARGEST_CODE


def int8_product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    x, weights = rotated(x), rotated(weights)
    x_scales, weight_scales = scales_for(x), scales_for(weights)
    sums = x.div_(x_scales).round_() @ weights.div_(weight_scales).round_().T
    return sums * x_scales * (weight_scales.T / ROTATED_COLUMNS)
