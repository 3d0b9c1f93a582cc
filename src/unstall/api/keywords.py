"""Checks the keywords of `load` that say how to run a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from unstall.backends.devices import AllowedDevices, local_rank, under_torchrun
from unstall.backends.gpus import choose_device
from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.sizes import parse_gibibytes
from unstall.formats.description import Description
from unstall.ir.encodings import FloatName, Quantize
from unstall.ir.spec import Alibi
from unstall.placement.settings import MAX_THREADS, BackendSettings

ModelName = str | os.PathLike[str]

MAX_TOKENS = 10**15  # far past any memory, and small enough to work out how far
MAX_RANKS = 256

_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


@dataclass(frozen=True)
class Keywords:
    """Checked, and with every "auto" settled that can be before there is a plan."""

    quantize: Quantize | None
    dtype: FloatName | None
    allowed: AllowedDevices
    threads: int | None
    context: int | None
    cache_tokens: int | None
    prefix_cache: bool
    draft: ModelName | Description | None

    def settings(self, description: Description) -> BackendSettings:
        spec = description.spec
        context = self.context or spec.context
        # Only ALiBi is made to reach past the length that it was trained on.
        if context > spec.context and not all(isinstance(layer.attention.position, Alibi) for layer in spec.layers):
            raise ArgumentError(
                f"context is {context}, but this model has positions for {spec.context} tokens. Lower it."
            )
        return BackendSettings(
            description.stored_dtype,
            context,
            self.quantize,
            self.dtype,
            self.allowed.device,
            self.threads,
            self.cache_tokens,
            stored=description.stored,
            context_asked=self.context is not None,
        )


def check_keywords(
    quantize: Any = None,
    dtype: Any = "auto",
    device: Any = "auto",
    backend: Any = "auto",
    threads: Any = None,
    context: Any = None,
    cache_tokens: Any = None,
    prefix_cache: Any = True,
    draft: Any = "auto",
    vram_budget: Any = None,
    tensor_parallel: Any = 1,
    allowances: Mapping[str, int] | None = None,
) -> Keywords:
    """`allowances` is transformers' `max_memory`, in bytes for each device."""
    quantize = checks.choice("quantize", "none" if quantize is None else quantize, ("none", *get_args(Quantize)))
    dtype = str("auto" if dtype is None else dtype).strip().lower().removeprefix("torch.")
    dtype = checks.choice("dtype", _DTYPE_SPELLINGS.get(dtype, dtype), ("auto", *get_args(FloatName)))
    backend = checks.choice("backend", "auto" if backend is None else backend, ("auto", "native", "torch"))
    budget = None if vram_budget is None else parse_gibibytes("vram_budget", vram_budget)
    ranks = 1 if tensor_parallel is None else checks.whole_number("tensor_parallel", tensor_parallel, 1, MAX_RANKS)
    asked = str("auto" if device is None else device).strip().lower()
    if backend == "native" and asked.startswith("cuda"):
        raise ArgumentError("backend='native' runs on the CPU. For a GPU, leave out backend.")
    own = local_rank()[0] if ranks > 1 and under_torchrun(ranks) else None
    device = choose_device("cpu" if backend == "native" and asked == "auto" else asked, own, launch=ranks == 1)
    if backend == "auto":
        backend = "native" if device == "cpu" else "torch"
    if not isinstance(draft, str | os.PathLike | Description | None):
        raise checks.refuse("draft", draft, "'auto', 'lookup', None, or a small model's hub name or folder")
    if isinstance(draft, str):
        draft = {"auto": "auto", "lookup": "lookup", "none": None}.get(draft.strip().lower(), draft)
    return Keywords(
        None if quantize == "none" else quantize,
        None if dtype == "auto" else dtype,
        AllowedDevices(backend, device, asked == "auto" or bool(allowances), budget, allowances or {}, ranks),
        None if threads is None else checks.whole_number("threads", threads, 1, MAX_THREADS),
        None if context is None else checks.whole_number("context", context, 2, MAX_TOKENS),
        None if cache_tokens is None else checks.whole_number("cache_tokens", cache_tokens, 2, MAX_TOKENS),
        checks.flag("prefix_cache", prefix_cache),
        draft,
    )
