"""The encoding that each back end holds each matrix in."""

from collections.abc import Mapping
from dataclasses import replace

from unstall.ir.encodings import INT4, INT6, INT8, Blocks, Encoding, FloatName, Floats, Precision
from unstall.placement.hardware import Device
from unstall.placement.settings import BackendSettings


def native_precision(settings: BackendSettings) -> Precision:
    precision = _precision(settings, Floats(settings.dtype or settings.stored_dtype), INT6)
    own = _kept(settings, precision, floats_too=settings.dtype is None)
    return replace(precision, own=own, skips_zeros=True)


def torch_precision(settings: BackendSettings, arithmetic: FloatName) -> Precision:
    """Floats take the type of the arithmetic, as both operands of a product must have one type."""
    precision = _precision(settings, Floats(arithmetic), INT8)
    return replace(precision, own=_kept(settings, precision, floats_too=False))


def precision_for(device: Device, settings: BackendSettings) -> Precision:
    if device.kernels == "native":
        return native_precision(settings)
    return torch_precision(settings, arithmetic(settings, device))


def arithmetic(settings: BackendSettings, device: Device) -> FloatName:
    """The type of a product's operands on the torch back end."""
    name = settings.dtype or settings.stored_dtype
    if not device.is_gpu or settings.dtype == "float32":
        return name
    return "float16" if device.best_effort else "bfloat16" if name == "float32" else name


def _precision(settings: BackendSettings, floats: Floats, int4_head: Blocks) -> Precision:
    quantised = {"int8": Precision(INT8, INT8, floats), "int4": Precision(INT4, int4_head, floats)}
    return quantised[settings.quantize] if settings.quantize else Precision(floats, floats, floats)


def _kept(settings: BackendSettings, precision: Precision, floats_too: bool) -> Mapping[str, Encoding]:
    """A file's own encodings stay, unless `quantize` asks for fewer bits or the parity mode for float32."""

    def stays(name: str, stored: Encoding) -> bool:
        wanted = precision.layers if name.startswith("layers.") else precision.head
        if isinstance(stored, Floats):
            return floats_too and settings.quantize is None
        return stored.bits <= wanted.bits if isinstance(wanted, Blocks) else settings.dtype != "float32"

    return {name: stored for name, stored in settings.stored.items() if stays(name, stored)}
