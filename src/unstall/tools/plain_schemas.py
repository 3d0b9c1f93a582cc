"""A schema reworded for the templates that turn each parameter into a signature, and raise on what they do not expect.

It means the same. The grammar is made from the original.
"""

import json
from typing import Any

from unstall.tools.schemas import Schema


def plainly(schema: Any) -> Schema:
    """Each part is a dict with a description, at most one type, and no default but text."""
    plain = {"description": "", **schema} if isinstance(schema, dict) else {"description": ""}
    if not isinstance(plain.get("default", ""), str):
        plain["description"] = f"{plain['description']} (default: {json.dumps(plain.pop('default'))})".lstrip()
    if isinstance(kinds := plain.get("type"), list) or kinds == "null":
        del plain["type"]
        plain.setdefault("anyOf", [{"type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds])])
    if kinds == "object":
        plain.setdefault("additionalProperties", True)
    if isinstance(properties := plain.get("properties"), dict):
        plain["properties"] = {name: plainly(inner) for name, inner in properties.items() if inner is not False}
    for key in ("items", "additionalProperties"):
        if isinstance(plain.get(key), dict):
            plain[key] = plainly(plain[key])
    return plain


def plain_parameters(parameters: Schema) -> Schema:
    return parameters | {"properties": plainly(parameters)["properties"]}
