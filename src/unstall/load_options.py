"""`LoadOptions`: all that a user can ask of a load. `unstall.load` explains each keyword."""

import os
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, Literal, get_args

from unstall.core import checks
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.core.sizes import parse_gibibytes
from unstall.ir.encodings import FloatName, Quantize
from unstall.ir.spec import Activation
from unstall.ir.stores import KvCache

ModelName = str | os.PathLike[str]

MAX_THREADS = 1024
MAX_TOKENS = 10**15  # far past any memory, and small enough to work out how far
MAX_SLOTS = 2**16
MAX_RANKS = 256

_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
# llama.cpp's and vLLM's names.
_KV_CACHE_SPELLINGS = {"q8_0": "int8", **dict.fromkeys(("f16", "fp16", "float16", "bf16", "bfloat16"), "auto")}


@frozen
class LoadOptions:
    """Only wishes: nothing here depends on the checkpoint or on the machine."""

    quantize: Quantize | None = None
    dtype: FloatName | None = None  # None: the back end's choice. "float32" is the parity mode
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    context: int | None = None
    cache_tokens: int | None = None  # None: a bounded share of what the weights leave
    kv_cache: KvCache = "auto"
    state_slots: int | None = None  # None: in proportion to the KV cache
    prefix_cache: bool = True
    draft: ModelName | None = "auto"
    vram_budget: int | None = None  # in bytes
    n_cpu_moe: int = 0
    cpu_moe: bool = False
    tensor_parallel: int = 1
    adapter: ModelName | Literal[False] | None = None  # None: the checkpoint's own, if it has one
    tokenizer: ModelName | None = None
    chat_template: ModelName | None = None
    revision: str | None = None
    activation: Activation | None = None
    # Only the drop-in sets these.
    allowances: Mapping[str, int] = field(default_factory=dict, hash=False)  # `max_memory`, in bytes for each device
    config: Mapping[str, Any] | None = field(default=None, hash=False)  # in place of the checkpoint's
    hub: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)  # token, cache_dir and the like

    @classmethod
    def checked(cls, **keywords: Any) -> "LoadOptions":
        """From keywords as users write them. Names of files are checked when the files are opened."""
        given = {name: value for name, value in keywords.items() if value is not None or name in _NONE_IS_A_VALUE}
        options = cls(
            **{name: _CHECKS[name](name, value) if name in _CHECKS else value for name, value in given.items()}
        )
        if options.backend == "native" and options.device.startswith("cuda"):
            raise ArgumentError("backend='native' runs on the CPU. For a GPU, leave out backend.")
        if (options.cpu_moe or options.n_cpu_moe) and options.tensor_parallel > 1:
            raise ArgumentError(
                f"{options.cpu_moe_keyword} keeps experts in RAM, and tensor_parallel shards them over the GPUs. "
                "Choose one: with tensor_parallel=1, several GPUs still share the layers."
            )
        if options.draft == "mtp" and options.tensor_parallel > 1:
            raise UnsupportedError(
                "draft='mtp' shares the model's head, and tensor_parallel shards that. Use draft='lookup' or a small "
                "model; or tensor_parallel=1, with which several GPUs still share the layers."
            )
        return options

    @property
    def cpu_moe_keyword(self) -> str:
        return "cpu_moe" if self.cpu_moe else "n_cpu_moe"

    @property
    def draft_model(self) -> ModelName | None:
        return None if self.draft in ("auto", "lookup", "mtp") else self.draft


def _quantize(name: str, value: Any) -> str | None:
    chosen = checks.choice(name, value, ("none", *get_args(Quantize)))
    return None if chosen == "none" else chosen


def _dtype(name: str, value: Any) -> str | None:
    spelt = str(value).strip().lower().removeprefix("torch.")
    chosen = checks.choice(name, _DTYPE_SPELLINGS.get(spelt, spelt), ("auto", *get_args(FloatName)))
    return None if chosen == "auto" else chosen


def kv_cache_named(name: str, value: Any) -> KvCache:
    spelt = str(value).strip().lower().removeprefix("torch.")
    return checks.choice(name, _KV_CACHE_SPELLINGS.get(spelt, spelt), get_args(KvCache))


def _draft(name: str, value: Any) -> ModelName | None:
    if not isinstance(value, str | os.PathLike | None):
        raise checks.refuse(name, value, "'auto', 'lookup', 'mtp', None, or a small model's hub name or folder")
    words = {"auto": "auto", "lookup": "lookup", "mtp": "mtp", "none": None}
    return words.get(value.strip().lower(), value) if isinstance(value, str) else value


def _adapter(name: str, value: Any) -> Any:
    """A command line has no way to write False."""
    is_none = isinstance(value, str) and value.strip().lower() == "none" and not os.path.isdir(value)
    return False if is_none else value


_NONE_IS_A_VALUE = ("draft", "prefix_cache")  # for any other keyword, it stands for the default
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "quantize": _quantize,
    "dtype": _dtype,
    "device": lambda name, value: str(value).strip().lower(),
    "backend": lambda name, value: checks.choice(name, value, ("auto", "native", "torch")),
    "threads": lambda name, value: checks.whole_number(name, value, 1, MAX_THREADS),
    "context": lambda name, value: checks.whole_number(name, value, 2, MAX_TOKENS),
    "cache_tokens": lambda name, value: checks.whole_number(name, value, 2, MAX_TOKENS),
    "kv_cache": kv_cache_named,
    "state_slots": lambda name, value: checks.whole_number(name, value, 2, MAX_SLOTS),
    "prefix_cache": checks.flag,
    "draft": _draft,
    "vram_budget": parse_gibibytes,
    "n_cpu_moe": lambda name, value: checks.whole_number(name, value, 0),
    "cpu_moe": checks.flag,
    "tensor_parallel": lambda name, value: checks.whole_number(name, value, 1, MAX_RANKS),
    "adapter": _adapter,
    "activation": lambda name, value: checks.choice(name, value, ("silu", "relu", "gelu", "gelu_tanh")),
}
