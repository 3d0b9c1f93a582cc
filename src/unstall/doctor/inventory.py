"""Where a transformers model's weights really are, read from its tensors and not from its settings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from unstall.core.errors import UnsupportedError
from unstall.doctor.records import WeightGroup
from unstall.doctor.with_torch import Layer
from unstall.ir.spec import share_chosen

_CHOSEN_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def list_weights(model: Any, tokens: int = 1) -> tuple[WeightGroup, ...]:
    """With what a step of this many tokens reads of each."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    config = model.config.get_text_config()
    chosen = next((value for key in _CHOSEN_KEYS if isinstance(value := getattr(config, key, None), int)), None)
    sizes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    read: Counter[tuple[str, str]] = Counter()
    tied = head is not None and _is_tied(embedding, head, config)
    for path, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding)
        if tied and module is head:
            continue
        for name, tensor in _tensors(module):
            key = (_part(path, is_table), _place(module, name, tensor))
            size = _bytes(tensor)
            sizes[key][_encoding(module, tensor)] += size
            if chosen and (experts := _count_experts(model, path, module, tensor)):
                size = round(size * share_chosen(min(chosen, experts), experts, tokens))
            read[key] += size if not is_table or (tied and module is embedding) else 0
    return tuple(WeightGroup(*key, by.most_common(1)[0][0], by.total(), read[key]) for key, by in sizes.items())


def _count_experts(model: Any, path: str, module: Any, tensor: torch.Tensor) -> int | None:
    """Of the layer, if this is an expert's weight. They are stacked in one tensor, or listed as modules."""
    if (tensor.ndim > 1 and type(module).__name__.endswith("Experts")) or (tensor.ndim == 3 and "expert" in path):
        return len(tensor)
    listed = re.match(r"(.*\.experts)\.\d+\.", path)
    return len(model.get_submodule(listed[1])) if listed else None


def quantized_layers(model: Any) -> list[Layer]:
    """Those that can be called where they lie."""
    dtype = model.get_input_embeddings().weight.dtype
    layers = []
    for module in filter(_is_quantized, model.modules()):
        device = next(tensor.device for _, tensor in _tensors(module))
        if device.type != "meta":
            layers.append(Layer(module, module.out_features, module.in_features, device, dtype))
    return layers


def fetched_to(model: Any) -> str | None:
    """Where accelerate brings offloaded weights for each call."""
    for hook in (hook for module in model.modules() for hook in _offloading_hooks(module)):
        device = torch.device(hook.execution_device)
        return f"cuda:{device.index or 0}" if device.type == "cuda" else "cpu"
    return None


def is_copyable(model: Any) -> bool:
    """By `unstall.hf.accelerate`."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    devices = {weight.device for weight in base.parameters()}
    plain = not getattr(base, "hf_quantizer", None) and not any(map(_is_quantized, base.modules()))
    return isinstance(base, PreTrainedModel) and plain and len(devices) == 1 and devices.pop().type != "meta"


def _is_tied(embedding: Any, head: Any, config: Any) -> bool:
    weight = getattr(head, "weight", None)
    offloaded = isinstance(weight, torch.Tensor) and weight.is_meta
    return weight is embedding.weight or (offloaded and bool(getattr(config, "tie_word_embeddings", False)))


def _tensors(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Quantisers keep their codes in buffers as often as in parameters. Other modules' buffers are masks and angles."""
    yield from module.named_parameters(recurse=False)
    if hasattr(module, "in_features"):
        yield from module.named_buffers(recurse=False)
        if hasattr(module, "_packed_params"):  # torch's own dynamic quantisation
            yield "weight", module.weight()


def _is_quantized(module: Any) -> bool:
    """A product whose own tensors take clearly less than 16 bits a weight."""
    if not (hasattr(module, "in_features") and hasattr(module, "out_features")):
        return False
    held = sum(_bytes(tensor) for _, tensor in _tensors(module))
    return 0 < held < 1.75 * module.in_features * module.out_features and all(
        name == "_packed_params" for name, _ in module.named_children()
    )


def _bytes(tensor: Any) -> int:
    """A tensor subclass, such as torchao's, gives the size of the floats that it stands for."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)


def _encoding(module: Any, tensor: torch.Tensor) -> str:
    if _is_quantized(module):
        held = sum(_bytes(one) for _, one in _tensors(module))
        return "8-bit" if held >= module.in_features * module.out_features else "4-bit"
    return str(tensor.dtype).removeprefix("torch.")


def _part(path: str, is_table: bool) -> str:
    if layer := re.search(r"\.(\d+)(\.|$)", path):
        return f"layers.{layer[1]}"
    return "embedding" if is_table else "head"


def _place(module: Any, name: str, tensor: torch.Tensor) -> str:
    if tensor.device.type in ("cpu", "cuda"):
        return str(tensor.device)
    if not tensor.is_meta:
        raise UnsupportedError(f"diagnose measures CPUs and NVIDIA GPUs, and this model is on {tensor.device}.")
    for hook in _offloading_hooks(module):  # they read from a dict in memory, or else from a file
        weights = hook.weights_map
        in_memory = getattr(weights.dataset, "state_dict", weights.dataset)
        return "cpu" if weights.prefix + name in in_memory else "disk"
    return "cpu"


def _offloading_hooks(module: Any) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return [one for one in getattr(hook, "hooks", [hook]) if getattr(one, "weights_map", None) is not None]
