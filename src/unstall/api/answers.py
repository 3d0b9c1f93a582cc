"""The options that bind the answer's text, each as a Lark grammar: `json_schema`, `choices`, `regex` and `grammar`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.core.frozen import frozen
from unstall.text.json_schema import MAX_SCHEMA_CHARACTERS, enforceable, llguidance_cause, validate_grammar

ANSWER_OPTIONS = ("json_schema", "choices", "regex", "grammar")

MAX_GRAMMAR_CHARACTERS = MAX_SCHEMA_CHARACTERS
MAX_REGEX_CHARACTERS = 16 * 1024  # llguidance's time can grow with the square
# llguidance follows definitions and brackets by recursion, and too long a chain would overflow the process's stack.
MAX_GRAMMAR_PARTS = 2000

_INLINE_FLAGS = {re.IGNORECASE: "(?i)", re.DOTALL: "(?s)", re.VERBOSE: "(?x)"}
_EMBEDDED_SCHEMA = re.compile(r"%json\s*(?=\{)")


@frozen
class Answer:
    option: str
    grammar: str
    pydantic_model: Any = None

    def parse(self, text: str) -> Any:
        """The pydantic model's instance, if there is a model and its validators accept the text."""
        if self.pydantic_model is None:
            return None
        try:
            return self.pydantic_model.model_validate_json(text)
        except ValueError as error:
            warn(f"parsed is None, as pydantic refuses the JSON, which is still in text. {error}")
            return None


def read_answer(option: str, value: Any, strict: bool) -> Answer:
    """With `strict`, a schema's keyword that cannot be enforced is an error, not a warning."""
    if option == "json_schema":
        return _json_schema(value, strict)
    write = {"choices": _choices, "regex": _regex, "grammar": _grammar}[option]
    grammar = write(value)
    _check_compiles(option, grammar)
    return Answer(option, grammar)


def _json_schema(value: Any, strict: bool) -> Answer:
    model = value if isinstance(value, type) and hasattr(value, "model_json_schema") else None
    if model is not None:
        try:
            value = model.model_json_schema()
        except (TypeError, RuntimeError) as error:  # pydantic's, for a field that JSON cannot hold
            raise ArgumentError(f"json_schema cannot be made from {model.__name__}: {error}") from None
    elif not isinstance(value, Mapping | str):
        raise checks.refuse("json_schema", value, "a pydantic model, a dict or JSON text")
    return Answer("json_schema", "start: %json " + json.dumps(enforceable(value, "json_schema", strict)), model)


def _choices(value: Any) -> str:
    is_list = isinstance(value, list | tuple | set | frozenset) and len(value) > 0
    if not is_list or not all(isinstance(choice, str) and choice for choice in value):
        raise checks.refuse("choices", value, "a list of one or more strings, none of them empty")
    _check_length("choices", sum(map(len, value)), MAX_GRAMMAR_CHARACTERS)
    return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, sorted(value)))


def _regex(value: Any) -> str:
    from llguidance import regex_to_lark

    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        value = "".join(inline for flag, inline in _INLINE_FLAGS.items() if value.flags & flag) + value.pattern
    pattern = _text("regex", value, "a regular expression", MAX_REGEX_CHARACTERS)
    # Whoever writes \d wants 0 to 9, and not the digits of every script.
    return f"start: /{regex_to_lark(pattern, use_ascii='d')}/"


def _grammar(value: Any) -> str:
    grammar = _text("grammar", value, "the text of a Lark grammar", MAX_GRAMMAR_CHARACTERS).removeprefix("\ufeff")
    if grammar.lstrip().startswith("{") or re.search(r"^root\s*::=", grammar, re.MULTILINE):
        raise ArgumentError('grammar must be in Lark\'s notation, as in: start: "yes" | "no". JSON and GBNF are not.')
    parts = _count_parts(grammar)
    end = 0
    for found in _EMBEDDED_SCHEMA.finditer(grammar):  # held to `json_schema`'s limits instead
        if found.start() >= end:
            try:
                _, end = json.JSONDecoder().raw_decode(grammar, found.end())
            except (ValueError, RecursionError):
                raise ArgumentError("grammar has a %json that is not followed by valid JSON.") from None
            schema = grammar[found.end() : end]
            enforceable(schema, "grammar's %json", strict=True)
            parts -= _count_parts(schema)
    if parts > MAX_GRAMMAR_PARTS:
        raise ArgumentError(f"grammar has {parts:,} definitions and brackets, past the limit of {MAX_GRAMMAR_PARTS:,}.")
    return grammar


def _count_parts(grammar: str) -> int:
    return grammar.count(":") + grammar.count("(") + grammar.count("[")


def _text(option: str, value: Any, wanted: str, limit: int) -> str:
    if not isinstance(value, str) or not value:
        raise checks.refuse(option, value, wanted)
    _check_length(option, len(value), limit)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise checks.refuse(option, value, "valid Unicode") from None
    return value


def _check_length(option: str, characters: int, limit: int) -> None:
    if characters > limit:
        raise ArgumentError(f"{option} has {characters:,} characters, past the limit of {limit:,}.")


def _check_compiles(option: str, grammar: str) -> None:
    """By itself, so that a fault is not blamed on the tools or reasoning that it is later joined to."""
    failed, messages = validate_grammar(grammar)
    if failed:
        line = re.match(r"(?:at )?(\d+)\(", messages[0])
        place = f" at line {line[1]}" if line and option == "grammar" else ""
        raise ArgumentError(f"{option} cannot be used{place}: {llguidance_cause(messages[0])}")
