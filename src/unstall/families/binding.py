"""Applying a weight map, and an adapter, to a checkpoint's tensors. Every shape is checked here."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, get_args

from unstall.core.errors import CheckpointError, UnsupportedError, warn
from unstall.core.frozen import frozen
from unstall.families.config import MAX_SIZE
from unstall.families.weight_map import Architecture, Entry, Shape
from unstall.files.lora import Lora, Update
from unstall.ir.encodings import FloatName
from unstall.ir.spec import Head
from unstall.ir.views import Transposed, same_values
from unstall.ir.weights import CodedSource, Source
from unstall.passes.lower import weight_shapes

# Which of these a name begins with depends on the class that saved it, and says nothing about the tensor.
_WRAPPERS = re.compile(
    r"^((_orig_mod|module|base_model|model|transformer|language_model|gpt_neox|backbone|decoder)\.)+"
)
# Tables that old releases saved though they follow from the config.
_NOT_WEIGHTS = re.compile(r".*\.(inv_freq|masked_bias|cos_cached|sin_cached)|(.*\.(attn|attention)\.)?bias")
# Parameters of mixtures that are no module's weight or bias. They are named as if they were.
_BARE_WEIGHT = re.compile(r"\.(experts\.\w+_proj|e_score_correction_bias|expert_bias)$")
_BARE_BIAS = re.compile(r"(\.experts\.\w+_proj)_bias$")
_FLOAT_NAMES: dict[str, FloatName] = {name: name for name in get_args(FloatName)}


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def plain_name(architecture: Architecture, name: str) -> str:
    parts = without_wrappers(name).split(".")
    return ".".join(architecture.renamed.get(part, part) for part in parts if part != "base_layer")


def is_in_tower(architecture: Architecture, name: str) -> bool:
    return f"{plain_name(architecture, name)}.".startswith(tuple(f"{tower}." for tower in architecture.towers))


def _by_plain_name(architecture: Architecture, tensors: Mapping[str, Source]) -> dict[str, Source]:
    return {_with_suffix(plain_name(architecture, name)): tensor for name, tensor in tensors.items()}


def _with_suffix(name: str) -> str:
    return f"{name}.weight" if _BARE_WEIGHT.search(name) else _BARE_BIAS.sub(r"\1.bias", name)


def _ends(architecture: Architecture) -> tuple[str, str]:
    return f"{architecture.weights['embedding']}.weight", f"{architecture.weights['head']}.weight"


def stored_dtype(config: Mapping[str, Any], architecture: Architecture, tensors: Mapping[str, Source]) -> FloatName:
    """The config's, or else that of the embedding."""
    if dtype := _FLOAT_NAMES.get(str(config.get("dtype"))):
        return dtype
    embedding = _by_plain_name(architecture, tensors).get(_ends(architecture)[0])
    if embedding is None or not embedding.shape:
        return "float32"
    return _FLOAT_NAMES.get(embedding.read(0, 0).dtype.name, "float32")


def fit(architecture: Architecture, tensors: Mapping[str, Source], lora: Lora | None) -> Architecture:
    """With what the tensors and the adapter change in the config's spec."""
    spec = architecture.spec
    if spec.head.tied and _has_own_head(architecture, tensors):
        architecture = replace(architecture, spec=replace(spec, head=replace(spec.head, tied=False)))
    return _adapt(architecture, lora) if lora else architecture


def lacks_head(architecture: Architecture, tensors: Mapping[str, Source]) -> bool:
    return not architecture.spec.head.tied and _ends(architecture)[1] not in _by_plain_name(architecture, tensors)


def with_head_tied(architecture: Architecture) -> Architecture:
    return replace(architecture, spec=replace(architecture.spec, head=Head(tied=True)))


def _has_own_head(architecture: Architecture, tensors: Mapping[str, Source]) -> bool:
    """Whether a head is stored that differs from the embedding. transformers uses it, whatever the config says."""
    embedding, head = map(_by_plain_name(architecture, tensors).get, _ends(architecture))
    spec = architecture.spec
    shape = (spec.vocabulary, spec.output_width)
    if embedding is None or head is None or not embedding.shape == head.shape == shape:
        return False
    return not same_values(embedding, head)


def _adapt(architecture: Architecture, lora: Lora) -> Architecture:
    """An adapter may bring a larger vocabulary, and one that changes either end of a tied model unties it."""
    spec, replaced = architecture.spec, _by_plain_name(architecture, lora.replacements)
    changed = {*replaced, *(f"{plain_name(architecture, module)}.weight" for module in lora.updates)}
    embedding, head = _ends(architecture)
    if embedding in replaced and replaced[embedding].shape and 0 < replaced[embedding].shape[0] <= MAX_SIZE:
        spec = replace(spec, vocabulary=replaced[embedding].shape[0])
    if spec.head.tied and changed & {embedding, head}:
        if lora.keeps_tying and not changed >= {embedding, head}:
            raise UnsupportedError(
                f"The adapter {lora.name} sets ensure_weight_tying but holds only one of the embedding and the head. "
                "Merge it with PEFT's merge_and_unload(), save the result, and load that."
            )
        spec = replace(spec, head=replace(spec.head, tied=False))
    return replace(architecture, spec=spec)


def bind(
    name: str, architecture: Architecture, tensors: Mapping[str, Source], tied: bool, lora: Lora | None = None
) -> dict[str, Source]:
    """`tied` is the config's word: the embedding and the head may then stand in for each other."""
    stored = _by_plain_name(architecture, tensors)
    embedding, head = _ends(architecture)
    if tied and (either := stored.get(embedding) or stored.get(head)):
        stored = {embedding: either, head: either, **stored}
    replaced = _by_plain_name(architecture, lora.replacements) if lora else {}
    updates = {plain_name(architecture, module): update for module, update in lora.updates.items()} if lora else {}
    stored.update(replaced)
    used = {head, *(f"{module}.{kind}" for module in architecture.unused for kind in ("weight", "bias"))}

    weights = {}
    for weight, shape in weight_shapes(architecture.spec).items():
        entry, layer = entry_for(architecture, weight)
        kind = "bias" if weight.endswith(".bias") else "weight"
        finder = _Finder(name, stored, updates, used, partial(architecture.module, layer=layer), kind)
        weights[weight] = finder(entry, shape) if isinstance(entry, str) else entry.build(finder, shape)

    adapted = [*replaced, *(f"{module}.weight" for module in updates)]
    adapted += [f"{module}.bias" for module, update in updates.items() if "B.bias" in update.parts]
    if lora and (strays := _unused(architecture, adapted, used)):
        raise CheckpointError(
            f"The adapter {lora.name} changes {strays}, which {name} does not have. "
            "Load the base model that it was trained on."
        )
    if strays := _unused(architecture, stored, used):
        warn(f"{name} has tensors that its config makes no use of: {strays}. Check that the config is this model's.")
    return weights


def entry_for(architecture: Architecture, weight: str) -> tuple[Entry, str]:
    """With the number of the weight's layer, if it has one."""
    key, layer = weight.removesuffix(".bias"), ""
    if key.startswith("layers."):
        _, layer, part = key.split(".")
        key = f"{layer}.{part}" if f"{layer}.{part}" in architecture.weights else f"N.{part}"
    return architecture.weights[key], layer


@frozen
class _Finder:
    """A `Find` for the weights, or the biases, of one layer."""

    name: str
    stored: Mapping[str, Source]
    updates: Mapping[str, Update]
    used: set[str]  # gains each tensor that is found
    in_layer: Callable[[str], str]
    kind: str

    def __call__(self, module: str, shape: Shape, transposed: bool = False) -> Source:
        module = self.in_layer(module)
        key = f"{module}.{self.kind}"
        # A quantiser makes an ordinary linear layer of one that was stored as (inputs, outputs).
        transposed = transposed and not isinstance(self.stored.get(key), CodedSource)
        source = _checked(self.name, key, self.stored.get(key), shape[::-1] if transposed else shape)
        self.used.add(key)
        source = Transposed(source) if transposed else source
        return self.updates[module].merge(source) if module in self.updates else source

    def shape_of(self, module: str) -> Shape | None:
        source = self.stored.get(f"{self.in_layer(module)}.weight")
        return None if source is None else tuple(source.shape)

    def refuse(self, module: str, fault: str) -> NoReturn:
        raise CheckpointError(f"In {self.name}, {self.in_layer(module)} {fault}")


def _checked(name: str, key: str, source: Source | None, shape: Shape) -> Source:
    if source is None:
        raise CheckpointError(f"{name} has no tensor {key}. Check that the weights are complete and match the config.")
    if tuple(source.shape) != shape:
        raise CheckpointError(
            f"In {name}, {key} has shape {tuple(source.shape)}, but the config calls for {shape}. "
            "Check that the config is this model's."
        )
    source.read(0, 0)  # refuses a type that is not a float now, not in the middle of loading
    return source


def _unused(architecture: Architecture, keys: Iterable[str], used: set[str]) -> str:
    unused = (key for key in keys if key not in used)
    strays = sorted(key for key in unused if not _NOT_WEIGHTS.fullmatch(key) and not is_in_tower(architecture, key))
    return ", ".join(map(repr, strays[:3])) + (f" and {len(strays) - 3} more" if len(strays) > 3 else "")
