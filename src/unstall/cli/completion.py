"""What the shell offers for a flag's value. Typer itself completes the commands and the flags' names."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path

_WORDS = {
    "quantize": ("lossless", "int8", "int4"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "device": ("auto", "cpu", "cuda"),
    "backend": ("auto", "native", "torch"),
    "activation": ("relu",),
    "action": ("list", "clear"),
}
_MODELS = {"source": (), "model": (), "tokenizer": (), "adapter": (), "draft": ("auto", "lookup", "mtp", "none")}


def with_completion(command: Callable[..., None]) -> Callable[..., None]:
    """Where nothing is offered, the shell goes on to the names of files."""
    for name, parameter in inspect.signature(command).parameters.items():
        if name in _WORDS or name in _MODELS or name == "gpu":
            for flag in getattr(parameter.annotation, "__metadata__", ()):
                flag.autocompletion = _completer(partial(_values, name))
    return command


def _completer(values: Callable[[], list[str]]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [value for value in values() if value.startswith(incomplete)]

    return complete


def _values(name: str) -> list[str]:
    if name in _WORDS:
        return list(_WORDS[name])
    if name == "gpu":
        from unstall.placement.catalogue import GPUS

        return [gpu.name.lower().replace(" ", "-") for gpu in GPUS]
    from huggingface_hub.constants import HF_HUB_CACHE

    downloaded = (folder.name.split("--")[1:] for folder in Path(HF_HUB_CACHE).glob("models--*"))
    return [*_MODELS[name], *sorted("/".join(parts) for parts in downloaded)]
