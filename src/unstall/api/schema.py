"""`json_schema`: llguidance says which tokens keep the text on its way to JSON that fits the schema."""

import json
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from unstall.core import checks
from unstall.core.errors import ArgumentError, UnstallError, UnsupportedError
from unstall.core.json_text import parse_json
from unstall.text import Tokenizer

MAX_SCHEMA_CHARACTERS = 256 * 1024
MAX_SCHEMA_DEPTH = 64
# llguidance follows references and properties by recursion, and too many would overflow the process's stack. Its time
# grows with the square of the properties and of the patterns.
MAX_REFERENCE_DEPTH = 1000
MAX_PROPERTIES = 2000
MAX_PATTERN_PROPERTIES = 64

# A space, or a line break and an indent. Given unlimited white space, a model at a loss writes nothing else.
_LAYOUT = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
# Without forcing, a mask depends on the tokens' bytes alone, and llguidance never has to split text into tokens.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '


class SchemaRule:
    """One sequence's place in the grammar. Once the JSON is complete, only an end token may follow."""

    def __init__(self, matcher: Any, prompt_length: int, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._prompt_length = prompt_length
        self._end_tokens = end_tokens
        self._consumed: list[int] = []

    def copy(self) -> "SchemaRule":
        """For another completion of the same prompt, before either has begun."""
        return SchemaRule(self._matcher.deep_copy(), self._prompt_length, self._end_tokens)

    def mask(self, tokens: list[int]) -> np.ndarray | None:
        new = tokens[self._prompt_length :]
        if not self._end_tokens.isdisjoint(new):
            return None  # a draft that runs past the end, where no draw is used
        kept = min(len(new), len(self._consumed))
        while new[:kept] != self._consumed[:kept]:
            kept -= 1
        self._matcher.rollback(len(self._consumed) - kept)
        if kept < len(new):
            self._matcher.consume_tokens(new[kept:])
        self._consumed = new
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            raise ArgumentError(
                f"json_schema is too complex, or needs text that this model has no tokens for: {_cause(self._matcher)}",
                parameter="json_schema",
            )
        return mask


class Schemas:
    """Compiles schemas for one model. Its vocabulary is indexed at the first, and then shared."""

    def __init__(self) -> None:
        self._vocabulary: Any = None
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    def rule(
        self, schema: Mapping[str, Any] | str, tokenizer: Tokenizer, rows: int, end_tokens: frozenset[int], start: int
    ) -> SchemaRule:
        """For a sequence whose prompt has `start` tokens, on a model with `rows` logits."""
        try:
            import llguidance
        except ImportError:
            raise UnstallError("json_schema needs llguidance. Run: pip install llguidance") from None
        if not end_tokens:
            raise UnsupportedError("json_schema needs an end token to stop on. Set eos_token_id in the model's config.")
        grammar = _GRAMMAR + _schema_text(schema)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._vocabulary is None:
                table = llguidance.TokenizerWrapper(_TokenTable(tokenizer, rows, end_tokens))
                slices = llguidance.LLTokenizer.json_slices()
                self._vocabulary = llguidance.LLTokenizer(table, eos_token=sorted(end_tokens), slices=slices)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise ArgumentError(f"json_schema cannot be used: {_cause(matcher)}")
        return SchemaRule(matcher, start, end_tokens)


class _TokenTable:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, rows: int, end_tokens: frozenset[int]) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(rows)]
        hidden = end_tokens | tokenizer.special_ids  # never part of the text
        self.special_token_ids = [token for token, data in enumerate(self.tokens) if not data or token in hidden]
        self.eos_token_id, self.bos_token_id = min(end_tokens), None

    def __call__(self, text: bytes) -> list[int]:
        return []  # called once as a probe, and otherwise only for forcing


def _schema_text(schema: Mapping[str, Any] | str) -> str:
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"json_schema must hold only what JSON can: {error}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ArgumentError(f"json_schema has {len(text):,} characters, past the limit of {MAX_SCHEMA_CHARACTERS:,}.")
    parsed = parse_json("json_schema", text, MAX_SCHEMA_DEPTH)
    if not isinstance(parsed, dict):
        raise checks.refuse("json_schema", parsed, 'a JSON object, such as {"type": "object"}')
    _check_extent(parsed)
    return json.dumps({"x-guidance": _LAYOUT, **parsed})


def _check_extent(schema: dict[str, Any]) -> None:
    """Each target of a `$ref` is expanded once, so no chain is longer than the sum of the depths where they appear."""
    depths: dict[tuple[int, str], int] = {}
    properties = patterns = 0
    unvisited: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while unvisited:
        node, depth, base = unvisited.pop()
        if isinstance(node, dict):
            if isinstance(node.get("$id"), str) or isinstance(node.get("id"), str):
                base = id(node)  # under which the same reference means something else
            if isinstance(target := node.get("$ref"), str):
                depths[base, target] = max(depth, depths.get((base, target), 0))
            properties += len({*_names(node.get("properties")), *_names(node.get("required"))})
            patterns += len(_names(node.get("patternProperties")))
            node = list(node.values())
        unvisited += [(child, depth + 1, base) for child in node if isinstance(child, dict | list)]
    for count, limit, what in (
        (sum(depths.values()), MAX_REFERENCE_DEPTH, "levels of nesting if its $refs are laid end to end"),
        (properties, MAX_PROPERTIES, "properties"),
        (patterns, MAX_PATTERN_PROPERTIES, "patternProperties"),
    ):
        if count > limit:
            raise ArgumentError(f"json_schema has {count:,} {what}, past the limit of {limit:,}. Simplify it.")


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, dict | list) else []


def _cause(matcher: Any) -> str:
    """On one short line, and without llguidance's place in our own grammar."""
    cause = " ".join(matcher.get_error().rpartition("failed to compile JSON schema: ")[2].split())
    if cause.startswith("NoExtension"):
        return "no text can go on from here"
    return cause if len(cause) <= 300 else f"{cause[:200]} ... {cause[-100:]}"
