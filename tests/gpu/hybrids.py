"""One recurrent layer of each of some published models."""

from dataclasses import replace

from tests.support.specs import HYBRID_SPECS
from unstall.ir.spec import DeltaNet, Mamba2, ShortConvolution


def layer_of(mixer, width=64):
    spec = HYBRID_SPECS["delta-net"]
    return replace(spec, width=width, context=2048, layers=(replace(spec.layers[0], mixer=mixer),))


PUBLISHED = {
    "Qwen3.5-0.8B": layer_of(DeltaNet(16, 16, 128, 128, 4, 1e-6), 1024),
    "Qwen3.5-27B": layer_of(DeltaNet(16, 48, 128, 128, 4, 1e-6, tiled=True), 5120),
    "LFM2-350M": layer_of(ShortConvolution(1024, 3), 1024),
    "granite-4.0-h-micro": layer_of(Mamba2(1, 64, 128, 64, 4, 1e-5), 2048),
}
