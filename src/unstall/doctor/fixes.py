"""Fixes to paste, spelled for the way in which the model was loaded. Each is Python, or flags for the command."""

import json
from dataclasses import replace
from typing import Any

from unstall.doctor.records import GpuInfo, MachineInfo, Measurements

_ACCELERATE = "import unstall.hf; model = unstall.hf.accelerate(model{})"
_GPU_SHARE = 0.85  # of a GPU's free memory. The rest is for the KV cache and the activations
_COMPILE = 'model.generation_config.cache_implementation = "static"  # compiles steps'


def less_host_time(m: Measurements) -> str:
    if m.engine == "transformers":
        # transformers compiles by itself only on a GPU.
        return _to_unstall(m) if m.outlook is not None else _COMPILE if m.on_gpu else _BATCH[m.interface]
    if m.profile.calls > 1 and not m.on_gpu:
        return _reload(m, backend="native")
    if m.interface in ("drop-in", "accelerated"):
        return "model.generate(input_ids)  # without Python's logits processors or beams"
    return _BATCH[m.interface]


def use_the_cache(m: Measurements) -> str:
    if m.training:  # gradient checkpointing switches the cache off
        return "model.eval(); model.generate(input_ids, use_cache=True)"
    if m.cache_off:
        return "model.generate(input_ids, use_cache=True)"
    if m.outlook is not None:
        return _to_unstall(m) + "  # always caches"
    return _from_pretrained(m, "trust_remote_code=False", "transformers")  # its own code is the usual cause


def fit_on_the_device(m: Measurements) -> str:
    if _bits(m) == 4:
        return "# Free the GPU's memory, raise its budget, or choose a smaller model."
    if m.outlook is None:
        return _from_pretrained(m, "quantization_config=BitsAndBytesConfig(load_in_4bit=True)", "transformers")
    return _reload(replace(m, copyable=False), quantize="int4")  # a copy would need room beside the original


def use_the_gpu(gpu: GpuInfo, m: Measurements) -> str:
    if sum(part.bytes for part in m.weights) > _GPU_SHARE * (gpu.free_bytes or gpu.memory_bytes):
        if m.outlook is None:
            return _from_pretrained(m, 'device_map="auto"', "transformers")
        return _reload(replace(m, copyable=False), device="auto", quantize="int4")  # which splits it, if it must
    if m.interface in ("transformers", "drop-in") and m.copyable:
        return 'model = model.to("cuda")'
    return _reload(m, device="cuda")


def fast_quantization(m: Measurements) -> str:
    if m.engine == "unstall":
        return _reload(m, quantize=None)
    return _to_unstall(m) if m.outlook is not None else _from_pretrained(m, 'dtype="bfloat16"', "transformers")


def narrower_floats(machine: MachineInfo, m: Measurements) -> str:
    # GPUs before Ampere have no bfloat16 arithmetic.
    old = m.on_gpu and any(0 < float(gpu.capability or 0) < 8 for gpu in machine.cards)
    name = "float16" if old else "bfloat16"
    if m.interface in ("transformers", "drop-in") and m.copyable:
        return f"import torch; model = model.to(torch.{name})"
    return _reload(m, dtype=name)


def narrower_cache(m: Measurements) -> str:
    return _reload(m, kv_cache="int8")


def threads(m: Measurements, count: int) -> str:
    return f"torch.set_num_threads({count})" if m.engine == "transformers" else _reload(m, threads=count)


def past_the_limit(m: Measurements) -> str:
    if _bits(m) > 4 and m.outlook is not None:
        return _reload(m, quantize="int4")
    return _BATCH[m.interface]


_BATCH = {
    "command": "unstall serve MODEL  # requests that arrive together share steps",
    "library": "model.generate_batch(prompts)  # prompts share each step",
    **dict.fromkeys(
        ("drop-in", "accelerated", "transformers"),
        'model.generate(**tokenizer(prompts, return_tensors="pt", padding=True))',
    ),
}


def _bits(m: Measurements) -> int:
    """Of most of the weights. Encodings are named as in int4, Q4_K or bfloat16."""
    digits = "".join(character if character.isdecimal() else " " for character in m.encoding).split()
    return int(digits[0]) if digits else 16


def _to_unstall(m: Measurements) -> str:
    return _ACCELERATE.format("") if m.copyable else _reload(m)


def _reload(m: Measurements, **changes: Any) -> str:
    if m.interface == "command":
        return " ".join(f"--{name.replace('_', '-')} {value or 'none'}" for name, value in changes.items())
    kept = {"quantize": f"int{_bits(m)}"} if m.encoding in ("int4", "int8", "4-bit", "8-bit") else {}
    if m.encoding == "lossless" and "dtype" not in changes:
        kept["quantize"] = "lossless"
    if m.kv_cache != "auto":
        kept["kv_cache"] = m.kv_cache
    if m.has_adapter and not m.copyable:  # PEFT does not remember where it came from
        kept["adapter"] = "YOUR_ADAPTERS_FOLDER"
    keywords = _keywords(kept | changes)
    if m.interface == "accelerated" or (m.interface == "transformers" and m.copyable):
        return _ACCELERATE.format(f", {keywords}")
    if m.outlook is None:
        theirs = {"device_map" if name == "device" else name: value for name, value in changes.items()}
        return _from_pretrained(m, _keywords(theirs), "transformers")
    others = "\n# Keep your vram_budget or tensor_parallel." if m.engine == "unstall" and len(m.devices) > 1 else ""
    if m.interface == "library":
        return _call("unstall.load", _literal(m.name), keywords) + others
    return _from_pretrained(m, keywords, "unstall.hf") + others


def _from_pretrained(m: Measurements, keywords: str, module: str) -> str:
    names = "AutoModelForCausalLM, BitsAndBytesConfig" if "BitsAndBytes" in keywords else "AutoModelForCausalLM"
    call = _call("AutoModelForCausalLM.from_pretrained", "model.name_or_path", keywords)
    return call if m.interface == "drop-in" else f"from {module} import {names}\n{call}"


def _call(function: str, *arguments: str) -> str:
    listed = ", ".join(filter(None, arguments))
    line = f"model = {function}({listed})"
    return line if len(line) <= 76 else f"model = {function}(\n    {listed})"


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in values.items())


def _literal(value: Any) -> str:
    """Python source for a value, in which a checkpoint's name can only be text."""
    plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if plain else repr(value)
