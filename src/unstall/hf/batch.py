"""A padded matrix of ids, as transformers takes it, and the bare prompts that the engine takes."""

from typing import Any

import numpy as np
import torch

from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.hf.rejections import rejection

_CPU = torch.device("cpu")


class _EmptyInput(RuntimeError, IndexError):
    """Which of the two transformers raises depends on its version."""


@frozen
class Batch:
    ids: np.ndarray  # (rows, width), int64
    real: np.ndarray  # (rows, width); False at padding
    device: torch.device  # the input's, where the outputs go

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def prompts(self) -> list[list[int]]:
        return [ids[real].tolist() for ids, real in zip(self.ids, self.real, strict=True)]

    def lengths(self) -> list[int]:
        return [sum(row) for row in self.real.tolist()]

    def repeated(self, times: int) -> "Batch":
        """The copies of a row are adjacent."""
        return Batch(self.ids.repeat(times, 0), self.real.repeat(times, 0), self.device)

    def select(self, rows: np.ndarray) -> "Batch":
        return Batch(self.ids[rows], self.real[rows], self.device)

    def columns(self, which: slice) -> "Batch":
        return Batch(self.ids[:, which], self.real[:, which], self.device)

    def followed_by(self, other: "Batch") -> "Batch":
        return Batch(np.concatenate([self.ids, other.ids], 1), np.concatenate([self.real, other.real], 1), other.device)

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.copy()).to(self.device)

    def stack(self, rows: list[Any], shape: tuple[int, ...] = (-1,)) -> torch.Tensor:
        """The rows that a back end kept, as one float32 tensor. `shape` is that of all but its last axis."""
        if isinstance(rows[0], np.ndarray):  # shaped by numpy, as a torch op costs tens of microseconds after a step
            stacked = torch.from_numpy(_stacked(rows).reshape(*shape, len(rows[0])))
            return stacked if self.device == _CPU else stacked.to(self.device)
        for row in rows if rows[0].is_cuda else ():  # or the next step could reuse it before this stream has read it
            row.record_stream(torch.cuda.current_stream(row.device))
        return torch.stack(rows).to(self.device).unflatten(0, shape)


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """With no copy, if they are one step's whole result, in order."""
    if len(rows) == 1:
        return rows[0]
    whole = rows[0].base
    if isinstance(whole, np.ndarray) and whole.dtype == rows[0].dtype and whole.shape == (len(rows) * len(rows[0]),):
        places = whole.reshape(len(rows), -1)
        if all(row.ctypes.data == place.ctypes.data for row, place in zip(rows, places, strict=True)):
            return places
    return np.stack(rows)


def read_batch(
    input_ids: Any, attention_mask: Any, vocabulary: int, padding: int | None = None, empty_rows: bool = False
) -> Batch:
    """With no mask, the id `padding` marks what to leave out. With `empty_rows`, a row may be all padding."""
    if not isinstance(input_ids, torch.Tensor):
        cure = "Unpack it with **." if hasattr(input_ids, "keys") else "Tokenize with return_tensors='pt'."
        raise rejection(AttributeError, f"input_ids must be a tensor, not a {type(input_ids).__name__}. {cure}")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise rejection(RuntimeError, f"input_ids must hold int64 or int32 token ids, not {input_ids.dtype}.")
    if input_ids.ndim != 2:
        kind = IndexError if input_ids.ndim < 2 else ValueError
        raise rejection(kind, f"input_ids must have the shape (rows, tokens), not {tuple(input_ids.shape)}.")
    if not input_ids.numel():
        raise rejection(_EmptyInput, "input_ids is empty. Give at least one token to continue from.")
    ids = (input_ids if input_ids.is_cpu else input_ids.cpu()).numpy().astype(np.int64)
    if attention_mask is None:
        real = np.ones(ids.shape, bool) if padding is None else ids != padding
    elif not isinstance(attention_mask, torch.Tensor):
        raise rejection(AttributeError, f"attention_mask must be a tensor, not a {type(attention_mask).__name__}.")
    elif attention_mask.shape != input_ids.shape:
        raise ArgumentError(f"attention_mask has the shape {tuple(attention_mask.shape)}, and input_ids {ids.shape}.")
    else:
        real = attention_mask.cpu().bool().numpy().copy()
    if not empty_rows:
        real[:, -1] |= ~real.any(1)  # an empty text in a batch has nothing but its padding to start from
    try:
        checks.token_ids("input_ids", ids[real], vocabulary)
    except ArgumentError as error:
        raise rejection(IndexError, f"{error} Is the tokenizer this model's own?") from None
    return Batch(ids, real, input_ids.device)
