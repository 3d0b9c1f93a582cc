"""A PEFT LoRA, merged into each block of rows as it is read, and so before any quantising."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.ir.weights import ArraySource, Source

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_REFUSED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload(), save the result, and load that."
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclass
class Update:
    """What a LoRA holds for one module."""

    module: str
    scale: float
    parts: dict[str, Source] = field(default_factory=dict)

    def merge(self, base: Source) -> Source:
        """`base` is (outputs, inputs), an embedding table, or a bias."""
        if len(base.shape) == 1:
            bias = self.parts.get("B.bias")
            if bias is not None and bias.shape != base.shape:
                raise self._misfit(base)
            return base if bias is None else ArraySource(_whole(base) + np.float32(self.scale) * _whole(bias))
        is_table = "embedding_A" in self.parts
        left, right = map(self.parts.get, ("embedding_A", "embedding_B") if is_table else ("B.weight", "A.weight"))
        if left is None or right is None or not len(left.shape) == len(right.shape) == 2:
            raise CheckpointError(f"The adapter lacks one of the two matrices of {self.module}. Save it again.")
        (rows, rank), (other_rank, columns) = (m.shape[:: -1 if is_table else 1] for m in (left, right))
        magnitude = self.parts.get("magnitude_vector")
        if magnitude is not None and is_table:
            raise UnsupportedError(f"DoRA on an embedding ({self.module}) is not supported. {_MERGE_IN_PEFT}")
        if (rows, columns) != base.shape or rank != other_rank or (magnitude and magnitude.shape != (rows,)):
            raise self._misfit(base)
        return Merged(base, left, right, is_table, self.scale, magnitude)

    def _misfit(self, base: Source) -> CheckpointError:
        shapes = ", ".join(f"{name} {part.shape}" for name, part in self.parts.items())
        return CheckpointError(
            f"The adapter does not fit {self.module}, whose shape is {base.shape}: it has {shapes}. "
            "Load the base model that it was trained on."
        )


class Lora:
    """`tensors` are named as PEFT saves them. Those that are not low-rank parts replace the base's own."""

    def __init__(self, name: str, config: Mapping[str, Any], tensors: Mapping[str, Source]) -> None:
        check_settings(name, config)
        self.name = name
        self.keeps_tying = bool(config.get("ensure_weight_tying"))
        self.updates: dict[str, Update] = {}
        self.replacements: dict[str, Source] = {}
        for key, tensor in tensors.items():
            if part := _PART.fullmatch(key):
                module = part[1].removeprefix("base_model.model.")
                if module not in self.updates:
                    self.updates[module] = Update(module, _scale(name, config, module))
                self.updates[module].parts[part[2]] = tensor
            else:
                self.replacements[key] = tensor
        if not tensors:
            raise CheckpointError(f"The adapter {name} holds no tensors. Save it again.")


def check_settings(name: str, config: Mapping[str, Any]) -> None:
    if (kind := str(config.get("peft_type", "LORA"))).upper().rpartition(".")[2] != "LORA":
        raise UnsupportedError(f"The adapter {name} is of type {kind}; only LORA can be merged. {_MERGE_IN_PEFT}")
    for key in _REFUSED:
        if config.get(key):
            raise UnsupportedError(f"The adapter {name} sets {key}, which is not supported. {_MERGE_IN_PEFT}")
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
        raise UnsupportedError(
            f"The adapter {name} has init_lora_weights={start!r}, so it expects altered base weights. {_MERGE_IN_PEFT}"
        )


def _scale(name: str, config: Mapping[str, Any], module: str) -> float:
    def setting(key: str, patterns: str) -> float:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(config.get(key, 8))

    try:
        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise CheckpointError(f"The adapter {name} has a bad r, lora_alpha or pattern for them: {error}.") from error


def _whole(source: Source) -> np.ndarray:
    values = source.read(0, source.shape[0]).astype(np.float32)
    source.release()
    return values


class Merged:
    def __init__(
        self, base: Source, left: Source, right: Source, transposed: bool, scale: float, magnitude: Source | None
    ) -> None:
        self.shape = base.shape
        self.base, self._left, self._right, self._magnitude = base, left, right, magnitude
        self._transposed, self._scale = transposed, np.float32(scale)

    def read(self, start: int, stop: int) -> np.ndarray:
        right = self._right.read(0, self._right.shape[0]).astype(np.float32, copy=False)
        if self._transposed:
            left, right = self._left.read(0, self._left.shape[0])[:, start:stop].T, right.T
        else:
            left = self._left.read(start, stop)
        # A BLAS product's last bits vary with its threads and block sizes, and the merged weights must not.
        rows = np.einsum("or,ri->oi", left.astype(np.float32, order="C") * self._scale, np.ascontiguousarray(right))
        rows += self.base.read(start, stop).astype(np.float32, copy=False)
        if self._magnitude is not None:  # DoRA gives each row a length of its own
            rows *= (self._magnitude.read(start, stop).astype(np.float32) / np.linalg.norm(rows, axis=1))[:, None]
        return np.ascontiguousarray(rows)

    def release(self) -> None:
        for source in (self.base, self._left, self._right):
            source.release()
