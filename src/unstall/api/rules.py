"""The engine's `Rule`s: for a text that must follow a grammar, and for reasoning that must end."""

from typing import Any

import numpy as np

from unstall.api.forcing import CONTEXT_TOKENS, Forcing, only
from unstall.core.errors import ArgumentError
from unstall.engine.sequence import Rule
from unstall.text.json_schema import llguidance_cause
from unstall.tools.budget import ReasoningBudget


class GrammarRule:
    """One sequence's place in a grammar. Once the text is complete, only an end token may follow."""

    def __init__(
        self, name: str, matcher: Any, prompt_length: int, end_tokens: frozenset[int], forcing: Forcing | None
    ) -> None:
        """Errors blame the option `name`. Without `forcing`, the model cuts forced text into tokens as it likes."""
        self._name = name
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._forcing = forcing
        self._settled = prompt_length  # the matcher has read the sequence's tokens up to here
        self._drafts: list[int] = []  # and then these

    def mask(self, tokens: list[int], drafts: list[int]) -> np.ndarray | None:
        if not self._end_tokens.isdisjoint(drafts):
            return None  # a draft that runs past the end, where no draw is used
        self._follow(tokens, drafts)
        if self._forcing and (forced := self._matcher.compute_ff_bytes()):
            recent = [*tokens[-CONTEXT_TOKENS:], *drafts[-CONTEXT_TOKENS:]][-CONTEXT_TOKENS:]
            return self._forcing.mask(recent, forced, self._grammar_mask)
        return self._grammar_mask()

    def _grammar_mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            cause = llguidance_cause(self._matcher.get_error())
            message = f"{self._name} is too complex, or needs text that this model has no tokens for: {cause}"
            raise ArgumentError(message, parameter=self._name)
        return mask

    def _follow(self, tokens: list[int], drafts: list[int]) -> None:
        """Looks only at what may have changed since the last call, so that a mask costs the same at any length."""
        unsettled = [*tokens[self._settled :], *drafts]
        kept = 0
        for token, draft in zip(unsettled, self._drafts, strict=False):
            if token != draft:
                break
            kept += 1
        self._matcher.rollback(len(self._drafts) - kept)
        if kept < len(unsettled):
            self._matcher.consume_tokens(unsettled[kept:])
        self._settled, self._drafts = len(tokens), list(drafts)


class BudgetRule:
    """Closes the reasoning once its budget is spent, and otherwise leaves the choice to `inner`."""

    def __init__(self, budget: ReasoningBudget, prompt_length: int, rows: int, inner: Rule | None) -> None:
        self._budget = budget
        self._prompt_length = prompt_length
        self._rows = rows
        self._inner = inner
        self._reply: list[int] = []  # the new tokens, and then the last call's drafts
        self._settled = 0  # how many of them are no drafts

    def mask(self, tokens: list[int], drafts: list[int]) -> np.ndarray | None:
        self._reply[self._settled :] = [*tokens[self._prompt_length + self._settled :], *drafts]
        self._settled = len(tokens) - self._prompt_length
        if due := self._budget.due(self._reply):
            return only(due[0], self._rows)
        return self._inner.mask(tokens, drafts) if self._inner else None
