"""What may stand as the value of a keyed argument. The grammar and the parser both work from this."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from unstall.tools.format import KeyedArguments, ValueMarkers
from unstall.tools.schemas import ANNOTATIONS, Schema, branches, parameters_of

# A key that the schema does not list. It has no character that a format may use to end it.
OTHER_KEY = r"""[^\x00-\x20<>=:,"'(){}\[\]/][^\x00-\x1F<>=:,"'(){}\[\]]{0,63}"""
PYTHON_WORDS = {"True": True, "False": False, "None": None}
ESCAPES = {"\\": "\\", "'": "'", '"': '"', "n": "\n", "t": "\t", "r": "\r"}

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IN_URI = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_QUOTED_FORMATS = ("duration", "ipv6")  # the others that llguidance can enforce
_FORMATS = {
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ANYTHING = "(?s:.*)"
_RAW_KEYWORDS = frozenset(("type", "pattern", "format", "minLength", "maxLength"))
_OF_STRINGS = _RAW_KEYWORDS | {"enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_HARD_IN_ARRAYS = frozenset(("prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"))
_LONGEST_COUNTED = 1000


@dataclass
class Values:
    """Those that one parameter may have between one pair of markers."""

    any_string: bool = False
    strings: list[str] = field(default_factory=list)
    patterns: list[list[str]] = field(default_factory=list)  # a string must match all of some list
    schemas: list[Schema] = field(default_factory=list)  # of what is written as JSON
    nested: list[Schema] = field(default_factory=list)  # of arrays and objects that are written as the arguments are
    words: list[str] = field(default_factory=list)  # Python's, which many templates print for a JSON constant

    def json_schema(self) -> Schema:
        return self.schemas[0] if len(self.schemas) == 1 else {"anyOf": self.schemas}


def values_of(schema: Any, root: Schema, style: KeyedArguments) -> dict[ValueMarkers, Values]:
    found: defaultdict[ValueMarkers, Values] = defaultdict(Values)
    for kind, branch in branches(schema, root):
        markers = style.markers[kind]
        if branch.get("format") not in (*_FORMATS, *_QUOTED_FORMATS):  # which was warned of when the tool was read
            branch.pop("format", None)
        said = branch.keys() & _OF_STRINGS - {"type"}
        if style.nests and _can_nest(branch, root):
            found[markers].nested.append(branch)
        elif kind != "string":
            found[markers].schemas.append(branch)
            if ANNOTATIONS.issuperset(branch.keys() - {"type"}):
                found[markers].words += {"boolean": ["True", "False"], "null": ["None"]}.get(kind, [])
        elif not said:
            found[markers].any_string = True
        elif said in ({"enum"}, {"const"}) and _can_be_raw(listed := _listed(branch), style):
            found[markers].strings += listed
        elif said <= _RAW_KEYWORDS and (patterns := _patterns(branch)):
            found[markers].patterns.append(patterns)
        else:  # only llguidance's own rules for JSON can enforce it, so the model must put it in quotation marks
            found[style.markers["integer"] if style.nests else markers].schemas.append(branch)
    return dict(found)


def _can_nest(schema: Schema, root: Schema) -> bool:
    """Whatever cannot is written as JSON, where llguidance enforces all of it."""
    if schema["type"] == "array":
        is_short = max(schema.get("minItems", 0), schema.get("maxItems", 0)) <= _LONGEST_COUNTED
        return is_short and not schema.keys() & _HARD_IN_ARRAYS and not isinstance(schema.get("items"), list)
    if schema["type"] != "object":
        return False
    parameters = parameters_of(schema, root)
    return not parameters.unread and all(re.fullmatch(OTHER_KEY, key) for key in parameters.schemas)


def escaped(text: str, quote: str | None) -> str:
    if quote is None:
        return text
    return text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[0]), text)


def _listed(schema: Schema) -> list[str]:
    return [value for value in schema.get("enum", [schema.get("const")]) if isinstance(value, str)]


def _can_be_raw(strings: list[str], style: KeyedArguments) -> bool:
    return style.quote is not None or not any(style.string_end in text for text in strings)


def _patterns(schema: Schema) -> list[str] | None:
    patterns = []
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            return None
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        pattern = schema["pattern"]
        starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern[int(starts) : len(pattern) - int(ends)]
        if re.search(r"(?<!\[)\^|(?<!\\)\$|\\[bBAzZ]", inner):
            return None
        patterns.append(("" if starts else _ANYTHING) + f"({inner})" + ("" if ends else _ANYTHING))
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    return patterns
