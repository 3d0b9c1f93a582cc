"""The files that sentence-transformers saves beside a model: its modules, their settings and its prompts."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.families.config import MAX_CONTEXT, Config, is_number
from unstall.files.folder import Files, read_json, read_json_value
from unstall.files.shards import open_shards
from unstall.formats.embedding import Dense, EmbeddingSettings
from unstall.formats.transformers.config import CONFIG, MODULES

_ELSEWHERE = "Embed with sentence-transformers."
_MOST_MODULES = 16
_FOLDER = re.compile(r"\w[\w.-]{0,99}")
_CHAIN = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
_POOLED = "sentence_embedding"
_POOLING_FLAGS = {  # before one key named the mode
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


def read_settings(files: Files, saved_config: dict[str, Any], width: int, has_head: bool) -> EmbeddingSettings:
    """`width` is that of the model's last hidden states."""
    has_modules = MODULES in files.names()
    if has_head and not has_modules:
        return EmbeddingSettings()
    _refuse_own_code(files.name, saved_config)
    of_tokenizer = _settings(files, "tokenizer_config.json")
    # transformers 5 ignores this key beside a tokenizer.json. e5-mistral was trained with it, and pools that token.
    settings = EmbeddingSettings(adds_end=of_tokenizer.flag("add_eos_token"))
    if not has_modules:
        return settings
    modules = _modules(files)
    settings = _with_pooling(settings, _module_settings(files, modules[1][1]))
    dense = []
    for folder in [folder for kind, folder in modules if kind == "Dense"]:
        dense.append(_dense(files, folder, width))
        width = len(dense[-1].weight)
    settings = replace(settings, dense=tuple(dense), normalize=modules[-1][0] == "Normalize")
    settings = _with_tokenizing(settings, _settings(files, "sentence_bert_config.json"), of_tokenizer)
    return _with_prompts(settings, _settings(files, "config_sentence_transformers.json"), width)


def _refuse_own_code(name: str, config: dict[str, Any]) -> None:
    classes = config.get("auto_map")
    if isinstance(classes, dict) and "AutoModel" in classes:
        raise UnsupportedError(
            f"{name} embeds with code of its own ({classes['AutoModel']!r:.80}), which unstall never runs. Such code "
            f"usually makes attention bidirectional. {_ELSEWHERE} If it changes nothing, take auto_map out of {CONFIG}."
        )


def _settings(files: Files, name: str) -> Config:
    return Config(f"{files.name} ({name})", files.json(name) or {})


def _module_settings(files: Files, folder: str) -> Config:
    name = f"{folder}/{CONFIG}"
    return Config(f"{files.name} ({name})", read_json(files.fetch([name])[0]))


def _modules(files: Files) -> list[tuple[str, str]]:
    """Each one's class and folder, in the order in which they run."""

    def damaged(fault: str) -> NoReturn:
        raise CheckpointError(f"{MODULES} of {files.name} {fault}. Correct it or download it again.")

    listed = read_json_value(files.fetch([MODULES])[0])
    if not isinstance(listed, list) or not 0 < len(listed) <= _MOST_MODULES:
        damaged(f"is not a list of 1 to {_MOST_MODULES} modules")
    modules: list[tuple[str, str]] = []
    for entry in listed:
        kind, folder = (entry.get("type"), entry.get("path")) if isinstance(entry, dict) else (None, None)
        if not isinstance(kind, str) or not isinstance(folder, str):
            damaged("has a module with no type or no path")
        if modules and not _FOLDER.fullmatch(folder):
            damaged(f"names {folder!r:.80}, which is no folder of the checkpoint")
        # The package has moved its classes between releases. Any other package's is the checkpoint's own code.
        kind = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else repr(kind)
        modules += [] if kind == "Dropout" else [(kind, folder)]
    if not _CHAIN.fullmatch(" ".join(kind for kind, _ in modules)):
        raise UnsupportedError(
            f"{files.name} has the modules {', '.join(kind[:80] for kind, _ in modules)}. unstall runs a Transformer "
            f"and a Pooling, then any Dense ones and a Normalize. {_ELSEWHERE}"
        )
    return modules


def _with_pooling(settings: EmbeddingSettings, config: Config) -> EmbeddingSettings:
    modes = config.get("pooling_mode") or [mode for key, mode in _POOLING_FLAGS.items() if config.flag(key)] or "mean"
    pooling = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    return replace(
        settings,
        pooling="last" if pooling == "lasttoken" else pooling,
        pools_prompt=config.flag("include_prompt", True),
    )


def _dense(files: Files, folder: str, width: int) -> Dense:
    config = _module_settings(files, folder)
    package, _, activation = str(config.get("activation_function", "torch.nn.Tanh")).rpartition(".")
    if not package.startswith("torch.") or activation not in _ACTIVATIONS:
        config.refuse("activation_function", _ELSEWHERE)
    for key, usual in (("use_residual", False), ("module_input_name", _POOLED), ("module_output_name", _POOLED)):
        if config.get(key, usual) != usual:
            config.refuse(key, _ELSEWHERE)

    names = [f"{folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
    name = next(filter(files.is_local, names), None) or files.first(names) or names[0]
    tensors, rows = open_shards(files.fetch([name])), config.count("out_features")

    def read(key: str, *shape: int) -> np.ndarray:
        if key not in tensors or tuple(tensors[key].shape) != shape:
            raise CheckpointError(f"{name} of {files.name} has no {key} of shape {shape}. Download it again.")
        return tensors[key].read(0, rows).astype(np.float32)

    weight = read("linear.weight", rows, width)
    bias = read("linear.bias", rows) if config.flag("bias", True) else np.zeros(rows, np.float32)
    return Dense(weight, bias, _ACTIVATIONS[activation])


def _with_tokenizing(settings: EmbeddingSettings, config: Config, of_tokenizer: Config) -> EmbeddingSettings:
    for key in ("config_args", "config_kwargs", "query_expansion"):
        if config.get(key):
            config.refuse(key, _ELSEWHERE)
    overrides = {**config.section("tokenizer_args").values, **config.section("processor_kwargs").values}
    # Newer releases keep the length with the tokenizer, where a huge number stands for none.
    longest = of_tokenizer.with_values(overrides).get("model_max_length")
    longest = int(longest) if is_number(longest) and 1 <= longest <= MAX_CONTEXT else None
    modalities, chat = config.section("modality_config").values, None
    if "message" in modalities:
        variables = config.section("processing_kwargs").section("chat_template").values
        chat = {"add_generation_prompt": False, **variables}
    return replace(
        settings,
        max_tokens=config.optional_count("max_seq_length") or longest,
        lower_case=config.flag("do_lower_case"),
        adds_end=bool(overrides.get("add_eos_token", settings.adds_end)),
        chat=chat,
        frames_chat="image" in modalities,  # a processor of images does so, and a tokenizer alone does not
    )


def _with_prompts(settings: EmbeddingSettings, config: Config, width: int) -> EmbeddingSettings:
    prompts = {name: prompt or "" for name, prompt in config.section("prompts").values.items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        config.reject("prompts", "an object of texts")
    default = config.get("default_prompt_name")
    if default is not None and default not in list(prompts):
        config.reject("default_prompt_name", "the name of one of its prompts")
    kept = config.optional_count("truncate_dim")
    return replace(
        settings, prompts=prompts, default_prompt=prompts.get(default, ""), dimensions=kept and min(kept, width)
    )
