"""`Step`: what to run now, and what comes back.

Prefill, a chunk of it, decode, a mixed batch, draft verification and scoring are all values of the one type.
"""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from typing import Any, Final, Literal, NamedTuple

import numpy as np

from unstall.core.frozen import frozen
from unstall.ir.operands import Buffer
from unstall.ir.sampling import Sampling
from unstall.ir.stores import SlotStore, Store, window_tokens

MAX_PAGES = 2**24
NO_PAGE = -1  # in a page table, where the step reads nothing
NO_SLOT = -1

# Of units of state. A pool of pages goes by its window, and None is the one that keeps every position.
Pool = int | Literal["slots"] | None
SLOTS: Final = "slots"
_FIRST_TOKENS, _FIRST_SLOTS = 1024, 8  # of a cache that grows


@frozen
class Limits:
    page_size: int
    pages: int  # the scheduler may use ids 0 to pages - 1
    step_tokens: int
    step_draws: int  # also the most sequences in a step
    # `submit` returns before the step has run, a second step may be submitted meanwhile, and that step's tokens may
    # refer to the first one's draws. Otherwise tokens are never negative.
    runs_ahead: bool = False
    # The stores with one of these windows have a smaller pool of their own, of this many pages. All others use `pages`.
    windows: Mapping[int, int] = field(default_factory=dict)
    slots: int = 0  # in each slot store; the scheduler may use 0 to slots - 1
    snapshots: int = 0  # how many of them may be kept for later prompts while no sequence holds them
    grows: bool = False  # the counts above are ceilings. Only `at_start` is there until `Backend.grow` gives more

    def with_cache(self, tokens: int, stores: Iterable[Store], context: int) -> "Limits":
        """With the pools that these stores need, for a KV cache of this many tokens."""
        pages = min(-(-tokens // self.page_size), MAX_PAGES)
        sizes = window_tokens(stores, pages * self.page_size, context)
        return replace(self, pages=pages, windows={window: size // self.page_size for window, size in sizes.items()})

    def pool_of(self, window: int | None) -> int | None:
        """The pool of pages that a store with this window is in."""
        return window if window in self.windows else None

    @property
    def pools(self) -> dict[int | None, int]:
        """The pages in each."""
        return dict([(None, self.pages), *self.windows.items()])

    @property
    def ceilings(self) -> dict[Pool, int]:
        """The pages or slots in each pool."""
        slots: list[tuple[Pool, int]] = [(SLOTS, self.slots)] if self.slots else []
        return dict([*self.pools.items(), *slots])

    @property
    def at_start(self) -> dict[Pool, int]:
        if not self.grows:
            return self.ceilings
        pages = _FIRST_TOKENS // self.page_size
        return {pool: min(units, _FIRST_SLOTS if pool == SLOTS else pages) for pool, units in self.ceilings.items()}

    def stores_in(self, pool: int | None, stores: Iterable[Store]) -> list[Store]:
        return [store for store in stores if not isinstance(store, SlotStore) and self.pool_of(store.window) == pool]

    def rows(self, buffer: Buffer) -> int:
        return self.step_tokens if buffer.rows == "tokens" else self.step_draws


class Bias(NamedTuple):
    """Added to a few logits; minus infinity bans a token. No id comes twice."""

    token_ids: np.ndarray  # int32
    values: np.ndarray  # float32


class Draw(NamedTuple):
    """What is wanted from one row's logits.

    It carries no history for the penalties. A back end keeps each token's id in its `History` store, so the history
    is the sequence's slots up to this row, and includes tokens that the host has not read yet.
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


class Tap(NamedTuple):
    """Which rows' hidden states are wanted.

    Depth d is the residual stream after d layers. After the last layer it has been through all but the head.
    """

    rows: range  # of `Step.tokens`
    depths: tuple[int, ...]


class Paging(NamedTuple):
    """Where a step finds one pool's pages."""

    tables: np.ndarray  # (sequences, pages)
    copies: tuple[tuple[int, int], ...] = ()


class Slots(NamedTuple):
    """Where a step finds and leaves its slot stores' states. It never writes a slot that it reads, nor one twice."""

    reads: np.ndarray  # (sequences,); holds the state before the sequence's first new token. NO_SLOT: zeros
    writes: np.ndarray  # (tokens,); receives the state after this token. NO_SLOT: none does


class Step(NamedTuple):
    """The new tokens of one or more sequences, end to end. Every array is int32.

    Position p of sequence s lives in slot p % page_size of page `page_tables[s, p // page_size]`. A sequence's new
    tokens have consecutive positions, and every earlier position that they attend to is already stored.
    """

    tokens: np.ndarray  # (tokens,); a negative value ~i stands for draw i of the step submitted just before
    positions: np.ndarray  # (tokens,)
    starts: np.ndarray  # (sequences + 1,); sequence s has tokens starts[s] to starts[s + 1]
    page_tables: np.ndarray  # (sequences, pages)
    draws: tuple[Draw, ...] = ()  # by ascending row; none while a long prompt is being read
    copies: tuple[tuple[int, int], ...] = ()  # (source page, target page), made in order before anything else
    # The same for each of `Limits.windows`, with tables of the same shape. Pages that have left the window are missing.
    windows: Mapping[int, Paging] = {}
    slots: Slots | None = None  # only a program with slot stores needs them
    taps: tuple[Tap, ...] = ()  # their results follow those of the draws
    hidden: np.ndarray | None = None  # (tokens, width), float32: a draft head's stream as the step begins

    def paging(self, pool: int | None) -> Paging:
        if pool is None:
            return Paging(self.page_tables, self.copies)
        if pool not in self.windows:
            raise ValueError(f"it has no page tables for the window of {pool} tokens")
        return self.windows[pool]

    def units_used(self, pool: Pool) -> int:
        """One more than the highest page or slot that it names."""
        if pool == SLOTS:
            return 1 + max(int(slots.max()) for slots in self.slots) if self.slots else 0
        tables, copies = self.paging(pool)
        return 1 + max([int(tables.max()), *map(max, copies)])

    def in_smaller_pages(self, pieces: int) -> "Step":
        """For a back end that has so many pages for each of these."""
        if pieces == 1:
            return self

        def divided(paging: Paging) -> Paging:
            tables = np.maximum(paging.tables[..., None] * pieces + np.arange(pieces, dtype=np.int32), NO_PAGE)
            copies = [(old * pieces + at, new * pieces + at) for old, new in paging.copies for at in range(pieces)]
            return Paging(tables.reshape(len(tables), -1), tuple(copies))

        tables, copies = divided(self.paging(None))
        windows = {window: divided(paging) for window, paging in self.windows.items()}
        return self._replace(page_tables=tables, copies=copies, windows=windows)

    def without_copies(self) -> "Step":
        """To run it again, once they have been made."""
        return self._replace(copies=(), windows={pool: Paging(each.tables) for pool, each in self.windows.items()})


def first_step(limits: Limits) -> Step:
    """One token at the start of a sequence, in the first page of each pool, to warm a back end up with."""
    zero, tables = np.zeros(1, np.int32), np.zeros((1, 1), np.int32)
    windows = dict.fromkeys(limits.windows, Paging(tables))
    slots = Slots(zero + NO_SLOT, zero + NO_SLOT)
    return Step(zero, zero, np.arange(2, dtype=np.int32), tables, (Draw(0, 0, Sampling()),), (), windows, slots)


class Logprobs(NamedTuple):
    """Under the model's own distribution, before any bias, penalty or temperature."""

    logprob: float
    top: dict[int, float]  # likeliest first


class Drawn(NamedTuple):
    """A draw's result, or a tap's. Its rows are the caller's to keep: float32, in NumPy or in torch on the device."""

    token: int
    logprobs: Logprobs | None = None
    logits: Any = None
    scores: Any = None
    hidden: tuple[np.ndarray, ...] | None = None  # all that a tap gives: (rows, width) for each depth, in NumPy
