"""gpt-oss's experts in MXFP4. A tensor X of (experts, outputs, inputs) is stored as X_blocks and X_scales."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from unstall.core.errors import CheckpointError
from unstall.core.frozen import frozen
from unstall.files.tensor_file import StoredTensor
from unstall.ir.encodings import MXFP4, Blocks, Encoding
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import CodedRows, Source
from unstall.quant.mxfp4 import BLOCK_COLUMNS, Mxfp4Pairs

_BLOCK_BYTES = BLOCK_COLUMNS // 2
_HALF = re.compile(r"(.*\blayers\.(\d+)\.mlp\.experts)\.(?:gate_up|down)_proj_(?:blocks|scales)")


def names_mxfp4(config: Mapping[str, Any]) -> bool:
    """Other families' MXFP4 checkpoints have other tensors."""
    match config:
        case {"model_type": "gpt_oss", "quantization_config": {"quant_method": str(method)}}:
            return method.lower() == "mxfp4"
    return False


def stored_encodings(config: Mapping[str, Any], spec: ModelSpec, tensors: Mapping[str, Source]) -> dict[str, Encoding]:
    """As in `Checkpoint.stored`. Until there are tensors, it goes by the config."""
    found = {match[2] for match in map(_HALF.fullmatch, tensors) if match}
    layers = [layer for layer in range(len(spec.layers)) if (str(layer) in found if tensors else names_mxfp4(config))]
    return {f"layers.{layer}.expert_{part}": MXFP4 for layer in layers for part in ("gate", "up", "down")}


def with_halves_joined(name: str, tensors: Mapping[str, StoredTensor]) -> dict[str, Source]:
    """A layer has both its tensors in MXFP4 or neither. Floats lie the other way round, which a square cannot show."""
    joined: dict[str, Source] = {key: tensor for key, tensor in tensors.items() if not _HALF.fullmatch(key)}
    modules = sorted({match[1] for match in map(_HALF.fullmatch, tensors) if match})
    for key in (f"{module}.{fused}_proj" for module in modules for fused in ("gate_up", "down")):
        blocks, scales = (_half(name, tensors, f"{key}_{half}") for half in ("blocks", "scales"))
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK_BYTES):
            raise CheckpointError(
                f"In {name}, {key}_blocks has shape {blocks.shape} and its scales {scales.shape}, but MXFP4 has "
                f"{_BLOCK_BYTES} bytes for each scale. Download it again."
            )
        joined[key] = _Experts(blocks, scales, (*scales.shape[:2], scales.shape[2] * BLOCK_COLUMNS))
    return joined


def _half(name: str, tensors: Mapping[str, StoredTensor], key: str) -> StoredTensor:
    if key not in tensors or not tensors[key].holds_bytes:
        raise CheckpointError(f"{name} has no tensor of bytes named {key}, which MXFP4 needs. Download it again.")
    return tensors[key]


@frozen
class _Experts:
    """A `Stack` of all experts' matrices, or a `CodedSource` for one of them."""

    blocks: StoredTensor
    scales: StoredTensor
    shape: tuple[int, ...]
    first_row: int = 0  # counted through all experts

    def member(self, index: int) -> Source:
        return replace(self, shape=self.shape[1:], first_row=index * self.shape[1])

    def read(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 3:
            members = [self.member(index).read(0, self.shape[1]) for index in range(self.shape[0])[start:stop]]
            return np.array(members, np.float32).reshape(-1, *self.shape[1:])
        return self._rows(start, stop).unpack().decode()

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        return self._rows(start, stop) if encoding == MXFP4 else None

    def release(self) -> None:
        """Nothing is held between reads."""

    def _rows(self, start: int, stop: int) -> Mxfp4Pairs:
        first, end = self.first_row + start, self.first_row + min(stop, self.shape[0])
        blocks = self.shape[1] // BLOCK_COLUMNS
        pairs, exponents = (
            tensor.read_bytes(first * width, end * width).reshape(-1, width)
            for tensor, width in ((self.blocks, blocks * _BLOCK_BYTES), (self.scales, blocks))
        )
        return Mxfp4Pairs(pairs, exponents)
