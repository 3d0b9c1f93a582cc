"""`past_key_values`. A cache holds no keys or values here, only each row's tokens and a claim on the prefix cache.

They go into one of transformers' own caches, as its layers. So a cache that the caller made is updated in place, and
its own `crop`, `reorder_cache` and the like work.
"""

from typing import Any, NoReturn
from weakref import ref

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.engine.sequence import Claim
from unstall.hf.batch import Batch
from unstall.hf.rejections import rejection, unsupported
from unstall.hf.versions import CACHE_FIELD, CROP_0_KEEPS_ALL
from unstall.ir.spec import Attention, ModelSpec

CACHE_NAMES = ("past_key_values", "cache")  # the second is transformers' newer name

Heads = tuple[int, int] | None  # how many a layer's keys have, and their size. None without plain attention


@frozen
class Past:
    """What a cache has been fed. It never changes, so copies of a cache share it."""

    batch: Batch
    claims: tuple[Claim | None, ...]  # for each row; its text may go on further, after a crop

    @classmethod
    def unclaimed(cls, batch: Batch) -> "Past":
        return cls(batch, (None,) * batch.rows)

    def select(self, rows: np.ndarray) -> "Past":
        return Past(self.batch.select(rows), tuple(self.claims[row] for row in rows))

    def __deepcopy__(self, memo: Any) -> "Past":
        return self


def take_cache(keywords: dict[str, Any]) -> Any:
    """Remove the cache, under either name, from a call's keywords. None if there is none."""
    given = [cache for name in CACHE_NAMES if (cache := keywords.pop(name, None)) is not None]
    if len(given) > 1:
        raise ArgumentError("Both cache and past_key_values were given. Pass one of them.")
    return given[0] if given else None


def can_hold_past(cache: Any) -> bool:
    return isinstance(getattr(cache, "layers", None), list)


def read_past(cache: Any) -> Past | None:
    """None for an empty cache, or for none."""
    if cache is None:
        return None
    if can_hold_past(cache) and cache.layers and isinstance(cache.layers[0], _Layer):
        past = cache.layers[0].past
        return past if past and past.batch.width else None
    if not hasattr(cache, "get_seq_length") or cache.get_seq_length():
        raise unsupported(
            "past_key_values that it has not filled itself, as they do not say what their tokens were",
            "Pass the cache that this model returned, an empty DynamicCache(), or the whole text with no cache.",
        )
    return None


def write_past(cache: Any, past: Past, spec: ModelSpec) -> Any:
    """Into the caller's cache, or else a new one. Returns that cache."""
    if not can_hold_past(cache):
        cache = DynamicCache()
    if not cache.layers or not isinstance(cache.layers[0], _Layer):
        heads = [_heads(layer.mixer) for layer in spec.layers]
        first = _FirstLayer(heads[0], getattr(cache.layers[0], "max_cache_len", -1) if cache.layers else -1)
        cache.layers = [first, *(_Layer(each, first) for each in heads[1:])]
    cache.layers[0].past = past
    return cache


def hide_cache_in(output: Any, cache: Any) -> None:
    """As an attribute but not an item, so that a program that unpacks the output finds only what it asked for."""
    vars(output)[CACHE_FIELD] = cache


def weakly(claim: Claim | None) -> ref[Claim] | None:
    return ref(claim) if claim else None


def _heads(mixer: Any) -> Heads:
    return (mixer.kv_heads, mixer.head_size) if isinstance(mixer, Attention) else None


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise unsupported(
        "reading or writing a cache's keys and values, which stay in the engine",
        "Use its get_seq_length, crop, reorder_cache or copy.deepcopy, and pass it only to unstall's models.",
    )


class _OnlyShape:
    """Stands for a layer's keys or values, as many loops ask their shape for the length of the cache."""

    def __init__(self, *shape: int) -> None:
        self.shape = torch.Size(shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    __getitem__ = __setitem__ = __array__ = _refuse
    __torch_function__: Any = classmethod(_refuse)


class _Layer(CacheLayerMixin):
    """A cache passes each change to all its layers. Only the first makes it, and the others report its state."""

    is_sliding = False
    is_croppable = True

    def __init__(self, heads: Heads, first: "_FirstLayer") -> None:
        self._heads, self._first = heads, first

    def _stand_in(self) -> _OnlyShape | None:
        if self._heads is None:
            _refuse()
        count, size = self._heads
        return _OnlyShape(self.batch_size, count, self.get_seq_length(), size) if self.past else None

    keys = values = property(_stand_in, _refuse)

    def __getattr__(self, name: str) -> Any:
        if name in ("past", "max_cache_len"):
            return getattr(self._first, name)
        raise AttributeError(f"A layer of unstall's cache has no attribute {name!r}.")

    @property
    def is_initialized(self) -> bool:
        return self.past is not None

    @property
    def batch_size(self) -> int:
        return self.past.batch.rows if self.past else -1

    def get_seq_length(self) -> int:
        return self.past.batch.width if self.past else 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    get_max_cache_shape = get_max_length

    update = lazy_initialization = get_mask_sizes = _refuse

    def _leave_to_first(self, *arguments: Any, **keywords: Any) -> None:
        pass

    reset = crop = reorder_cache = batch_select_indices = batch_repeat_interleave = _leave_to_first


class _FirstLayer(_Layer):
    def __init__(self, heads: Heads, max_cache_len: int) -> None:
        self._heads = heads
        self.past: Past | None = None
        self.max_cache_len = max_cache_len  # of a `StaticCache`

    def reset(self) -> None:
        self.past = None

    def crop(self, length: Any) -> None:
        """To this length, or if it is negative, by that many tokens."""
        length = checks.whole_number("crop's length", length.item() if hasattr(length, "item") else length)
        if self.past and (length or not CROP_0_KEEPS_ALL):
            self.past = Past(self.past.batch.columns(slice(length)), self.past.claims)

    def batch_select_indices(self, indices: Any) -> None:
        if self.past:
            rows = self.past.batch.rows
            try:
                chosen = torch.arange(rows)[indices.cpu() if isinstance(indices, torch.Tensor) else indices]
            except IndexError as error:
                raise rejection(IndexError, f"The cache has {rows} rows: {error}") from None
            self.past = self.past.select(chosen.reshape(-1).numpy())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.past:
            self.past = self.past.select(
                np.arange(self.past.batch.rows).repeat(checks.whole_number("repeats", repeats, 1))
            )
