"""Joins each quantised module's tensors into one source, under the name that its weight would have."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from unstall.core.frozen import frozen
from unstall.files.tensor_file import FLOATS, StoredTensor
from unstall.formats.transformers.prequantised.bitsandbytes import STATE, Nf4
from unstall.formats.transformers.prequantised.declared import Declared
from unstall.formats.transformers.prequantised.integers import GptqOrAwq, PackedIntegers
from unstall.formats.transformers.prequantised.module import Module, QuantisedMatrix
from unstall.formats.transformers.prequantised.scaled import FourBitFloats, ScaledBytes
from unstall.ir.weights import Source

# A tensor that holds all experts is no module's weight, and its scales' names carry on from its own.
_FUSED = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(?:_|$)(\w*)")
_FUSED_NF4 = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)")
_OF_A_WEIGHT = ("packed", "shape", "scale", "scale_inv", "scale_2", "global_scale", "zero_point", "g_idx", "format")
_FUSED_PARTS = {"": "weight", **{part: f"weight_{part}" for part in _OF_A_WEIGHT}}
# Other engines round activations, keys and values with these. Leaving them unrounded is no less exact.
_FOR_ACTIVATIONS = re.compile(
    r"(.*[._])?((input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|[kv]_proj\.[kv]_bias|_amax)"
)
_NF4_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_KNOWN_PARTS = {
    *("bias", "qweight", "qzeros", "scales", "g_idx", "SCB", "pre_quant_scale", f"{STATE}nf4", f"{STATE}fp4"),
    *_FUSED_PARTS.values(),
    *(f"weight.{part}" for part in _NF4_PARTS),
}
_AFTER_ACTIVATION = ("down_proj", "c_proj", "dense_4h_to_h")


@frozen
class JoinedModules:
    sources: dict[str, Source]
    idle_biases: list[str]  # modules. AutoGPTQ saved a bias of zeros for each that had none


def join_modules(name: str, tensors: Mapping[str, Source], declared: Declared) -> JoinedModules:
    sources: dict[str, Source] = {}
    keys: dict[str, dict[str, str]] = defaultdict(dict)  # of each module's parts
    stored: dict[str, StoredTensor] = {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, StoredTensor):
            sources[key] = tensor
        elif not _FOR_ACTIVATIONS.fullmatch(key[-80:]):
            module_name, part = _split(key)
            sources[key], stored[key], keys[module_name][part] = tensor, tensor, key

    idle_biases = []
    for module_name, parts in keys.items():
        module = Module(name, module_name, {part: stored[key] for part, key in parts.items()})
        if not _is_quantised(module):
            continue
        for part, key in parts.items():
            if part != "bias":
                del sources[key]
        sources[f"{module_name}.weight"] = _with_input_scales(_source(module, declared), module, sources)
        if "qweight" in parts and "bias" in parts and not module.tensor("bias", FLOATS).whole().any():
            idle_biases.append(module_name)
    return JoinedModules(sources, idle_biases)


def _split(key: str) -> tuple[str, str]:
    if ".experts." in key and (fused := _FUSED.fullmatch(key)):
        return fused[1], _FUSED_PARTS.get(fused[2], fused[2])
    if ".experts." in key and (fused := _FUSED_NF4.fullmatch(key)):
        return fused[1], f"weight.{fused[2]}"
    module, weight, rest = key.partition(".weight.")
    if weight:
        return module, f"weight.{rest}"
    module, _, part = key.rpartition(".")
    return module, part


def _is_quantised(module: Module) -> bool:
    weight = module.tensors.get("weight")
    has_codes = weight is not None and weight.kind not in FLOATS
    return has_codes or any(part in ("qweight", "weight_packed") or "weight." in part for part in module.tensors)


def _source(module: Module, declared: Declared) -> Source:
    tensors = module.tensors
    if "biases" in tensors:
        module.refuse("MLX")
    if unknown := sorted(tensors.keys() - _KNOWN_PARTS):  # it may change what the others mean
        module.refuse(f"a tensor named {unknown[0]:.80}")
    if "qweight" in tensors:
        return GptqOrAwq(module, declared)
    if any("weight." in part for part in tensors):
        return Nf4(module)
    part = "weight_packed" if "weight_packed" in tensors else "weight"

    def matrix(one: Module) -> QuantisedMatrix:
        if tensors[part].kind == "U8":
            return FourBitFloats(one, part)
        return PackedIntegers(one, declared) if part == "weight_packed" else ScaledBytes(one, declared)

    shape = tensors[part].shape
    return _Experts(module, shape[0], matrix) if len(shape) == 3 and shape[0] else matrix(module)


class _Experts:
    """A `Stack`."""

    def __init__(self, module: Module, count: int, matrix: Callable[[Module], QuantisedMatrix]) -> None:
        self._module, self._count, self._matrix = module, count, matrix
        self.shape = (count, *self.member(0).shape)

    def member(self, index: int) -> Source:
        return self._matrix(self._module.member(index, self._count))

    def read(self, start: int, stop: int) -> np.ndarray:
        members = [self.member(index).read(0, self.shape[1]) for index in range(self._count)[start:stop]]
        return np.array(members, np.float32).reshape(-1, *self.shape[1:])

    def release(self) -> None:
        """Nothing is held between reads."""


def _with_input_scales(source: Source, module: Module, others: dict[str, Source]) -> Source:
    """AWQ scales a matrix's inputs, and folds that into the op before. Where it cannot, it saves the scales."""
    parent, _, own = module.name.rpartition(".")
    divisors = others.pop(f"{parent}.act.scales", None) if own in _AFTER_ACTIVATION else None
    if isinstance(divisors, StoredTensor):
        module = Module(module.checkpoint, module.name, {"act.scales": divisors})
    part = "pre_quant_scale" if divisors is None else "act.scales"
    if part not in module.tensors:
        return source
    stored = module.tensor(part, FLOATS, source.shape[1:]).whole().astype(np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        scales = module.scales(part, stored if divisors is None else 1 / stored)
    return source if (scales == 1).all() else ScaledInputs(source, scales)


class ScaledInputs:
    """A matrix with a scale for each column, which no encoding has."""

    def __init__(self, stored: Source, scales: np.ndarray) -> None:
        self.shape, self.stored, self._scales = stored.shape, stored, scales

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.stored.read(start, stop) * self._scales

    def release(self) -> None:
        self.stored.release()
