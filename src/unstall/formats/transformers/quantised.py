"""The one place that recognises, and refuses, a transformers checkpoint whose weights are already quantised.

A quantiser shows in the config, in a file beside it, or only in the tensors. Only gpt-oss's MXFP4 is let through.
"""

from collections.abc import Collection, Mapping
from typing import Any

from unstall.families.config import Config
from unstall.files import recognise
from unstall.files.tensor_file import FLOATS, StoredTensor
from unstall.formats.transformers.mxfp4 import names_mxfp4
from unstall.ir.weights import Source

_BY_METHOD = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8"}
_BY_FILE = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}  # from before configs said so
_BY_TENSOR = {"qweight": "GPTQ or AWQ", "SCB": "bitsandbytes", "absmax": "bitsandbytes", "biases": "MLX"}


def refuse_quantised(
    name: str, config: Mapping[str, Any], tensors: Mapping[str, Source], file_names: Collection[str] = ()
) -> None:
    named = None if names_mxfp4(config) else _named_in(Config(name, config))
    method = named or _named_by_a_file(file_names) or _shown_by(tensors)
    if method:
        recognise.refuse_quantised(name, method)


def _named_in(config: Config) -> str | None:
    settings = config.section("quantization_config")
    if method := settings.get("quant_method"):
        return _BY_METHOD.get(str(method).lower(), str(method))
    if config.get("quantization"):
        return "MLX"
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return "bitsandbytes"
    return "an unnamed method" if settings.values else None


def _named_by_a_file(file_names: Collection[str]) -> str | None:
    return next((method for name, method in _BY_FILE.items() if name in file_names), None)


def _shown_by(tensors: Mapping[str, Source]) -> str | None:
    for name in tensors:
        if method := _BY_TENSOR.get(name.rpartition(".")[2]):
            return method
    for name, tensor in tensors.items():
        if name.endswith(".weight") and isinstance(tensor, StoredTensor) and tensor.kind not in FLOATS:
            return "FP8" if tensor.kind.startswith("F8") else f"weights of type {tensor.kind:.20}"
    return None
