"""Loads a model for `unstall doctor --transformers`, as a script with the same wishes would."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from unstall.backends.devices import allowed_devices
from unstall.backends.native.host import available_memory
from unstall.cli.flags import LoadFlags
from unstall.core import extras
from unstall.core.errors import ArgumentError, CapacityError, UnstallError, UnsupportedError
from unstall.load_options import LoadOptions

_ACCELERATE = extras.Package("accelerate", "accelerate")
_BITSANDBYTES = extras.Package("bitsandbytes", "bitsandbytes")
_PEFT = extras.Package("peft", "peft")


def check_installed(flags: LoadFlags) -> None:
    extras.require("--transformers", extras.HF)
    if flags.name.lower().endswith(".gguf"):
        raise ArgumentError("transformers would decode a GGUF file to floats. Leave out --transformers.")
    if flags.cpu_moe or flags.n_cpu_moe:
        raise ArgumentError("transformers has no --cpu-moe or --n-cpu-moe. Leave that out, or --transformers.")
    if flags.cache_type == "int8":
        raise ArgumentError("transformers has no --kv-cache int8. Leave that out, or --transformers.")
    if LoadOptions.checked(quantize=flags.quantize).quantize == "lossless":
        raise ArgumentError("transformers has no --quantize lossless. Leave it out, which gives the same values.")
    if flags.quantize:
        extras.require("--transformers with --quantize", (_ACCELERATE, _BITSANDBYTES))
    if flags.adapter:
        extras.require("--transformers with --adapter", (_PEFT,))


def may_still_run(error: UnstallError) -> bool:
    """In transformers, though unstall refused it so."""
    return isinstance(error, UnsupportedError | CapacityError)


def load(flags: LoadFlags) -> Any:
    import torch
    import transformers

    from unstall.hf.keywords import BITSANDBYTES_FLAGS

    wishes = LoadOptions.checked(
        quantize=flags.quantize,
        dtype=flags.dtype,
        device=flags.device,
        threads=flags.threads,
        vram_budget=flags.vram_budget,
    )
    allowed = allowed_devices(wishes)
    device = allowed.device
    if wishes.threads:
        torch.set_num_threads(wishes.threads)
    keywords: dict[str, Any] = {"dtype": wishes.dtype or "auto", "revision": flags.revision, "trust_remote_code": False}
    if wishes.quantize:
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(**{BITSANDBYTES_FLAGS[wishes.quantize]: True})
    if find_spec("accelerate") and (wishes.quantize or device != "cpu"):
        keywords["device_map"] = "auto" if device != "cpu" and (allowed.spills or allowed.budget) else device
        if allowed.budget and device != "cpu":
            keywords["max_memory"] = {torch.device(device).index: allowed.budget, "cpu": available_memory()}
    transformers.logging.set_verbosity_error()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it has a remark for every product
    transformers.logging.disable_progress_bar()
    with _explained(flags.name):
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.name, **keywords)
        if flags.adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, flags.adapter)
        return model if "device_map" in keywords else model.to(device)


def tokenize(flags: LoadFlags, prompt: str) -> list[int]:
    import transformers

    source, revision = flags.tokenizer or flags.name, None if flags.tokenizer else flags.revision
    with _explained(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        return list(tokenizer.encode(prompt))


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise ArgumentError(
            f"transformers cannot load {source} without running its code, or at all ({cause}). Load it in your own "
            "script and pass it to unstall.diagnose, or leave out --transformers."
        ) from None
