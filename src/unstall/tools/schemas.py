"""Taking a tool's schema apart, into its parameters and the types that each may have."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
# Keywords that no value can break.
ANNOTATIONS = frozenset(
    (
        *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"),
        *("$schema", "$id", "$defs", "definitions", "x-guidance"),
    )
)
_CONSTRAINTS_OF_OBJECTS = ("minProperties", "maxProperties", "patternProperties", "enum", "const")
_COMBINATIONS = ("anyOf", "oneOf", "allOf", "$ref")
_MOST_BRANCHES = 256


@dataclass(frozen=True)
class Parameters:
    schemas: dict[str, Any]  # by name, the required ones first
    required: int  # how many
    others: Any  # the schema of those with other names; False unless the tool asks for them
    unread: tuple[str, ...]  # the keywords that say more than this


def parameters_of(root: Schema) -> Parameters:
    schema = _merged(root, root)
    listed, required = schema.get("properties") or {}, list(dict.fromkeys(schema.get("required") or ()))
    others = schema.get("additionalProperties", "properties" not in schema)
    schemas = {name: listed.get(name, schema.get("additionalProperties", True)) for name in required}
    schemas |= {name: value for name, value in listed.items() if value is not False}
    unread = tuple(key for key in (*_CONSTRAINTS_OF_OBJECTS, *_COMBINATIONS) if key in schema)
    return Parameters(schemas, len(required), True if others == {} else others, unread)


def standalone(part: Any, root: Schema) -> Schema:
    """`part`, with the root inside it if it has references, which then lead there."""
    part = part if isinstance(part, dict) else {}
    moved = _with_references_moved(part)
    if moved != part:
        inner = {key: value for key, value in root.items() if key not in ("$id", "$schema", "x-guidance")}
        moved = moved | {"$defs": {"root": _with_references_moved(inner)}}
    return moved


def _with_references_moved(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_references_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: value if key == "const" else _with_references_moved(value) for key, value in node.items()}
    if isinstance(node.get("const"), dict) and "$ref" in node["const"]:  # a property that is named "const"
        moved["const"] = _with_references_moved(node["const"])
    if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = "#/$defs/root" + target[1:]
    return moved


def branches(schema: Any, root: Schema) -> list[tuple[str, Schema]]:
    """Schemas of one type each, with that type. A value fits `schema` if it fits any of them."""
    found: list[tuple[str, Schema]] = []
    waiting, opened = [schema], 0
    while waiting:
        node = waiting.pop(0)
        if node is False:
            continue
        node = _merged(node, root)
        union = next((key for key in ("anyOf", "oneOf") if key in node), None)
        if union and ANNOTATIONS.issuperset(node.keys() - {union}) and opened < _MOST_BRANCHES:
            waiting += node[union]
            opened += len(node[union])
        else:
            found += [(kind, node | {"type": kind}) for kind in _types(node)]
    return found


def _types(schema: Schema) -> list[str]:
    stated = schema.get("type", TYPES)
    kinds = [stated] if isinstance(stated, str) else list(stated)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None:
        return kinds
    present = set(map(type_of, values))
    return [kind for kind in kinds if kind in present or (kind == "number" and "integer" in present)]


def type_of(value: Any) -> str:
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _merged(schema: Any, root: Schema) -> Schema:
    """With a reference, or an `allOf` of one, replaced by what it stands for, unless both have a say on one keyword."""
    schema = schema if isinstance(schema, dict) else {}
    for _ in range(_MOST_BRANCHES):
        if "$ref" in schema:
            key, inner = "$ref", _target(schema["$ref"], root)
        elif len(schema.get("allOf", ())) == 1:
            key, inner = "allOf", schema["allOf"][0]
        else:
            break
        outer = {name: value for name, value in schema.items() if name != key and name not in ANNOTATIONS}
        if not isinstance(inner, dict) or any(outer[name] != inner[name] for name in outer.keys() & inner.keys()):
            break
        schema = inner | outer
    return schema


def _target(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
