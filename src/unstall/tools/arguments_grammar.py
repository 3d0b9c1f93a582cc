"""The grammar of one tool's arguments, which may come in any order."""

import json
import re
from collections.abc import Callable, Sequence

from unstall.tools.format import JsonArguments, KeyedArguments
from unstall.tools.lark import ANYTHING, Lark, literal, regex
from unstall.tools.schemas import Schema, parameters_of, standalone
from unstall.tools.values import OTHER_KEY, Values, escaped, values_of

_MOST_IN_ANY_ORDER = 64  # the bits of a rule's parameter, which record the keys that have been written
_USUAL_SEPARATORS = (", ", ": ")
# Whatever these pass over was named when the tool was read.
_RELAXED = {"lenient": True, "coerce_one_of": True}
_JSON_KEY = r'[^"\\\x00-\x1F]*'

# Given the text that comes before the key, an expression for that text and the whole argument.
_Argument = Callable[[str], str]


def arguments_grammar(lark: Lark, root: Schema, style: JsonArguments | KeyedArguments) -> str:
    if isinstance(style, KeyedArguments):
        return _Keyed(lark, root, style).arguments(root)
    parameters = parameters_of(root, root)
    if parameters.unread or style.separators is None or (parameters.others and not parameters.schemas):
        return json_value(lark, root | {"type": "object"}, root, style.separators)
    comma, colon = style.separators

    def argument(name: str) -> _Argument:
        value = json_value(lark, parameters.schemas[name], root, (comma, colon))
        return lambda lead: f"{literal(lead + json.dumps(name, ensure_ascii=False) + colon)} {value}"

    def other(lead: str) -> str:
        key = lark.joined(lead + '"', _other_key(lark, _JSON_KEY, [*parameters.named]), '"' + colon)
        return f"{key} {json_value(lark, parameters.others, root, (comma, colon))}"

    arguments = [*map(argument, parameters.schemas)]
    return _listing(lark, arguments, parameters.required, other if parameters.others else None, "{", comma, "}", "{}")


def json_value(lark: Lark, schema: object, root: Schema, separators: tuple[str, str] | None) -> str:
    """With `separators`, the model is spared writing white space, and history will have the same."""
    layout: Schema = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
    if separators:
        layout = {"whitespace_flexible": False, "item_separator": separators[0], "key_separator": separators[1]}
    own = standalone(schema, root)
    # Some models were trained to escape all but ASCII. In a key, an escape would get round the property's schema.
    layout["json_allow_general_unicode_escapes"] = not re.search('"(properties|patternProperties)"', json.dumps(own))
    return lark.json(own | {"x-guidance": layout | _RELAXED})


def _other_key(lark: Lark, pattern: str, named: Sequence[str]) -> str:
    return lark.rule("KEY", regex(pattern) + (f" & ~({' | '.join(map(literal, named))})" if named else ""))


class _Keyed:
    def __init__(self, lark: Lark, root: Schema, style: KeyedArguments) -> None:
        self._lark, self._root, self._style = lark, root, style
        self._nested: dict[str, str] = {}  # rules by schema, as a schema may hold itself
        self._unwritten: list[tuple[str, Schema]] = []

    def arguments(self, schema: Schema) -> str:
        """Nested values wait their turn, as references can chain further than Python can recurse."""
        rule = self._object(schema)
        while self._unwritten:
            name, inner = self._unwritten.pop()
            self._lark.define(name, [self._object(inner) if inner["type"] == "object" else self._array(inner)])
        return rule

    def _object(self, schema: Schema) -> str:
        lark, style, parameters = self._lark, self._style, parameters_of(schema, self._root)

        def argument(name: str) -> _Argument:
            values = self._values(parameters.schemas[name]).items()
            return lambda lead: lark.rule(
                "argument", *(f"{lark.exactly(lead + name + opener)} {value}" for opener, value in values)
            )

        def other(lead: str) -> str:
            key, values = _other_key(lark, OTHER_KEY, [*parameters.named]), self._values(parameters.others).items()
            return lark.rule("other", *(f"{lark.joined(lead, key, opener)} {value}" for opener, value in values))

        arguments = [*map(argument, parameters.schemas)]
        texts = style.first, style.between, style.last, style.empty
        return _listing(lark, arguments, parameters.required, other if parameters.others else None, *texts)

    def _array(self, schema: Schema) -> str:
        lark, colon = self._lark, self._style.markers["integer"].opener
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        values = self._values(schema.get("items", True)).items()
        if most == 0 or not values:
            return '"[" "]"'
        item = lark.rule("item", *(f"{lark.exactly(opener.removeprefix(colon))} {value}" for opener, value in values))
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({literal(self._style.between)} {item}){repeats}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _values(self, schema: object) -> dict[str, str]:
        """By opener."""
        found = values_of(schema, self._root, self._style).items()
        return {markers.opener: self._value(allowed, markers.closer) for markers, allowed in found}

    def _value(self, values: Values, closer: str) -> str:
        """With its closer."""
        lark, style = self._lark, self._style
        if values.any_string and style.quote:
            text = regex(rf"([^{style.quote}\\]|\\(?s:.))*")
            return lark.rule("QUOTED", f"{text} {literal(style.quote)}")
        if values.any_string:  # which takes in the JSON too: the parser tells them apart
            return lark.then(ANYTHING, style.string_end)
        alternatives = [lark.exactly(escaped(text, style.quote) + closer) for text in values.strings]
        alternatives += [lark.exactly(word + closer) for word in values.words]
        for patterns in values.patterns:
            inside = lark.without([style.string_end, "\\"] if style.quote else [style.string_end])
            alternatives.append(lark.then(lark.rule("STRING", " & ".join([*map(regex, patterns), inside])), closer))
        others = [*map(self._nested_rule, values.nested)]
        if values.schemas:
            others.append(json_value(lark, values.json_schema(), self._root, _USUAL_SEPARATORS))
        return lark.rule("value", *alternatives, *(f"{other} {lark.exactly(closer)}" for other in others))

    def _nested_rule(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._nested:
            self._nested[key] = self._lark.fresh("nested")
            self._unwritten.append((self._nested[key], schema))
        return self._nested[key]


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
