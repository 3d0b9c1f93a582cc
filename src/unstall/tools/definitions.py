"""The tools that a request offers, and what it says about their use, checked."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from unstall.core import checks
from unstall.core.errors import ArgumentError, UnsupportedError, blaming
from unstall.core.frozen import frozen
from unstall.text.json_schema import enforceable, llguidance_cause, read_schema
from unstall.tools.arguments_grammar import arguments_grammar
from unstall.tools.format import JsonArguments
from unstall.tools.functions import describe_function, model_schema
from unstall.tools.lark import Lark
from unstall.tools.offer import Choice
from unstall.tools.schemas import Schema, branches, standalone

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 2**20  # of all their schemas together

_QUICK_TO_COMPILE = 2**15  # characters
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_SHAPE = 'a function, a pydantic model or {"type": "function", "function": {"name": ..., "parameters": ...}}'
_CHOICES = {"auto": Choice.AUTO, "none": Choice.NONE, "required": Choice.REQUIRED}


@frozen
class Tool:
    name: str
    description: str
    parameters: Schema  # as the model is shown them
    enforced: Schema  # as llguidance can take them
    strict: bool = False

    def definition(self) -> dict[str, Any]:
        """In OpenAI's shape, which templates are written for."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@frozen
class ToolUse:
    tools: tuple[Tool, ...] = ()
    choice: Choice = Choice.AUTO
    name: str | None = None  # of the one tool that must be called
    parallel: bool = True
    is_stated: bool = False  # whether there was a list of tools, if only an empty one


def read_tools(
    given: Any, strict: bool = False, check_fit: Callable[[Sequence[Tool]], None] = lambda tools: None
) -> tuple[Tool, ...]:
    """With `strict`, here or in a tool's dict, a keyword that cannot be enforced is an error, not a warning.

    Compiling schemas is the slow part, so the limits come first, and `check_fit`, which may refuse large tools.
    """
    with blaming("tools"):
        if given is None:
            return ()
        if not isinstance(given, list | tuple):
            raise checks.refuse("tools", given, "a list")
        if len(given) > MAX_TOOLS:
            raise ArgumentError(f"There are {len(given):,} tools, past the limit of {MAX_TOOLS}. Offer fewer.")
        tools: dict[str, Tool] = {}
        characters = 0
        for index, item in enumerate(given):
            tool = item if isinstance(item, Tool) else _read_tool(f"tools[{index}]", item, strict)
            if tool.name in tools:
                raise ArgumentError(f"tools[{index}] is the second tool named {tool.name!r}. Rename one.")
            tools[tool.name] = tool
            characters += len(json.dumps(tool.parameters))
            if characters > MAX_TOOLS_CHARACTERS:
                raise ArgumentError(
                    f"The schemas up to tools[{index}] have {characters:,} characters, past the limit of "
                    f"{MAX_TOOLS_CHARACTERS:,} for all tools together. Offer fewer."
                )
        if characters > _QUICK_TO_COMPILE:
            check_fit([_as_shown(tool) for tool in tools.values()])
        return tuple(
            item if isinstance(item, Tool) else _compiled(f"tools[{index}]", tool)
            for index, (item, tool) in enumerate(zip(given, tools.values(), strict=True))
        )


def read_tool_use(tools: Any, tool_choice: Any = None, parallel: Any = True) -> ToolUse:
    offered = read_tools(tools)
    with blaming("parallel_tool_calls"):
        parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
    with blaming("tool_choice"):
        choice, name = _read_choice("auto" if tool_choice is None else tool_choice, [tool.name for tool in offered])
    return ToolUse(offered, choice, name, parallel and name is None, tools is not None)


def _read_choice(given: Any, names: list[str]) -> tuple[Choice, str | None]:
    match given:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            pass
        case str(word) | {"type": str(word)} if word.strip().lower() in _CHOICES:
            choice = _CHOICES[word.strip().lower()]
            if choice is Choice.REQUIRED and not names:
                raise ArgumentError(f"tool_choice is {word!r}, but there are no tools. Pass tools too.")
            return choice, None
        case str(name):
            pass
        case _:
            raise checks.refuse("tool_choice", given, "'auto', 'required', 'none' or a tool's name")
    if name not in names:
        listed = f"The tools are {', '.join(names):.300}." if names else "There are no tools."
        raise ArgumentError(
            f"tool_choice is {name!r:.140}, which is not 'auto', 'required', 'none' or a tool's name. {listed}"
        )
    return Choice.REQUIRED, name


def _read_tool(place: str, given: Any, strict: bool) -> Tool:
    """With its schema as it was written, and yet to be compiled."""
    fields = _fields(place, given)
    name, description = fields.get("name"), fields.get("description") or ""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise checks.refuse(f"The name of {place}", name, "1 to 128 letters, digits or any of _ - . : /")
    if not isinstance(description, str):
        raise checks.refuse(f"The description of {place} ({name})", description, "text")
    if fields.get("strict") is not None:
        strict = checks.flag(f"{place}.strict", fields["strict"]) or strict
    called = f"The schema of {place} ({name})"
    schema = next((fields[key] for key in ("parameters", "input_schema", "inputSchema") if fields.get(key)), None)
    schema = {"type": "object", "properties": {}} if schema is None else schema
    if not isinstance(schema, Mapping):
        raise checks.refuse(called, schema, 'a JSON schema, such as {"type": "object", "properties": {...}}')
    return Tool(name, description, read_schema(schema, called), {}, strict)


def _as_shown(tool: Tool) -> Tool:
    """Templates look for these two keys, and some fail without them."""
    usual: Schema = {"type": "object", "properties": {}}
    missing = {key: value for key, value in usual.items() if key not in tool.parameters}
    return replace(tool, parameters=tool.parameters | missing)


def _compiled(place: str, tool: Tool) -> Tool:
    called = f"The schema of {place} ({tool.name})"
    enforced = enforceable(tool.parameters, called, tool.strict)
    try:
        json.dumps([tool.description, enforced], ensure_ascii=False).encode()
        standalone(enforced, enforced)
        _check_each_argument(json.dumps(enforced))
    except UnicodeEncodeError:
        raise ArgumentError(f"{place} ({tool.name}) has a lone surrogate, so it is not valid Unicode.") from None
    except ArgumentError as error:
        raise ArgumentError(f"{called} cannot be used. {error}") from None
    if "object" not in dict(branches(enforced, enforced)):
        raise ArgumentError(f'{called} must have "type": "object", with a property for each argument.')
    return replace(_as_shown(tool), enforced=enforced)


@lru_cache(maxsize=MAX_TOOLS)
def _check_each_argument(schema: str) -> None:
    """llguidance passes over an optional property that nothing fits, but not once that stands by itself."""
    from llguidance import LLMatcher

    lark = Lark({})
    grammar = lark.grammar(arguments_grammar(lark, json.loads(schema), JsonArguments()))
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise ArgumentError(llguidance_cause(messages[0]))


def _fields(place: str, given: Any) -> Mapping[str, Any]:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        schema = model_schema(place, given)
        if "$ref" in schema:  # of a model that holds itself, whose properties templates would not find
            schema = schema["$defs"][schema.pop("$ref").rpartition("/")[2]] | schema
        return {"name": given.__name__, "description": schema.pop("description", ""), "parameters": schema}
    if callable(given):
        return describe_function(place, given)
    if not isinstance(given, Mapping):
        raise checks.refuse(place, given, _SHAPE)
    if given.get("type") not in (None, "function") and "input_schema" not in given:
        raise UnsupportedError(f"{place} is of type {given['type']!r:.80}. Only tools of type 'function' can be used.")
    fields = given.get("function", given)
    if not isinstance(fields, Mapping):
        raise checks.refuse(place, given, _SHAPE)
    return fields
