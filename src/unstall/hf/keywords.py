"""From the keywords of `from_pretrained` to unstall's own."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from unstall.backends.gpus import choose_device
from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.core.sizes import parse_bytes
from unstall.hf.rejections import unsupported
from unstall.ir.encodings import Quantize

RUNNING = (
    "quantize",
    "backend",
    "threads",
    "context",
    "cache_tokens",
    "kv_cache",
    "state_slots",
    "prefix_cache",
    "draft",
    "vram_budget",
    "n_cpu_moe",
    "cpu_moe",
    "tensor_parallel",
)
DESCRIBING = ("adapter", "tokenizer", "chat_template", "activation")
HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
# These choose how transformers loads or computes, never the result.
WITHOUT_EFFECT = (
    "trust_remote_code",
    "code_revision",
    "attn_implementation",
    "_attn_implementation",
    "attn_impl",
    "use_flash_attention_2",
    "init_device",
    "low_cpu_mem_usage",
    "offload_folder",
    "offload_state_dict",
    "offload_buffers",
    "use_safetensors",
    "weights_only",
    "resume_download",
    "use_kernels",
    "disable_mmap",
    "_fast_init",
    "llm_int8_threshold",
    "llm_int8_has_fp16_weight",
    "llm_int8_enable_fp32_cpu_offload",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
)
UNSUPPORTED = (
    "state_dict",
    "variant",
    "tp_plan",
    "from_tf",
    "from_flax",
    "proxies",
    "output_loading_info",
    "ignore_mismatched_sizes",
    "adapter_kwargs",
)

BITSANDBYTES_FLAGS: dict[Quantize, str] = {"int8": "load_in_8bit", "int4": "load_in_4bit"}

_ONLY_READ = ("gptq", "awq", "auto-round", "fp8", "fbgemm_fp8", "compressed-tensors")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_UNLIMITED = 2**62


def take(keywords: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Remove these names, and return those that were set."""
    return {name: keywords.pop(name) for name in names if name in keywords}


def take_source(source: Any, keywords: dict[str, Any]) -> Any:
    """With `gguf_file` folded in. As in transformers, that may be a path of its own."""
    if not (file := keywords.pop("gguf_file", None)):
        return source
    if not isinstance(file, str | os.PathLike):
        raise checks.refuse("gguf_file", file, "a file's name")
    return file if os.path.isfile(file) else f"{source}:{file}"


def take_hub(keywords: dict[str, Any]) -> dict[str, Any]:
    hub = {"token": keywords.pop("use_auth_token", None), **take(keywords, HUB)}
    return {name: value for name, value in hub.items() if value not in (None, "")}


def take_running(keywords: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """Keywords for `LoadOptions`, and the bytes that `max_memory` allows if all is on the CPU."""
    take(keywords, WITHOUT_EFFECT)
    for name, value in take(keywords, UNSUPPORTED).items():
        if value:
            raise unsupported(name, "Leave it out.")
    running = take(keywords, RUNNING)
    running["quantize"] = _quantize(keywords, running.get("quantize"))
    old_dtype = keywords.pop("torch_dtype", None)
    running["dtype"] = keywords.pop("dtype", None) or old_dtype
    limits = _limits(keywords.pop("max_memory", None))
    first, *others = _mapped_devices(keywords.pop("device_map", None))
    if others:
        warn("unstall chooses which layers go to each device that device_map names. unstall_model.placement shows it.")
        limits = {name: limits.get(name, _UNLIMITED) for name in (first, *others)}
    named = {first, device_name(keywords.pop("device", None))} - {"auto"}
    if len(named) > 1:
        raise ArgumentError(f"device and device_map disagree: {' and '.join(sorted(named))}. Give one of them.")
    device = named.pop() if named else "auto"
    if limits and device == "auto":
        gpus = [name for name, limit in limits.items() if name != "cpu" and limit]
        # One script serves machines with and without a GPU, and transformers skips the GPUs that are absent.
        usable = gpus and running.get("backend") != "native" and choose_device("auto") != "cpu"
        device = max(gpus, key=limits.__getitem__) if usable else "cpu"
    return {**running, "device": device, "allowances": limits}, limits.get("cpu") if device == "cpu" else None


def device_name(device: Any) -> str:
    """torch's ways to name a device, as text."""
    if isinstance(device, int) and not isinstance(device, bool):
        return "cpu" if device < 0 else f"cuda:{device}"
    if isinstance(device, torch.device) and device.type == "cpu":
        return "cpu"
    return "auto" if device is None else str(device).strip().lower()


def _mapped_devices(device_map: Any) -> list[str]:
    """GPUs come first."""
    places = set(map(device_name, device_map.values() if isinstance(device_map, Mapping) else [device_map]))
    if "disk" in places:
        raise unsupported("a device_map that puts layers on disk", "Use load_in_8bit or load_in_4bit to make it fit.")
    names = {"auto" if place in _STRATEGIES else usable_device(place) for place in places}
    return sorted(names, key=lambda name: (name == "cpu", name)) or ["auto"]


def usable_device(name: str) -> str:
    """Scripts pick Apple's GPU wherever torch sees one. Their tensors can stay there, with the model on the CPU."""
    if name.partition(":")[0] != "mps":
        return name
    warn("unstall has no back end for Apple's GPU, so the model runs on the CPU. Use device='cpu' to say so.")
    return "cpu"


def take_reading_config(keywords: dict[str, Any]) -> str | None:
    """The method of a `quantization_config` that only says how to run a quantised checkpoint, as by which kernels."""
    config = keywords.get("quantization_config")
    method = config.get("quant_method") if isinstance(config, Mapping) else getattr(config, "quant_method", None)
    if (name := getattr(method, "value", method)) not in _ONLY_READ:
        return None
    del keywords["quantization_config"]
    return str(name)


def cannot_quantise(method: Any) -> Exception:
    name = getattr(method, "value", method)
    return unsupported(f"{name} quantisation", "Load the unquantised checkpoint with load_in_4bit=True.")


def _quantize(keywords: dict[str, Any], ours: Any) -> Any:
    flags = take(keywords, tuple(BITSANDBYTES_FLAGS.values()))
    config = keywords.pop("quantization_config", None)
    if config is not None:
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise checks.refuse("quantization_config", config, "a BitsAndBytesConfig")
        settings = dict(config) if isinstance(config, Mapping) else config.to_dict()
        method = settings.get("quant_method", "bitsandbytes")
        if method == "mxfp4":  # decoding changes no value, so an MXFP4 checkpoint can stay as it is
            if not getattr(config, "dequantize", settings.get("dequantize")):  # `to_dict` leaves it out
                raise unsupported("quantising to MXFP4", "Leave it out: a checkpoint in MXFP4 runs as it is.")
        elif method != "bitsandbytes":
            raise cannot_quantise(method)
        if set(settings.get("llm_int8_skip_modules") or ()) - {"lm_head"}:
            raise unsupported("llm_int8_skip_modules", "Leave it out: unstall chooses each tensor's width.")
        flags = {name: flags.get(name) or settings.get(name) for name in BITSANDBYTES_FLAGS.values()}
    wanted: set[str] = {width for width, flag in BITSANDBYTES_FLAGS.items() if flags.get(flag)}
    if ours:
        wanted.add(str(ours).lower())
    if len(wanted) > 1:
        raise ArgumentError(f"The arguments ask for both {' and '.join(sorted(wanted))} weights. Choose one.")
    return wanted.pop() if wanted else None


def _limits(max_memory: Any) -> dict[str, int]:
    if max_memory is None:
        return {}
    if not isinstance(max_memory, Mapping):
        raise checks.refuse("max_memory", max_memory, "a dict such as {0: '20GiB', 'cpu': '64GiB'}")
    names = {key: device_name(int(key) if str(key).isdecimal() else key) for key in max_memory if key != "disk"}
    return {name: parse_bytes("Each size in max_memory", max_memory[key]) for key, name in names.items()}
