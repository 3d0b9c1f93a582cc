"""`accelerate`: unstall's `generate` on a model that transformers or PEFT has already loaded."""

import threading
from typing import Any

from unstall.core import checks
from unstall.core.errors import warn
from unstall.core.sizes import format_bytes
from unstall.hf.causal_lm import CausalLM
from unstall.hf.generating import generate
from unstall.hf.in_memory import checkpoint_of, fingerprint
from unstall.hf.keywords import RUNNING, device_name
from unstall.hf.runner import Runner
from unstall.load_options import LoadOptions


def accelerate(model: Any, **keywords: Any) -> Any:
    """Replace the model's `generate`, and return the model. The keywords are `unstall.load`'s, such as `quantize`.

    unstall runs on a copy of the weights, with any active LoRA merged in. Calling the model, training it and saving it
    stay with transformers, and `del model.generate, model.unstall_model` undoes the change.
    """
    checks.known_names("keyword", keywords, (*RUNNING, "device", "dtype"))
    if isinstance(model, CausalLM) and not keywords:
        return model
    model.generate = _Generate(model, keywords)
    placement = model.unstall_model.placement
    devices = " and ".join(sorted({part.device for part in placement.parts}))
    warn(
        f"accelerate keeps its own copy of the weights, {format_bytes(placement.weight_bytes)} on "
        f"{devices}, and a KV cache of up to {format_bytes(placement.cache_bytes)}, beside "
        f"transformers' {format_bytes(sum(weight.nbytes for weight in model.parameters()))}. To hold one copy, load "
        "with unstall.hf.AutoModelForCausalLM."
    )
    return model


class _Generate:
    """Follows the model: once its weights, device or active adapters have changed, it copies them again."""

    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        self._model = model
        self._keywords = keywords
        self._copying = threading.Lock()
        self._runner: Runner
        self._fingerprint: list[Any]
        self._copy()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return generate(self._model, self._current, *arguments, **keywords)

    def _current(self) -> Runner:
        with self._copying:
            if fingerprint(self._model) != self._fingerprint:
                warn("The model's weights or adapters have changed since accelerate, so it is copying them again.")
                self._fingerprint = []  # until a copy succeeds, as the old one is about to go
                self._runner.model.close()
                self._copy()
            return self._runner

    def _copy(self) -> None:
        model = self._model
        context = LoadOptions.checked(context=self._keywords.get("context")).context
        checkpoint = checkpoint_of(model, "accelerate's model", context)
        like = {"device": "cpu" if model.device.type != "cuda" else str(model.device), "dtype": model.dtype}
        in_bfloat16 = (checkpoint.stored_dtype, str(model.dtype)) == ("bfloat16", "torch.bfloat16")
        if self._keywords.get("quantize") or (in_bfloat16 and like["device"] == "cpu"):
            del like["dtype"]  # which would rule out lossless weights
        if "device" in self._keywords:
            like["device"] = device_name(self._keywords["device"])
        self._runner = Runner(checkpoint, LoadOptions.checked(**{**like, **self._keywords, "device": like["device"]}))
        self._fingerprint = fingerprint(model)
        model.unstall_model = self._runner.model
