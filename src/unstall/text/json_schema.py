"""Makes a JSON schema acceptable to llguidance, which enforces it, and says what that leaves unenforced."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.core.json_text import parse_json

MAX_SCHEMA_CHARACTERS = 256 * 1024
MAX_SCHEMA_DEPTH = 64
# llguidance follows references and properties by recursion, and too many would overflow the process's stack. Its time
# grows with the square of the properties and of the patterns.
MAX_REFERENCE_DEPTH = 1000
MAX_PROPERTIES = 2000
MAX_PATTERN_PROPERTIES = 64
# Under `minProperties`, its time grows with nearly the cube of an object's optional properties.
MAX_COUNTED_PROPERTIES = 200
_KEPT_VERDICTS = 128

# A space, or a line break and an indent. Given unlimited white space, a model at a loss writes nothing else.
_LAYOUT = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
# With these, llguidance passes over what it cannot enforce, and lists it.
_RELAXED = {"lenient": True, "coerce_one_of": True}
_HOLD_DATA = ("const", "enum", "default", "examples", "x-guidance")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# llguidance refuses these keywords even with values that rule nothing out.
_IDLE_VALUES = {"uniqueItems": (False,), "propertyNames": ({"type": "string"}, {}, True)}
# pydantic's formats for a UUID of one version.
_UUID_FORMATS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}


def enforceable(schema: Mapping[str, Any] | str, name: str, strict: bool) -> dict[str, Any]:
    """A copy that llguidance compiles, with its options under "x-guidance". Messages call the schema `name`.

    What cannot be enforced is named in one warning or, if `strict`, in an error.
    """
    result = {"x-guidance": dict(_LAYOUT), **read_schema(schema, name)}
    _check_extent(result, name)
    unenforced = _drop_costly_counts(result)
    if not unenforced and not _compile(result)[0]:
        return result
    for node in _subschemas(result):
        _rephrase(node)
        unenforced += _drop_hard_patterns(node)
    error, _ = _compile(result)
    if error and isinstance(result["x-guidance"], dict):
        result["x-guidance"] |= _RELAXED
        error, passed_over = _compile(result)
        unenforced += passed_over
    if error:
        raise ArgumentError(f"{name} cannot be used: {error}")
    if unenforced:
        listed = _shortened("; ".join(dict.fromkeys(unenforced)), 1000)
        if strict:
            raise ArgumentError(f"{name} has parts that cannot be enforced. Remove them, or turn strict off: {listed}")
        warn(f"{name} has parts that cannot be enforced, so check them in the result: {listed}")
    return result


def llguidance_cause(error: str) -> str:
    """One short line from an error of llguidance's, without its quotation of our own grammar."""
    if error.startswith("NoExtension"):
        return "no text can go on from here"
    cause = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    cause = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return _shortened(" ".join(cause.split()), 300)


def read_schema(schema: Mapping[str, Any] | str, name: str) -> dict[str, Any]:
    """A copy, within the limits on length and depth."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} must hold only what JSON can: {error}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ArgumentError(f"{name} has {len(text):,} characters, past the limit of {MAX_SCHEMA_CHARACTERS:,}.")
    parsed = parse_json(name, text, MAX_SCHEMA_DEPTH)
    if not isinstance(parsed, dict):
        raise checks.refuse(name, parsed, 'a JSON object, such as {"type": "object"}')
    return parsed


@lru_cache(maxsize=_KEPT_VERDICTS)
def validate_grammar(grammar: str) -> tuple[bool, tuple[str, ...]]:
    """Whether llguidance refuses it, and its messages. That takes milliseconds, and a job's lines repeat it."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return failed, tuple(messages)


def _compile(schema: dict[str, Any]) -> tuple[str | None, list[str]]:
    """llguidance's error, or else its warnings."""
    failed, messages = validate_grammar("start: %json " + json.dumps(schema))
    causes = [llguidance_cause(message) for message in messages]
    return (causes[0], []) if failed else (None, causes)


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    """Each may be changed before the next is asked for. Unknown keys are searched too, as a `$ref` may point there."""
    if isinstance(node, list):
        for child in node:
            yield from _subschemas(child)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key not in _HOLD_DATA:
                yield from _subschemas(value)


def _rephrase(node: dict[str, Any]) -> None:
    """Say the same in words that llguidance knows."""
    for keyword, values in _IDLE_VALUES.items():
        if keyword in node and node[keyword] in values:
            del node[keyword]
    kind = node.get("format")
    if isinstance(kind, str) and kind in _UUID_FORMATS and "pattern" not in node:
        node["pattern"] = _UUID_FORMATS[node.pop("format")]


def _drop_costly_counts(schema: dict[str, Any]) -> list[str]:
    """All objects count, as a `$ref` or an `allOf` may bring any of them under a `minProperties`."""
    nodes = list(_subschemas(schema))
    counting = [
        node
        for node in nodes
        if isinstance(least := node.get("minProperties"), int | float) and least > len(_names(node.get("required")))
    ]
    optional = [len({*_names(node.get("properties"))} - {*_names(node.get("required"))}) for node in nodes]
    merges = any(isinstance(parts := node.get("allOf"), list) and len(parts) > 1 for node in nodes)
    if not counting or (sum(optional) if merges else math.hypot(*optional)) <= MAX_COUNTED_PROPERTIES:
        return []
    for node in counting:
        del node["minProperties"]
    return [f"minProperties, beside more than {MAX_COUNTED_PROPERTIES} optional properties"]


def _drop_hard_patterns(node: dict[str, Any]) -> list[str]:
    """Those with look-around or back-references, or that overlap, which llguidance refuses however relaxed it is."""
    dropped = []
    if isinstance(node.get("pattern"), str) and _is_too_hard({"pattern": node["pattern"]}):
        dropped.append(f"pattern {_shortened(node.pop('pattern'), 60)}")
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and _is_too_hard({"patternProperties": dict.fromkeys(patterns, True)}):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # or it would now apply to the keys that the patterns matched
        dropped.append("patternProperties")
    return dropped


def _is_too_hard(schema: dict[str, Any]) -> bool:
    """Unbalanced brackets are a slip in any dialect of regular expressions, and are left to be refused."""
    error, _ = _compile(schema)
    return error is not None and not error.endswith(("unclosed group", "unopened group"))


def _check_extent(schema: dict[str, Any], name: str) -> None:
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
            raise ArgumentError(f"{name} has {count:,} {what}, past the limit of {limit:,}. Simplify it.")


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, dict | list) else []


def _shortened(text: str, length: int) -> str:
    third = length // 3
    return text if len(text) <= length else f"{text[: 2 * third]} ... {text[-third:]}"
