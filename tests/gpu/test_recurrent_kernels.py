"""The kernels for convolutions and recurrences, against their plain ops."""

import pytest

from tests.gpu.harness import NEEDS_KERNELS, carried, compare_ops, open_tiny
from tests.gpu.hybrids import layer_of
from unstall.ir.ops import Convolve, Recur
from unstall.ir.spec import DeltaNet, Mamba2, ShortConvolution

pytestmark = NEEDS_KERNELS

MIXERS = {
    "delta-net": (DeltaNet(2, 4, 16, 8, 4, 1e-6), "float32"),
    "tiled-delta-net": (DeltaNet(2, 4, 12, 6, 2, 1e-6, tiled=True), "float32"),
    "wide-delta-net": (DeltaNet(1, 1, 128, 20, 4, 1e-6), "bfloat16"),
    "mamba": (Mamba2(1, 2, 32, 12, 4, 1e-5), "float16"),
    "grouped-mamba": (Mamba2(2, 4, 12, 5, 3, 1e-5, 2, convolution_bias=False), "float32"),
    "short-convolution": (ShortConvolution(150, 3, bias=True), "float32"),
}


@pytest.mark.parametrize("name", MIXERS)
def test_prompts_snapshots_and_padded_decodes(name):
    mixer, dtype = MIXERS[name]
    spec = layer_of(mixer)
    turns = [(1, 0, 2), (1, 1, 1), (0, 17 if name == "short-convolution" else 3, 2)]
    compare_ops(open_tiny(spec, dtype, slots=16), carried(spec, *turns, kept=(1,)), only=Convolve | Recur)
