"""A tool's name, description and schema, from a function's signature and docstring."""

import dataclasses
import datetime
import enum
import inspect
import pathlib
import re
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from unstall.core.errors import ArgumentError
from unstall.tools.schemas import Schema, type_of

_PLAIN: dict[Any, Schema] = {
    Any: {},
    object: {},
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    type(None): {"type": "null"},
    pathlib.Path: {"type": "string"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    uuid.UUID: {"type": "string", "format": "uuid"},
}
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Collection, abc.Iterable)
# By the attribute that holds each in the constraints of pydantic and annotated-types.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_CONSTRAINTS = _BOUNDS | {"multiple_of": "multipleOf", "pattern": "pattern", "description": "description"}
# Where a docstring's description ends, in Google's, NumPy's and Sphinx's styles.
_SECTION = re.compile(r"^((Args|Arguments|Parameters|Returns|Raises)(:$|\n-{3,})|:(param|returns?|raises)\b)", re.M)


def describe_function(place: str, function: Callable[..., Any]) -> dict[str, Any]:
    name = getattr(function, "__name__", None)
    if name is None:
        raise ArgumentError(f"{place} has no __name__ to be called by. Wrap it in a function.")
    place = f"{place} ({name})"
    try:
        signature, hints = inspect.signature(function), get_type_hints(function, include_extras=True)
    except (NameError, TypeError, ValueError) as error:
        raise ArgumentError(f"The type hints of {place} cannot be read: {error}.") from None
    docstring = inspect.getdoc(function) or ""
    section = _SECTION.search(docstring)
    end = section.start() if section else len(docstring)
    description, rest = docstring[:end], docstring[end:]
    writer = _SchemaWriter()
    properties, required = {}, []
    for key, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key not in hints:
            raise ArgumentError(f"The parameter {key!r} of {place} has no type hint. Add one, as in {key}: str.")
        properties[key] = writer.schema(f"The parameter {key!r} of {place}", hints[key]) | _documented(key, rest)
        if parameter.default is parameter.empty:
            required.append(key)
        elif type(parameter.default) in (str, int, float, bool):
            properties[key]["default"] = parameter.default
    schema = {"type": "object", "properties": properties, "required": required}
    definitions = {"$defs": writer.definitions} if writer.definitions else {}
    return {"name": name, "description": description.strip(), "parameters": schema | definitions}


def model_schema(place: str, model: Any) -> Schema:
    try:
        return dict(model.model_json_schema())
    except (TypeError, RuntimeError) as error:  # pydantic's, for a field that JSON cannot hold
        raise ArgumentError(f"{place} has no JSON schema: {error}") from None


def _documented(key: str, sections: str) -> Schema:
    """The words after the parameter's name, and the lines under it that are indented further."""
    heads = rf"{key}( \(.*?\))?:|:param ([^:\n]* )?{key}:|{key} :.*"
    entry = re.search(rf"^( *)(?:{heads})(?P<words>.*(\n\1 +\S.*)*)", sections, re.MULTILINE)
    return {"description": " ".join(entry["words"].split())} if entry and entry["words"].strip() else {}


class _SchemaWriter:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._open: list[type] = []  # the records that are being written

    def schema(self, place: str, hint: Any) -> Schema:
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            return _constrained(self.schema(place, arguments[0]), arguments[1:])
        if origin is Literal:
            return _one_of(arguments)
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": [self.schema(place, option) for option in arguments]}
        if origin is tuple and arguments and arguments[-1] is not ...:
            items = [self.schema(place, item) for item in arguments]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        if origin in _LISTS:
            return {"type": "array"} | ({"items": self.schema(place, arguments[0])} if arguments else {})
        if origin in (dict, abc.Mapping):
            return {"type": "object"} | (
                {"additionalProperties": self.schema(place, arguments[1])} if arguments else {}
            )
        if getattr(origin, "_name", None) in ("Required", "NotRequired"):
            return self.schema(place, arguments[0])
        if (inner := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None)) is not None:
            return self.schema(place, inner)  # of a NewType, or a type statement
        return self._of_class(place, hint)

    def _of_class(self, place: str, hint: Any) -> Schema:
        if isinstance(hint, abc.Hashable) and hint in _PLAIN:
            return dict(_PLAIN[hint])
        if isinstance(hint, enum.EnumMeta):
            return _one_of([*hint.__members__.values()])
        if hasattr(hint, "model_json_schema"):
            schema = model_schema(place, hint)
            self.definitions |= schema.pop("$defs", {})
            return schema
        if dataclasses.is_dataclass(hint):
            fields = dataclasses.fields(hint)
            needed = [each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING]
            return self._record(place, hint, needed)
        if hasattr(hint, "__required_keys__"):  # a TypedDict
            return self._record(place, hint, hint.__required_keys__)
        raise ArgumentError(f"{place} has the type {hint!r}, which JSON cannot hold. Describe the tool with a dict.")

    def _record(self, place: str, record: Any, required: abc.Collection[str]) -> Schema:
        if record in self._open:
            raise ArgumentError(f"{place} has a type that holds itself. Make {record.__name__} a pydantic model.")
        self._open.append(record)
        hints = get_type_hints(record, include_extras=True)
        properties = {key: self.schema(place, hint) for key, hint in hints.items()}
        self._open.pop()
        needed = [key for key in hints if key in required]
        return {"type": "object", "properties": properties, "required": needed, "additionalProperties": False}


def _one_of(options: abc.Sequence[Any]) -> Schema:
    values = [option.value if isinstance(option, enum.Enum) else option for option in options]
    kinds = set(map(type_of, values))
    return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": values}


def _constrained(schema: Schema, notes: abc.Sequence[Any]) -> Schema:
    for note in notes:
        if isinstance(note, str):
            schema["description"] = note
            continue
        unit = "Items" if schema.get("type") == "array" else "Length"
        keywords = _CONSTRAINTS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
        schema |= {word: value for name, word in keywords.items() if (value := getattr(note, name, None)) is not None}
        _constrained(schema, getattr(note, "metadata", ()))
    return schema
