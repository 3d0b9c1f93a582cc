"""Whether a transformers checkpoint is already quantised. That shows in its config, a file beside it, or its tensors.

Few checkpoints are, so the package that reads them is imported only for those.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from unstall.families.config import Config
from unstall.files.folder import Files
from unstall.files.recognise import refuse_quantised
from unstall.files.tensor_file import FLOATS, StoredTensor
from unstall.formats.transformers.mxfp4 import names_mxfp4

if TYPE_CHECKING:
    from unstall.formats.transformers.prequantised.quantisation import Quantisation

# Each quantiser's own config. Older checkpoints have no other, and some have keys only here.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_CODES = ("qweight", "weight_packed", "absmax")


def quantiser_settings(name: str, config: Mapping[str, Any], files: Files | None = None) -> dict[str, Any]:
    """With a `quant_method`. Empty if nothing declares one, or if it is gpt-oss's MXFP4, which needs no settings."""
    if names_mxfp4(config):
        return {}
    values = Config(name, config)
    settings = dict(values.section("quantization_config").values)
    if not settings and isinstance(older := config.get("compression_config"), Mapping):
        settings = {"quant_method": "compressed-tensors", **older}
    if not settings.get("quant_method"):
        if values.get("quantization"):
            refuse_quantised(name, "MLX")
        if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
            settings["quant_method"] = "bitsandbytes"
        elif "quant_algo" in settings or "producer" in settings:
            settings["quant_method"] = "modelopt"
    for file, method in _FILES.items():
        if files and str(settings.get("quant_method") or method).lower() == method and file in files.names():
            settings = {"quant_method": method, **(files.json(file) or {}), **settings}
    if settings and not settings.get("quant_method"):
        refuse_quantised(name, "an unnamed method")
    return settings


def quantisation_of(
    name: str, settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> "Quantisation | None":
    if not settings and not any(_holds_codes(key, tensor) for key, tensor in tensors.items()):
        return None
    from unstall.formats.transformers.prequantised.quantisation import Quantisation

    return Quantisation(name, settings)


def _holds_codes(key: str, tensor: StoredTensor) -> bool:
    return key.endswith(_CODES) or (key.endswith((".weight", "_proj")) and tensor.kind not in FLOATS)
