"""Taking a tool's schema apart, into its parameters and the types that each may have."""

from typing import Any
from urllib.parse import unquote

from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen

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


@frozen
class Parameters:
    schemas: dict[str, Any]  # by name, the required ones first
    required: int  # how many
    named: tuple[str, ...]  # with those that are forbidden
    others: Any  # the schema of those with other names, or False
    unread: tuple[str, ...]  # the keywords that say more than this


def parameters_of(schema: Schema, root: Schema) -> Parameters:
    """Of an object. A model has no use for keys that are not listed, so they are allowed only if they are asked for."""
    schema = _merged(schema, root)
    listed, required = schema.get("properties") or {}, list(dict.fromkeys(schema.get("required") or ()))
    others = schema.get("additionalProperties", "properties" not in schema)
    schemas = {name: listed.get(name, schema.get("additionalProperties", True)) for name in required}
    schemas |= {name: value for name, value in listed.items() if value is not False}
    unread = tuple(key for key in (*_CONSTRAINTS_OF_OBJECTS, *_COMBINATIONS) if key in schema)
    return Parameters(schemas, len(required), tuple(listed | schemas), True if others == {} else others, unread)


def standalone(part: Any, root: Schema) -> Schema:
    """`part`, with no annotations, and with its own copy of whatever its references lead to in `root`."""
    targets: list[str] = []  # which grows as they are copied

    def copied(node: Any) -> Any:
        if isinstance(node, list):
            return [copied(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy: Schema = {}
        for key, value in node.items():
            if key == "$ref":
                targets.extend([] if value in targets else [value])
                copy[key] = f"#/$defs/{targets.index(value)}"
            elif key in ("properties", "patternProperties") and isinstance(value, dict):
                copy[key] = {name: copied(inner) for name, inner in value.items()}
            elif key not in ANNOTATIONS:
                copy[key] = value if key in ("const", "enum") else copied(value)
        return copy

    result = copied(part) if isinstance(part, dict) else {}
    definitions = {str(index): copied(_target(reference, root)) for index, reference in enumerate(targets)}
    return result | ({"$defs": definitions} if definitions else {})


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
    is_pointer = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
    node: Any = root if is_pointer else None
    for step in unquote(reference).split("/")[1:] if is_pointer else ():
        children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    if not isinstance(node, dict | bool):
        raise ArgumentError(f'It has the $ref {reference!r:.100}. Only a path such as "#/$defs/name" can be followed.')
    return node
