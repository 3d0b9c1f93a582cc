"""Language-model inference at the hardware's limit.

with unstall.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int4") as model:
    print(model.generate("Once upon a time", max_new_tokens=64).text)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unstall.core.errors import UnstallError, UnstallWarning

if TYPE_CHECKING:
    from unstall.api.loading import load
    from unstall.core.results import Chunk, Completion
    from unstall.core.tool_call import ToolCall
    from unstall.doctor import diagnose
    from unstall.model import Model

__all__ = ["Chunk", "Completion", "Model", "ToolCall", "UnstallError", "UnstallWarning", "diagnose", "load"]

# Imported at first use, so that `unstall --help` and programs that only sometimes generate start quickly.
_HOMES = {
    "Chunk": "core.results",
    "Completion": "core.results",
    "Model": "model",
    "ToolCall": "core.tool_call",
    "load": "api.loading",
    "diagnose": "doctor",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"unstall.{_HOMES[name]}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("unstall")
    if name in ("hf", "server"):
        return import_module(f"unstall.{name}")
    raise AttributeError(f"module 'unstall' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
