"""`Step`: what to run now, and what comes back.

Prefill, a chunk of it, decode, a mixed batch, draft verification and scoring are all values of the one type.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unstall.ir.operands import Buffer
from unstall.ir.sampling import Sampling


@dataclass(frozen=True)
class Limits:
    page_size: int
    pages: int  # the scheduler may use ids 0 to pages - 1
    step_tokens: int
    step_draws: int  # also the most sequences in a step
    # `submit` returns before the step has run, a second step may be submitted meanwhile, and that step's tokens may
    # refer to the first one's draws. Otherwise tokens are never negative.
    runs_ahead: bool = False

    def rows(self, buffer: Buffer) -> int:
        return self.step_tokens if buffer.rows == "tokens" else self.step_draws


class Bias(NamedTuple):
    """Added to a few logits; minus infinity bans a token. No id comes twice."""

    token_ids: np.ndarray  # int32
    values: np.ndarray  # float32


class Draw(NamedTuple):
    """What is wanted from one row's logits.

    It carries no history for the penalties. A back end keeps each token's id in its KV slot, so the history is the
    sequence's slots up to this row, and includes tokens that the host has not read yet.
    """

    row: int  # index into `Step.tokens`
    sequence: int  # index into `Step.page_tables`
    sampling: Sampling
    key: int = 0  # 64 bits, for the noise
    prompt_length: int = 0
    bias: Bias | None = None
    mask: np.ndarray | None = None  # uint32; bit t % 32 of word t // 32 allows token t
    logprobs: int | None = None  # report the drawn token's log-probability, and this many likeliest tokens
    keep_logits: bool = False  # return the row as the model gave it
    keep_scores: bool = False  # return the row as it stood before the noise


class Step(NamedTuple):
    """The new tokens of one or more sequences, end to end. Every array is int32.

    Position p of sequence s lives in slot p % page_size of page `page_tables[s, p // page_size]`. A sequence's new
    tokens have consecutive positions, and every earlier position is already stored.
    """

    tokens: np.ndarray  # (tokens,); a negative value ~i stands for draw i of the step submitted just before
    positions: np.ndarray  # (tokens,)
    starts: np.ndarray  # (sequences + 1,); sequence s has tokens starts[s] to starts[s + 1]
    page_tables: np.ndarray  # (sequences, pages); padded with 0
    draws: tuple[Draw, ...] = ()  # by ascending row; none while a long prompt is being read
    copies: tuple[tuple[int, int], ...] = ()  # (source page, target page), made in order before anything else


def first_step(page: int) -> Step:
    """One token at the start of a sequence, to warm a back end up with."""
    zero = np.zeros(1, np.int32)
    return Step(zero, zero, np.arange(2, dtype=np.int32), np.full((1, 1), page, np.int32), (Draw(0, 0, Sampling()),))


class Logprobs(NamedTuple):
    """Under the model's own distribution, before any bias, penalty or temperature."""

    logprob: float
    top: dict[int, float]  # likeliest first


class Drawn(NamedTuple):
    """One draw's result. The rows are the caller's to keep: float32 NumPy arrays, or torch tensors on the device."""

    token: int
    logprobs: Logprobs | None = None
    logits: Any = None
    scores: Any = None
