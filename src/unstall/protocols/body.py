"""From a request's bytes to a pydantic model, with refusals worded as the library's are."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from unstall.core import checks
from unstall.core.errors import CONTEXT_LENGTH_EXCEEDED, ArgumentError, warn
from unstall.core.json_text import parse_json
from unstall.protocols.errors import HttpError

MAX_BODY_BYTES = 8 * 2**20
MAX_WARNINGS = 100
MAX_DEPTH = 100  # leaves room for the deepest schema
# The JSON parser holds the GIL from start to end. These are what take its time and memory.
MAX_CONTAINERS_AND_KEYS = 400_000
# Messages and their blocks, each of which is slow to check. A context that could hold more raises the limit.
MAX_HISTORY_ITEMS = 30_000
_FEWEST_TOKENS_PER_MESSAGE = 4

Item = TypeVar("Item")
SomeBody = TypeVar("SomeBody", bound="Body")
Items = Annotated[list[Item], Field(fail_fast=True)]
text_as_list = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)

_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file", "document")
_WANTED = {
    "bool_type": "True or False",
    "dict_type": "an object",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_type": "an object",
    "string_type": "a string",
    "string_unicode": "valid Unicode, with no lone surrogate",
    "must_be": "{wanted}",
}


class Fields(BaseModel):
    """A JSON object in a request. No value is converted to another type, and null means unset."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    """A whole request."""

    ignored: ClassVar[tuple[str, ...]] = ()  # fields that cannot change the answer
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields that can, unless they have one of these values
    refuses_unknown: ClassVar[bool] = False
    history_field: ClassVar[str | None] = None  # which is held to `MAX_HISTORY_ITEMS`

    model: str = ""

    def skipped(self) -> list[str]:
        """What the request offers and the model is not shown, in words for a warning."""
        return []


class ProvidersTool(Fields):
    """One that only the provider's own servers or models know, such as a web search. The model is not shown it."""

    function_shape: ClassVar[str]

    type: str

    @model_validator(mode="before")
    @classmethod
    def _is_not_the_clients(cls, given: dict[str, Any]) -> Any:
        has_schema = "parameters" in given or "input_schema" in given
        if given["type"] == "function" or "function" in given or ("name" in given and has_schema):
            raise wrong(f"is of type {reprlib.repr(given['type'])}, but a function is {cls.function_shape} here.")
        return given


class Ignored:
    """The parts of requests that have had no effect."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def warn(self, what: str) -> None:
        """Once. Clients choose the words, so there is a limit."""
        if what not in self._seen and len(self._seen) < MAX_WARNINGS:
            self._seen.add(what)
            warn(f"Ignoring {what} in requests.")


def read_body(kind: type[SomeBody], data: bytes, context: int, ignore: Callable[[str], None]) -> SomeBody:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The body is not valid JSON: {error}.") from None
    return check_body(kind, parse_object("The body", text), context, ignore)


def check_body(kind: type[SomeBody], given: dict[str, Any], context: int, ignore: Callable[[str], None]) -> SomeBody:
    """`ignore` is told of each part of the request that has no effect here, though its sender may think so."""
    if kind.history_field:
        _check_history(kind.history_field, given.get(kind.history_field), context)
    for name, value in given.items():
        if value is None or name in kind.model_fields or name in kind.ignored:
            continue
        if name in kind.unsupported:
            if value not in kind.unsupported[name]:
                raise unsupported(name)
        elif kind.refuses_unknown:
            _refuse_unknown(name[:100], kind)
        else:
            ignore(f"the unknown field {reprlib.repr(name)}")
    try:
        body = kind.model_validate(given)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None
    for what in body.skipped():
        ignore(what)
    return body


def unsupported(name: str) -> HttpError:
    message = f"{name} is not supported, and would change the answer. Leave it out."
    return HttpError(400, message, name, "unsupported_parameter")


def must_be(wanted: str) -> WrapValidator:
    """Words for the refusal of a value. Refusals of what is inside it keep their own."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            if first["loc"] or first["type"] == "wrong":
                raise
            raise wrong_value(wanted) from None

    return WrapValidator(validate)


def by_type(
    kinds: Mapping[str, type[Fields]], default: str | None = None, other: type[Fields] | None = None
) -> PlainValidator:
    """Chooses an object's model by its `type`. pydantic's own unions would put the choice in a refusal's path.

    `default` is the type of an object that names none, and `other` the model for a type that is not in `kinds`.
    """

    def validate(value: Any) -> Fields:
        kind = (value.get("type") or default) if isinstance(value, dict) else None
        if not isinstance(kind, str):
            raise wrong_value("an object" if default else "an object with a type")
        if model := kinds.get(kind, other):
            return model.model_validate(value)
        if kind in _MEDIA_TYPES:
            raise wrong(f"is of type {kind!r}, and unstall takes only text.")
        known = ", ".join(map(repr, kinds))
        raise wrong(f"is of type {reprlib.repr(kind)}, which is not supported. The types are {known}.")

    return PlainValidator(validate)


def wrong_value(wanted: str) -> PydanticCustomError:
    """For a validator to raise."""
    return PydanticCustomError("must_be", "{wanted}", {"wanted": wanted})


def wrong(predicate: str) -> PydanticCustomError:
    """For a validator to raise, with the rest of a sentence that begins with the value's name."""
    return PydanticCustomError("wrong", "{predicate}", {"predicate": predicate})


def parse_object(name: str, text: str) -> dict[str, Any]:
    if _has_too_many_values(text):
        limit = f"{MAX_CONTAINERS_AND_KEYS:,} arrays, objects and keys"
        raise HttpError(400, f"{name} is past the limit of {limit}. Send less.", code="request_too_large")
    given = parse_json(name, text, MAX_DEPTH)
    if not isinstance(given, dict):
        raise checks.refuse(name, given, "a JSON object")
    return given


def _has_too_many_values(text: str) -> bool:
    def count(text: str) -> int:
        return sum(text.count(mark) for mark in "[{:")

    if count(text) <= MAX_CONTAINERS_AND_KEYS:
        return False
    # Those inside strings do not count. The last piece is whatever follows more strings than any request has.
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_CONTAINERS_AND_KEYS)
    return count("".join(pieces[::2])) > MAX_CONTAINERS_AND_KEYS


def _check_history(name: str, items: Any, context: int) -> None:
    if not isinstance(items, list):
        return
    limit = max(MAX_HISTORY_ITEMS, context // _FEWEST_TOKENS_PER_MESSAGE)
    count, level = 0, items
    while level:
        count += len(level)
        if count > limit:
            message = f"{name} is past the limit of {limit:,} messages and blocks. Shorten it."
            raise HttpError(400, message, name, CONTEXT_LENGTH_EXCEEDED)
        lists = (item.get(key) for item in level if isinstance(item, dict) for key in ("content", "output", "summary"))
        level = [block for blocks in lists if isinstance(blocks, list) for block in blocks]


def _refuse_unknown(name: str, kind: type[Body]) -> None:
    try:
        checks.known_names("field", [name], kind.model_fields)
    except ArgumentError as error:
        raise HttpError(400, str(error), name, "unknown_parameter") from None


def _refusal(error: ErrorDetails) -> HttpError:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).removeprefix(".")
    if error["type"] in _WANTED:
        wanted = _WANTED[error["type"]].format_map(error.get("ctx", {}))
        message = str(checks.refuse(path, error["input"], wanted))
    elif error["type"] == "missing":
        message = f"{path} is missing."
    elif error["type"] == "wrong":
        message = f"{path} {error['msg']}"
    else:
        message = f"{path} is wrong: {error['msg']}."
    return HttpError(400, message, str(error["loc"][0]) if error["loc"] else None)
