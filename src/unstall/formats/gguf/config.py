"""From a GGUF file's settings to the transformers config that its converter read, as far as the file records it."""

import re

from unstall.core.errors import ArgumentError, CheckpointError, UnsupportedError, warn
from unstall.families import FAMILIES, GGUF_FORMS
from unstall.families.config import Values
from unstall.families.family import Family, GgufForm
from unstall.families.gguf_settings import GgufSettings
from unstall.files.recognise import USE_ORIGINAL
from unstall.formats.gguf.parts import Gguf
from unstall.ir.spec import ModelSpec

_RELU = re.compile(r"(?<![a-z])(?i:relu(?!ct)|prosparse)|ReLU")

# For a family that does not follow one of these, 0 and 1 both mean that it is unset.
_OF_EXPERTS = {"expert_count", "expert_group_count", "expert_group_used_count", "expert_weights_scale"}
_POOLINGS = {1: "mean", 3: "last"}  # 2 takes an encoder's first token, and 4 gives a reranker's score


def family_of(model: Gguf) -> tuple[Family, GgufForm]:
    name, sort = model.settings.get("general.architecture"), model.settings.get("general.type", "model")
    if sort == "adapter":
        raise UnsupportedError(f"{model.name} is a GGUF adapter, not a model. Use its PEFT original as adapter=.")
    if sort != "model" or name in ("clip", "generic.gpu_index"):
        raise CheckpointError(f"{model.name} is not a model but a companion of one. Name the model's own GGUF file.")
    if not isinstance(name, str):
        raise CheckpointError(f"{model.name} does not set general.architecture. Convert or download it again.")
    if name not in GGUF_FORMS:
        raise UnsupportedError(
            f"{model.name} is a GGUF model of the architecture {name!r:.80}, which unstall does not support. "
            f"It runs these: {', '.join(sorted(GGUF_FORMS))}."
        )
    return GGUF_FORMS[name]


def is_sparse(model: Gguf) -> bool:
    """PowerInfer goes by the magic. The tensors also tell a file whose magic was changed to please another tool."""
    return model.magic == b"PWRI" or "blk.0.ffn_down_t.weight" in model.tensors


def config_of(model: Gguf) -> Values:
    family, form = family_of(model)
    settings = GgufSettings(model, form.name)
    if "prism.hadamard.version" in model.settings:
        raise UnsupportedError(f"{model.name} has rotated weights (prism.hadamard). Run this file with llama.cpp.")
    settings.insist("pooling_type", 0, *_POOLINGS)
    settings.insist("attention.causal", True)
    if form.relu_up and not is_sparse(model):
        raise UnsupportedError(
            f"{model.name} is {form.name.title()} without its predictors. Use its .powerinfer.gguf file."
        )
    table = model.tensors.get("token_embd.weight")
    if table is None:
        raise CheckpointError(f"{model.name} has no weights, or lacks token_embd.weight. Name a model's GGUF file.")
    values = {
        "model_type": family.model_type,
        **form.config(settings),
        "vocab_size": table.shape[0],
        "tie_word_embeddings": not settings.has("output.weight"),
    }
    neutral = {
        "attention.value_length": settings.head_size,
        "attention.rope_pattern": [True] * settings.layers,
        "rope.scaling.yarn_log_multiplier": 0,
    }
    for key in sorted(settings.unread & neutral.keys()):  # only some families follow these
        settings.insist(key, neutral[key])
    for key in sorted(settings.unread & _OF_EXPERTS):
        settings.insist(key, 0, 1)
    values["architectures"] = [FAMILIES[values["model_type"]].class_name]
    if named := settings.get("hidden_activation"):
        values = with_activation(model, values, named)
    if settings.unread:
        keys = ", ".join(f"{form.name}.{key:.80}" for key in sorted(settings.unread)[:5])
        warn(f"{model.name} sets {keys}, which unstall does not act on. If its text is poor: {USE_ORIGINAL}")
    return with_activation(model, values, "relu") if is_sparse(model) else values


def pooling_of(model: Gguf) -> str | None:
    """Only a model that was made to embed has one."""
    given = model.settings.get(f"{family_of(model)[1].name}.pooling_type")
    return _POOLINGS.get(given) if isinstance(given, int) else None


def with_activation(model: Gguf, values: Values, activation: str) -> Values:
    family = FAMILIES.get(str(values.get("model_type"))) or family_of(model)[0]
    key = family.activation_key
    if key is None or (is_sparse(model) and activation != "relu"):
        raise ArgumentError(f"The activation of {model.name} cannot be changed. Leave out activation.")
    return {**values, key: "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation}


def warn_if_relu(model: Gguf, spec: ModelSpec) -> None:
    """llama.cpp's converter drops the activation, so a ReLU model's file looks like that of its SiLU original."""
    about = [value for key, value in model.settings.items() if key.startswith("general.") and "descr" not in key]
    assumed = next((layer.dense_mlp.activation for layer in spec.layers if layer.dense_mlp), "relu")
    if not assumed.startswith("relu") and _RELU.search(
        f"{model.name} {model.files.folder.name} {model.file_name} {about}"
    ):
        warn(
            f"{model.name} is named like a ReLU model, but a GGUF file does not say its activation, so it runs with "
            f"{assumed}. Load it with activation='relu' (--activation), or activation={assumed!r} if that is right."
        )
