"""Compiles Lark grammars with llguidance for one model, and keeps the recent ones."""

import os
import threading
from functools import lru_cache
from typing import Any

from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.text import Tokenizer
from unstall.text.json_schema import llguidance_cause

_KEPT_GRAMMARS = 16
# llguidance's own forcing calls back into Python, where it would swallow a Ctrl-C. `api/forcing.py` does that job.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# llguidance's defaults give out in mid-text, at 500 optional properties. These hold the most that a schema may have.
_LIMITS: dict[str, Any] = {"max_items_in_row": 12_000, "step_max_items": 400_000}


class Grammars:
    """Safe to share between threads. The vocabulary is indexed for the first grammar, and then shared."""

    def __init__(self, tokenizer: Tokenizer, rows: int, end_tokens: frozenset[int]) -> None:
        """For a model with `rows` logits."""
        self._tokenizer = tokenizer
        self._rows = rows
        self._hidden = end_tokens | tokenizer.special_ids  # never part of the text
        self._vocabularies: dict[frozenset[int], Any] = {}  # by the tokens that end a text
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, name: str, grammar: str, end_tokens: frozenset[int]) -> Any:
        """A new `llguidance.LLMatcher` at the grammar's start. Errors call the grammar `name`."""
        if not end_tokens:
            raise UnsupportedError(f"{name} needs an end token to stop on. Set eos_token_id in the model's config.")
        return self._compiled(name, grammar, end_tokens).deep_copy()

    def _compile(self, name: str, grammar: str, end_tokens: frozenset[int]) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_LIMITS)
        matcher = LLMatcher(self._vocabulary(end_tokens), grammar + _OPTIONS, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise ArgumentError(f"{name} cannot be used: {llguidance_cause(matcher.get_error())}")
        return matcher

    def _vocabulary(self, end_tokens: frozenset[int]) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if end_tokens not in self._vocabularies:
                table = TokenizerWrapper(_TokenTable(self._tokenizer, self._rows, self._hidden, min(end_tokens)))
                vocabulary = LLTokenizer(table, eos_token=sorted(end_tokens), slices=LLTokenizer.json_slices())
                self._vocabularies[end_tokens] = vocabulary
            return self._vocabularies[end_tokens]


class _TokenTable:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, rows: int, hidden: frozenset[int], end_token: int) -> None:
        spellings = [tokenizer.token_bytes(token) for token in range(rows)]
        self.special_token_ids = [token for token, data in enumerate(spellings) if not data or token in hidden]
        # With no name, a spare row would pass for the start of any special token.
        self.tokens = [data or b"<row %d>" % token for token, data in enumerate(spellings)]
        self.eos_token_id, self.bos_token_id = end_token, None

    def __call__(self, text: bytes) -> list[int]:
        return []  # called once as a probe, and otherwise only for llguidance's own forcing
