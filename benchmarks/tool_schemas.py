"""Random tools, whose schemas between them use the keywords that clients send."""

import random
from typing import Any

Schema = dict[str, Any]

_VERBS = ("get", "set", "find", "list", "send", "delete", "create", "get_all")
_THINGS = ("weather", "file", "files", "order", "user", "user.profile", "light-level", "email")
_KEYS = ("id", "ids", "name", "city", "path", "limit", "type", "arguments", "max-size", "größe", "two words", "$top")
_SCALARS: tuple[Schema, ...] = (
    {"type": "string"},
    {"type": "string", "maxLength": 12},
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": r"^\d{2}\.\w{1,4}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "enum": ["C", "F", "Celsius", 'a "quoted" word', "né", "line\nbreak", "</tool_call>"]},
    {"enum": [1, "1", True, None, 2.5]},
    {"const": "fixed"},
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 1000, "multipleOf": 7},
    {"type": "number"},
    {"type": "number", "minimum": -90, "maximum": 90},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 6},
    {"$ref": "#/$defs/colour"},
)
_DEFINITIONS = {"colour": {"type": "string", "enum": ["red", "green", "greenish"]}}


def random_tools(count: int, seed: int) -> list[dict[str, Any]]:
    """Up to 64, in OpenAI's shape."""
    rng = random.Random(seed)
    names = rng.sample([f"{verb}_{thing}" for verb in _VERBS for thing in _THINGS], count)
    return [{"type": "function", "function": {"name": name, "parameters": _parameters(rng)}} for name in names]


def _parameters(rng: random.Random) -> Schema:
    schema = _object(rng, depth=0)
    return schema | {"$defs": _DEFINITIONS} if "$ref" in str(schema) else schema


def _object(rng: random.Random, depth: int) -> Schema:
    keys = rng.sample(_KEYS, rng.randint(1, 2) if depth else rng.randint(0, 4))
    return {
        "type": "object",
        "properties": {key: _value(rng, depth + 1) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }


def _value(rng: random.Random, depth: int) -> Schema:
    if depth > 2 or rng.random() < 0.7:
        return rng.choice(_SCALARS)
    match rng.choice(("array", "tuple", "object", "union")):
        case "array":
            return {"type": "array", "items": _value(rng, depth + 1), "minItems": rng.randint(0, 2), "maxItems": 3}
        case "tuple":
            return {"type": "array", "prefixItems": rng.sample(_SCALARS, 2), "items": False, "minItems": 2}
        case "object":
            return _object(rng, depth)
    return {"anyOf": [_value(rng, depth + 1), _value(rng, depth + 1), {"type": "null"}]}
