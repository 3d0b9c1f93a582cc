"""The grammar of one tool's arguments, which may come in any order."""

import json
from collections.abc import Callable, Sequence

from unstall.tools.format import JsonArguments, KeyedArguments, ValueMarkers
from unstall.tools.lark import ANYTHING, Lark, literal, regex
from unstall.tools.schemas import Parameters, Schema, parameters_of, standalone
from unstall.tools.values import Values, escaped, values_of

OTHER_KEY = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"

_MOST_IN_ANY_ORDER = 64  # the bits of a rule's parameter, which record the keys that have been written
_USUAL_SEPARATORS = (", ", ": ")

# Given the text that comes before the key, an expression for that text and the whole argument.
_Argument = Callable[[str], str]


def arguments_grammar(lark: Lark, root: Schema, style: JsonArguments | KeyedArguments) -> str:
    parameters = parameters_of(root)
    if isinstance(style, KeyedArguments):
        return _keyed(lark, root, parameters, style)
    if parameters.unread or parameters.others or style.separators is None:
        return _json(lark, {"type": "object", **root}, style.separators)
    comma, colon = style.separators

    def argument(name: str) -> _Argument:
        value = _json(lark, standalone(parameters.schemas[name], root), (comma, colon))
        return lambda lead: f"{literal(lead + json.dumps(name, ensure_ascii=False) + colon)} {value}"

    return _listing(lark, [*map(argument, parameters.schemas)], parameters.required, None, "{", comma, "}", "{}")


def json_layout(separators: tuple[str, str] | None) -> Schema:
    """The template's own white space, which the model is then spared writing, and which history will have."""
    if separators is None:
        return {"x-guidance": {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}}
    comma, colon = separators
    return {"x-guidance": {"whitespace_flexible": False, "item_separator": comma, "key_separator": colon}}


def _json(lark: Lark, schema: Schema, separators: tuple[str, str] | None) -> str:
    return lark.json(schema | json_layout(separators))


def _keyed(lark: Lark, root: Schema, parameters: Parameters, style: KeyedArguments) -> str:
    def values(schema: object) -> dict[str, str]:
        """By opener."""
        found = values_of(schema, root, style).items()
        return {markers.opener: _value(lark, root, style, markers, allowed) for markers, allowed in found}

    def argument(name: str) -> _Argument:
        by_opener = values(parameters.schemas[name]).items()
        return lambda lead: lark.rule(
            "argument", *(f"{lark.exactly(lead + name + opener)} {value}" for opener, value in by_opener)
        )

    def other(lead: str) -> str:
        key = lark.rule("KEY", " & ".join([regex(OTHER_KEY), *(f"~{literal(name)}" for name in parameters.schemas)]))
        alternatives = (f"{lark.exactly(opener)} {value}" for opener, value in values(parameters.others).items())
        return f"{lark.exactly(lead)} {key} {lark.rule('value', *alternatives)}"

    arguments = [*map(argument, parameters.schemas)]
    texts = style.first, style.between, style.last, style.empty
    return _listing(lark, arguments, parameters.required, other if parameters.others else None, *texts)


def _value(lark: Lark, root: Schema, style: KeyedArguments, markers: ValueMarkers, values: Values) -> str:
    """With its closer."""
    if values.any_string and style.quote:
        text = regex(rf"([^{style.quote}\\]|\\(?s:.))*")
        return lark.rule("QUOTED", f"{text} {literal(style.quote)}")
    if values.any_string:  # which takes in the JSON too: the parser tells them apart
        return lark.then(ANYTHING, style.string_end)
    closer = markers.closer
    alternatives = [lark.exactly(escaped(text, style.quote) + closer) for text in values.strings]
    alternatives += [lark.exactly(word + closer) for word in values.words]
    for patterns in values.patterns:
        inside = lark.without([style.string_end, "\\"] if style.quote else [style.string_end])
        alternatives.append(lark.then(lark.rule("STRING", " & ".join([*map(regex, patterns), inside])), closer))
    if values.schemas:
        alternatives.append(f"{_json(lark, values.json_schema(root), _USUAL_SEPARATORS)} {lark.exactly(closer)}")
    return lark.rule("value", *alternatives)


def _listing(
    lark: Lark,
    arguments: Sequence[_Argument],
    required: int,
    other: _Argument | None,
    first: str,
    between: str,
    last: str,
    empty: str,
) -> str:
    """The first `required` arguments must all come, and none twice. Any number of `other`s may follow."""
    end = f"({other(between)})* {lark.exactly(last)}" if other else lark.exactly(last)
    leading, later = [argument(first) for argument in arguments], [argument(between) for argument in arguments]
    order = _in_any_order if len(arguments) <= _MOST_IN_ANY_ORDER else _in_order
    alternatives = order(lark, leading, later, required, lark.rule("end", end)) if arguments else []
    if not required:
        alternatives += [lark.exactly(empty), *([f"{other(first)} {end}"] if other else [])]
    return lark.rule("arguments", *alternatives)


def _in_any_order(lark: Lark, leading: list[str], later: list[str], required: int, end: str) -> list[str]:
    more = lark.fresh("more")
    steps = [f"{argument} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, argument in enumerate(later)]
    lark.define(f"{more}::_", [f"{end} %if is_ones([0:{required}])" if required else end, *steps])
    return [f"{argument} {more}::{1 << bit:#x}" for bit, argument in enumerate(leading)]


def _in_order(lark: Lark, leading: list[str], later: list[str], required: int, end: str) -> list[str]:
    alternatives, rest = [], end
    for index in reversed(range(len(later))):
        if index == 0 or not required:
            alternatives.append(f"{leading[index]} {rest}")
        rest = lark.rule("rest", f"{later[index]} {rest}", *([] if index < required else [rest]))
    return alternatives
