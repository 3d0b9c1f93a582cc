"""`Sequence`: one generation's state. Only the loop's parts change it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import ref

import numpy as np

from unstall.core.frozen import frozen
from unstall.core.results import FinishReason
from unstall.ir.sampling import Sampling
from unstall.ir.step import Bias, Drawn


class Rule(Protocol):
    """A constraint on the next token, such as a grammar. It runs on whichever thread drives the steps."""

    def mask(self, tokens: list[int], drafts: list[int]) -> np.ndarray | None:
        """The tokens that may follow `tokens` and then `drafts`, as `Draw.mask`; None allows all.

        `tokens` starts with the prompt, and only grows unless the sequence is steered. A later call may take drafts
        back. Neither holds a token that an earlier mask forbade. Where a mask allows one token, it needs no step.
        """


class Claim:
    """A caller keeps one to go on later from where a sequence ended. See `state/claims.py`."""


@frozen
class Request:
    """What a sequence is asked to do, already checked against the model."""

    prompt: list[int]
    max_new_tokens: int  # within the context. 0 only with `depths`: it then ends with its prompt, and draws nothing
    sampling: Sampling = field(default_factory=Sampling)
    key: int = 0
    end_tokens: frozenset[int] = frozenset()
    min_new_tokens: int = 0  # the end tokens are banned until there are this many
    bias: Bias | None = None
    rule: Rule | None = None
    logprobs: int | None = None
    keep_logits: bool = False
    keep_scores: bool = False
    score_prompt: bool = False  # first report the logits or logprobs that follow each prompt token but the last
    steered: bool = False  # pause after each draw, for the caller to say which token comes next
    score_from: int = 0  # the first position that `score_prompt` reports
    claim: ref[Claim] | None = None  # is given its text, when it ends. Weak, so that only the caller keeps it alive
    follows: ref[Claim] | None = None  # whose text the prompt probably begins with
    depths: tuple[int, ...] = ()  # report the prompt's hidden states at these, as a `Tap` gives them: once, in order
    hidden_from: int = 0  # the first position for which they are wanted


class Event(NamedTuple):
    """News of a sequence: a draw or some hidden states, which may be its last, or the error that ended it."""

    sequence: "Sequence"
    drawn: Drawn | None
    time: float  # time.perf_counter()
    finish_reason: FinishReason | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Sequence:
    request: Request
    listener: Callable[[Event], None]
    tokens: list[int]
    parent: "Sequence | None" = None  # starts with all our tokens but perhaps the last, so its pages can be shared

    prefixes: list[int] = field(default_factory=list)  # for each full page, a name for all tokens up to its end
    stored: int = 0  # positions whose state is in the stores, or on its way
    scored: int = 0  # prompt positions before this have been reported, or are not wanted
    tapped: int = 0  # prompt positions whose hidden states have been reported
    last_draw: int = 0  # our index among the draws of the step in flight
    first_guess: int | None = None  # of a draft model's: its tokens from here on may be taken back
    misses: int = 0  # speculation's: its looks since a likely guess held
    rest: int = 0  # and the steps before the next
    paused: bool = False
    ended: bool = False

    arrived: float = field(default_factory=time.perf_counter)
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __post_init__(self) -> None:
        self.scored = self.request.score_from

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - self.new_tokens

    @property
    def untapped(self) -> range:
        """The positions whose hidden states have yet to be reported."""
        request = self.request
        return range(request.hidden_from + self.tapped, len(request.prompt) if request.depths else 0)

    @property
    def reusable(self) -> int:
        """How many positions may come from other sequences' pages: those that have nothing left to report."""
        scoring = self.request.score_prompt and self.scored < len(self.request.prompt) - 1
        unscored = self.scored if scoring else len(self.tokens) - 1
        return min([unscored, *self.untapped[:1]])
