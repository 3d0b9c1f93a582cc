"""How a call's ids, mask and positions go on from its cache.

The engine knows a row only as its real tokens, in order. Whatever would give them another meaning is refused.
"""

from typing import Any

import numpy as np
import torch

from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.hf.batch import Batch, read_batch
from unstall.hf.past import Past
from unstall.hf.rejections import rejection, unsupported


def read_continuation(past: Past, input_ids: Any, mask: Any, vocabulary: int) -> tuple[Batch, Batch]:
    """The cached columns as this mask leaves them, and the new ones. A mask may cover only the new ones."""
    cached = past.batch
    if _is_matrix(input_ids):
        _check_rows(past, len(input_ids))
        width = cached.width + input_ids.shape[1]
        if _is_matrix(mask) and mask.shape != input_ids.shape:
            # A mask for a `StaticCache` may be as long as that cache.
            if len(mask) != cached.rows or mask.shape[1] < width or mask[:, width:].any():
                raise ArgumentError(
                    f"attention_mask has the shape {tuple(mask.shape)}, but with the {cached.width} tokens in the "
                    f"cache it must have {(cached.rows, width)}. Add a column for each new token, and pass as "
                    "input_ids only the tokens that the cache lacks."
                )
            cached = _masked(cached, mask[:, : cached.width].cpu().bool().numpy().copy())
            mask = mask[:, cached.width : width]
    return cached, read_batch(input_ids, mask, vocabulary, empty_rows=True)


def read_prompts(
    past: Past | None, input_ids: Any, mask: Any, vocabulary: int, padding: int | None, copies: int
) -> tuple[Batch, Past]:
    """For `generate`: its input, and the whole texts. The input is those, unless a longer mask covers the cache too."""
    if past and _is_matrix(input_ids) and past.batch.rows == len(input_ids) * copies:
        past = past.select(np.arange(0, past.batch.rows, copies))  # transformers wants a row for each copy
    if past and _is_matrix(input_ids) and _is_matrix(mask) and mask.shape[1] > input_ids.shape[1]:
        cached, batch = read_continuation(past, input_ids, mask, vocabulary)
        whole = cached.followed_by(batch)
        if not whole.real.any(1).all():
            raise ArgumentError("A row is all padding, in the cache and in input_ids. Give it a token.")
        return batch, Past(whole, past.claims)
    batch = read_batch(input_ids, mask, vocabulary, padding)
    if not past:
        return batch, Past.unclaimed(batch)
    _check_rows(past, batch.rows)
    cached = past.batch
    if batch.width < cached.width or (batch.ids[:, : cached.width] != cached.ids)[cached.real].any():
        warn(
            "input_ids does not begin with the tokens in the cache, so generate goes by input_ids alone. Pass the "
            "whole text, and to use a prefix again, a copy.deepcopy of its cache."
        )
    return batch, Past(batch, past.claims)


def check_positions(whole: Batch, cached: int, position_ids: Any, cache_position: Any) -> None:
    """`whole` has `cached` columns and then the new ones. Positions may count all columns, or only real tokens."""
    if position_ids is None and cache_position is None:
        return
    columns, real = np.arange(cached, whole.width), whole.real[:, cached:]
    if cache_position is not None and not np.array_equal(_array("cache_position", cache_position).ravel(), columns):
        raise unsupported(
            f"a cache_position other than the next ones, {cached} to {whole.width - 1}",
            "To write over a cache's last tokens, crop it first.",
        )
    if position_ids is None:
        return
    given, counted = _array("position_ids", position_ids), whole.real.cumsum(1)[:, cached:] - 1
    if given.shape not in (real.shape, (1, len(columns)), columns.shape):
        raise ArgumentError(f"position_ids has the shape {given.shape}, and input_ids {real.shape}.")
    if not any((given == usual)[real].all() for usual in (counted, np.broadcast_to(columns, real.shape))):
        raise unsupported(
            "position_ids that do not count each row's tokens from 0, the cached ones included",
            "Leave them out. Give packed texts a row each.",
        )


def _check_rows(past: Past, rows: int) -> None:
    if past.batch.rows != rows:
        raise rejection(
            RuntimeError,
            f"The cache has {past.batch.rows} rows, and input_ids {rows}. Match them with the cache's "
            "batch_repeat_interleave or batch_select_indices.",
        )


def _masked(cached: Batch, real: np.ndarray) -> Batch:
    """A mask may take back a row's last tokens, as a crop does."""
    if np.array_equal(real, cached.real):
        return cached
    if (real & ~cached.real).any() or (real.cumsum(1) != cached.real.cumsum(1))[real].any():
        raise unsupported(
            "an attention_mask that shows a cache's padding, or hides tokens that later ones have attended to",
            "Extend the mask of the call before, or start a new cache.",
        )
    return Batch(cached.ids, real, cached.device)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2


def _array(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        raise checks.refuse(name, value, "a tensor")
    return value.cpu().numpy()
