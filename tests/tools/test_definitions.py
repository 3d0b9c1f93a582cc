"""Tools as users give them, and what is wrong with them."""

import enum
import re
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest

from tests.support.tool_templates import names_only
from tests.tools.talking import ASK, calls_of, reply_saying, tool, written
from unstall.core.errors import UnstallError, UnstallWarning
from unstall.tools import read_tools

pytestmark = pytest.mark.filterwarnings("error")


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: float
    y: float = 0.0


class Label(TypedDict):
    text: str


class Tree(pydantic.BaseModel):
    """Plants a tree."""

    children: list["Tree"] = []


def paint(
    colour: Colour,
    at: list[Point],
    label: Label | None = None,
    unit: Literal["cm", "in"] = "cm",
    coats: Annotated[int, pydantic.Field(ge=1, description="How many.")] = 1,
    size: tuple[int, str] = (1, "a"),
    tree: Tree | None = None,
    **ignored,
):
    """Paints things.

    Args:
        colour: Which paint,
            by name.
        at (list): Where.

    Returns:
        Nothing.
    """


def test_a_function_is_described_by_its_hints_and_its_docstring():
    (read,) = read_tools([paint])
    properties = read.parameters["properties"]
    assert (read.name, read.description, read.parameters["required"]) == ("paint", "Paints things.", ["colour", "at"])
    assert properties["colour"] == {"type": "string", "enum": ["red"], "description": "Which paint, by name."}
    assert (properties["at"]["description"], properties["at"]["items"]["required"]) == ("Where.", ["x"])
    assert properties["label"]["anyOf"][0]["properties"] == {"text": {"type": "string"}}
    assert properties["unit"] == {"type": "string", "enum": ["cm", "in"], "default": "cm"}
    assert properties["coats"] == {"type": "integer", "minimum": 1, "description": "How many.", "default": 1}
    assert properties["size"]["prefixItems"] == [{"type": "integer"}, {"type": "string"}]


@pytest.mark.parametrize("entry", [":param str city: Its name.", "Parameters\n---\ncity : str\n    Its name."])
def test_other_styles_of_docstring_are_read(entry):
    def visit(city: str): ...

    visit.__doc__ = f"Goes there.\n\n{entry}"
    (read,) = read_tools([visit])
    assert (read.description, read.parameters["properties"]["city"]["description"]) == ("Goes there.", "Its name.")


@pytest.mark.parametrize("shape", ["json", "tagged", "quoted"])
def test_a_pydantic_model_may_hold_itself(model_with, shape):
    model, call = model_with(shape), ("Tree", {"children": [{"children": [{}]}]})
    assert calls_of(reply_saying(model, written(model, [Tree, paint], call), tools=[Tree, paint])) == [call]
    (read,) = read_tools([Tree])
    assert read.description == "Plants a tree." and list(read.parameters["properties"]) == ["children"]


def untyped(city): ...


def opaque(pattern: re.Pattern): ...


def schema_of(parameters):
    return {"tools": [{"name": "write", "parameters": parameters}]}


def calling(arguments):
    return [*ASK, {"role": "assistant", "tool_calls": [{"id": "a", "name": "write", "arguments": arguments}]}]


LONG = {"enum": ["x" * 100_000]}
SHARED = {"properties": {f"p{n}": {"items": {"$ref": "#/$defs/a"}, "maxItems": n} for n in range(1, 30)}}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tools": paint}, "tools must be a list"),
        ({"tools": ["paint"]}, "tools[0] must be a function"),
        ({"tools": [paint, {"type": "function", "function": {}}]}, "The name of tools[1]"),
        ({"tools": [paint, paint]}, "second tool named 'paint'"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] is of type 'web_search'"),
        ({"tools": [untyped]}, "'city' of tools[0] (untyped) has no type hint"),
        ({"tools": [opaque]}, "'pattern' of tools[0] (opaque) has the type"),
        ({"tools": [tool(a="text")]}, "tools[0] (write) cannot be used"),
        ({"tools": [tool(a={"$ref": "#/$defs/gone"})]}, "tools[0] (write)"),
        ({"tools": [tool(a={"const": "\ud800"})]}, "tools[0] (write)"),
        ({"tools": [tool(f"t{number}") for number in range(513)]}, "513 tools, past the limit"),
        ({"tools": [tool(f"t{number}", a=LONG) for number in range(11)]}, "up to tools[10]"),
        ({"tools": [tool(a=LONG, b=LONG, c=LONG)]}, "tools[0] (write) has 300,"),
        (schema_of(SHARED | {"$defs": {"a": LONG}}), "tools[0] (write) cannot be used. With each $ref written out"),
        ({"tools": [tool(a={"type": "integer", "minimum": 2, "maximum": 1})]}, "tools[0] (write) cannot be used"),
        (schema_of({"type": "array"}), 'must have "type": "object"'),
        (schema_of({"properties": ["a"]}), "tools[0] (write) cannot be used"),
        (schema_of("object"), "The schema of tools[0] (write) must be a JSON schema"),
        ({"tools": [paint], "tool_choice": "pain"}, "'pain', which is not"),
        ({"tools": [paint], "tool_choice": 3}, "tool_choice must be"),
        ({"tools": [paint], "parallel_tool_calls": "no"}, "parallel_tool_calls must be"),
        ({"prompt": calling("{broken")}, "messages[1].tool_calls[0].function.arguments is not valid JSON"),
        ({"prompt": calling("[1]")}, "must be a JSON object"),
        ({"prompt": [*calling({}), {"role": "tool", "tool_call_id": "b", "content": ""}]}, "messages[2] is the result"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(model_with, options, said):
    options = dict(options)
    with pytest.raises(UnstallError, match=re.escape(said)):
        model_with(names_only("json")).generate(options.pop("prompt", ASK), **options)


@pytest.mark.parametrize(
    ("shape", "parameters", "keyword"),
    [
        ("json", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("quoted", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("tagged", {"properties": {"a": {"type": ["array", "string"], "pattern": "(?=x)"}}}, "pattern"),
        ("tagged", {"properties": {"a": {"type": "array"}}, "anyOf": [{"required": ["a"]}]}, "anyOf"),
    ],
)
def test_what_cannot_be_enforced_is_named_or_under_strict_refused(model_with, shape, parameters, keyword):
    model, given, call = model_with(shape), {"name": "write", "parameters": parameters}, ("write", {"a": [1]})
    with pytest.warns(UnstallWarning, match=keyword):
        assert calls_of(reply_saying(model, written(model, [given], call), tools=[given])) == [call]
    with pytest.raises(UnstallError, match=keyword):
        model.generate(ASK, tools=[given | {"strict": True}])
