"""What the planner and the back ends are told: `LoadOptions`, settled for one checkpoint on one device."""

from collections.abc import Mapping
from dataclasses import field

from unstall.core.frozen import frozen
from unstall.ir.encodings import Encoding, FloatName, Quantize
from unstall.ir.spec import ModelSpec
from unstall.ir.stores import KvCache, StoreEncoding


@frozen
class DraftHeadSettings:
    spec: ModelSpec
    stored: Mapping[str, Encoding] = field(hash=False)


@frozen
class BackendSettings:
    stored_dtype: FloatName  # the checkpoint's own
    context: int  # no sequence is longer
    quantize: Quantize | None = None
    dtype: FloatName | None = None  # None: the back end's choice. "float32" is the parity mode
    device: str = "cpu"  # or "cuda:N"
    threads: int | None = None
    cache_tokens: int | None = None  # None: a bounded share of what the weights leave
    # What the file has for each matrix, named as in `Precision.stored`. Empty where `stored_dtype` says it all.
    stored: Mapping[str, Encoding] = field(default_factory=dict, hash=False)
    context_asked: bool = False  # the user set it, so a split leaves room for all of it
    state_slots: int | None = None  # None: in proportion to the KV cache
    n_cpu_moe: int = 0  # the experts of this many first layers stay in RAM, whatever room a GPU has
    kv_cache: KvCache = "auto"
    lossless_by_default: bool = False  # with no `quantize`, the native back end holds bfloat16 in 12 bits
    draft_head: DraftHeadSettings | None = None  # it goes where the model's head does

    @property
    def cache_encoding(self) -> StoreEncoding:
        if self.kv_cache == "int8":
            return "int8"
        return "float32" if self.dtype == "float32" else "operand"
