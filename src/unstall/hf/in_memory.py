"""Reading a model that transformers or PEFT has loaded, without changing it."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from transformers import PreTrainedModel

from unstall.core import checks
from unstall.core.frozen import frozen
from unstall.files.lora import Update
from unstall.formats.memory import MemoryCheckpoint
from unstall.hf.rejections import unsupported
from unstall.ir.views import Transposed
from unstall.ir.weights import Source

_MERGE_IN_PEFT = "Call merge_and_unload() on it first."
_WEIGHTS_HELD_AS_BUFFERS = ("layer_scalar", "e_score_correction_bias", "expert_bias")


@frozen
class _Tensor:
    """A `Source`."""

    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self.tensor.detach()[start:stop].cpu().contiguous()
        return rows.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if rows.dtype == torch.bfloat16 else rows.numpy()

    def member(self, index: int) -> Source:
        return _Tensor(self.tensor.detach()[index])

    def release(self) -> None:
        """The tensor stays its model's."""


def checkpoint_of(model: Any, role: str, context: int | None = None) -> MemoryCheckpoint:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, PreTrainedModel):
        raise checks.refuse(role, type(model), "a transformers or PEFT model")
    if getattr(base, "hf_quantizer", None) or any(weight.is_meta for weight in base.parameters()):
        raise unsupported(
            "copying a model that transformers has quantised or offloaded",
            "Load its checkpoint with unstall.hf.AutoModelForCausalLM, which takes load_in_8bit and adapter.",
        )
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            raise unsupported(f"adapters of type {config.peft_type.value}", _MERGE_IN_PEFT)
        for name in ("alora_invocation_tokens", "arrow_config", "target_parameters", "trainable_token_indices"):
            if getattr(config, name, None):
                raise unsupported(f"a loaded LoRA with {name}", _MERGE_IN_PEFT)
    # Its token ids are the script's business, and are read from `generation_config` at each call.
    values = {key: value for key, value in base.config.to_dict().items() if not key.endswith("_token_id")}
    name = base.name_or_path or type(base).__name__
    return MemoryCheckpoint.from_state_dict(
        name, {**values, "dtype": base.dtype}, dict(_tensors(base, "")), context=context
    )


def _tensors(module: Any, prefix: str) -> Iterator[tuple[str, Source]]:
    """Under the names that they would have without PEFT's wrappers."""
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        module = module.modules_to_save[active[0]] if active and not module.disable_adapters else module.original_module
    layer = module if hasattr(module, "lora_A") else None
    if layer is not None:
        module = layer.get_base_layer()
    for name, weight in module.named_parameters(recurse=False):
        yield prefix + name, _Tensor(weight) if layer is None else _merged(_Tensor(weight), layer, prefix + name)
    for name, buffer in module.named_buffers(recurse=False):
        if name in _WEIGHTS_HELD_AS_BUFFERS:
            yield prefix + name, _Tensor(buffer)
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")


def _merged(source: Source, layer: Any, module: str) -> Source:
    """The weight or bias of a LoRA layer, with its active adapters' updates."""
    active = _unmerged(layer)
    for name in active:
        if name in layer.lora_A:
            up = layer.lora_B[name]
            parts = {"A.weight": layer.lora_A[name].weight, "B.weight": up.weight, "B.bias": up.bias}
            if up.bias is not None and layer.get_base_layer().bias is None:
                raise unsupported(f"lora_bias on {module}, which has no bias of its own", "Keep using PEFT for it.")
        else:
            parts = {"embedding_A": layer.lora_embedding_A[name], "embedding_B": layer.lora_embedding_B[name]}
        if name in layer.lora_magnitude_vector:
            if len(active) > 1:
                raise unsupported("DoRA together with another active adapter", _MERGE_IN_PEFT)
            parts["magnitude_vector"] = layer.lora_magnitude_vector[name].weight
        update = Update(
            module, layer.scaling[name], {k: _Tensor(part) for k, part in parts.items() if part is not None}
        )
        flipped = len(source.shape) == 2 and name in layer.lora_A and layer.fan_in_fan_out
        source = Transposed(update.merge(Transposed(source))) if flipped else update.merge(source)
    return source


def _unmerged(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def fingerprint(model: Any) -> list[Any]:
    """Changes when the model would be described otherwise, and reads no weight."""
    buffers = [one for name, one in model.named_buffers() if name.endswith(_WEIGHTS_HELD_AS_BUFFERS)]
    # An in-place edit raises a tensor's version, and a move or a cast gives it other memory.
    weights = [(one.data_ptr(), one.is_inference() or one._version) for one in (*model.parameters(), *buffers)]
    layers = [one for one in model.modules() if hasattr(one, "lora_A")] if hasattr(model, "peft_config") else []
    return [*weights, *({name: layer.scaling[name] for name in _unmerged(layer)} for layer in layers)]
